"""`@`, `np.dot`, `np.einsum` and their relatives."""

import platform
import random
import re

import numpy as np
import pytest
from support import reference_ranks
from support.oracle import assert_matches, prepare, run, usable

import stencil_nb
from stencil_nb.runtime.dispatch import builds

DTYPES = ["f8", "f8", "f8", "f4", "c16", "c8", "i8", "i1", "u1", "?"]
LENGTHS = [1, 2, 2, 3, 3, 4, 5]


def operand(rng, shape):
    """Source for an array in some layout. It holds whole numbers, so that sums are exact in any order."""
    dtype, order = rng.choice(DTYPES), rng.sample(range(len(shape)), len(shape))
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


def random_einsum(rng, lengths=LENGTHS, counts=(1, 2, 2, 2, 3, 4)):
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
        setup += f"x{number} = {operand(rng, shape)}\n"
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
        monkeypatch.setattr("stencil_nb.compile.capture.library.products.contractions._MOST_TERMS", 1)
    if request.param == "row by row":
        monkeypatch.setattr("stencil_nb.compile.capture.library.products.contractions._LONG_ROW", 1)


@pytest.fixture
def all_large(monkeypatch, on_reference):
    for name in ("_SMALL", "_REUSE_WRITTEN_OUT", "_REUSE_REDUCED"):
        monkeypatch.setattr(f"stencil_nb.compile.capture.library.products.contractions.{name}", 0)


def calls_blas(report):
    return bool(report and report.kernels) and "call np.matmul" in report.source("ir")


def sweep(make, count, target="numba"):
    """The reports of random cells. A failure names its cell."""
    reports = []
    for seed in range(count):
        cell, setup = make(random.Random(seed))
        try:
            reports.append(agrees(cell, setup, target))
        except Exception as error:
            error.add_note(f"{setup}\n{cell}")
            raise
    return reports


def test_random_subscripts(each_form):
    sweep(random_einsum, 100)


def test_random_products(each_form):
    sweep(lambda rng: random_product(rng, [1, 2, 2, 3, 3]), 60)


def test_empty_axes(on_reference):
    sweep(lambda rng: random_einsum(rng, [0, 1, 2]), 80)
    sweep(lambda rng: random_product(rng, [0, 1, 2]), 80)


def test_random_subscripts_in_blas(all_large):
    reports = sweep(lambda rng: random_einsum(rng, counts=[2]), 150)
    assert sum(calls_blas(report) or bool(report.blas_calls) for report in reports) > 100


def test_random_products_in_blas(all_large):
    def make(rng):
        cell, setup = random_product(rng, [1, 2, 3])
        return in_a_loop(cell), setup

    reports = sweep(make, 40)
    assert sum(map(calls_blas, reports)) > 20


@pytest.mark.parametrize("count", [25, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("grid", [(3,), (2, 2)])
def test_random_products_on_ranks(grid, count, monkeypatch, fresh_sites):
    for name in ("_MOST_TERMS", "_HELD_BY_ALL_RANKS", "_REDUCED_ON_RANKS"):
        monkeypatch.setattr(f"stencil_nb.compile.capture.library.products.contractions.{name}", 1)
    monkeypatch.setattr(builds, "load_backend", lambda target: reference_ranks.Backend(*grid))
    reports = sweep(lambda rng: random_einsum(rng, counts=[2, 2, 3]), count, "mpi:4")
    reports += sweep(lambda rng: random_product(rng, LENGTHS), count, "mpi:4")
    assert sum(map(calls_blas, reports)) > count // 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_on_each_target(target, seed, monkeypatch, fresh_sites):
    if seed % 4 > 1:
        monkeypatch.setattr("stencil_nb.compile.capture.library.products.contractions._MOST_TERMS", 1)
    rng = random.Random(seed)
    agrees(*(random_einsum(rng) if seed % 2 else random_product(rng, [1, 2, 3])), target=target)


SMALL = """
import functools
A, B, u, x = whole([4, 4]), whole([4, 4]), whole([4, 4]), whole([4])
wide, stack, k, single = whole([4, 6]), whole([2, 4, 4]), whole([4, 4], "i8"), whole([4, 4], "f4")
frozen = np.broadcast_to(x, (4, 4))
"""
UPDATES = [
    "u = A @ u",
    "u[:] = A @ u",
    "u[...] = u @ u.T",
    "u @= A",
    "u @= u",
    "x @= A",
    "stack @= A",
    "single @= A",
    "u[1:, ::-1] @= A",
    "np.matmul(A, u, out=u)",
    "w = np.matmul(A, x, u[1])",
    "np.matmul(k, k, out=u)",
    "w = np.dot(A, u, out=u)",
    "A.dot(x, out=x)",
    "w = np.einsum('ij,jk->ik', u, A, out=u)",
    "w = np.einsum('ij,kj->ki', A, u, out=B.T)",
    "np.einsum('ij,jk,kl->il', A, u, B, out=u, optimize=True)",
    "np.einsum('ij->ji', A, out=u)",
    "u = np.einsum(A, [0, 1], u, [1, 2])",
    "stack = np.einsum(A, [30, 1], stack, [..., 1, 2], [..., 30, 2])",
    "u = functools.partial(np.einsum, 'ij,jk')(A, u)",
    "w = np.einsum('ij,jk', k, single, dtype=np.float32, casting='unsafe', order='F')",
    "w = np.einsum('ij,jk,kl', A, B, u, optimize=['einsum_path', (1, 2), (0, 1)])",
    "w = np.einsum(',i,i', 2.0, x, [1, 2, 3, 4])",
    "w = [1, 0, 2, 0] @ A, A @ (x[0], 1, 2, 3)",
    "w = np.tensordot(A, B), np.tensordot(A, stack, ([0], 1)), np.tensordot(x, x, 0)",
    "w = frozen @ frozen.T, np.einsum('ij,jk', frozen.T, frozen)",
    "s = x[x > 0] @ x[x > 0]",
    "w = np.einsum('ii->i', u)\nw += 1",
    "w = np.einsum('bii->ib', stack)\nw[1:] = w[:-1]",
    "w = np.einsum('ij', u)\nu[0] += w[1]",
    "w = np.einsum('ji', frozen)\nu += w",
    "for i in range(4): x[i] = A[i] @ x",
    "for i in range(2): stack[i] = stack[i] @ A",
]


def in_a_loop(cell):
    return "for n in range(3):\n    " + cell.replace("\n", "\n    ")


@pytest.mark.parametrize("cell", UPDATES)
def test_updates_views_and_options(each_form, cell):
    report = agrees(in_a_loop(cell), SMALL)
    assert report.kernels
    assert not calls_blas(report)


@pytest.mark.parametrize("cell", UPDATES)
def test_updates_in_blas(all_large, cell):
    assert not agrees(in_a_loop(cell), SMALL).fallbacks


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("wide @ A", "ValueError"),
        ("A[:, :1] @ A", "ValueError"),
        ("A @ 2.0", "ValueError"),
        ("stack @ np.stack([A, A, A])", "ValueError"),
        ("[1, 2] @ [1, 2]", "TypeError"),
        ("u @= wide", "ValueError"),
        ("u @= x", "ValueError"),
        ("k @= A", "UFuncTypeError"),
        ("frozen @= A", "ValueError"),
        ("np.dot(wide, A)", "ValueError"),
        ("np.dot(A, B, out=u.T)", "ValueError"),
        ("np.dot(A, B, out=single)", "ValueError"),
        ("np.inner(A, wide)", "ValueError"),
        ("np.tensordot(A, wide)", "ValueError"),
        ("np.tensordot(A, B, 3)", "IndexError"),
        ("np.einsum('ij,jk', wide, A)", "ValueError"),
        ("np.einsum('ij,jk', wide, A, optimize=True)", "ValueError"),
        ("np.einsum('ii', wide)", "ValueError"),
        ("np.einsum('ii->i', A[:1])", "ValueError"),
        ("np.einsum('ij->ik', A)", "ValueError"),
        ("np.einsum('ij->ii', A)", "ValueError"),
        ("np.einsum('i,j', A, x)", "ValueError"),
        ("np.einsum('ij,jk', A)", "ValueError"),
        ("np.einsum('i1', A)", "ValueError"),
        ("np.einsum('...j->j', A)", "ValueError"),
        ("np.einsum('ij')", "ValueError"),
        ("np.einsum(A, [0, 52])", "ValueError"),
        ("np.einsum(A, [0, 1.0])", "TypeError"),
        ("np.einsum('ij,jk', A, B, out=wide)", "ValueError"),
        ("np.einsum('ij,jk', A, B, out=k)", "TypeError"),
        ("np.einsum('ij,jk', A, B, dtype=np.float32)", "TypeError"),
        ("np.einsum('ij,jk', A, B, optimize=2.5)", "TypeError"),
        ("np.einsum('ij,jk,kl', A, B, u, optimize=['einsum_path', (0, 1)])", "RuntimeError"),
    ],
)
def test_errors_are_numpys(on_reference, cell, error):
    agrees(f"B += 1\n{cell}", SMALL, raises=error)


def test_the_layout_along_a_path_depends_on_the_lengths(on_reference):
    cell = "w = np.einsum('bZ,c,abc->ba', x, y, z, optimize=True)"
    agrees(cell, "x, y, z = whole([5, 5]), whole([1]), whole([4, 1, 2])")
    agrees(cell, "x, y, z = whole([4, 5]), whole([1]), whole([5, 1, 2])")


def test_zeros_have_numpys_sign(on_reference):
    cell = """
a, b, c = A @ A, np.einsum("i,j", A[0], -A[0]), np.einsum("i,j", A[0], -A[0], optimize=True)
signs = np.signbit(a), np.signbit(b), np.signbit(c), np.signbit(A @ -A)
"""
    agrees(cell, "A = np.zeros((3, 3))")


LATTICE = """
rng = np.random.default_rng(0)
c = np.array([(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)])
f, M = 1 + rng.random((9, 20, 17)), rng.random((9, 9)) / 9
A, x, y = rng.random((70, 90)), rng.random(90), rng.random(70)
z, k, mask = (A + 1j)[:5, :40], (A * 100).astype(np.int8), A > 0.9
"""


@pytest.mark.parametrize("target", ["numba", "jax:cpu", "cupy:emulated"])
@pytest.mark.parametrize(
    "cell",
    [
        "u = np.einsum('qd,qxy->dxy', c, f) / f.sum(0)\nf = np.tensordot(M, f, 1) + 0.1 * u[0]",
        "y = A @ x / 90\nx = y @ A / 70\nnp.einsum('ii->i', A[:, :70])[...] += y",
        "w = z @ z.T, k[:3] @ k.T, mask @ mask[:4].T",
    ],
)
@pytest.mark.sampled(2)
def test_on_each_target(matches_numpy, target, cell):
    assert not calls_blas(matches_numpy(in_a_loop(cell), LATTICE, target=usable(target), rtol=1e-14))


def random_arrays(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("target", ["numba"])
@pytest.mark.parametrize("columns", [8, 256])
def test_a_skinny_product_fuses_and_vectorises(matches_numpy, columns):
    arrays = random_arrays(A=(2000, 8), B=(8, columns), c=columns)
    report = matches_numpy("out = np.maximum(A @ B + c, 0)", rtol=1e-15, **arrays)
    assert len(report.kernels) == 1
    assert re.findall(r"allocate (\w+)", report.source("ir")) == ["out"]
    if platform.machine() == "x86_64":
        assert "mulpd" in report.source("asm")


@pytest.mark.parametrize("target", ["numba"])
@pytest.mark.parametrize("rows", [320, 333])
@pytest.mark.parametrize("product", ["y @ A", "A.T @ y", "(y > 3) @ (A > 5)", "y @ (1j * A)"])
def test_a_long_sum_of_rows_is_done_in_bands(matches_numpy, product, rows):
    setup = f"y, A = np.arange({rows}.0) % 5, np.arange({rows} * 400.0).reshape(-1, 400) % 7"
    assert not calls_blas(matches_numpy(f"x = {product}", setup))


@pytest.mark.parametrize("target", ["numba"])
def test_a_large_product_stays_in_the_loop_and_copies_nothing(matches_numpy):
    cell = "for n in range(2):\n    u = np.tanh(A @ u @ A.T) / 2\n    w = A @ stack"
    report = matches_numpy(cell, rtol=1e-12, **random_arrays(A=(64, 64), u=(64, 64), stack=(3, 64, 50)))
    assert not (report.blas_calls or report.split_loops)
    assert [report.source("ir").count(word) for word in ("call np.matmul", "over [")] == [3, 1]


@pytest.mark.parametrize("target", ["numba"])
def test_a_large_product_of_slices_runs_in_blas_under_strict(matches_numpy):
    cell = "for n in range(3):\n    u[n:] = np.tanh((u[n:] + 1) @ A) / 2"
    report = matches_numpy(cell, rtol=1e-12, **random_arrays(A=(64, 64), u=(64, 64)))
    assert [call.line for call in report.blas_calls] == [2]
    assert not report.fallbacks
    assert "line 2 ran in BLAS" in repr(report)
    assert "strict" not in repr(report)


def test_a_large_einsum_is_one_matmul_into_its_result(monkeypatch):
    calls, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, out: calls.append((a, b, out)) or matmul(a, b, out=out))
    variables = prepare("", **random_arrays(A=(60, 70), B=(80, 70)))
    run("w = np.einsum('ij,kj', A, B)", variables, strict=True)
    (call,) = calls
    assert all(map(np.shares_memory, call, map(variables.get, "ABw")))
    np.testing.assert_allclose(variables["w"], variables["A"] @ variables["B"].T, atol=1e-13)


@pytest.mark.parametrize("target", ["numba"])
def test_one_cell_leaves_a_large_product_to_blas_or_to_xla(matches_numpy):
    cell = "for n in range(2):\n    u = A @ u / 8\n    z = np.einsum('bij,kj->kbi', z, z[0]).real + 1j"
    arrays = random_arrays(A=(64, 64), u=(64, 64)) | {"z": np.ones((40, 40, 40), np.complex64)}
    for target in ("numba", usable("jax:cpu"), "cupy:emulated"):
        report = matches_numpy(cell, target=target, rtol=1e-6, **arrays)
        assert report.source("ir").count("call np.matmul") == (0 if target == "jax:cpu" else 2)
        assert report.source("jax").count("jnp.einsum") >= (2 if target == "jax:cpu" else 0)


@pytest.mark.parametrize("product", ["A @ u", "S @ u"])
def test_a_listing_for_ranks_does_not_deny_that_products_distribute(matches_numpy, product):
    arrays = random_arrays(A=(64, 64), u=(64, 64))
    S = pytest.importorskip("scipy.sparse").csr_array(arrays["A"])
    report = matches_numpy(
        f"for n in range(2):\n    u = {product} / 8", target="numba", rtol=1e-9, S=S, **arrays
    )
    assert "list it under -t mpi" in report.source("mpi:4")


def test_a_large_product_has_a_gradient():
    jax = pytest.importorskip("jax")
    from stencil_nb.compile.backends.xla.run.devices import enable_x64

    def loss(A, B):
        return np.sum(np.tanh(A @ B))

    A, B = (array / 8 for array in random_arrays(A=(64, 60), B=(60, 70)).values())
    with enable_x64(True):
        gradient = jax.grad(stencil_nb.to_jax(loss))
        assert "dot_general" in str(jax.make_jaxpr(gradient)(A, B))
        np.testing.assert_allclose(gradient(A, B), (1 - np.tanh(A @ B) ** 2) @ B.T, atol=1e-13)


def test_check_allows_for_the_order_of_a_sum():
    variables = prepare("", **random_arrays(A=(2000, 8), B=(8, 8), c=8))
    report = run("out = np.maximum(A @ B + c, 0)", variables, check=True)
    assert report.checked
    assert report.difference is None
