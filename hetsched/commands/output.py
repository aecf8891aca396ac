"""A job's output goes to its log through a pipe. Given the file itself, a job that opened
/dev/stderr would empty it.
"""

import contextlib
import errno
import os
import shutil
import threading
import time
from pathlib import Path

_CHUNK = 1 << 16
_RETRY_SECONDS = 1.0
_ROOM_BYTES = 1 << 20
"""After a full disk, writing goes on once so much is free. The queue's file needs some too."""


class Output:
    """While the disk is full the job waits, and nothing is lost."""

    def __init__(self, log: Path) -> None:
        self._path, self._log = log, log.open("wb", buffering=0)
        self._pipe, self.inlet = os.pipe()
        self.is_stalled = False
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        """Once the job has `inlet`, or has failed to start."""
        os.close(self.inlet)
        self._thread.start()

    def finish(self, seconds: float) -> bool:
        """Whether all has been written within that time."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _copy(self) -> None:
        with self._log, os.fdopen(self._pipe, "rb", 0) as pipe:
            while data := pipe.read(_CHUNK):
                while data:
                    try:
                        data, self.is_stalled = data[self._log.write(data) :], False
                    except OSError as error:
                        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                            break  # such as the owner's own limit on the size of files
                        self._wait_for_room()

    def _wait_for_room(self) -> None:
        self.is_stalled = True
        time.sleep(_RETRY_SECONDS)
        with contextlib.suppress(OSError):
            while shutil.disk_usage(self._path.parent).free < _ROOM_BYTES:
                time.sleep(_RETRY_SECONDS)
