"""Each operator against its definition element by element, and compiled against NumPy."""

import re
import statistics

import numpy as np
import pytest
from support.oracle import ROOT

import stencil_nb
from stencil_nb import fd
from stencil_nb.runtime.rewrite import functions

SHAPE = (5, 6, 7)
AXES = ["x", "y", "z", "xy", "xz", "yz"]
NAMES = [
    *("inn", "d", "d2", "av", "harm", "maxloc", "minloc"),
    *(f"inn_{axes}" for axes in AXES),
    *(f"{kind}_{axis}{rest}" for kind in ("d", "d2") for axis in "xyz" for rest in "ai"),
    *(f"{kind}_{axes}{rest}" for kind in ("av", "harm") for axes in AXES for rest in "ai"),
]
WEIGHTS = {"inn": (0, 1, 0), "d": (-1, 1), "d2": (1, -2, 1), "av": (0.5, 0.5), "harm": (0.5, 0.5)}


def random(shape, seed=0):
    return 0.5 + np.random.default_rng(seed).random(shape)


def least_rank(name):
    return max(("xyz".find(letter) + 1 for letter in name.partition("_")[2]), default=1)


def by_definition(name, A):
    """What the name says, from a window of elements for each element of the result."""
    kind, _, suffix = name.partition("_")
    acts = [not suffix or letter in suffix for letter in "xyz"[: A.ndim]]
    rest = (0, 1, 0) if suffix.endswith("i") else (1,)
    weights = [WEIGHTS.get(kind, (1, 1, 1)) if on else rest for on in acts]
    result = np.empty([n - len(w) + 1 for n, w in zip(A.shape, weights, strict=True)])
    for index in np.ndindex(result.shape):
        window = {step: A[tuple(np.add(index, step))] for step in np.ndindex(*map(len, weights))}
        weight = {step: np.prod([w[k] for w, k in zip(weights, step, strict=True)]) for step in window}
        if kind in ("maxloc", "minloc"):
            star = [value for step, value in window.items() if sum(k != 1 for k in step) <= 1]
            result[index] = max(star) if kind == "maxloc" else min(star)
        elif kind == "harm":
            result[index] = statistics.harmonic_mean([window[step] for step in window if weight[step]])
        else:
            result[index] = sum(weight[step] * window[step] for step in window)
    return result


@pytest.mark.parametrize(("name", "rank"), [(n, r) for n in NAMES for r in range(least_rank(n), 4)])
def test_operator_is_what_its_name_says(name, rank):
    A = random(SHAPE[:rank])
    got = getattr(fd, name)(A)
    np.testing.assert_allclose(got, by_definition(name, A), rtol=0, atol=1e-13, strict=True)
    assert np.shares_memory(got, A) == name.startswith("inn")
    assert np.array_equal(A, random(A.shape))
    assert getattr(fd, name)(A.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize("name", NAMES)
def test_too_few_axes_are_an_error(name):
    rank = least_rank(name) - 1
    with pytest.raises(ValueError, match=rf"a {rank}-D array, of shape .*, has no axis \d \([xyz]\)"):
        getattr(fd, name)(np.ones(SHAPE[:rank]))


def test_every_name_is_written_out_listed_and_documented():
    page = (ROOT / "docs/fd.md").read_text(encoding="utf-8")
    assert set(NAMES) <= set(fd.__all__)
    for name in fd.__all__:
        assert getattr(fd, name).__name__ == name
        assert getattr(fd, name).__doc__
        assert re.search(rf"`{name}\b", page), name


def test_general_forms_take_any_axes():
    A = random((3, 4, 5, 6))
    assert np.array_equal(fd.difference(A, -1), np.diff(A))
    assert np.array_equal(fd.second_difference(A, 3, trim=True), np.diff(A, 2)[1:-1, 1:-1, 1:-1])
    assert np.array_equal(fd.inner(A, 3, -4), A[1:-1, :, :, 1:-1])


def test_means_of_booleans_and_small_integers_are_floats():
    assert fd.av(np.array([True, True, False])).tolist() == [1.0, 0.5]
    assert fd.av(np.array([250, 252], np.uint8)).tolist() == [251.0]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_laplacian_is_exact_for_cubics(rank):
    grid = fd.Grid(SHAPE[:rank], (1.0, 2.0, 0.5)[:rank])
    A = grid.field("vertex", lambda *x: sum((k + 1) * c**3 for k, c in enumerate(x)))
    exact = grid.field("vertex", lambda *x: sum((k + 1) * 6 * c for k, c in enumerate(x)))
    np.testing.assert_allclose(fd.laplacian(A, grid.spacing), fd.inn(exact), rtol=1e-11)


@pytest.mark.parametrize(("rank", "axis"), [(r, axis) for r in (1, 2, 3) for axis in range(r)])
def test_boundaries_set_the_ends_of_each_line(rank, axis):
    cases = [
        (lambda A: fd.dirichlet(A, 2, 3, axis=axis), lambda a: [2, *a[1:-1], 3]),
        (lambda A: fd.dirichlet(A, None, 3, axis=axis - rank), lambda a: [*a[:-1], 3]),
        (lambda A: fd.dirichlet(A, 2, 3, axis=axis, ghost=True), lambda a: [4 - a[1], *a[1:-1], 6 - a[-2]]),
        (lambda A: fd.neumann(A, axis=axis), lambda a: [a[1], *a[1:-1], a[-2]]),
        (lambda A: fd.neumann(A, 2, None, axis=axis), lambda a: [a[1] - 2, *a[1:]]),
        (lambda A: fd.neumann(A, 2, 4, axis=axis, spacing=0.5), lambda a: [a[1] - 1, *a[1:-1], a[-2] + 2]),
        (lambda A: fd.periodic(A, axis=axis), lambda a: [a[-2], *a[1:-1], a[1]]),
        (lambda A: fd.periodic(A, axis=axis, faces=True), lambda a: [a[-3], *a[1:-2], a[1], a[2]]),
    ]
    for apply, line in cases:
        A = random(SHAPE[:rank])
        want = np.apply_along_axis(line, axis, A)
        apply(A)
        assert np.array_equal(A, want)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_boundaries_on_all_axes_fill_the_corners_as_padding_does(rank):
    core = random(SHAPE[:rank])
    for apply, mode in ((fd.periodic, "wrap"), (fd.neumann, "edge")):
        A = np.pad(core, 1)
        apply(A)
        assert np.array_equal(A, np.pad(core, 1, mode))


@pytest.mark.parametrize("at", ["centre", "x"])
def test_periodic_ghosts_are_where_the_grid_puts_them(at):
    want = fd.Grid((7,)).field(at, lambda x: np.sin(2 * np.pi * x + 1), ghosts=1)
    A = np.pad(want[1:-1], 1)
    fd.periodic(A, faces=at == "x")
    np.testing.assert_allclose(A, want, atol=1e-14)


def test_grid_places_fields():
    grid = fd.Grid((2, 4), lengths=(1, 4), origin=(0, -2), dtype=np.float32)
    assert grid.spacing == (0.5, 1.0)
    assert [c.tolist() for c in grid.coordinates("x")] == [[[0], [0.5], [1]], [[-1.5, -0.5, 0.5, 1.5]]]
    assert grid.coordinates(ghosts=1)[0].ravel().tolist() == [-0.25, 0.25, 0.75, 1.25]
    assert [grid.shape(at) for at in ("centre", "x", "y", "xy", "vertex")] == [
        (2, 4),
        (3, 4),
        (2, 5),
        (3, 5),
        (3, 5),
    ]
    field = grid.field("y", lambda x, y: y)
    assert (field.dtype, field.flags.c_contiguous, field.tolist()) == (
        np.float32,
        True,
        [[-2, -1, 0, 1, 2]] * 2,
    )
    assert not np.shares_memory(grid.field("y", field), field)
    assert repr(eval(repr(grid), vars(fd))) == repr(grid)


@pytest.mark.parametrize("at", AXES)
def test_means_move_fields_between_the_grids_places(at):
    grid = fd.Grid((3, 4, 5), (1, 2, 3), -1)
    fields = [grid.field(place, lambda x, y, z: x + 2 * y + 4 * z) for place in (at, "centre")]
    np.testing.assert_allclose(getattr(fd, f"av_{at}a")(fields[0]), fields[1], atol=1e-14, strict=True)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("fd.av([1, 2])", TypeError, "expected an array, not list"),
        ("fd.av_xa(2.0)", TypeError, "expected an array, not float"),
        ("fd.difference(A, 0, -2)", ValueError, "an axis is repeated"),
        ("fd.difference(A, 'x')", ValueError, "an axis is an integer, not 'x'"),
        ("fd.laplacian(A, 0.1)", ValueError, "a spacing for each axis"),
        ("fd.laplacian(A, A.astype('f4').max())", ValueError, "a spacing for each axis"),
        ("fd.laplacian(A, (1, 1, 1))", ValueError, "a spacing for each axis"),
        ("fd.neumann(A, axis=2)", ValueError, "has no axis 2"),
        ("fd.periodic(A, faces=True)", ValueError, "needs 4 layers along axis 1"),
        ("fd.Grid(8)", ValueError, "cells must be"),
        ("fd.Grid((8, 0))", ValueError, "cells must be"),
        ("fd.Grid((8, 2.5))", ValueError, "cells must be"),
        ("fd.Grid((8, 8), (1, 2, 3))", ValueError, "lengths must be one finite number, or 2"),
        ("fd.Grid((8, 8), -1)", ValueError, "lengths must be positive"),
        ("fd.Grid((8, 8), dtype=int)", ValueError, "dtype must be"),
        ("fd.Grid((8, 8)).field('z')", ValueError, "lies at one of"),
        ("fd.Grid((8, 8)).field(ghosts=-1)", ValueError, "ghosts must be"),
        ("fd.Grid((8, 8)).field('x', A)", ValueError, r"\(5, 3\) do not fit a field at 'x': \(9, 8\)"),
        ("fd.Grid((8, 8)).field('x', 1j)", TypeError, "cannot hold"),
    ],
)
def test_bad_input_is_named(code, error, message):
    A = random((5, 3))
    with pytest.raises(error, match=message):
        eval(code, {"fd": fd, "A": A})
    assert np.array_equal(A, random(A.shape))


SETUP = "from stencil_nb import fd"
BOUNDARIES = [
    "fd.dirichlet(A, 0, 1.5)",
    "fd.dirichlet(A, None, A.max(), axis=-1, ghost=True)",
    "fd.neumann(A, B[0], 0.5 * n, axis=0, spacing=0.1)",
    "fd.neumann(A)",
    "fd.periodic(A)",
    "fd.periodic(A, axis=0, faces=True)",
]


def everything(rank):
    lines = [f"of_{name} = fd.{name}(A)" for name in NAMES if least_rank(name) <= rank]
    lines += ["share = fd.av(A > 1)", f"fd.inn(A)[...] += fd.laplacian(A, {(3.0, 4.0, 5.0)[:rank]})"]
    # Each boundary is added to B, or the next would hide it.
    return lines + [f"{line}; B += A" for line in BOUNDARIES]


def compare_loop(matches_numpy, lines, rank):
    cell = "for n in range(2):\n" + "".join(f"    {line}\n" for line in [*lines, "A *= B"])
    matches_numpy(cell, SETUP, A=random(SHAPE[:rank]), B=random(SHAPE[:rank], 1))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("target", ["numba"])
def test_everything_is_captured(on_reference, matches_numpy, rank):
    compare_loop(matches_numpy, everything(rank), rank)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_everything_compiles(matches_numpy, rank):
    compare_loop(matches_numpy, everything(rank), rank)


def test_a_decorated_step_of_operators_is_one_kernel(target):
    def diffuse(T, k):
        for _ in range(3):
            qx, qy = -fd.harm_xi(k) * fd.d_xi(T), -fd.av_yi(k) * fd.d_yi(T)
            fd.inn(T)[...] -= 0.1 * (fd.d_xa(qx) + fd.d_ya(qy))

    want, got, k = random((20, 21)), random((20, 21)), random((20, 21), 1)
    diffuse(want, k)
    compiled = stencil_nb.stencil(target=target, strict=True)(diffuse)
    compiled(got, k)
    np.testing.assert_array_equal(got, want)
    # A GPU's blocks cannot wait for each other, so the update is split between two kernels.
    assert len(compiled.report.kernels) == {"numba": 1, "jax": 1, "cupy": 2}[target.partition(":")[0]]


def test_operators_run_as_they_are_while_numpy_runs(fresh_sites):
    cell = "for _ in range(2):\n    fd.neumann(A)\n    B = fd.laplacian(A, (1, 1)) + fd.av(fd.av(A))"
    stencil_nb.run(cell, {"fd": fd, "A": random((4, 4))}, "numpy")
    assert functions._rewritten.cache_info().misses == 0


@pytest.mark.parametrize(
    "call", ["dirichlet(A, {0}, {0}, axis=0, ghost=True)", "neumann(A, {0}, {0}, axis=0, spacing=2)"]
)
def test_a_list_is_a_layer(matches_numpy, call):
    given, want = random((4, 3)), random((4, 3))
    eval(f"fd.{call}".format([1.0, 2.0, 3.0]), {"fd": fd, "A": given})
    eval(f"fd.{call}".format("layer"), {"fd": fd, "A": want, "layer": np.arange(1.0, 4.0)})
    assert np.array_equal(given, want)
    matches_numpy(f"fd.{call}".format([1.0, 2.0, 3.0]), SETUP, A=given)


def test_a_wrong_rank_raises_the_same_error_when_compiled(matches_numpy):
    matches_numpy("for n in range(2):\n    B = fd.d_za(A)", SETUP, raises="ValueError", A=random((4, 4)))


@pytest.mark.parametrize("target", ["numba"])
@pytest.mark.parametrize(
    ("line", "raises"),
    [
        ("u += u.dtype.type(u.dtype.itemsize) if u.dtype.kind in 'fc' else 1", None),
        ("u += sum([isinstance(x, (tuple, str)) for x in (pair, u.shape, [1], 'a', None, u, n)])", None),
        ("for a, c in zip((u, v), pair, strict=True): a *= c", None),
        ("for a, c in zip((u, v, u), pair, strict=False): a *= c", None),
        ("for a, c in zip((u, v, u), pair, strict=True): a *= c", "ValueError"),
        ("for a, c in zip(u, v, strict=True): a += c", None),
        ("for a, c in zip(u, v[1:], strict=True): a += c", "ValueError"),
        ("u += sum([a * c for a, c in zip((u, v), pair, strict=True)])", None),
        ("u += sum([a * c for a, c in zip((u,), pair, strict=True)])", "ValueError"),
    ],
)
def test_the_python_that_libraries_are_written_in(on_reference, matches_numpy, line, raises):
    u, v = random((4, 5)), random((4, 5), 1)
    report = matches_numpy(f"for n in range(3):\n    {line}", raises=raises, u=u, v=v, pair=(2, 3))
    assert (report is not None and "loop" in report.source("ir")) == (raises is None)


def test_the_page_runs(on_reference):
    page, namespace = (ROOT / "docs/fd.md").read_text(encoding="utf-8"), {}
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for block in blocks:
        cell = block.removeprefix("%%stencil\n")
        report = stencil_nb.run(cell, namespace, "numpy" if cell == block else "numba", strict=cell != block)
        assert bool(report.kernels) == (cell != block)
    assert len(blocks) > 1
