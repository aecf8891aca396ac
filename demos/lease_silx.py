"""silx inside a lease. Its objects take a context, so make one for each."""

import numpy as np

import hetsched

rt = hetsched.Runtime()  # before silx, which opens OpenCL as it is imported

from silx.opencl.medfilt import MedianFilter2D  # noqa: E402


@hetsched.per_context
def median_filter(context, shape):
    return MedianFilter2D(shape, (3, 3), ctx=context)


image = np.random.default_rng(0).random((256, 256), np.float32)
for device in rt.devices * 2:  # leave out device= to let hetsched choose
    with hetsched.lease("silx median", size=image.size, device=device) as queue:
        result = median_filter(queue, image.shape)(image)
    assert result[1, 1] == np.median(image[:3, :3])
    print(f"Filtered on {device.id}.")
