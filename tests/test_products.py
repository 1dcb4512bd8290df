"""`@`, `np.dot`, `np.einsum` and their relatives."""

import random

import numpy as np
import pytest
from oracle import assert_matches, prepare

DTYPES = ["f8", "f8", "f8", "f4", "c16", "c8", "i8", "i1", "u1", "?"]
LENGTHS = [1, 2, 2, 3, 3, 4, 5]


def operand(rng, shape, dtype=None):
    """Source for an array in some layout. It holds whole numbers, so that sums are exact in any order."""
    dtype, order = dtype or rng.choice(DTYPES), rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2, -1]) for _ in shape]
    whole = [shape[axis] * abs(steps[axis]) for axis in order]
    key = "".join(f"::{step}, " for step in steps)
    return f"whole({whole}, {dtype!r}).transpose({np.argsort(order).tolist()})[{key}...]"


WHOLE = """
rng = np.random.default_rng(0)
def whole(shape, dtype="f8"):
    parts = rng.integers(-3, 4, (2, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if dtype[0] == "c" else parts[0]).astype(dtype)
"""


def agrees(cell, setup, target="numba", **options):
    return assert_matches(cell, lambda: prepare(WHOLE + setup), target=target, **options)


def random_einsum(rng, lengths=LENGTHS, counts=(1, 2, 2, 2, 3, 4), dtypes=DTYPES):
    sizes = {label: rng.choice(lengths) for label in "abcZ"}
    hidden = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 0, 1, 2]))]
    terms, setup = [], ""
    for number in range(rng.choice(counts)):
        labels = rng.choices("abcZ", k=rng.choice([0, 1, 2, 2, 3, 3]))
        own = {label: 1 if rng.random() < 0.1 else sizes[label] for label in labels}
        shape = [own[label] for label in labels]
        if hidden and rng.random() < 0.7:
            at = rng.randint(0, len(labels))
            shape[at:at] = [rng.choice([n, n, 1]) for n in hidden[rng.randint(0, len(hidden)) :]]
            labels.insert(at, "...")
        terms.append("".join(labels))
        setup += f"x{number} = {operand(rng, shape, rng.choice(dtypes))}\n"
    subscripts = ",".join(terms)
    if rng.random() < 0.7:
        used = sorted(set(subscripts) - set(".,"))
        output = rng.sample(used, rng.randint(0, len(used)))
        output.insert(rng.randint(0, len(output)), "..." * ("..." in subscripts))
        subscripts += "->" + "".join(output)
    options = rng.choice(["", "", "", ", optimize=True", ", optimize='optimal'", ", order='F'"])
    names = ", ".join(f"x{number}" for number in range(len(terms)))
    return f"w = np.einsum({subscripts!r}, {names}{options})", setup


def random_product(rng, lengths):
    shapes = [[rng.choice(lengths) for _ in range(rng.choice([1, 2, 2, 3, 4]))] for _ in range(2)]
    left, right = shapes
    cell = rng.choice(["a @ b", "np.matmul(a, b)", "np.dot(a, b)", "a.dot(b)", "np.inner(a, b)", "tensordot"])
    if cell == "tensordot":
        count = rng.randint(0, min(map(len, shapes)))
        axes = [rng.sample(range(len(shape)), count) for shape in shapes]
        for one, other in zip(*axes, strict=True):
            right[other] = left[one]
        cell = f"np.tensordot(a, b, {axes})"
    else:
        right[-1 if "inner" in cell else max(len(right) - 2, 0)] = left[-1]
    if "@" in cell or "matmul" in cell:
        for axis in range(-min(map(len, shapes)), -2):
            right[axis] = rng.choice([left[axis], left[axis], 1])
    return f"w = {cell}", f"a = {operand(rng, left)}\nb = {operand(rng, right)}"


@pytest.fixture(params=["written out", "reduced", "row by row"])
def each_form(request, monkeypatch, on_reference):
    if request.param != "written out":
        monkeypatch.setattr("stencil_nb.compile.capture.contractions._MOST_TERMS", 1)
    if request.param == "row by row":
        monkeypatch.setattr("stencil_nb.compile.capture.contractions._LONG_ROW", 1)


@pytest.fixture
def all_large(monkeypatch, on_reference):
    for name in ("_SMALL", "_REUSE_WRITTEN_OUT", "_REUSE_REDUCED"):
        monkeypatch.setattr(f"stencil_nb.compile.capture.contractions.{name}", 0)


def sweep(make, count):
    """The reports of random cells. A failure names its cell."""
    reports = []
    for seed in range(count):
        cell, setup = make(random.Random(seed))
        try:
            reports.append(agrees(cell, setup))
        except Exception as error:
            error.add_note(f"{setup}\n{cell}")
            raise
    return reports


def test_random_subscripts(each_form):
    sweep(random_einsum, 200)


def test_random_products(each_form):
    sweep(lambda rng: random_product(rng, [1, 2, 2, 3, 3]), 120)


def test_empty_axes(on_reference):
    sweep(lambda rng: random_einsum(rng, [0, 1, 2]), 80)
    sweep(lambda rng: random_product(rng, [0, 1, 2]), 80)


def test_random_subscripts_in_blas(all_large):
    reports = sweep(lambda rng: random_einsum(rng, counts=[2]), 300)
    assert sum(bool(report.blas_calls) for report in reports) > 200
