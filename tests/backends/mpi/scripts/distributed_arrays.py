"""Run under `mpiexec` by `test_distributed.py`, with a folder and the names of the parts to run."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import stencil_nb
from stencil_nb import distributed
from stencil_nb.distributed import files

FOLDER, SHAPE = Path(sys.argv[1]), (23, 9)
SOURCES = np.array([2, 2, -3]), np.array([4, 4, 0])


def start(i, j):
    return (i * 7 + j * j) % 11


def waves(P, Vx, weights, steps):
    heard = np.zeros(steps)
    for n in range(steps):
        Vx[1:-1] -= 0.5 * (P[1:] - P[:-1])
        P -= weights * (Vx[1:] - Vx[:-1])
        P[0] = P[-2]
        P[11, 4] += n
        np.add.at(P, SOURCES, 0.25)
        for k in range(3):
            Vx[SOURCES[0][k], SOURCES[1][k]] += k
        heard[n] = P[17, 2]
    return heard, P * 2, abs(P).max()


def same(got, want):
    assert_array_equal(distributed.gather(got, root=None), want, strict=True)


def making():
    want = np.fromfunction(start, SHAPE)
    made = distributed.from_function(start, SHAPE)
    same(made, want)
    assert_array_equal(made.local, want[made.owned])
    assert made.local.size <= 1.2 * made.size / distributed.ranks()
    same(distributed.zeros(2, np.int8), np.zeros(2, np.int8))
    same(distributed.full((3, 40, 50), np.arange(50)), np.full((3, 40, 50), np.arange(50)))
    last = distributed.ranks() - 1
    scattered = distributed.scatter(want.T if distributed.rank() == last else None, root=last)
    assert (distributed.gather(scattered) is None) == (distributed.rank() > 0)
    same(scattered, want.T)
    with pytest.raises(TypeError, match="has to give the array"):
        distributed.scatter(None)
    with pytest.raises(ZeroDivisionError):
        distributed.from_function(lambda i: 1 // int(i[0]), 9)

    class Unpicklable(Exception):
        pass

    def fail_on_the_last(i):
        if distributed.rank() == last:
            raise Unpicklable("no such profile")
        return i

    with pytest.raises(Unpicklable if distributed.rank() == last else RuntimeError, match="no such profile"):
        distributed.from_function(fail_on_the_last, 900)


def kernels():
    P, Vx, weights = distributed.from_function(start, SHAPE), distributed.zeros((24, 9)), np.arange(9) / 16
    wants = np.fromfunction(start, SHAPE), np.zeros((24, 9))
    compiled = stencil_nb.stencil(waves)
    for steps in (7, 7):
        for got, want in zip(compiled(P, Vx, weights, steps), waves(*wants, weights, steps), strict=True):
            same(got, want)
    same(P, wants[0])
    same(Vx, wants[1])
    assert not compiled.report.fallbacks
    assert f"{distributed.ranks()} rank" in repr(compiled.report)
    assert ": owns " in compiled.report.source("mpi")


def blocks():
    def step(u, v):
        for _ in range(3):
            v[:] = np.roll(u, (1, -1), (0, 1)) + np.roll(u, 1, 1) % 3
            u, v = v, u
        return u.max(axis=1), u.sum()

    def flip(u):
        u *= -1

    def shuffle(u, order):
        u[:] = u[:, order]

    ranks, shape = distributed.ranks(), (24, 23)
    arrays = [distributed.from_function(start, shape) for _ in range(2)]
    wants = [np.fromfunction(start, shape) for _ in range(2)]
    for grid in dict.fromkeys([(ranks // 2 or 1, ranks // (ranks // 2 or 1)), (1, ranks)]):
        compiled = stencil_nb.stencil(step, target=f"mpi:{grid[0]}x{grid[1]}", strict=True)
        for got, want in zip([*compiled(*arrays), *arrays], [*step(*wants), *wants], strict=True):
            same(got, want)
        u = arrays[0]
        assert_allclose(u.local.shape, np.divide(shape, grid), atol=0.99)
        assert_array_equal(u.local, wants[0][u.owned])
        assert u[17, 20] == wants[0][17, 20]
        distributed.save(FOLDER / "blocks.npy", u)
        assert_array_equal(np.load(FOLDER / "blocks.npy"), wants[0])
    u, want = distributed.from_function(start, (80, 80)), np.fromfunction(start, (80, 80))
    order = np.arange(80) * 3 % 80
    stencil_nb.stencil(flip, target=f"mpi:2x{ranks // 2}")(u)
    stencil_nb.stencil(shuffle, strict=True)(u, order)  # Only slabs can do this.
    same(u, -want[:, order])
    assert u.local.shape == (u + 1).local.shape == (40, 160 // ranks)
    with pytest.raises(ValueError, match=f"mpi:5x5 needs 25 ranks, and the script has {ranks}"):
        stencil_nb.stencil(shuffle, target="mpi:5x5")(u, order)


def interior():
    def skewed(u):
        for _ in range(7):
            u[1:-1, 1:-1] = (u[2:, 1:-1] + 3 * u[:-2, 2:] + u[1:-1, :-2]) % 101

    u, want = distributed.from_function(start, (90, 81)), np.fromfunction(start, (90, 81))
    compiled = stencil_nb.stencil(skewed, target="mpi:2x2", schedule="overlap=on,depth=2", strict=True)
    compiled(u)
    skewed(want)
    same(u, want)
    assert "while the halos are on their way" in compiled.report.kernels[0].schedule


def slabs():
    """Whatever blocks a loop has worked in, the script sees whole rows."""

    def spread(u, v, steps):
        for _ in range(steps):
            change = (u[2:, 1:-1] + u[1:-1, :-2]) % 7
            v[1:-1, 1:-1] = change
            u, v = v, u
        return change

    def rows_of(array):
        first, stop = (len(array) * (distributed.rank() + k) // distributed.ranks() for k in (0, 1))
        return slice(first, stop), slice(0, array.shape[1])

    compiled, shape = stencil_nb.stencil(spread, strict=True), (24, 60)
    u, v = distributed.from_function(start, shape), distributed.zeros(shape)
    want, other = np.fromfunction(start, shape), np.zeros(shape)
    for steps, is_in_blocks in (301, True), (2, False), (300, True):
        change, wanted = compiled(u, v, steps), spread(want, other, steps)
        text = compiled.report.kernels[-1].distribution
        assert ("along axis 1" in text or "along axes 0 and 1" in text) == is_in_blocks, text
        for array, whole in (u, want), (v, other), (change, wanted), (u + 1, want + 1):
            assert array.owned == rows_of(array)
            assert_array_equal(array.local, whole[array.owned])
    v.local[...] = u.local
    same(v, want)
    solids = distributed.full((16, 16, 16, 17), 1.0)
    assert solids.owned[:2] == (solids + 1).owned[:2] == rows_of(solids)


def kept_views():
    def smooth(u, v):
        for _ in range(3):
            v[1:-1, 1:-1] = u[2:, 1:-1] + u[1:-1, :-2]
            u, v = v, u

    def summed(u, v):
        smooth(u, v)
        return u.sum()

    shape = 24, 23
    u, v = (distributed.from_function(start, shape) for _ in range(2))
    want, other = (np.fromfunction(start, shape) for _ in range(2))
    where, inner, row = u.owned, u[1:-1], u.local[1]
    for function, target in (smooth, "auto"), (summed, "auto"), (smooth, f"mpi:1x{distributed.ranks()}"):
        assert stencil_nb.stencil(function, target=target, strict=True)(u, v) == function(want, other)
        assert u.owned == where == v.owned
        assert_array_equal(row, want[where][1])
        row += 1
        for each in MPI.COMM_WORLD.allgather(where):
            want[each][1] += 1
        same(u, want)
        same(v, other)
    same(inner, want[1:-1])
    want = np.fromfunction(start, shape)
    u = distributed.from_function(start, shape)
    u.local[...] -= u.sum()
    same(u, want - want.sum())

    def through_both(u, own):
        for _ in range(3):
            u[1:-1, 1:-1] = u[2:, 1:-1] + u[1:-1, :-2]
            own += 1

    u, want = distributed.from_function(start, (24, 24)), np.fromfunction(start, (24, 24))
    stencil_nb.stencil(through_both)(u, u.local)
    through_both(want, want)
    same(u, want)


def outside_kernels():
    u, want = distributed.from_function(start, SHAPE), np.fromfunction(start, SHAPE)
    for each in (u, want):
        each[2:20:3, 1] = -1
        each[1:] += each[:-1]
    assert u[17, -2] == want[17, -2] and u[::-1].T[3, 4] == want[::-1].T[3, 4]
    assert_allclose(u.mean(), want.mean(), rtol=1e-15)
    same(u.sum(axis=0), want.sum(axis=0))
    same(u[3::4, ::2], want[3::4, ::2])
    with pytest.raises(TypeError, match="gather"):
        np.asarray(u)
    with pytest.raises(TypeError, match="fft2 cannot be used on a distributed array"):
        np.fft.fft2(u)
    with pytest.raises(ValueError, match="could not be broadcast"):
        u + u[1:]
    with pytest.raises(IndexError, match="index 23 is out of bounds"):
        u[np.array([1, 23])] = 0


def views():
    u, want = distributed.from_function(start, SHAPE), np.fromfunction(start, SHAPE)
    for view in (
        lambda a: a[3:3],
        lambda a: a.ravel()[5::2],
        lambda a: np.reshape(a, (9, 23)).T,
        lambda a: np.ravel(a.T, order="F"),
        lambda a: a.T.reshape(-1, order="F"),
        lambda a: a.real,
    ):
        same(view(u), view(want))
    assert u[5:5].sum() == 0
    for copying in (lambda: np.reshape(u, (9, 23), order="F"), lambda: u.ravel("F")):
        with pytest.raises(TypeError, match="Gather it first"):
            copying()
    with pytest.raises(ValueError, match="cannot reshape"):
        u.reshape(5, 5)
    with pytest.raises(OverflowError):
        distributed.full(4, 300, np.uint8)


def masked_updates(T, S):
    T[T > 7] *= 2
    hot = T > 3
    before = T[hot]
    T[hot] += np.sqrt(S[T > 3] - 4)  # No warning comes from the other elements.
    return before, before.sum(), np.max(T[hot]), len(before)


def complex_updates(z, T):
    z.real = T
    z.imag[1:] -= z.real[:-1]
    z.imag *= 2
    z.real[z.imag < -9] += 1
    return z.imag, T + z.real, z.real[3, 4]


def turn(z):
    for _ in range(3):
        z.real[1:] = z.imag[:-1]
        z.imag += z.real


def masks_and_parts():
    T, S, want = *(distributed.from_function(start, SHAPE) for _ in range(2)), np.fromfunction(start, SHAPE)
    z, wanted_z = distributed.full(SHAPE, 1j), np.full(SHAPE, 1j)
    with np.errstate(invalid="raise"):
        results = [*masked_updates(T, S), *complex_updates(z, T), T]
    wants = [*masked_updates(want, want.copy()), *complex_updates(wanted_z, want), want]
    stencil_nb.stencil(turn, strict=True)(z)
    turn(wanted_z)
    for got, wanted in zip([*results, z], [*wants, wanted_z], strict=True):
        same(got, wanted)
    with pytest.raises(TypeError, match="need equal masks"):
        T[T > 3] = T[T > 4]
    with pytest.raises(TypeError, match="Cannot cast ufunc 'multiply' output"):
        T[T > 3] *= 1j
    with pytest.raises(IndexError, match="boolean index did not match"):
        T[T[1:] > 3] *= 2


def reporting(u, steps, me, seen):
    for n in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        if n % 20 == 0:
            most = u.max()
            if me == 0:
                seen.append((n, most))


def chatty(u, steps, me, seen):
    for n in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        if me == 0:
            seen.append(n)
        u[0] += 1


def logging(u, steps, me, seen):
    for n in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        seen.append((me, n, u[17, 2], u.max()))


def every_rank_logs():
    u, want = distributed.from_function(start, SHAPE), np.fromfunction(start, SHAPE)
    seen, wanted, compiled = [], [], stencil_nb.stencil(strict=True)(logging)
    compiled(u, 50, distributed.rank(), seen)
    logging(want, 50, distributed.rank(), wanted)
    assert seen == wanted
    assert "loop n from" in compiled.report.source("ir")


def sparing(u, steps, me, seen):
    for n in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        if n % 20 == 0 and distributed.rank() == 0:
            seen.append(n)


def note(u, me, seen):
    most, first = u.max(), u[3, 4]  # Only one rank has a use for these.
    if me == 0:
        seen.append((most, first))


def helped(u, steps, me, seen):
    for _ in range(3):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        note(u, me, seen)
    u *= 2
    note(u, me, seen)


def one_rank_reports():
    for function, is_a_whole_loop in ((reporting, True), (sparing, True), (chatty, False), (helped, False)):
        u, want = distributed.from_function(start, SHAPE), np.fromfunction(start, SHAPE)
        seen, wanted, compiled = [], [], stencil_nb.stencil(strict=True)(function)
        compiled(u, 50, distributed.rank(), seen)
        function(want, 50, distributed.rank(), wanted)
        same(u, want)
        assert seen == wanted and bool(seen) == (distributed.rank() == 0)
        is_a_whole_loop |= function is chatty and distributed.ranks() == 1  # Every rank logs, then.
        assert ("loop n from" in compiled.report.source("ir")) == is_a_whole_loop


def ranks_that_differ():
    @stencil_nb.stencil
    def scale(u, factor):
        for _ in range(3):
            u *= factor

    u, is_first = distributed.full(SHAPE, 1.0), distributed.rank() == 0
    scale(u, 2.0)
    scale(u, np.float64(2) if is_first else 2.0)  # Only one rank has to capture this anew.
    if distributed.ranks() > 1:
        with pytest.raises(ValueError, match="ranks 0 and 1 are at multiply with different arrays, scalars"):
            scale(u, 2.0 if is_first else 3.0)
        with pytest.raises(ValueError, match="rank 0 is at the reading of an element, and rank 1 at gather"):
            u[3, 4] if is_first else distributed.gather(u)
        with pytest.raises(ValueError, match=r"the NumPy array \w+ differs between the ranks"):
            u * np.random.default_rng(distributed.rank()).random(9)
        for call in (np.max, distributed.gather):
            v = u + 1
            with pytest.raises(ValueError, match="with different arrays"):
                call(u if is_first else v)
    same(u, np.full(SHAPE, 64.0))


def one_rank_alone():
    def scaled(picture, u):
        return picture / u.size + np.ones(u.shape), u[1:]

    u = distributed.zeros(SHAPE)
    if distributed.rank() == 0:
        picture, view = stencil_nb.stencil(strict=True)(scaled)(np.full(SHAPE, 207.0), u)
        assert (picture == 2).all() and view.shape == (22, 9)
    MPI.COMM_WORLD.Barrier()


def types():
    def kinds(u, plain):
        u += 1
        return [isinstance(each, np.ndarray) for each in (u, u[1:], u[3:3], u * 2, plain)]

    answers = stencil_nb.stencil(kinds)(distributed.zeros(SHAPE), np.zeros(3))
    assert answers == [False, False, True, False, True]


def float_errors():
    """Each error is in one element, and so on one rank."""

    def grow(u, v, log):
        for n in range(60):
            v += 1
            u[1:-1] = u[1:-1] * u[1:-1] + 0 * u[2:]
            log.append(n)

    def outcome(function, settings, make):
        u, v, log = make(1.0), make(0.0), []
        u[20, 7], u[2, 2] = 2, 1e-200 if settings == {"all": "raise"} else 1
        try:
            with np.errstate(**{"call": lambda *given: log.append(given)} | settings):
                function(u, v, log)
        except FloatingPointError as error:
            log.append(str(error))
        return log, u, v

    def masked_root(u, v, log):
        u[u > 1] = np.sqrt(u[u > 1] - 2)
        u[u < 1] = np.sqrt(u[u < 1] - 2)

    for function, settings in (
        (grow, {"over": "raise"}),
        (grow, {"all": "raise"}),
        (grow, {"over": "call", "invalid": "ignore"}),
        (lambda u, v, log: 1 / (u - 2), {"all": "raise"}),
        (lambda u, v, log: np.multiply(u, 1e308, out=v), {"over": "raise"}),
        (masked_root, {"invalid": "raise"}),
    ):
        wanted, *wants = outcome(function, settings, lambda value: np.full(SHAPE, value))
        for form in function, stencil_nb.stencil(function):
            log, *arrays = outcome(form, settings, lambda value: distributed.full(SHAPE, value))
            assert log == wanted and log, (log, wanted)
            for array, want in zip(arrays, wants, strict=True):
                same(array, want)
    with np.errstate(all="raise"):
        u = distributed.scatter([1, np.nan, 2, np.inf])
        assert np.isnan(np.log(u)[1]) and np.exp(u)[3] == u[2:].sum() == np.inf
    u = distributed.from_function(lambda i: i, 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        same(1 / (u + 1), 1 / np.arange(1, 10))
        assert (1 / u).max() == np.inf and len(caught) == (distributed.rank() == 0)
        (u * 1e300).astype(np.float32)
        assert caught and {each.filename for each in caught} == {__file__}, [*map(str, caught)]
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match="divide by zero encountered in divide"):
            1 / u


def refusals():
    @stencil_nb.stencil
    def sweep(u):
        for i in range(1, 23):
            u[i, 0] += u[i - 1, 0]

    with pytest.raises(stencil_nb.CompileError, match=r"cannot be distributed: .* goes through u in order"):
        sweep(distributed.zeros(SHAPE))


def saving():
    path = FOLDER / f"saved by {distributed.ranks()}.npy"
    layers = np.arange(3 * 40 * 50, dtype=np.float32).reshape(3, 40, 50)
    distributed.save(path.with_suffix(""), distributed.scatter(layers))
    assert_array_equal(np.load(path), layers, strict=True)

    def fail_half_way(draft, start, array):
        write_part(draft, start, array)
        if distributed.rank() == distributed.ranks() - 1:
            raise OSError("the disk is full")

    write_part, files._write_part = files._write_part, fail_half_way
    with pytest.raises(OSError, match="the disk is full"):
        distributed.save(path, distributed.zeros(SHAPE))
    files._write_part = write_part
    for saved in FOLDER.glob("saved by *.npy"):
        same(distributed.load(saved), layers)
    same(distributed.load(FOLDER / "foreign.npy"), np.arange(35.0).reshape(5, 7).T)
    with pytest.raises(ValueError, match=r"cut\.npy is not a whole"):
        distributed.load(FOLDER / "cut.npy")
    with pytest.raises(FileNotFoundError, match=r"missing.u\.npy'$"):
        distributed.save(FOLDER / "missing" / "u.npy", distributed.zeros(4))


for name in sys.argv[2:]:
    globals()[name]()
    if distributed.rank() == 0:
        print(name)
