"""Seeing what a running program uses: cores, card memory, and interfaces to cards."""

import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

from hetsched.broker.processes import Family
from hetsched.history.outcomes import Usage
from hetsched.opencl import cards

OPENCL, CUDA, HIP = "opencl", "cuda", "hip"
_MAPPED = {
    CUDA: rb"libcudart|libcublas|libcudnn|libtorch_cuda",
    HIP: rb"libamdhip64",
    cards.NVIDIA: rb"libcuda\.so|libnvidia-|/dev/nvidia",
    cards.AMD: rb"libhsa-runtime|/dev/kfd",
    cards.INTEL: rb"libze_loader|libze_intel_gpu",
    "graphics": rb"libvulkan_|libEGL_|libGLX_|_drv_video|/dev/dri/",
}
"""By interface: files in a process's memory map that show it. OpenCL's loader shows nothing, since
many programs are linked with it and never call it."""
_PATTERN = re.compile(b"|".join(b"(?P<%s>%s)" % (n.encode(), p) for n, p in _MAPPED.items()))
FIRST_LOOK_SECONDS, _LATEST = 0.02, 0.1
"""Seconds between looks. Setting up a card takes a process longer than the latter."""
_COST_SHARE = 0.02
"""Of a core, at most. Looks get rarer for a program with very many processes."""
_BUSY_SHARE = 0.9
"""It is given the cores that were enough at this share of the looks."""


class Watch:
    """`root` is the program, or else a parent that has no other child."""

    def __init__(
        self, root: int, is_parent: bool, granted: Sequence[cards.Card], shares: bool
    ) -> None:
        self.family, self._cards, self._shares = Family(root), granted, shares
        self._root: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            self._root = [] if is_parent else [psutil.Process(root)]
        self._began = time.monotonic()
        self._runnable = Counter[int]()
        """How often so many threads were found running or waiting for a core."""
        self._interfaces: set[str] = set()
        self._card_memory = 0

    def look(self) -> float:
        """Returns the seconds until the next look is due."""
        spent, runnable = time.thread_time(), 0
        for process in (processes := [*self._root, *self.family.members()]):
            with contextlib.suppress(OSError, psutil.Error):
                mapped = Path(f"/proc/{process.pid}/maps").read_bytes()
                files = b"\n".join(set(re.findall(rb" (/.*)", mapped)))
                self._interfaces |= {match.lastgroup or "" for match in _PATTERN.finditer(files)}
                threads = (psutil.Process(thread.id) for thread in process.threads())
                runnable += sum(thread.status() == psutil.STATUS_RUNNING for thread in threads)
        self._runnable[runnable] += 1
        pids = {process.pid for process in processes}
        for card in self._cards:
            # A card of its own counts whole: a container's processes are not its descendants.
            found = cards.at_work(card).items()
            if held := [size for pid, size in found if pid in pids or not self._shares]:
                self._interfaces.add(card.vendor)
                self._card_memory = max(self._card_memory, sum(held))
        usual = min(max((time.monotonic() - self._began) / 2, FIRST_LOOK_SECONDS), _LATEST)
        return max(usual, (time.thread_time() - spent) / _COST_SHARE * (usual == _LATEST))

    def usage(self, seconds: float, cpu_seconds: float, traced: set[str]) -> Usage:
        """Threads that waited for a core count too, so a crowded machine does not lower it."""
        counts = sorted(self._runnable.elements())
        sampled = counts[int(_BUSY_SHARE * (len(counts) - 1))] if counts else 0
        cores = max(sampled, math.floor(cpu_seconds / max(seconds, _LATEST) + 0.5))
        interfaces = self._interfaces | traced
        return Usage(seconds, cores, self._card_memory, tuple(sorted(interfaces)))
