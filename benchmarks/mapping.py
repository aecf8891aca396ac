"""24 images through gputools with `rt.map(processes=True)` on the bed, against the bound."""

from collections import Counter

import numpy as np
from common import BED, interleaved, report, scratch_home, timed
from scipy import signal

import hetsched

IMAGES = list(np.random.default_rng(0).random((24, 1024, 1024), np.float32))
WEIGHTS = np.full((15, 15), 1 / 225, np.float32)


def filtered(queue, image):
    import gputools

    return gputools.convolve(image, WEIGHTS), gputools.get_device().device.platform.name


with scratch_home() as home, hetsched.Runtime(BED, home=home) as rt:

    def mapped(device, images=IMAGES):
        return rt.map(filtered, images, processes=True, device=device)

    for device in rt.devices:
        mapped(device, IMAGES[:3])
    results = mapped(None)
    for image, (ours, _) in zip(IMAGES, results, strict=True):
        assert np.allclose(ours, signal.fftconvolve(image, WEIGHTS, "same"), atol=1e-4)
    print("Right, and run by:", dict(Counter(platform for _, platform in results)))
    runs = {d: lambda d=d: 4 * timed(lambda: mapped(d, IMAGES[:6])) for d in rt.devices}
    times = interleaved(runs | {None: lambda: timed(lambda: mapped(None))})
    bound = 1 / sum(1 / times[device] for device in rt.devices)
    report(f"over the bound of {bound:.2f} s", times[None] / bound, 1.25)
    report("over the better device", times[None] / min(times[d] for d in rt.devices))
