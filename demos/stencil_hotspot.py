"""HotSpot: the temperature of a chip with two busy units. It needs Matplotlib."""

import matplotlib.pyplot as plt
import numpy as np

import hetsched

HOTSPOT = """
heat[i,j] += power[i,j] + 0.001 * (ambient - heat[i,j])
    + 0.2 * (heat[i-1,j] + heat[i+1,j] + heat[i,j-1] + heat[i,j+1] - 4 * heat[i,j])
"""
heat, power = np.full((256, 256), 40, np.float32), np.zeros((256, 256), np.float32)
power[40:100, 30:130], power[150:220, 160:200] = 0.03, 0.06

with hetsched.Runtime() as rt:
    rt.stencil(HOTSPOT, "clamp")(heat, power, ambient=40, steps=8000).result()
assert np.isclose(0.001 * (heat - 40).sum(), power.sum(), rtol=0.01)  # what comes in goes out

plt.colorbar(plt.imshow(heat, cmap="inferno"), label="degrees Celsius")
plt.savefig("hotspot.png")
print("Wrote hotspot.png.")
