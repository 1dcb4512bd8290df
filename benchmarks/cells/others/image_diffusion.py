"""Edge-preserving smoothing of a picture, with Sobel gradients of a blurred copy."""

import numpy as np
from scipy.ndimage import gaussian_filter, sobel, uniform_filter

picture = np.random.default_rng(2).random((384, 384))
contrast, log = 0.4, []

# %% stencil strict rtol=1e-9
for k in range(180):
    blurred = gaussian_filter(picture, sigma=1.0, mode="nearest")
    edges = sobel(blurred, axis=0) ** 2 + sobel(blurred, axis=1) ** 2
    picture += 0.5 * (uniform_filter(picture, size=3) - picture) / (1 + edges / contrast**2)
    log.append((k, edges.mean()))
    if k % 60 == 0:
        print("pass %3d: mean edge %.4f" % log[-1])
