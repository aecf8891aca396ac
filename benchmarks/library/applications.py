"""Each application alone, against plain PyOpenCL on its better device."""

import sys
import warnings
from functools import partial

import hetsched
from benchmarks.common import (
    PAIR,
    interleaved,
    report,
    scratch_home,
    summarise,
    timed,
)
from hetsched.opencl import cores
from hetsched.suite.cases import NAMES, make_cases


def plain_seconds(case, plain, device):
    with cores.pinned(device.cores):
        return timed(partial(case.run, plain))


ratios = {}
with scratch_home() as home, hetsched.Runtime(PAIR, home=home) as rt:
    from benchmarks.library.plain import Plain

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
        times = interleaved(forms)
        own, best = times.pop("hetsched"), min(times, key=times.get)
        ratios[case.name] = {"Time over PyOpenCL": own / times[best]}
summarise(ratios)
report(
    "The best",
    min(own["Time over PyOpenCL"] for own in ratios.values()),
    column="Time over PyOpenCL",
)
