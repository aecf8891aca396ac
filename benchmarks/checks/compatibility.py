"""Other people's programs on the platform: compatibility.py [RODINIA [NAME...]]

Each runs on the first device, then as placed, then moved at every launch. Rodinia's programs are
built in their folder. What they and the scripts read back from their buffers is compared.
"""

import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import PAIR, daemon, scratch_home

SCRIPTS = {
    "gputools": (
        "import gputools\nprint(gputools.gaussian_filter(gputools.max_filter(x, 3), 2).sum())"
    ),
    "reikna": "from reikna import cluda, fft\nthread = cluda.ocl_api().Thread.create()\n"
    "a = thread.to_device(x.astype('F'))\nrun = fft.FFT(a).compile(thread)\nrun(a, a)\nrun(a, a, "
    "1)\nprint(a.get().sum())",
    "silx": (
        "from silx.opencl.medfilt import MedianFilter2D\nmedian = MedianFilter2D(x.shape, (3, "
        "3))\nprint(median(median(x)).sum())"
    ),
}
RODINIA = {
    "backprop": "backprop.out -n 4096",
    "bfs": "bfs.out {graph}",
    "gaussian": "gaussian.out -s 128",
    "hotspot": "hotspot.out 64 2 20 {numbers} {numbers} out.txt",
    "hotspot3D": "hotspot3D.out -n 64 -l 4 -i 10 -f {numbers} {numbers} out.txt",
    "lavaMD": "lavaMD.out -boxes1d 2",
    "lud/ocl": "ocl/lud.out -s 256",
    "nw": "nw.out 256 10 ./nw.cl",
    "pathfinder": "pathfinder.out -c 1000 -r 40 -h 4",
    "streamcluster": "streamcluster.out 3 6 8 1024 1024 100 none out.txt 1 -p 0 -d 0",
}
# Some seed their generators from the clock.
FIXED_CLOCK = "long time(long *at) { return at ? *at = 1 : 1; }"


def run(command, how, folder=None):
    (log := Path(home, "reads")).write_bytes(b"")
    settings = [f"READ_LOG={log}", f"HETSCHED_PLATFORM_ROTATE={int(how == 'moved')}"]
    options = ["--devices", re.split("[@,]", PAIR)[0]] if how == "real" else ["--per-launch"]
    launcher = [
        sys.executable,
        "-m",
        "hetsched",
        "run",
        "-v",
        "--pretend",
        "gpu",
        *options,
        "--",
        "env",
        *settings,
    ]
    result = subprocess.run(
        [*launcher, *command],
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"OPENCL_LAYERS": f"{home}/log.so"},
    )
    return result, log.read_bytes(), re.findall(r"(\d+) kernels", result.stderr)[-1]


def agreement(own, real):
    if own == real:
        return "the same bits"
    a, b = (np.nan_to_num(np.frombuffer(data, np.float32)) for data in (own, real))
    if a.shape != b.shape:
        return "DIFFERENT"
    with np.errstate(all="ignore"):
        close = np.isclose(a, b, rtol=1e-3, atol=1e-5 * np.percentile(abs(b), 99))
    return "the same but for rounding" if close.all() else f"DIFFERENT in {1 - close.mean():.2%}"


def compare(name, command, folder=None, summary=None):
    if sys.argv[2:] and name not in sys.argv[2:]:
        return
    runs = {how: run(command, how, folder) for how in ("real", "placed", "moved")}
    real, reads, launches = runs.pop("real")
    assert summary or (reads and int(launches)), (
        f"{name} does nothing on a real device: {real.stdout}{real.stderr}"
    )
    for how, (result, own, launches) in runs.items():
        if summary:
            found, wanted = (re.findall(summary, r.stdout) for r in (result, real))
            verdict = (
                f"the same {len(found)} lines"
                if found and found == wanted
                else f"DIFFERENT: {found} {wanted}"
            )
        else:
            verdict = agreement(own, reads)
        failed = f", BUT EXITS WITH {result.returncode}" * (result.returncode != real.returncode)
        devices = re.findall(r"[\w-]+ \([\d,]+\)", result.stderr.splitlines()[-1])
        if how == "moved" and int(launches) > 1 and len(devices) < 2:
            why = re.findall(r"was left out for .*, since (.*)\.", result.stderr)
            is_meant = why and all("in step" in own or "#if" in own for own in why)
            failed += f", kept on one device: {why[0]}" if is_meant else ", BUT NOTHING MOVED"
        print(f"{name:<22} {how:<7} {launches:>6} launches: {verdict}{failed}", flush=True)
        faults.extend([name] * ("DIFFERENT" in verdict or "BUT" in failed))


def inputs():
    rng, nodes = random.Random(0), 2000
    edges = [f"{rng.randrange(nodes)} 1" for _ in range(3 * nodes)]
    texts = {
        "graph": [nodes, *(f"{3 * i} 3" for i in range(nodes)), 0, len(edges), *edges],
        "numbers": [rng.random() for _ in range(64 * 64 * 4)],
    }
    for name, lines in texts.items():
        Path(home, name).write_text("".join(f"{line}\n" for line in lines))
    return {name: Path(home, name) for name in texts}


faults = []
with scratch_home() as home, daemon(home):
    os.environ["HETSCHED_HOME"] = home
    shared = ["cc", "-shared", "-fPIC", "-o"]
    subprocess.run([*shared, f"{home}/log.so", Path(__file__).with_name("read_log.c")], check=True)
    subprocess.run(
        [*shared, f"{home}/clock.so", "-xc", "-"], input=FIXED_CLOCK, text=True, check=True
    )
    for name, code in SCRIPTS.items():
        code = f"import numpy as np\nx = np.random.default_rng(0).random((256, 256), 'f')\n{code}"
        compare(name, [sys.executable, "-c", code])
    if shutil.which("clinfo"):
        compare("clinfo", ["clinfo"], summary=r"Number of (?:platforms|devices) +\d+|<error.*")
    if shutil.which("clpeak"):
        compare(
            "clpeak",
            ["clpeak", "--compute-sp", "--kernel-latency"],
            summary=r"(?m)^ +(float\d*|Kernel launch latency) +: [\d.]+",
        )
    for routine in ("xaxpy", "xdot", "xgemv") if shutil.which("clblast_test_xaxpy") else ():
        compare(
            f"CLBlast {routine}",
            [f"clblast_test_{routine}"],
            summary=r"(\d+) test\(s\) (passed|failed)",
        )
    for name, line in RODINIA.items() if sys.argv[1:] else ():
        folder, (program, *words) = (
            Path(sys.argv[1], "opencl", name),
            line.format(**inputs()).split(),
        )
        compilers = ["CXX=g++ -std=gnu++11", "CC=g++ -std=gnu++11"][
            : 1 + (name in ("bfs", "streamcluster"))
        ]
        subprocess.run(["make", *compilers], cwd=folder, capture_output=True, check=True)
        compare(
            name,
            [f"LD_PRELOAD={home}/clock.so", f"./{program}", *words],
            Path(sys.argv[1], "opencl", name.partition("/")[0]),
        )
sys.exit(f"Wrong, or not moved: {', '.join(faults)}" if faults else 0)
