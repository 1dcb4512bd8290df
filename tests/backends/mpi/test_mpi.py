"""Cells on real MPI ranks. The tests go by their rank counts, since a new count starts new ranks."""

import math
import os
import random
import re
import signal
import threading
from functools import partial

import numpy as np
import pytest
from support.cases import CASES, WORKLOADS, check
from support.generators.time_loops import SHAPINGS, Sweeps, draw_schedule
from support.oracle import ROOT, assert_matches, prepare, read_case, run
from support.random_programs import seeds
from support.stopping import LOOPS, assert_whole_step, interrupt_when, state

import stencil_nb
from stencil_nb.compile.backends.mpi.notebook import cluster
from stencil_nb.compile.errors import RankError

pytestmark = [pytest.mark.xdist_group("mpi"), pytest.mark.usefixtures("ranks_end_with_the_module")]
BASIC = [path for path in CASES if path.parent.name == "basic"]
SMOOTH = "for n in range(steps):\n    u[1:-1] = 0.5 * (u[2:] + u[:-2])\n"


def on_each(count, name, *arguments):
    from support import rank_functions

    return cluster.ranks_for(count).call(getattr(rank_functions, name), [arguments] * count)


def check_distributed(path, count):
    report = check(path, f"mpi:{count}", **({"size": (21, 5)} if path in WORKLOADS else {}))
    assert report.target == f"mpi:{count}"
    assert not any(kernel.undistributed for kernel in report.kernels)
    assert any(re.search("in slabs|blocks along", kernel.distribution) for kernel in report.kernels)


def slow(paths):
    return [pytest.param(path, marks=pytest.mark.slow) for path in paths]


def grid(steps=6, planes=30):
    return {"u": np.arange(planes * 7.0).reshape(planes, 7) % 11, "steps": steps}


@pytest.mark.parametrize("path", [*BASIC, *slow(WORKLOADS)], ids=lambda path: path.stem)
@pytest.mark.sampled(2)
def test_on_two_ranks(path):
    check_distributed(path, 2)


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in CASES if path not in BASIC], ids=lambda path: path.stem)
def test_other_cases(path):
    check(path, "mpi:2")


def test_the_report_and_the_code_show_the_decomposition():
    report = assert_matches(SMOOTH, grid, target="mpi:2", schedule="halo=3")
    assert "2 ranks" in repr(report)
    assert "u in slabs along axis 0; halos once in 3 iterations of the loop on line 1" in repr(report)
    assert report.transfer_seconds > 0
    assert "u: owns planes 0:15, halo 15:18" in report.source()
    assert "exchange(me, channel" in report.source()
    assert "gets u[7:10, 0:7] from rank 0" in report.source("mpi:3")


def test_what_cannot_be_distributed_runs_here_and_says_why():
    cell = "u += 1\nprint(end='')\nfor i in range(1, 30):\n    u[i, 0] += u[i - 1, 0]\nu *= 2"
    report = assert_matches(cell, grid, target="mpi:2")
    assert "from line 4 ran on this process's threads, and not on the ranks, because" in repr(report)


def test_shifted_views_of_one_array_are_scattered_and_gathered():
    setup = "base = np.arange(31 * 6 * 8.0).reshape(31, 6, 8); a, b = base[:-1, 1:, :-1], base[1:, 1:, 1:]"
    cell = "for n in range(3):\n    a[1:] += b[:-1]\n    b *= 0.5"
    report = assert_matches(cell, partial(prepare, setup), target="mpi:2")
    assert "in slabs" in report.kernels[0].distribution


def test_an_error_in_the_data_is_numpys_own():
    cell = f"{SMOOTH}    u[where, 1] += 1\n    where += 9"
    assert_matches(cell, lambda: grid() | {"where": np.array([2, 4])}, target="mpi:2", raises="IndexError")


def test_python_between_the_steps_sees_and_changes_the_arrays():
    cell = f"{SMOOTH}    print(u[14, 3], u.max())\n    if n == 2: u.sort(axis=0)"
    assert_matches(cell, grid, target="mpi:2", strict=False)


def test_an_interrupt_leaves_a_whole_step_and_the_ranks():
    run(LOOPS["for"], state(50, 3), target="mpi:2")
    namespace, pids, begun = state(50, 10**15), cluster.ranks_for(2).pids, threading.Event()
    threading.Timer(1, begun.set).start()
    interrupt_when(begun.is_set)
    with pytest.raises(KeyboardInterrupt):
        run(LOOPS["for"], namespace, target="mpi:2")
    assert_whole_step(namespace)
    assert cluster.ranks_for(2).pids == pids


def test_a_killed_rank_gives_an_error_and_leaves_the_arrays_as_they_were(tmp_path):
    def kill():
        threading.Timer(0.3, os.kill, (cluster.ranks_for(2).pids[1], signal.SIGKILL)).start()

    # The first loop's result has been gathered into `u` by the time that the rank dies.
    cell = f"{SMOOTH}frames[0] = u\nkill()\nsteps = 10**15\n{SMOOTH}"
    frames = np.lib.format.open_memmap(tmp_path / "frames.npy", "w+", float, (2, 30, 7))
    namespace, saved = grid() | {"kill": kill, "frames": frames}, grid()
    exec(SMOOTH, saved)
    u = namespace["u"]
    with pytest.raises(RankError, match="rank 1 died") as raised:
        run(cell, namespace, target="mpi:2")
    assert not isinstance(raised.value.__context__, RankError)
    assert namespace["u"] is u and namespace["steps"] == 6 and "n" not in namespace
    np.testing.assert_array_equal(u, grid()["u"])
    np.testing.assert_array_equal(np.load(tmp_path / "frames.npy")[0], saved["u"])
    assert "frames (in a file or shared memory)" in raised.value.__notes__[-1]
    assert_matches(SMOOTH, grid, target="mpi:2")


@pytest.mark.slow
def test_a_killed_rank_leaves_overlapping_views_of_a_file_with_their_values(tmp_path):
    """Such views are gathered by way of a staging array, which must not be stored when nothing came."""
    mapped = np.asarray(np.memmap(tmp_path / "field", float, "w+", shape=(31, 8)))
    mapped[...] = 1
    namespace = {"a": mapped[:-1, :-1], "b": mapped[1:, 1:], "steps": 2}
    cell = "for n in range(steps):\n    a[1:] = b[:-1]"
    run(cell, namespace, target="mpi:2", strict=True)
    threading.Timer(1.5, os.kill, (cluster.ranks_for(2).pids[1], signal.SIGKILL)).start()
    with pytest.raises(RankError, match="rank 1 died") as raised:
        run(cell, namespace | {"steps": 10**9}, target="mpi:2", strict=True)
    assert not isinstance(raised.value.__context__, RankError)
    assert (mapped == 1).all()


def test_an_exception_on_one_rank_arrives_once_on_the_users_line():
    from support import rank_functions

    @stencil_nb.stencil(target="mpi:2")
    def shift(u):
        u[1:] += u[:-1]

    cluster.ranks_for(2).call(rank_functions.fail_in_the_next_launch, [(False,), (True,)])
    u = np.arange(20.0)
    with pytest.raises(RankError, match="rank 1 raised MemoryError: no room for a halo") as raised:
        shift(u)
    assert any(str(entry.statement).strip() == "u[1:] += u[:-1]" for entry in raised.traceback)
    assert not isinstance(raised.value.__context__, RankError)
    np.testing.assert_array_equal(u, np.arange(20.0))


QUICK = [path for path in WORKLOADS if path.stem in ("heat3d", "acoustic3d", "gray_scott", "red_black")]


@pytest.mark.parametrize(
    "path",
    [*QUICK, *slow(BASIC + [path for path in WORKLOADS if path not in QUICK])],
    ids=lambda path: path.stem,
)
@pytest.mark.sampled(2)
def test_on_three_ranks(path):
    check_distributed(path, 3)


def test_the_ranks_hold_separate_slabs():
    namespace = grid(planes=31)
    run(SMOOTH, namespace, target="mpi:3", schedule="halo=2")
    held = on_each(3, "blocks_held")
    assert [shapes for _, shapes in held] == [{"u": (12, 7)}, {"u": (14, 7)}, {"u": (13, 7)}]
    assert len(set(cluster.ranks_for(3).pids) - {os.getpid()}) == 3
    np.testing.assert_array_equal(np.concatenate([slab for slab, _ in held]), namespace["u"])


@pytest.mark.parametrize("order", ["first", "last"])
def test_each_rank_holds_only_its_part_of_a_lattice(order):
    path = ROOT / f"benchmarks/cells/everyday/lattice_components_{order}.py"
    setup, cell, options = read_case(path)
    fresh = partial(prepare, f"{setup}steps = 5", path)
    report = assert_matches(cell, fresh, target="mpi:3", rtol=float(options["rtol"]), schedule="halo=2")
    assert not report.fallbacks and not any(kernel.undistributed for kernel in report.kernels)
    assert "all ranks meet" not in report.kernels[0].distribution
    whole = fresh()["f"].shape
    for _, shapes in on_each(3, "blocks_held"):
        assert shapes["f"][1] <= whole[1] // 3 + 7
    assert max(on_each(3, "largest_buffer")) < 0.37 * math.prod(whole)


@pytest.mark.parametrize("head", ["for n in range(1200, 0, -2):", "while n < 600:\n    n += 1"])
def test_a_log_of_reductions_is_completed_after_many_steps(head):
    body = "u[1:] = (u[:-1] + n) % 17", "total = u.sum()", "log.append((n, total / 2, u[9].max()))"
    cell = "\n    ".join([head, *body])
    report = assert_matches(cell, lambda: grid() | {"log": [], "n": 0}, target="mpi:3")
    assert "all ranks meet" not in report.kernels[0].distribution
    assert "logs combined once in up to 509 iterations" in report.kernels[0].distribution


def test_extremes_and_counts_down_the_cut_axis_take_one_meeting():
    cell = "for n in range(3):\n    u -= u.min(axis=0) - (u > 5).sum(axis=0)"
    report = assert_matches(cell, partial(grid, planes=3000), target="mpi:3")
    assert "u in slabs along axis 0" in report.kernels[0].distribution
    assert report.source("ir:mpi.merge_allreduces").count("allreduce") == 1


def test_probes_are_recorded_without_a_meeting():
    cell = f"{SMOOTH}    trace[n] = u[20, 3]\n    heard[n] = u[rows, 2]\n    log.append(u[4, 4])"

    def fresh():
        records = {"trace": np.ones(9), "heard": np.ones((3, 9)).T, "log": []}
        return grid(7) | records | {"rows": np.array([1, 15, -2])}

    report = assert_matches(cell, fresh, target="mpi:3")
    assert "in slabs" in report.kernels[0].distribution
    assert "all ranks meet" not in report.kernels[0].distribution


@pytest.mark.parametrize("seed", seeds(range(2), range(2, 80)))
def test_time_loops_under_any_schedule(seed):
    on_each(3, "thread_eagerly")
    program, rng = Sweeps(seed), random.Random(seed)
    setup = program.setup(rng)
    for threads in (3, 6, 9):
        ranks = f"halo={rng.choice([1, 2, 3, 4])},overlap={rng.choice(['on', 'on', 'off'])}"
        schedule = f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]},{ranks}"
        print(f"{setup}\n# %% stencil -t mpi:3 --threads {threads} --schedule {schedule}\n{program.cell}\n")
        assert_matches(
            program.cell, partial(prepare, setup), target="mpi:3", threads=threads, schedule=schedule
        )


@pytest.mark.parametrize("shaping", ["pair=on", "spare=on", "spare=off,pair=off"])
@pytest.mark.parametrize(
    "step", ["u[1:-1, 1:-1] = u[2:, 1:-1] + 3 * u[:-2, 2:]", "u += np.roll(u, 1, 0) * np.roll(u, -1, 0)"]
)
@pytest.mark.sampled(4)
def test_the_interior_overlaps_the_exchange(step, shaping):
    on_each(3, "thread_eagerly")
    setup, cell = (
        "u = np.arange(330 * 20, dtype=np.uint32).reshape(330, 20)",
        f"for n in range(23):\n    {step}",
    )
    for threads, settings in (
        (3, "depth=4,tile=off"),
        (6, "depth=2,halo=6,tile=8,split=2x1"),
        (6, "depth=2,split=1x2"),
    ):
        schedule = f"overlap=on,{shaping},{settings}"
        report = assert_matches(
            cell, partial(prepare, setup), target="mpi:3", threads=threads, schedule=schedule
        )
        assert "while the halos are on their way" in report.kernels[0].schedule


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (
            "flux = u[1:, 1:] - 3 * u[:-1, :-1]\n    u[1:-1, 1:-1] += flux[1:, :-1] - flux[:-1, 1:]",
            (130, 121),
        ),
        ("u += np.roll(u, 1, 0) * np.roll(u, -1, 1)", (130, 121)),
        (
            "u[1:-1, 1:-1] = u[2:, 1:-1] + 3 * u[:-2, 2:] + u[1:-1, :-2]\n    u[:, 0] = u[:, 1]",
            (100, 101, 20),
        ),
    ],
    ids=["folded", "periodic", "pencils"],
)
@pytest.mark.slow
def test_the_interior_of_a_block_overlaps_the_exchange(step, shape):
    on_each(4, "thread_eagerly")

    def fresh():
        return {"np": np, "u": np.random.default_rng(0).integers(0, 2**32, shape, np.uint32)}

    for threads, settings in (
        (4, "halo=1"),
        (4, "depth=4,tile=off"),
        (8, "depth=2,halo=4,tile=8,split=2x1"),
        (16, "depth=2,split=2x2"),
    ):
        options = {"target": "mpi:2x2" + "x1" * (len(shape) - 2), "threads": threads}
        cell, schedule = f"for n in range(13):\n    {step}", f"overlap=on,{settings}"
        report = assert_matches(cell, fresh, schedule=schedule, **options)
        assert "while the halos are on their way" in report.kernels[0].schedule


def matrices():
    A, B = np.random.default_rng(0).random((2, 300, 300)) / 150
    return {"np": np, "A": A.copy(), "B": B.copy(), "x": np.ones(300), "log": []}


@pytest.mark.parametrize(
    "cell",
    [
        "C = A @ B",
        "for n in range(5):\n    A[1:-1] = A[2:] + A[:-2]\n    A += 0.1 * (B @ A + A @ B.T)",
        "for n in range(5):\n    y = A @ x\n    log.append(np.sqrt(y @ y))\n    x = y / np.sqrt(y @ y)",
        *slow(["for n in range(14):\n    A = 9 * A @ A"]),
    ],
)
def test_each_rank_holds_only_its_part_of_a_dense_product(cell):
    report = assert_matches(cell, matrices, target="mpi:4", rtol=1e-12)
    assert not report.blas_calls and not any(kernel.undistributed for kernel in report.kernels)
    assert max(on_each(4, "largest_buffer")) < 0.3 * 300 * 300


@pytest.mark.slow
def test_an_exception_in_a_product_leaves_no_rank_waiting():
    from support import rank_functions

    cluster.ranks_for(4).call(rank_functions.fail_in_products, [(rank == 2,) for rank in range(4)])
    namespace = matrices()
    with pytest.raises(RankError, match="MemoryError: no room for a panel"):
        run("for n in range(3):\n    A += A @ B", namespace, target="mpi:4")
    np.testing.assert_array_equal(namespace["A"], matrices()["A"])


@pytest.mark.slow
@pytest.mark.parametrize("path", [*BASIC, *WORKLOADS], ids=lambda path: path.stem)
@pytest.mark.parametrize("ranks", ["2x2", "2x2x2"], scope="module")
def test_on_a_grid_of_ranks(path, ranks):
    check_distributed(path, ranks)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_time_loops_in_blocks_under_any_schedule(seed):
    on_each(4, "thread_eagerly")
    program, rng = Sweeps(seed), random.Random(seed)
    setup = program.setup(rng, is_wide=seed % 2 == 1)
    target = rng.choice(["mpi:2x2", "mpi:2x2", "mpi:1x4", "mpi:2x1x2", "mpi:2x2x1"])
    schedule = (
        f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]},halo={rng.choice([1, 2, 3, 4])},overlap=on"
    )
    assert_matches(
        program.cell, partial(prepare, setup), target=target, threads=rng.choice([4, 8]), schedule=schedule
    )


@pytest.mark.parametrize("planes", [5, 40])
@pytest.mark.slow
def test_eight_ranks_and_more_ranks_than_planes(planes):
    cell = f"{SMOOTH}    top = u.max()"
    report = assert_matches(
        cell, lambda: {"u": np.arange(planes * 3.0).reshape(planes, 3) % 11, "steps": 4}, target="mpi:8x1"
    )
    assert "in slabs along axis 0" in report.kernels[0].distribution
    assert sorted(len(slab) for slab, _ in on_each(8, "blocks_held")) == sorted(
        map(len, np.array_split(range(planes), 8))
    )
