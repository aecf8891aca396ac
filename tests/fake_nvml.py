"""Simulated NVIDIA cards without OpenCL: see fake_nvml.c. Their UUIDs and addresses are those of
fake_gpu.c's cards, so the two together are cards with both.
"""

import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).parent
CUDA_LIKE = [sys.executable, "-S", str(HERE / "cuda_like.py")]


def uuid_of(card):
    return f"GPU-{card + 1:02x}000000-0000-0000-0000-000000000000"


def build(folder, compiler="cc"):
    """The folder is for LD_LIBRARY_PATH. Its libcuda does nothing but get loaded."""
    headers = distribution("nvidia-nvml-dev-cu12").locate_file("nvidia/nvml_dev/include")
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-isystem", headers]
    library = Path(folder, "libnvidia-ml.so.1")
    subprocess.run([compiler, *flags, HERE / "fake_nvml.c", "-o", library], check=True)
    shutil.copy(library, library.with_name("libcuda.so.1"))
    return folder


def install(folder, libraries, cards):
    """Gives the variables that show these cards: (UUID, bytes, name, parent's position or -1)."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    lines = []
    for uuid, memory, name, parent in cards:
        bus = 0x0F + int((cards[parent][0] if parent >= 0 else uuid)[4:6], 16)
        lines.append(f"{uuid} {bus} {memory} {parent} {name}\n")
        (folder / uuid).mkdir(exist_ok=True)
    (folder / "cards").write_text("".join(lines))
    return {"FAKE_NVML": str(folder), "LD_LIBRARY_PATH": str(libraries)}
