"""What checking a tuned form costs a stream of launches at one shape."""

from pathlib import Path
from unittest import mock

import numpy as np
from common import BED, CLOSE_REPEATS, interleaved, report, scratch_home, timed

import hetsched
from hetsched.runtime.form_checks import FormChecks

SOURCE, LAUNCHES = Path(__file__).parents[1] / "demos/matmul.cl", 1000
PASSED = mock.Mock(verdict=True)

with scratch_home() as home, hetsched.Runtime(BED.partition(",")[0], home=home) as rt:
    (kernel,) = rt.program(SOURCE)._kernels.values()

    def call(n):
        return (
            (n, n),
            None,
            *(rt.array(a) for a in np.random.default_rng(0).random((3, n, n), "f4")),
            n,
        )

    def stream(args, count=LAUNCHES):
        def run():
            jobs = [kernel(*args) for _ in range(count)]
            rt.wait()
            assert ", as " in jobs[-1].reason

        return timed(run)

    def unchecked(args):
        with mock.patch.object(FormChecks, "of", lambda *_: PASSED):
            return stream(args)

    kernel.tune(*(args := call(256)), budget_seconds=8)
    times = interleaved(
        {"with": lambda: stream(args), "without": lambda: unchecked(args)}, CLOSE_REPEATS
    )
    report(
        f"{LAUNCHES} launches of {1e3 * times['without'] / LAUNCHES:.2f} ms, checks over none",
        times["with"] / times["without"],
        1.02,
    )
    report("the first launch at a new shape, with its check", stream(call(512), 1), unit=" s")
    report("the same at a further shape", stream(call(128), 1), unit=" s")
