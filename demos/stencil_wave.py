"""A seismic shot over a faster layer, with damping and receivers. It needs Matplotlib."""

import matplotlib.pyplot as plt
import numpy as np

import hetsched

WAVE = """
u[t+1,i,j] = keep[i] * keep[j] * (2 * u[t,i,j] - keep[i] * keep[j] * u[t-1,i,j]
    + c[i] * (u[t,i-1,j] + u[t,i+1,j] + u[t,i,j-1] + u[t,i,j+1] - 4 * u[t,i,j]))
u[t+1,depth,offset] += src[t]
gather[t,j] = u[t+1,45,j]
"""
n, steps = 400, 700
cells, phase = np.arange(n), ((np.arange(steps) - 50) / 12) ** 2
u, gather = np.zeros((2, n, n)), np.zeros((steps, n))
keep = 1 - 0.06 * (np.maximum(abs(cells - n / 2) - 160, 0) / 40) ** 2
c, ricker = np.where(cells < 150, 0.15, 0.4), (1 - 2 * phase) * np.exp(-phase)

with hetsched.Runtime() as rt:
    wave = rt.stencil(WAVE)
    wave(u, keep=keep, c=c, src=ricker, gather=gather, depth=60, offset=200, steps=steps).result()
assert np.allclose(gather[:, 150], gather[:, 250], atol=1e-6) and gather.any()

figure, panels = plt.subplots(1, 2, figsize=(9, 4.5), layout="constrained")
for panel, values, title in zip(
    panels, (u[-1], gather), ("The last step", "Receivers, step by step"), strict=True
):
    limit = 0.3 * abs(values).max()
    panel.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    panel.set_title(title)
figure.savefig("wave.png")
print("Wrote wave.png.")
