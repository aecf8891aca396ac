"""One device's analytic model, with the correction that the history has taught it.

Training runs in a child process: importing scikit-learn would hold the interpreter's lock
for about a second, and launches with it.
"""

import contextlib
import math
import os
import threading
from pathlib import Path
from time import monotonic

import msgspec

from hetsched.child import Child, ChildEnded
from hetsched.core.values import Device
from hetsched.history.recorder import FLUSH_SECONDS, Recorder
from hetsched.home import write_atomically
from hetsched.predict import correction
from hetsched.predict.catalogue import stamp
from hetsched.predict.correction import Correction, Example, Sketch
from hetsched.predict.priors import Prior
from hetsched.predict.profiles import Profile
from hetsched.profiling.profiles import profile_path

WORTH_WAITING_AFTER = 5.0
"""A runtime that was open for fewer seconds does not make `close` wait for training."""
_RETRAIN_GROWTH = 1.25
CLOSING_SECONDS = 4.0
"""What `close` waits for it at most, for all devices together. An idle core needs half of that."""
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_LOWEST_PRIORITY = 19


class Learner:
    def __init__(self, device: Device, profile: Profile, folder: Path, recorder: Recorder) -> None:
        self.key, self.profile = device.key, profile
        self._recorder = recorder
        self._path = profile_path(folder, device).with_suffix(f".{stamp(profile)}.json")
        self._correction: Correction | None = None
        self._usual_error = correction.usual_error([], profile)
        self._born = monotonic()
        self._refreshed = -math.inf
        self._child = Child()
        self._thread: threading.Thread | None = None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._correction = msgspec.json.decode(self._path.read_bytes(), type=Correction)

    def prior(self, sketch: Sketch) -> Prior:
        estimate = correction.estimate(sketch, self.profile)
        if self._correction is None:
            error, sigma = self._usual_error
        else:
            error, sigma = self._correction(estimate.features)
        basis = "the analytic model" + (", corrected by other kernels" if error else "")
        return Prior(
            estimate.seconds * math.exp(error), correction.with_doubts(sigma, sketch.doubts), basis
        )

    def refresh(self, urgent: bool = False) -> None:
        """Look at the history again, and start training if it has grown enough."""
        if not urgent and monotonic() - self._refreshed < FLUSH_SECONDS:
            return
        self._refreshed = monotonic()
        examples = [
            Example(s.work.kernel, correction.estimate(s.sketch, self.profile), seconds)
            for s, seconds in self._recorder.measured_sketches(self.key, correction.MAX_EXAMPLES)
        ]
        self._usual_error = correction.usual_error(examples, self.profile)
        kernels = {example.kernel for example in examples}
        known = set(self._correction.kernels if self._correction else ())
        grown = len(kernels | known) >= max(_RETRAIN_GROWTH * len(known), correction.MIN_KERNELS)
        if grown and not (self._thread and self._thread.is_alive()):
            self._child = Child(
                os.environ | _ONE_THREAD, niceness=0 if urgent else _LOWEST_PRIORITY
            )
            self._thread = threading.Thread(
                target=self._train,
                args=(self._child, examples),
                name="hetsched-training",
                daemon=True,
            )
            self._thread.start()

    @property
    def is_worth_waiting_for(self) -> bool:
        return self._refreshed > 0 and monotonic() - self._born > WORTH_WAITING_AFTER

    def hurry(self) -> None:
        """Train on all that there is now. At the lowest priority, a busy machine would never."""
        self.stop(monotonic())
        self.refresh(urgent=True)

    def stop(self, deadline: float) -> None:
        """Training that has not ended by then is left to the next process."""
        while self._thread is not None and self._thread.is_alive():
            self._thread.join(max(deadline - monotonic(), 0.01))
            self._child.kill()

    def _train(self, child: Child, examples: list[Example]) -> None:
        with contextlib.suppress(OSError, ChildEnded), child:
            self._correction = child.call(correction.train, examples)
            write_atomically(self._path, msgspec.json.encode(self._correction))
