"""gputools inside a lease. It keeps one global device, which must be pointed at the lease's."""

import numpy as np

import hetsched

rt = hetsched.Runtime()  # before gputools, which opens OpenCL as it is imported

import gputools  # noqa: E402
from gputools.config import config  # noqa: E402


def use(queue):
    """gputools' arrays and programs must not outlive the block, and only one thread may use it."""
    device = config.get_device()
    device.context, device.queue, device.device = queue.context, queue, queue.device


image = np.random.default_rng(0).random((256, 256), np.float32)
for device in rt.devices:  # leave out device= to let hetsched choose
    with hetsched.lease("gputools max_filter", size=image.size, device=device) as queue:
        use(queue)
        result = gputools.max_filter(image, 3)
    assert result[1, 1] == image[:3, :3].max()
    print(f"Filtered on {device.id}.")
