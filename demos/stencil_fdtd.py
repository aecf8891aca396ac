"""FDTD: a plane wave from a driven row meets a glass cylinder. It needs Matplotlib."""

import matplotlib.pyplot as plt
import numpy as np

import hetsched

FDTD = """
hx[i,j] -= 0.5 * (ez[i,j+1] - ez[i,j])
hy[i,j] += 0.5 * (ez[i+1,j] - ez[i,j])
ez[i,j] += where((i - 130)**2 + (j - 150)**2 < 50**2, 0.25, 0.5)
    * (hy[i,j] - hy[i-1,j] - hx[i,j] + hx[i,j-1])
ez[1,j] = src[t]
focus[t] = ez[190,150]
"""
steps = 620
ez, hx, hy = np.zeros((3, 300, 300), np.float32)
src, focus = np.sin(np.arange(steps, dtype=np.float32) / 7), np.zeros(steps, np.float32)

with hetsched.Runtime() as rt:
    fdtd = rt.stencil(FDTD, boundary=("fixed", "periodic"))
    fdtd(ez=ez, hx=hx, hy=hy, src=src, focus=focus, steps=steps).result()
assert abs(focus).max() > 2  # the cylinder is a lens

figure, (field, probe) = plt.subplots(1, 2, figsize=(9, 4.5), layout="constrained")
field.imshow(ez, cmap="RdBu", vmin=-3, vmax=3)
field.set_title("The electric field")
probe.plot(focus)
probe.set(title="At the focus", xlabel="step")
figure.savefig("fdtd.png")
print("Wrote fdtd.png.")
