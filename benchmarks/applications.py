"""Each application alone, against plain PyOpenCL on its better device."""

import sys
import warnings
from functools import partial

from common import BED, CLOSE_REPEATS, interleaved, report, scratch_home, timed

import hetsched
from hetsched.opencl import cores
from hetsched.suite.cases import NAMES, make_cases


def plain_seconds(case, plain, device):
    with cores.pinned(device.cores):
        return timed(partial(case.run, plain))


with scratch_home() as home, hetsched.Runtime(BED, home=home) as rt:
    from plain import Plain

    warnings.filterwarnings("ignore", "Non-empty compiler output")
    plains = {
        d: Plain(rt.submit(lambda queue: queue.context, device=d).result()) for d in rt.devices
    }
    for case in make_cases(sys.argv[1:] or NAMES):
        for device, plain in plains.items():
            with rt.pinned(device):
                assert case.matches(case.run(plain)) and case.matches(case.run(rt))
        forms = {
            device: partial(plain_seconds, case, plain, device) for device, plain in plains.items()
        }
        forms["hetsched"] = partial(timed, partial(case.run, rt))
        times = interleaved(forms, CLOSE_REPEATS)
        own, best = times.pop("hetsched"), min(times, key=times.get)
        report(
            f"{case.name} / plain PyOpenCL on {best.id} ({times[best] * 1e3:.0f} ms)",
            own / times[best],
            1.1,
        )
