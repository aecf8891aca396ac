"""Gray-Scott reaction and diffusion: two fields that are updated together. It needs Matplotlib."""

import matplotlib.pyplot as plt
import numpy as np

import hetsched

GRAY_SCOTT = """
u[t+1,i,j] = u[t,i,j] - u[t,i,j] * v[t,i,j]**2 + feed * (1 - u[t,i,j])
    + 0.16 * (u[t,i-1,j] + u[t,i+1,j] + u[t,i,j-1] + u[t,i,j+1] - 4 * u[t,i,j])
v[t+1,i,j] = v[t,i,j] + u[t,i,j] * v[t,i,j]**2 - (feed + kill) * v[t,i,j]
    + 0.08 * (v[t,i-1,j] + v[t,i+1,j] + v[t,i,j-1] + v[t,i,j+1] - 4 * v[t,i,j])
"""
seeds = np.kron(np.random.default_rng(0).random((32, 32)) < 0.03, np.ones((8, 8)))
u, v = 1 - seeds / 2, seeds / 4 + 1e-9

with hetsched.Runtime() as rt:
    rt.stencil(GRAY_SCOTT, "periodic")(u=u, v=v, feed=0.035, kill=0.06, steps=5000).result()
assert 0.05 < v.std() < 0.2

plt.imsave("gray_scott.png", v)
print("Wrote gray_scott.png.")
