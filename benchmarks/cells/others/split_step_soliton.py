"""A pulse in a fibre by split steps, with its spectrum kept now and then."""

import numpy as np
from scipy import fft

points, dz = 2048, 1e-3
t = np.linspace(-20, 20, points, endpoint=False)
omega = 2 * np.pi * fft.fftfreq(points, t[1] - t[0])
half = np.exp(-0.25j * omega**2 * dz)
field, spectra = 1.2 / np.cosh(t) + 0j, {}

# %% stencil strict rtol=1e-7
for i in range(9000):
    field = fft.ifft(half * fft.fft(field))
    field *= np.exp(1j * dz * np.abs(field) ** 2)
    field = fft.ifft(half * fft.fft(field))
    if i % 500 == 0:
        spectra[i] = np.abs(fft.fft(field)) ** 2
