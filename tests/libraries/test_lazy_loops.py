"""Lazy graphs are rolled into loops, compile once, and run on every target."""

import pickle
from functools import partial

import numpy as np
import pytest
from support.generators.lazy_programs import (
    INNER,
    assert_computes,
    jacobi,
    neighbours,
    put,
    red_black,
    residual,
    smooth,
    v_cycles,
)
from support.oracle import usable

from stencil_nb import lazy

rng = np.random.default_rng(0)
U, F = rng.random((2, 17, 17))


def transposed(a):
    return lazy.reshape(a, "m n -> n m") if isinstance(a, lazy.Array) else a.T


def product_from_primitives(a, b):
    if not isinstance(a, lazy.Array):
        return a @ b
    return lazy.reduce(np.add, lazy.reshape(a, "m n -> n m 1") * lazy.reshape(b, "n k -> n 1 k"))


SHOWN = {
    "transpose": (transposed, [U[:, :11]], 0),
    "product": (lambda a, b: np.maximum(a @ b, 2), [U[:, :8], F[:8]], 1e-14),
    "product from primitives": (product_from_primitives, [U[:, :8], F[:8]], 1e-14),
    "jacobi": (partial(jacobi, sweeps=20), [U], 0),
    "red-black": (partial(red_black, sweeps=5), [U, F], 0),
    "v-cycle": (partial(v_cycles, cycles=3), [U[:5, :5], F[:5, :5]], 0),
}


@pytest.mark.parametrize("name", SHOWN)
@pytest.mark.parametrize("where", ["numba", "jax:cpu", "cupy:emulated"])
def test_it_matches_numpy(name, where):
    program, inputs, rtol = SHOWN[name]
    assert_computes(program, *inputs, target=usable(where), rtol=rtol)
    assert lazy.report().target == where and lazy.report().kernels


@pytest.mark.slow
def test_a_deep_v_cycle_converges(target):
    assert_computes(partial(v_cycles, cycles=4), U, F, target=target)
    solved = lazy.compute(v_cycles(lazy.array(U), lazy.array(F), 4), target=target)
    assert np.abs(residual(solved, F)).max() < 1e-3 * np.abs(residual(U, F)).max()


def test_ten_thousand_sweeps_are_one_loop():
    graph = jacobi(lazy.array(U), 10_000)
    np.testing.assert_array_equal(lazy.compute(graph, strict=True), jacobi(U, 10_000))
    assert lazy.report().steps == 10_000 and len(lazy.report().kernels) <= 2
    assert lazy.source(pickle.loads(pickle.dumps(graph))) == lazy.source(jacobi(lazy.array(U), 10))


def test_the_same_structure_compiles_once():
    def graph(side, weight, sweeps):
        u = lazy.array(rng.random((side, side)))
        for _ in range(sweeps):
            u = lazy.overwrite(u, (INNER, weight * neighbours(u)))
        return u

    lazy.compute(graph(40, 0.25, 10))
    lazy.compute(graph(40, 0.125, 33))
    assert lazy.report().compile_seconds == lazy.report().capture_seconds == 0
    lazy.compute(graph(50, 1, 12))
    assert lazy.report().compile_seconds == 0 and lazy.report().kernels


@pytest.mark.parametrize("iterations", [1, 40])
def test_other_integers_are_the_same_structure(iterations):
    def program(n, u, k):
        for _ in range(iterations):
            u, k = np.where(k > n, np.maximum(u / n, n), -n), (k * n + n) % (n + 30) // n
        return u, k

    assert_computes(partial(program, 3), U, (100 * F).astype(np.int32))
    for n in (5, 7):
        assert_computes(partial(program, n), U, (100 * F).astype(np.int32))
        assert lazy.report().compile_seconds == 0


def test_a_square_and_a_halving_stay_constants():
    assert "x0 ** 2 / 4" in lazy.source(lazy.array(U) ** 2 / 4)


def test_a_short_chain_is_one_pass_that_stores_once():
    def daxpys(x, y):
        for k in range(8):
            y = (k + 0.5) * x + y
        return y

    assert "for " not in assert_computes(daxpys, U.ravel(), F.ravel())
    ir = lazy.report().source("ir")
    assert ir.count("allocate") == ir.count("over [") == len(lazy.report().kernels) == 1


def test_an_overwrite_copies_only_a_base_that_is_still_needed(on_reference):
    def twice(u, keeps):
        doubled = 2 * u
        changed = put(doubled, (0, 1), (-1, 2))
        return (changed, doubled) if keeps else changed

    assert assert_computes(partial(twice, keeps=False), U).count(".copy()") == 0
    assert assert_computes(partial(twice, keeps=True), U).count(".copy()") == 1


def leapfrog(u, f):
    old = u
    for _ in range(40):
        old, u = u, 2 * u - old + 0.1 * (np.roll(u, 1, 0) - u)
    return u, old


def coupled(u, f):
    for _ in range(40):
        u = put(u, (np.s_[1:], u[1:] - 0.1 * np.diff(f, axis=0)))
        f = put(f, (np.s_[:-1], f[:-1] - 0.1 * np.diff(u, axis=0)))
    return u, f


def changing_weights(u, f):
    u = u.astype(np.float32)
    for k in range(40):
        u = put(u, (INNER, neighbours(u) * (1 / (4 + k)) + k))
    return u


def weights_in_two_loops(u, f):
    for k in range(10):
        for j in range(10):
            u = put(u, (INNER, neighbours(u) * (1 / (4 + j)) + 0.5 * k - j * k))
        u = u - u.max()
    return u


def rows(u, f):
    for k in range(1, 17):
        u = put(u, (k, 0.5 * u[k - 1] + f[16 - k]))
    return u


def masks_in_turn(u, f):
    red = np.indices((17, 17)).sum(0) % 2 == 0
    for mask in (red, ~red) * 20:
        u = np.where(mask, 0.5 * (np.roll(u, 1, 0) + np.roll(u, 1, 1)), u)
    return u


def fresh_inputs(u, f):
    for noise in np.random.default_rng(1).random((40, 17)):
        u = np.roll(u, 1, 0) + noise
    return u


def residuals(u, f):
    found = []
    for _ in range(40):
        u = smooth(u, f, 1)
        found.append(abs(residual(u, f)).max())
    return u, np.stack(found), found[3]


def snapshots(u, f):
    return [u := jacobi(u, 12) for _ in range(10)]


def implicit_steps(u, f):
    for _ in range(10):
        u = smooth(u, u, 12)
    return u


def last_change(u, f):
    for _ in range(40):
        before, u = u, jacobi(u, 1)
    return abs(u - before).max()


def there_and_back(u, f):
    states = [u := jacobi(u, 1) for _ in range(40)]
    for state in reversed(states):
        f = np.roll(f, 1, 0) * state
    return f


def scalar_recurrence(u, f):
    total = u[0, 0]
    for _ in range(100):
        total = 0.5 * total + f[1, 1]
    return total * u


ROLLED = [
    (leapfrog, 1),
    (coupled, 1),
    (changing_weights, 1),
    (weights_in_two_loops, 2),
    (rows, 1),
    (masks_in_turn, 1),
    (fresh_inputs, 1),
    (residuals, 1),
    (snapshots, 2),
    (implicit_steps, 2),
    (last_change, 1),
    (there_and_back, 2),
    (scalar_recurrence, 1),
]


@pytest.mark.parametrize(("program", "loops"), ROLLED)
def test_it_is_rolled(program, loops, on_reference):
    source = assert_computes(program, U, F)
    assert source.count("for ") == loops and len(source) < 900, source


@pytest.mark.slow
@pytest.mark.parametrize("program", [program for program, _ in ROLLED])
def test_a_rolled_loop_on_each_target(program, target):
    assert_computes(program, U, F, target=target)


def test_a_skinny_product_fuses_and_a_large_one_goes_to_blas():
    a, b = rng.random((2, 100, 100))
    assert_computes(lambda a, b: np.maximum(a @ b, 2), a[:, :8].copy(), b[:8], rtol=1e-14)
    assert lazy.report().source("ir").count("allocate") == 1 and not lazy.report().blas_calls
    assert_computes(np.matmul, a, b, rtol=1e-14)
    assert lazy.report().blas_calls and not lazy.report().kernels


def test_v_cycles_are_loops_in_a_loop():
    few, many = (lazy.source(v_cycles(lazy.array(U), lazy.array(F), n, n)) for n in (4, 12))
    assert few == many and few.count("\n    for ") == 1 and few.count("\n        for ") == 6


def test_a_deep_graph_with_no_loop_needs_no_recursion():
    def program(x):
        for k in np.random.default_rng(2).integers(5, size=3000):
            x = (np.negative, np.abs, np.flip, lambda a: a - 0.5, lambda a: a * 0.75)[k](x)
        return x

    assert_computes(program, U[0], target="numpy")


def test_signed_zeros_in_a_table_are_told_apart():
    def program(u):
        return [u := np.copysign(np.roll(u, 1), 0.0 if k % 3 else -0.0) for k in range(40)]

    assert "for " in assert_computes(program, U[0], target="numpy")
