"""Call one compiled function from several threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import stencil_nb


def diffuse(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u.max()


compiled = stencil_nb.stencil(threads=2, strict=True)(diffuse)


def check(seed, length=300_000):
    u = np.random.default_rng(seed).random(length)
    want = u.copy()
    assert compiled(u, 9) == diffuse(want, 9)
    assert np.array_equal(u, want)
    return compiled.report.threads


def together(function, arguments):
    """Each on its own thread, with Python switching between them as often as it can."""
    gate, interval = threading.Barrier(len(arguments)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(arguments)) as pool:
            return list(pool.map(lambda argument: (gate.wait(), function(argument))[1], arguments))
    finally:
        sys.setswitchinterval(interval)
