"""A function that a loop defines is inlined, and is there afterwards as Python would have left it."""

import numpy as np
import pytest

CELLS = {
    "a def": """
        for n in range(9):
            def slope(f):
                "Forward."
                return f[1:] - f[:-1]
            u[1:] += slope(u) * n
        seen = slope(u), slope.__qualname__, slope.__doc__, slope.__module__, slope.__defaults__
        """,
    "defaults": """
        for n in range(9):
            scaled = same = lambda f, k=n, *, by=u[::-1]: f * k + by + n
            u = scaled(u) % 7
        n = 100
        seen = scaled(u), scaled.__defaults__, scaled.__kwdefaults__, scaled is same
        """,
    "under a branch": """
        for n in range(9):
            u += 1
            if n % 5 == 0:
                def since(k=n): return n - k
        seen = since()
        """,
    "in a function": """
        def relax(u):
            for n in range(9):
                def slope(f): return (f[1:] - f[:-1]) * n
                u[1:] += slope(u)
            print("done")
        relax(u)
        """,
}


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_it_is_one_loop(matches_numpy, cell):
    assert not matches_numpy(cell, u=np.arange(8.0) ** 2).split_loops


@pytest.mark.parametrize(
    "cell",
    [
        "for n in range(3):\n    def g(f: int): return 2 * f\n    u = g(u)\nseen = [*g.__annotations__]",
        "def last(u):\n    for n in range(3):\n        def of(f): return f * n\n        u += of(u)\n"
        "    return of\nseen = last(u)(2)",
        "for n in range(3):\n    u += 1\n    if n: u += old()\n    def old(k=n): return k",
    ],
)
def test_one_that_python_has_to_make(matches_numpy, cell):
    matches_numpy(cell, u=np.arange(8.0), strict=False)
