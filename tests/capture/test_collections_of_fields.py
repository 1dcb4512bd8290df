"""Lists, dicts and selections of fields, as loops over components and axes use them."""

import pytest

SETUP = """
import functools, operator
rng = np.random.default_rng(0)
f, g, u, v = rng.random((5, 7, 16)), rng.random((7, 16, 5)), rng.random((7, 16)), rng.random((7, 16))
w, kernel, east, wall = rng.random(5), rng.random((2, 3)), np.array([0, 1, 0, -1, 1]), u > 0.7
fields, named, pair = [u.copy(), v.copy()], {"a": u.copy(), "b": v.copy()}, (u.copy(), 1.0)
same, stencil = fields, {(0, 1): 0.25, (-1, 0): 0.5}
def part(a, axis, cut):
    key = [slice(None)] * a.ndim
    key[axis] = cut
    return a[tuple(key)]
"""
STEPS = {
    "offsets as keys": "u += sum(stencil[at] * np.roll(v, at, (0, 1)) for at in stencil)",
    "ndenumerate": "for (i, j), k in np.ndenumerate(kernel): u[1:, 2:] += k * v[i : i + 6, j : j + 14]",
    "a key built for an axis": "for k in range(2): part(u, k, slice(1, None))[...] += part(v, k, slice(-1))",
    "a dict that is filled": "new = dict(c=u)\n    for k in named: new[k] = named[k] * 2\n    u += new['b']",
    "items replaced by index": "for k in range(2): fields[k] = np.roll(fields[k], 1, k)",
    "items replaced in passing": "for k, a in named.items(): named[k] = a + np.roll(a, 1, 0)",
    "a new list in each step": "fields = [a + 0.5 * b for a, b in zip(fields, fields[::-1])]",
    "a new dict and tuple": "named = {k: a * pair[1] for k, a in named.items()}; pair = u + n, pair[1] / 2",
    "reduce": "u = functools.reduce(operator.add, (np.roll(v, k) for k in east), u)",
    "map and unpacking": "a, b = map(np.abs, fields); x, y = (2 * z for z in (a, b)); u += x * y",
    "reductions of lists": "u = np.sum([u, v], axis=0) - np.maximum.reduce([u, v]) * sum([0.5, 0.25])",
    "a stored list": "f[:2] = [f[1], f[0] * 2]",
    "a mask of components": "f[east > 0, 0] = f[east > 0, 1]; a = g[..., east < 0]",
    "selected rows": "u[wall] = g[wall].sum(axis=1) + f[:, wall].max(0); f[:, wall] = w[:, None]",
    "take, tile and dstack": "a = g.take([1, 0], axis=-1) + np.dstack([u, v]); f += np.tile(u, (5, 1, 1))",
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_it_is_one_loop(step, matches_numpy):
    assert not matches_numpy(f"for n in range(3):\n    {step}", SETUP).split_loops


@pytest.mark.parametrize(
    "step",
    [
        pytest.param("for k, a in enumerate(fields): fields[k - 1] = a + 1", id="a later item is replaced"),
        pytest.param("a = [u, v]; b = a; a[0] = v * 2; u += b[0]", id="a list has two names"),
        pytest.param("same[0] = u + n; fields = [a + 1 for a in fields]", id="a carried list is changed"),
        pytest.param("old = fields; fields = [a + 1 for a in fields]", id="a carried list is kept"),
        pytest.param(
            "for at, k in np.ndenumerate(kernel): kernel[1, 2] += k", id="an array changes in passing"
        ),
    ],
)
def test_what_python_has_to_see(step, matches_numpy):
    matches_numpy(f"for n in range(3):\n    {step}", SETUP, strict=False)


@pytest.mark.parametrize("first", [0, 2])
def test_a_carried_list_after_an_error(first, matches_numpy):
    cell = """
        for n in range(4):
            u[at[n]] += 1
            fields = [a + u for a in fields]
    """
    setup = f"{SETUP}at = np.arange(200) - {first} + 7"
    matches_numpy(cell, setup, raises="IndexError", strict=False)
