"""Transforms and solves inside a compiled loop."""

import signal
import textwrap
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
from support.oracle import assert_matches, prepare, run
from support.stopping import interrupt_when

import stencil_nb
from stencil_nb.compile.capture.library.host_calls import factorise_once

ARRAYS = """
rng = np.random.default_rng(0)
x, u, cube = rng.random(12), rng.random((6, 9)), rng.random((5, 6, 4))
z, w = x + 1j * x[::-1], np.asfortranarray(u + 1j * u[::-1])
single, whole = np.float32(u), np.arange(54).reshape(6, 9) % 5
A, stack = rng.random((12, 12)) + 9 * np.eye(12), rng.random((7, 5, 5)) + 4 * np.eye(5)
S, B, bands = A @ A.T, rng.random((12, 7)), rng.random((3, 12)) + [[0], [3], [0]]
"""
SCIPY = """
import scipy.fft, scipy.fftpack, scipy.linalg as la, scipy.sparse.linalg as sla
from scipy.sparse import csc_array
lu, cho, cho_bands = la.lu_factor(A), la.cho_factor(S, lower=True), la.cholesky_banded(bands[:2])
sparse = csc_array(np.triu(A, -1))
factors, solve = sla.splu(csc_array(A)), sla.factorized(csc_array(S))
"""
TRANSFORMS = [
    *(f"np.fft.{name}({array})" for name in ("fft", "ifft", "irfft", "hfft") for array in ("z", "w", "u")),
    *(f"np.fft.{name}({array})" for name in ("rfft", "ihfft") for array in ("x", "u.T", "whole")),
    *(
        f"np.fft.{name}({array})"
        for name in ("fft2", "ifftn", "rfftn", "irfft2")
        for array in ("u", "cube.T", "single")
    ),
    *(
        f"np.fft.{name}(u, 7, 0, {norm!r})"
        for name in ("ifft", "rfft", "irfft")
        for norm in ("ortho", "forward")
    ),
    "np.fft.fft(x[::-2], n=20)",
    "np.fft.rfft(cube, axis=1)",
    "np.fft.rfft(cube.transpose(1, 2, 0), 3, axis=-3)",
    "np.fft.irfft2(w, s=(9, 7))",
    "np.fft.irfftn(cube, u.shape, axes=[2, 0], norm='ortho')",
    "np.fft.fftn(cube, s=(-1, 3), axes=(0, 1))",
    "np.fft.fftn(cube.reshape(5, 2, 3, 2, 2))",
    "np.fft.fft(u[:1].T, axis=0)",
    "np.fft.fft([1, n, 3])",
    "np.fft.fft(z, out=z)",
    "np.fft.irfft(z, 12, out=x)",
    "np.fft.fft2(u, out=w)",
    "np.fft.fftshift(w)",
    "np.fft.ifftshift(cube, axes=(0, 2))",
    "np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(u, 1)))",
    "np.fft.fftfreq(x.size, d=0.5) * np.fft.rfftfreq(22)",
]
SOLVES = [
    "np.linalg.solve(A, x)",
    "np.linalg.solve(A.T + n * np.eye(12), B)",
    "np.linalg.solve(A[1:-1, 1:-1], z[1:-1])",
    "np.linalg.solve(np.float32(A), np.float32(x))",
    "np.linalg.solve(stack, cube[:, :2, 0])",
    "np.linalg.solve([[2, n], [1, 3]], [x[0], 1])",
    "np.linalg.inv(stack)",
    "np.linalg.det(A)",
    "np.linalg.cholesky(S)",
    "np.linalg.eigvalsh(S, 'U')",
]
IN_SCIPY = [
    *(
        f"scipy.fft.{name}({array})"
        for name in ("fft", "irfft", "ifft2", "hfftn")
        for array in ("w", "single")
    ),
    *(
        f"scipy.fft.{name}({array})"
        for name in ("rfft", "rfft2", "dct", "idstn")
        for array in ("u.T", "whole.T")
    ),
    "scipy.fft.irfftn(cube, s=(4, 7), workers=2)",
    "scipy.fft.dctn(w, 1, norm='ortho', axes=0)",
    "scipy.fft.dst(cube, type=3, n=9, axis=1)",
    "scipy.fft.fftshift(u) + scipy.fft.fftfreq(9)",
    "scipy.fft.irfft(scipy.fft.rfft(x) * 2, 12, overwrite_x=True)",
    "scipy.fft.fft2(w * 2, overwrite_x=True)",
    "scipy.fft.dct(u.T + 1, overwrite_x=True)",
    "scipy.fftpack.ifft2(w, (4, 4))",
    "scipy.fftpack.irfft(scipy.fftpack.rfft(x))",
    "la.solve(A, B, assume_a='gen')",
    "la.solve(S, z, assume_a='pos')",
    "la.solve_banded((1, 1), bands, x)",
    "la.solve_banded((2, 0), bands, B, check_finite=False)",
    "la.solveh_banded(bands[:2], x)",
    "la.cho_solve_banded((cho_bands, False), x)",
    "la.lu_solve(lu, B, trans=1)",
    "la.lu_solve((lu[0], lu[1]), z)",
    "la.cho_solve(cho, x)",
    "la.solve_triangular(A, B, lower=True)",
    "la.expm(-A)",
    "factors.solve(x)",
    "factors.solve(B, trans='T')",
    "solve(np.float32(x))",
    "sla.spsolve(sparse, z)",
    "sla.spsolve(sparse.T * 2, B)",
    "sla.spsolve(sparse, B[:, :1])",
]
CHANGES = "x *= 1.5; u *= 1.5; cube *= 1.5; z *= 1.5; w *= 1.5; B *= 1.5"


def setup_for(example):
    if example in IN_SCIPY or "la." in example or "scipy." in example:
        pytest.importorskip("scipy")
        return ARRAYS + SCIPY
    return ARRAYS


@pytest.mark.parametrize("example", TRANSFORMS + SOLVES + IN_SCIPY)
def test_capture(example, on_reference):
    cell = f"for n in range(2):\n    result = {example}\n    {CHANGES}"
    assert_matches(cell, lambda: prepare(setup_for(example)))


@pytest.mark.parametrize("matrix", ["A", "np.triu(A)", "np.diag(x + 1)"])
def test_a_solve_has_scipys_memory_order_whatever_the_matrix(matrix, on_reference):
    setup = f"{setup_for('la.solve')}M = {matrix}"
    is_steady = (
        pytest.importorskip("scipy.linalg").solve(np.ones((4, 4)) + np.eye(4), np.eye(4)).flags.c_contiguous
    )
    cell = f"for n in range(2):\n    result = la.solve(M, B)\n    {CHANGES}"
    assert_matches(cell, lambda: prepare(setup), strict=is_steady)


def in_one_loop(examples):
    return "\n    ".join(
        ["for n in range(3):", *(f"r{k} = {each}" for k, each in enumerate(examples)), CHANGES]
    )


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("examples", [TRANSFORMS, SOLVES, IN_SCIPY], ids=["transforms", "solves", "scipy"])
def test_the_cpu_gives_the_librarys_own_bits(examples, threads, eager_threads, monkeypatch):
    monkeypatch.setattr("stencil_nb.compile.schedule.cpu.transforms._WORK_PER_THREAD", 1)
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.plans._LEAST_SHARE", 0)
    report = assert_matches(in_one_loop(examples), lambda: prepare(setup_for(examples[0])), threads=threads)
    assert (report.threads, report.split_loops) == (threads, [])


@pytest.mark.parametrize("examples", [TRANSFORMS, SOLVES, IN_SCIPY], ids=["transforms", "solves", "scipy"])
@pytest.mark.parametrize("start", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_on_a_device(examples, start, device_target):
    doubles = [each for each in examples if "single" not in each and "float32" not in each][start::3]
    setup = setup_for(examples[0])
    report = assert_matches(in_one_loop(doubles), lambda: prepare(setup), target=device_target, rtol=1e-12)
    assert not report.split_loops


@pytest.mark.parametrize("shape", [(50, 33), (19, 6, 10), (2, 40, 5)])
def test_threads_share_the_rows_of_a_transform(shape, eager_threads, monkeypatch):
    monkeypatch.setattr("stencil_nb.compile.schedule.cpu.transforms._WORK_PER_THREAD", 1)
    cell = "for n in range(3):\n    u = np.fft.irfftn(np.fft.rfftn(u) * 0.5, u.shape, range_of_axes) + u"
    setup = f"u = np.random.default_rng(0).random({shape}); range_of_axes = list(range(u.ndim))"
    for threads in (2, 5):
        assert assert_matches(cell, lambda: prepare(setup), threads=threads).threads == threads


@pytest.mark.parametrize("shape", [(128, 128), (32, 32, 16), (32, 2, 32, 128)])
@pytest.mark.parametrize("order", "CF")
def test_a_side_that_is_a_power_of_two(shape, order):
    cell = """
    for n in range(2):
        spectrum = np.fft.fftn(u)
        corner = np.fft.fftn(u)[(1,) * u.ndim]
        u = np.fft.ifftn(np.fft.fftn(u * u) - spectrum).real + 1
        v = np.fft.irfft(np.fft.fft(spectrum, axis=0), axis=0) * 2
    """
    setup = f"u = np.random.default_rng(0).random({shape}).copy({order!r})"
    report = assert_matches(textwrap.dedent(cell), lambda: prepare(setup))
    assert not report.split_loops


@pytest.mark.parametrize(
    ("example", "raises"),
    [
        ("np.fft.fft(u, axis=2)", "IndexError"),
        ("np.fft.rfft(z)", "TypeError"),
        ("np.fft.fft(x, 0)", "ValueError"),
        ("np.fft.irfft(z[:1])", "ValueError"),
        ("np.fft.fft(x, norm='all')", "ValueError"),
        ("np.fft.fft(x, size=3)", "TypeError"),
        ("np.linalg.solve(A, x[1:])", "ValueError"),
        ("np.linalg.solve(B, x)", "LinAlgError"),
        ("la.solve_banded((1, 2), bands, x)", "ValueError"),
        ("np.fft.fftn(u, axes=(0, 0))", None),
        ("np.fft.fftn(u, s=(4, 4))", None),
        ("np.fft.fft(x[:n + 1])", None),
        ("np.fft.ifft2(w, out=w.copy())", None),
        ("la.solve_banded((1, 1), bands, x, overwrite_b=True)", None),
        ("scipy.fft.fft(z, overwrite_x=True)", None),
        ("scipy.fft.fft(kept := z * 2, overwrite_x=True)", None),
        ("scipy.fft.fft(w * 2, 4, 0, overwrite_x=True)", None),
        ("la.cho_solve(la.cho_factor(S), x)", None),
    ],
)
def test_what_is_left_to_the_library(example, raises, on_reference):
    cell = f"for n in range(2):\n    x += 1\n    result = {example}"
    assert_matches(cell, lambda: prepare(setup_for(example)), raises=raises, strict=False)


def test_a_function_that_has_been_replaced_is_called(monkeypatch):
    cell, called = "for n in range(3): z = np.fft.fft(z) / 4", []
    run(cell, prepare(ARRAYS), strict=True)
    monkeypatch.setattr(np.fft, "fft", lambda values: called.append(1) or values)
    run(cell, prepare(ARRAYS))
    assert len(called) == 3


def test_one_of_scipys_functions_is_not_taken_for_another(matches_numpy):
    pytest.importorskip("scipy")
    for name in ("scipy.fft.dct", "scipy.fft.dst", "la.expm", "la.inv"):
        matches_numpy("for n in range(2): r = f(A + n)", f"{ARRAYS}{SCIPY}f = {name}")


def test_another_factorisation_compiles_nothing():
    pytest.importorskip("scipy")
    cell = "for n in range(3): x = factors.solve(x) + 1"
    for scale in (1, 2):
        setup = f"{ARRAYS}A *= {scale}{SCIPY}"
        report = assert_matches(cell, lambda setup=setup: prepare(setup))
    assert not report.compile_seconds


SINGULAR = """
for n in range(9):
    x += 1
    y = np.linalg.solve(np.eye(12) * (5 - n), x)
    u += y[0]
"""


def test_a_singular_matrix_raises_with_the_earlier_effects_kept(matches_numpy):
    matches_numpy(SINGULAR, ARRAYS, raises="LinAlgError")


def test_a_singular_matrix_on_a_device(device_target):
    assert_matches(SINGULAR, lambda: prepare(ARRAYS), raises="LinAlgError", target=device_target, rtol=1e-14)


@pytest.mark.parametrize(
    ("step", "raises"),
    [
        ("x += la.solve_banded((1, 1), bands * (3 - n), x)", "LinAlgError"),
        ("x += la.solve_banded((0, 2), bands * (3 - n), x)", "LinAlgError"),
        ("bands[1, 4] = np.inf if n == 3 else 2; x += la.solve_banded((1, 1), bands, x)", "ValueError"),
        ("x[4] = np.nan if n == 3 else 2; x += la.lu_solve(lu, x)", "ValueError"),
        ("x[4] = np.nan if n == 3 else 2; x += la.cho_solve(cho, x, check_finite=False)", None),
        ("x[4] = 1e200; x += la.cho_solve(cho, x)", None),
    ],
)
def test_a_short_cut_to_lapack_fails_as_scipy_does(step, raises, on_reference):
    assert_matches(
        f"for n in range(5):\n    u += 1\n    {step}", lambda: prepare(setup_for(step)), raises=raises
    )


@pytest.mark.parametrize(
    ("call", "factorisations"),
    [
        ("np.linalg.solve(M, v)", 1),
        ("np.linalg.solve(M.T + 1j * (n >= 10), np.outer(v, x[:3]))[:, 0].real", 2),
        ("np.linalg.solve(M + n, v)", 0),
        ("sla.spsolve(by_columns, v)", 1),
        ("sla.spsolve(by_rows, v * 1j).imag", 1),
    ],
)
def test_a_matrix_that_stays_the_same_is_factorised_once(call, factorisations, monkeypatch):
    pytest.importorskip("scipy")
    setup = f"""{ARRAYS}{SCIPY}
M, v = rng.random((50, 50)) * (rng.random((50, 50)) < 0.2) + np.eye(50), rng.random(50)
by_columns = csc_array(M); by_rows = by_columns.tocsr()"""
    name = "_in_superlu" if "spsolve" in call else "_in_lapack"
    monkeypatch.setattr(factorise_once, name, spy := mock.Mock(wraps=getattr(factorise_once, name)))
    assert_matches(f"for n in range(20):\n    v = {call} / 2 + 1", lambda: prepare(setup))
    assert spy.call_count == factorisations


@pytest.mark.parametrize("strict", [False, True])
def test_a_librarys_warning_is_its_own(strict):
    pytest.importorskip("scipy")
    cell = "for n in range(6):\n    A[0] *= 1e-20 if n == 4 else 1\n    x += la.solve(A, B[:, 0])"
    seen = []
    for execute in (exec, lambda *args: run(*args, strict=strict)):
        namespace = prepare(ARRAYS + SCIPY)
        with warnings.catch_warnings(record=True, action="always") as caught:
            filters = list(warnings.filters)
            execute(cell, namespace)
            assert warnings.filters == filters
        seen.append(([(w.category, str(w.message)) for w in caught], namespace["x"].tolist()))
    assert seen[0] == seen[1]
    assert len(seen[0][0]) == 2


@pytest.mark.parametrize(
    "step",
    [
        "r = np.fft.fft(x + 1e308 * (n == 3))",
        "r = np.fft.hfft(z + 1e308 * (n == 3))",
        "r = x * 1e300 * 10.0 ** (3 * n); y = np.linalg.solve(A, x)",
    ],
)
def test_an_overflow_in_or_before_a_call_warns(step):
    for on_warning, raises in (("always", None), ("error", "RuntimeWarning")):
        cell = f"for n in range(5):\n    u += 1\n    {step}"
        assert_matches(cell, lambda: prepare(ARRAYS), on_warning=on_warning, raises=raises, strict=False)
        with pytest.warns(RuntimeWarning) as caught:
            run(cell, prepare(ARRAYS), strict=True)
        assert any("overflow" in str(warning.message) for warning in caught)


def test_a_piece_with_a_call_can_be_called_directly(matches_numpy):
    cell = """
    for n in range(30):
        y = np.linalg.solve(A * (25 - n), np.fft.ifft(np.fft.fft(x) / 2).real)
        x[:] = sorted(y)
    """
    matches_numpy(cell, ARRAYS, strict=False, raises="LinAlgError", rtol=1e-12)


@pytest.mark.parametrize("call", ["np.fft.irfft2(np.fft.rfft2(a))", "np.linalg.solve(unit, a)"])
@pytest.mark.parametrize("side", [4, 128])
def test_an_interrupt_leaves_a_whole_step(call, side):
    cell = f"for n in range(steps):\n    a[:] = np.rint({call}) + 1\n    count += 1"
    setup = f"a, unit, count = np.zeros(({side}, {side})), np.eye({side}), 0"
    namespace = prepare(setup, steps=10**15)
    interrupt_when(lambda: namespace["a"][0, 0] > 2)
    with pytest.raises(KeyboardInterrupt):
        run(cell, namespace, threads=2, strict=True)
    assert (namespace["a"] == namespace["count"]).all()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_interrupt_leaves_an_endless_loop_of_calls():
    cell = "for n in range(2):\n    while x[0] >= 0:\n        x += np.linalg.solve(A, A[:, 0])"
    namespace = prepare(ARRAYS)
    interrupt_when(lambda: namespace["x"][0] > 9, times=2)
    with pytest.raises(KeyboardInterrupt):
        run(cell, namespace, strict=True)


def test_a_library_is_called_on_the_cells_own_thread(eager_threads):
    fft = pytest.importorskip("scipy.fft")
    threads = set()

    class Backend:
        __ua_domain__ = "numpy.scipy.fft"

        @staticmethod
        def __ua_function__(method, args, keywords):
            threads.add((threading.get_ident(), args[0].shape))
            return NotImplemented

    with fft.set_backend(Backend):
        run("for n in range(3): u = dct(u * 2) + 1", prepare(ARRAYS, dct=fft.dct), threads=2, strict=True)
    assert (threading.get_ident(), (6, 9)) in threads


def test_transforms_and_solves_have_gradients():
    jax = pytest.importorskip("jax")

    def energy(u, matrix):
        return np.linalg.solve(matrix, np.fft.irfft(np.fft.rfft(u) * 3)).sum()

    gradient = jax.grad(stencil_nb.to_jax(energy))(np.ones(8, np.float32), 2 * np.eye(8, dtype=np.float32))
    np.testing.assert_allclose(gradient, 1.5, rtol=1e-5)
