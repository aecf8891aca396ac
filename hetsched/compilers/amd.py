"""A Clang with the amdgcn target: the one in the `amd` extra, or else ROCm's or the system's."""

import functools
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

from hetsched.compilers.machine_code import tally
from hetsched.errors import BuildError
from hetsched.kernel.counts import Compiled
from hetsched.kernel.cuda import builtins

_CLASSES = {
    "float": r"v_(pk_|dual_)?(fma|mac|mad|add|sub|mul)\w*_f(16|32|64)",
    "packed": r"v_(pk|dual)_",
    "spill": r"(scratch|buffer)_(load|store)",
    "lane": r"v_(read|write)lane|v_accvgpr",
    "local": r"ds_",
    "global": r"(global|flat)_",
    "vector": r"v_",
    "all": r"[a-z]+_(?!nop|waitcnt|delay|code_end)",
}
_IDS = {"threadIdx": "workitem_id", "blockIdx": "workgroup_id", "blockDim": "workgroup_size"}
_BARRIER = """__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");"""
_BODIES = {
    "min": "return p0 < p1 ? p0 : p1;",
    "max": "return p0 < p1 ? p1 : p0;",
    "fma": "return p0 * p1 + p2;",
    "barrier": _BARRIER,
}
"""By OpenCL's names. ROCm's device library is not here, so any other function becomes one
instruction that needs its arguments, which keeps their registers alive as the real one would."""
_OPAQUE = """template <class R> struct __plain : __same<R> {};
template <class R> struct __plain<R &> : __same<R> {};
template <class R, class... A> __device__ inline R __opaque(A... a) {
    int sum = (0 + ... + *(char *)&a), made[4];
    asm volatile("" : "=v"(made[0]), "=v"(made[1]), "=v"(made[2]), "=v"(made[3]) : "v"(sum));
    if constexpr (!__is_same(R, void)) return *(typename __plain<R>::type *)made;
}"""


@functools.cache
def _found() -> tuple[list[str], str]:
    spec = importlib.util.find_spec("ziglang")
    commands = [[str(Path(spec.origin).with_name("zig")), "clang"]] if spec and spec.origin else []
    commands += [[path] for name in ("amdclang", "clang") if (path := shutil.which(name))]
    for command in commands:
        targets, about = (_run([*command, flag]).stdout for flag in ("-print-targets", "--version"))
        if "amdgcn" in targets and (release := re.search(r"version (\d+\.\d+)", about)):
            return command, f"Clang {release[1]}"
    return [], ""


def version() -> str:
    """Its name and release. Empty if there is none."""
    return _found()[1]


def _run(command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")


def _defined(row: builtins.Row) -> str:
    name, opencl, result, params = row
    types = [part.partition(" = ") for part in params.split(", ") if part]
    named = ", ".join(
        f"{type} p{i}{equals}{value}" for i, (type, equals, value) in enumerate(types)
    )
    opaque = f"return __opaque<{result}>({', '.join(f'p{i}' for i in range(len(types)))});"
    body = _BODIES.get(opencl.removeprefix("f") if name in ("min", "max") else opencl, opaque)
    return f"{builtins.declaration((name, opencl, result, named))[:-1]} {{ {body} }}"


def _prelude(text: str) -> str:
    def triple(call: str) -> str:
        return "(uint3{" + ", ".join(call.format(axis) for axis in "xyz") + "})"

    size = "(unsigned)__builtin_amdgcn_workgroup_size_{0}()"
    ids = {name: triple(f"(unsigned)__builtin_amdgcn_{own}_{{}}()") for name, own in _IDS.items()}
    ids["gridDim"] = triple(f"__builtin_amdgcn_grid_size_{{0}}() / {size}")
    first = [_OPAQUE, *(f"#define {name} {value}" for name, value in ids.items())]
    first += [f"#define {name}(p) (*(p))" for name in builtins.LOADS]
    first += [f"#define {name}(p, v) (*(p) = (v))" for name in builtins.STORES]
    first += [
        "#undef __launch_bounds__",
        "#define __launch_bounds__(n, ...) __attribute__((amdgpu_flat_work_group_size(1, n)))",
    ]
    # Clang has had arithmetic on it only since release 17.
    return "#define __bf16 unsigned short\n" * ("bfloat16" not in text) + builtins.prelude(
        text, _defined, first
    )


def compiled(text: str, kernel: str, target: str, folder: Path) -> Compiled:
    """`text` holds that one kernel."""
    use = f"void *hetsched_instance() {{ return (void *){kernel}; }}" * ("<" in kernel)
    flags = [
        "-x",
        "hip",
        "--cuda-device-only",
        f"--offload-arch={target}",
        "-nogpulib",
        "-nogpuinc",
    ]
    flags += ["-std=c++17", "-O3", "-w", "-Wno-c++11-narrowing", "-S", "-o", "-", "-"]
    done = _run([*_found()[0], *flags], f"{_prelude(text)}\n{text}\n{use}")
    figures = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s+(\d+)", done.stdout))
    if done.returncode or len(figures) < 2:
        error = re.search(r"error: (.*)", done.stderr)
        raise BuildError(error[1] if error else "it made no code of the kernel")
    registers, words = int(figures["vgpr_count"]), int(figures["private_segment_fixed_size"]) // 4
    return Compiled(f"{version()} for {target}", registers, words, tally(done.stdout, _CLASSES))
