"""The Game of Life on a torus of bytes. It needs Matplotlib."""

import matplotlib.pyplot as plt
import numpy as np

import hetsched

LIFE = """
near[i,j] = alive[i-1,j-1] + alive[i-1,j] + alive[i-1,j+1] + alive[i,j-1]
    + alive[i,j+1] + alive[i+1,j-1] + alive[i+1,j] + alive[i+1,j+1]
alive[i,j] = near[i,j] == 3 or (alive[i,j] and near[i,j] == 2)
"""
alive = np.zeros((512, 512), np.uint8)
alive[255:258, 255:258] = [[0, 1, 1], [1, 1, 0], [0, 1, 0]]

with hetsched.Runtime() as rt:
    rt.stencil(LIFE, "periodic")(alive, steps=1103).result()
assert alive.sum() == 116  # the R-pentomino settles with so many cells

plt.imsave("life.png", alive, cmap="binary")
print("Wrote life.png.")
