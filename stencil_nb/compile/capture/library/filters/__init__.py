"""SciPy's filters and NumPy's convolutions, written out as stencils.

    ndimage.correlate1d(u, [1, -2, 1], mode="wrap")      ->      u[i] * -2 + (u[(i - 1) % n] + u[(i + 1) % n])

The terms are added in SciPy's order and in its accumulator's type, so the result is SciPy's to the last bit.
SciPy is never imported here: a function can only be met once the user has imported it.

    ndimage.py          handlers for `scipy.ndimage`, as sequences of passes
    one_pass.py         the arithmetic of one pass
    convolutions.py     handlers for `scipy.signal` and for `np.convolve`
    by_call.py          calls to SciPy, for large kernels and for filters that sort
    weights.py          a kernel, which the host may know or only compiled code
    neighbours.py       reading past the edges of an array, in each boundary mode
"""
