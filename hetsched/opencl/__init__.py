"""The only code that talks to OpenCL drivers, and to the vendors' own."""

import os
import tempfile
from pathlib import Path

import platformdirs


def _pyopencl_can_cache() -> bool:
    folder = Path(platformdirs.user_cache_dir("pytools"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


# Importing PyOpenCL fails outright where it cannot make its cache, as in a read-only home,
# and PoCL offers no device without a cache of its own.
if not _pyopencl_can_cache():
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    if "POCL_CACHE_DIR" not in os.environ:
        import atexit
        import shutil

        os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="hetsched-pocl-")
        atexit.register(shutil.rmtree, os.environ["POCL_CACHE_DIR"], ignore_errors=True)
