"""Compiles the OpenCL layer when the package is built. Without a compiler it is left out."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LAYER = "hetsched/runtime/commands/layer"


class LayerHook(BuildHookInterface):
    def initialize(self, version, build_data):
        source, library = (Path(self.root, LAYER + suffix) for suffix in (".c", ".so"))
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run(
                [*compiler, "-O2", "-shared", "-fPIC", "-o", library, source], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"hetsched: the OpenCL layer is left out: {error}", file=sys.stderr)
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(f"/{LAYER}.so")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
