"""Running plain PyOpenCL code on the platform."""

import re
import sys
import textwrap
from pathlib import Path

from support import cli

TESTS = Path(__file__).parent
HEAD = """
import os, sys, time, warnings, numpy as np, pyopencl as cl
warnings.simplefilter("ignore")
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
def kernel(source):
    return cl.Program(context, source).build().all_kernels()[0]
def buffer(values):
    return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
def read(buffer, dtype="u4"):
    cl.enqueue_copy(queue, values := np.empty(buffer.size, "u1").view(dtype), buffer)
    return values
def shared():
    return np.fromfile(os.environ["HETSCHED_PLATFORM_COUNT"], "u8", 18)[16:].min()
def ever():
    deadline = time.monotonic() + float(os.environ.get("TEST_PATIENCE", 60))
    while time.monotonic() < deadline:
        yield
    sys.exit("it never happened")
"""


def script(code):
    return [sys.executable, "-c", HEAD + textwrap.dedent(code)]


def on_platform(command, *options, mode="0", status=0, **env):
    """`command` is a list of words, or code that follows HEAD."""
    words = script(command) if isinstance(command, str) else command
    env["HETSCHED_PLATFORM_ROTATE"] = mode
    return cli("run", "-v", "--per-launch", *options, "--", *words, env=env, status=status)


def launches(result):
    """By device. A split launch counts where it was placed."""
    pairs = re.findall(r"([\w-]+) \(([\d,]+)\)", result.stderr.splitlines()[-1])
    return {id: int(count.replace(",", "")) for id, count in pairs}


def sharers(result):
    """The devices that ran pieces."""
    return set(re.findall(r"([\w-]+) ran pieces", result.stderr))
