"""NVRTC and nvdisasm, from the `nvidia` extra."""

import ctypes
import functools
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

from hetsched.compilers.machine_code import tally
from hetsched.errors import BuildError
from hetsched.kernel.counts import Compiled

_HEADERS = {
    "cuda_fp16.h": r"half",
    "cuda_bf16.h": r"bfloat16",
    "cooperative_groups.h": r"\bcooperative_groups\b",
    "cooperative_groups/reduce.h": r"::reduce\b",
    "cooperative_groups/scan.h": r"clusive_scan\b",
    "mma.h": r"\bnvcuda\b",
}
"""What shows that a text needs each. Its own includes are gone once it has been read."""
_CLASSES = {
    "float": r"[FDH](FMA|ADD|MUL)",
    "spill": r"(LDL|STL)\b",
    "local": r"(LDS|STS)\b",
    "global": r"(LDG|STG)\b",
    "all": r"(?!NOP)[A-Z]",
}


def _file(pattern: str) -> Path | None:
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations or [] if spec else []
    return max((path for folder in folders for path in Path(folder).glob(pattern)), default=None)


@functools.cache
def version() -> str:
    """Its name and release. Empty unless both tools are installed."""
    if not (library := _file("*/lib/libnvrtc.so.*")) or not _file("*/bin/nvdisasm"):
        return ""
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(str(library)).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"NVRTC {major.value}.{minor.value}"


def binary(text: str, target: str, headers: Path, kernel: str = "") -> tuple[bytes, str]:
    """With the compiler's log. NVRTC unpacks its own headers into that folder, if any is needed."""
    nvrtc, program, size = (
        ctypes.CDLL(str(_file("*/lib/libnvrtc.so.*"))),
        ctypes.c_void_p(),
        ctypes.c_size_t(),
    )
    includes = "".join(f"#include <{h}>\n" for h, sign in _HEADERS.items() if re.search(sign, text))
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), (includes + text).encode(), b"k.cu", 0, None, None
    )
    if "<" in kernel:
        nvrtc.nvrtcAddNameExpression(program, kernel.encode())
    # Without `--no-cache` it would load the driver.
    words = [f"-arch={target}", "--no-cache", "--ptxas-options=-v", "-default-device", "-w"]
    words += [f"--use-bundled-headers={headers}"] * bool(includes)
    flags = (ctypes.c_char_p * len(words))(*map(str.encode, words))
    failed = nvrtc.nvrtcCompileProgram(program, len(words), flags)

    def output(name: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{name}")(program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    log, code = output("ProgramLog").decode(errors="replace"), b"" if failed else output("CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise BuildError(next((line for line in log.splitlines() if "error" in line), log[:200]))
    return code, log


def compiled(text: str, kernel: str, target: str, folder: Path) -> Compiled:
    """`text` holds that one kernel."""
    code, log = binary(text, target, folder / "nvrtc-headers", kernel)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code)
        file.flush()
        command = [str(_file("*/bin/nvdisasm")), "--print-code", "--no-dataflow", file.name]
        listing = subprocess.run(command, capture_output=True, text=True).stdout
    if not (registers := re.search(r"Used (\d+) registers", log)):
        raise BuildError("it made no code of the kernel")
    stack = re.search(r"(\d+) bytes stack frame", log)
    words = int(stack[1]) // 4 if stack else 0
    return Compiled(f"{version()} for {target}", int(registers[1]), words, tally(listing, _CLASSES))
