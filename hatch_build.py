"""Compiles the libraries in `native/` when the package is built. Without a compiler, none."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARIES = {
    "hetsched/opencl/layer.so": "native/layer.c",
    "hetsched/opencl/platform.so": "native/platform/*/*.c",
}
FLAGS = [
    "-std=gnu11",
    "-O2",
    "-DNDEBUG",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-fvisibility=hidden",
    "-shared",
    "-fPIC",
    "-pthread",
    "-Wl,-Bsymbolic",  # the loader exports the same names
    "-Wl,-z,nodelete",  # the platform's threads outlive a loader that unloads it
]


class NativeHook(BuildHookInterface):
    def initialize(self, version, build_data):
        compiler = shlex.split(os.environ.get("CC") or "cc")
        for library, pattern in LIBRARIES.items():
            sources = sorted(Path(self.root).glob(pattern))
            Path(self.root, library).unlink(missing_ok=True)  # so that no older one is used
            try:
                subprocess.run(
                    [*compiler, *FLAGS, "-o", Path(self.root, library), *sources, "-ldl"],
                    check=True,
                )
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"hetsched: {library} is left out: {error}", file=sys.stderr)
                continue
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["artifacts"].append(f"/{library}")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
