"""Ranks that each have a GPU: real MPI, with the emulator, a stand-in for CuPy, or a card."""

import importlib.util
import os
import random
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.cases import CASES, WORKLOADS, check
from support.generators.time_loops import Sweeps
from support.oracle import ROOT, assert_matches, prepare, run, usable
from support.random_programs import check_hostile
from support.stopping import LOOPS, assert_whole_step, interrupt_when, state

import stencil_nb
from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.backends.mpi.availability import mpiexec
from stencil_nb.compile.backends.mpi.notebook import cluster
from stencil_nb.compile.errors import RankError
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.session.listings import title
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.widgets.sampling.fields import sample
from stencil_nb.widgets.sampling.watch import Watch

pytestmark = pytest.mark.xdist_group("mpi")
TWO, FOUR = "mpi:2+cupy:emulated", "mpi:2x2+cupy:emulated"
BASIC = [path for path in CASES if path.parent.name == "basic"]
SMOOTH = "for n in range(steps):\n    u[1:-1] = 0.5 * (u[2:] + u[:-2])\n"
SCHEDULES = ["", "resident=off,overlap=on", "resident=off,halo=1", "halo=3,overlap=on", "depth=2,halo=5"]


@pytest.fixture(scope="module", autouse=True)
def ranks_end_with_the_module():
    yield
    cluster.stop()


def grid(steps=6):
    return {"u": np.arange(30 * 7.0).reshape(30, 7) % 11, "steps": steps}


def run_script(ranks, kind, *parts, **environment):
    script = Path(__file__).with_name("scripts") / "ranks_with_gpus.py"
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests", *sys.path)))}
    command = [mpiexec(), "-n", str(ranks), sys.executable, script, kind, *parts]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=400, input=""
    )
    assert done.stdout.split() == list(parts), done.stderr


@pytest.mark.parametrize(
    "parts",
    [
        "choice_of_cards awareness both_paths overlap",
        pytest.param(
            "results ranks_that_tune_apart few_looks staying errors products", marks=pytest.mark.slow
        ),
    ],
)
def test_a_script_on_a_stand_in_for_cupy(parts):
    usable(TWO)
    run_script(3, "fake", *parts.split(), UCX_TLS="self,sm")


@pytest.mark.gpu
@pytest.mark.parametrize("awareness", ["", "0"], ids=["as_mpi_says", "staged"])
def test_a_script_on_a_card(awareness):
    usable("cupy")
    if not (importlib.util.find_spec("mpi4py") and mpiexec()):
        pytest.skip("there is no mpi4py, or no mpiexec")
    run_script(2, "real", "results", "errors", "products", STENCIL_NB_GPU_AWARE_MPI=awareness)


@pytest.mark.gpu
@pytest.mark.parametrize("path", WORKLOADS[:3], ids=lambda path: path.stem)
def test_cells_on_cards(path):
    usable("cupy")
    check(path, usable("mpi:2+cupy"), size=(21, 5))


def test_the_report_and_the_code_of_a_cell_with_logs():
    cell = f"{SMOOTH}    trace[n] = u[20, 3]\n    log.append(u.max())"
    fresh = lambda: grid() | {"trace": np.ones(9), "log": []}  # noqa: E731
    report = assert_matches(cell, fresh, target=usable(TWO), schedule="halo=3")
    assert "halos once in 3 iterations" in repr(report) and "logs combined" in repr(report)
    assert "messages pass through pinned memory" in repr(report) and "ran in emulation" in repr(report)
    assert "// exchange u" in report.source() and "// wait for u" in report.source()
    assert "//   u: owns planes 0:10, halo 10:13" in report.source("mpi:3+cupy")
    assert [title(name) for name in ("mpi+cupy", FOUR)] == ["GPU ranks", "2x2 GPU ranks"]


@pytest.mark.parametrize("name", ["mpi+jax", "mpi:+cupy", "mpi:2+cupy:1", "cupy+mpi", "mpi:0+cupy:emulated"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match=r"unknown target|must be 1 or more"):
        stencil_nb.run("", {}, name)


def test_without_a_card_the_error_says_so(fake):
    usable(TWO)
    fake.cards = 0
    with pytest.raises(ValueError, match=r"'mpi:2\+cupy' is not available: CuPy finds 0 GPUs"):
        stencil_nb.run(SMOOTH, grid(), "mpi:2+cupy")
    fake.cards = 3
    assert stencil_nb.run(SMOOTH, grid(), "numpy").source("mpi+cupy").startswith("// 3 ranks")


def test_nvrtc_compiles_the_packing():
    pytest.importorskip("cupy")
    source = (ROOT / "stencil_nb/compile/backends/mpi/gpu/copy_boxes.cuh").read_text()
    assert nvrtc.compile_source(source, "sm_75").usage


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_errors_in_the_data_are_numpys_own(schedule):
    options = {"target": usable(TWO), "schedule": schedule}
    cell = f"{SMOOTH}    u[where, 1] += 1\n    where += 9"
    assert_matches(cell, lambda: grid() | {"where": np.array([2, 4])}, raises="IndexError", **options)
    growing = f"{SMOOTH}    u[20:] *= 1e70\n    log[n] = u[14, 0]"
    assert_matches(growing, lambda: grid(9) | {"log": np.zeros(9)}, **options)
    assert_matches(SMOOTH + "    if n == 2: u.sort(axis=0)", grid, strict=False, **options)


@pytest.mark.slow
def test_an_interrupt_leaves_a_whole_step_and_a_killed_rank_an_error():
    run(LOOPS["for"], state(50, 3), target=usable(TWO))
    namespace, pids, begun = state(50, 10**15), cluster.ranks_for(2).pids, threading.Event()
    threading.Timer(2, begun.set).start()
    interrupt_when(begun.is_set)
    with pytest.raises(KeyboardInterrupt):
        run(LOOPS["for"], namespace, target=TWO)
    assert_whole_step(namespace)
    assert cluster.ranks_for(2).pids == pids
    namespace = grid(10**15)
    threading.Timer(2, os.kill, (pids[1], signal.SIGKILL)).start()
    with pytest.raises(RankError, match="rank 1 died"):
        run(SMOOTH, namespace, target=TWO)
    np.testing.assert_array_equal(namespace["u"], grid()["u"])


@pytest.mark.slow
@pytest.mark.parametrize("path", [*CASES, *WORKLOADS], ids=lambda path: path.stem)
def test_cells_on_two_ranks(path):
    check(path, usable(TWO), **({"size": (21, 5)} if path in WORKLOADS else {}))


@pytest.mark.slow
def test_draws_have_halos_and_copies_are_logged():
    cell = f"{SMOOTH}    u += rng.random(u.shape)\n    frames.append(u.copy())\nframes = np.array(frames)"
    setup = "u, rng, steps, frames = np.ones((64, 64)), np.random.default_rng(0), 6, []"
    assert_matches(cell, partial(prepare, setup), target=usable(TWO), strict=False, schedule="halo=3")


@pytest.mark.slow
def test_a_sparse_product_between_kernels():
    sparse = pytest.importorskip("scipy.sparse")
    cell = "for n in range(3):\n    u[1:] -= u[:-1]\n    u = A @ u\n    u /= u.max()"
    fresh = lambda: {"A": sparse.random(900, 900, 0.01, "csr", random_state=0), "u": np.arange(900.0) ** 2}  # noqa: E731
    report = assert_matches(cell, fresh, target=usable(TWO))
    assert not any(kernel.undistributed for kernel in report.kernels)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(500, 401), (12, 10, 8)])
def test_a_live_frame_is_taken_from_the_gpus(shape):
    u, frames = np.random.default_rng(0).random(shape), []
    namespace, watch = {"u": u.copy()}, Watch("u[::-1, 1:]")

    def observer(progress):
        watch.during_run(progress, namespace)
        frames.append((progress.step, watch.latest))

    observer.interval, observer.reads_variables = 0, True
    cell = "for n in range(2):\n    u[1:] += u[:-1]"
    run_cell(Session(Options(usable(TWO), strict=True), observer), cell, namespace)
    steps, frame = frames[-1]
    exec(cell.replace("2", str(steps)), {"u": u})
    assert steps
    np.testing.assert_equal(vars(frame), vars(sample("u[::-1, 1:]", u[::-1, 1:])))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_hostile_programs(seed):
    check_hostile(seed, target=usable(TWO), schedule=SCHEDULES[seed % len(SCHEDULES)])


@pytest.mark.slow
@pytest.mark.parametrize("path", [*BASIC, *WORKLOADS], ids=lambda path: path.stem)
def test_cells_on_a_grid_of_ranks(path):
    report = check(path, usable(FOUR), **({"size": (21, 5)} if path in WORKLOADS else {}))
    assert not any(kernel.undistributed for kernel in report.kernels)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_time_loops_under_any_schedule(seed):
    program, rng = Sweeps(seed), random.Random(seed)
    fresh, target = partial(prepare, program.setup(rng)), rng.choice([FOUR, "mpi:4x1+cupy:emulated"])
    assert_matches(program.cell, fresh, target=usable(target), schedule=SCHEDULES[seed % len(SCHEDULES)])
