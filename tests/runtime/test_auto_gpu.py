"""`auto` moves a loop to a GPU where that wins, and a card that fails costs only time.

The card is a stand-in, and time passes only with the iterations, at paces that the tests set.
"""

import collections
import subprocess
import sys
import types

import numpy as np
import pytest
from support.cases import CASES
from support.oracle import assert_matches, prepare, read_case, usable
from support.tiers import finish, tiers

import stencil_nb
from stencil_nb.compile.backends.batch_size import BatchSize
from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.cuda.run.launch import Launch
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.dispatch import gpu_choice
from stencil_nb.runtime.launch import offloading
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.session.tier_up import TierUp
from stencil_nb.system import machine

SETUP = "rng = np.random.default_rng(0); u, v, log = rng.random((20, 30)), np.zeros((20, 30)), []"
SMOOTH = "for n in range(nt):\n    u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])"
BUSY = """
top = 0.0
for n in range(nt):
    v[:] = 0.5 * (u + np.roll(u, 1, 0))
    u, v = v, u
    w = u * 2
    u[0, 0] += rng.random()
    top = max(top, u.max())
    log.append(u[3, 3])
    if n % 7 == 0: print(n, u[2, 2])
"""
may_have_a_gpu = machine.may_have_a_gpu.__wrapped__


@pytest.fixture
def world(monkeypatch, fresh_sites):
    """The seconds of an iteration on each side, those of starting a visit, and where the iterations ran."""
    world = types.SimpleNamespace(cpu=0.5, gpu=0.01, visit=0.0, time=0.0, ran=collections.Counter(), starts=0)
    advance, start, launch = Running.advance, Running.__init__, Launch.advance

    def spend(side, iterations):
        world.time += iterations * getattr(world, side)
        world.ran[side] += iterations
        return iterations

    def timed_advance(running, *arguments):
        iterations = advance(running, *arguments)
        return iterations if running.ready.build.target else spend("cpu", iterations)

    def timed_start(running, session, ready):
        world.time += world.visit * bool(ready.build.target)
        world.starts += bool(ready.build.target)
        start(running, session, ready)

    monkeypatch.setattr(Running, "advance", timed_advance)
    monkeypatch.setattr(Launch, "advance", lambda *arguments: spend("gpu", launch(*arguments)))
    monkeypatch.setattr(Running, "__init__", timed_start)
    monkeypatch.setattr(offloading, "now", lambda: world.time)
    monkeypatch.setattr(machine, "may_have_a_gpu", lambda: True)
    monkeypatch.setattr(gpu_choice, "card", gpu_choice._Card())
    monkeypatch.setattr(TierUp, "start_beside", lambda tier_up, job: finish(job))
    monkeypatch.setattr(BatchSize, "iterations", lambda size: 5)
    with tiers(lap=lambda: 5):
        yield world


def run(cell, nt=60, setup=SETUP, **options):
    return assert_matches(cell, lambda: prepare(setup, nt=nt), target="auto", strict=False, **options)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "fake":
        return request.getfixturevalue("fake")
    usable("cupy")
    return sys.modules["cupy"]


@pytest.mark.parametrize("cell", [SMOOTH, BUSY], ids=["smooth", "busy"])
def test_a_long_loop_moves_and_its_next_run_starts_there(world, cupy, cell):
    report = run(cell)
    assert world.ran["gpu"] >= 50 and report.target == "cupy" and report.transfer_seconds > 0
    assert report.choice.startswith("auto chose Numba") and "and the GPU (" in repr(report)
    world.ran.clear()
    assert run(cell).choice.startswith("auto chose the GPU (") and world.ran == {"gpu": 60}


def test_a_loop_that_ends_by_a_test_moves_once_it_has_run_for_long(world, fake):
    run("n = 0\nwhile u.max() < 60:\n    u += 1\n    n += 1")
    assert world.ran["gpu"] > 30


def test_an_inner_loop_visits_the_gpu_between_pythons_parts(world, fake):
    run(
        "for frame in range(4):\n    " + SMOOTH.replace("\n", "\n    ") + "\n    log.append(sorted(u[3]))", 15
    )
    assert world.starts == 4


def test_a_short_run_starts_no_card_until_it_has_been_repeated(world, fake):
    world.cpu = 0.01
    assert run(SMOOTH).target == "numba" and not gpu_choice.card.rates
    assert "cupy" in [run(SMOOTH).target for _ in range(6)]


def test_a_loop_that_is_quick_on_the_cpu_starts_no_card(world, fake, monkeypatch):
    monkeypatch.setattr(gpu_choice, "_LAP_SECONDS", 0.0)
    monkeypatch.setattr(gpu_choice, "_COMPILE_SECONDS", -10.0)
    world.cpu = 1e-6
    assert run(SMOOTH).target == "numba" and not gpu_choice.card.rates


def test_a_slower_gpu_is_left_for_good(world, fake):
    world.gpu = 0.6
    assert "It left the GPU: the CPU was the faster" in run(SMOOTH).choice
    run(SMOOTH)
    assert world.starts == 1 and world.ran["gpu"] <= 16


def test_transfers_count(world, fake):
    world.visit = 8.0
    assert [run(SMOOTH, nt).target for nt in (60, 12, 40)] == ["cupy", "numba", "cupy"]


def test_a_loop_that_python_keeps_taking_back_stays_on_the_cpu(world, fake):
    world.visit = 8.0
    run(SMOOTH + "\n    if n % 8 == 7: log.append(sorted(u[3]))", 80)
    assert world.starts == 1


def test_a_long_visit_brings_its_arrays_home_now_and_then(world, fake):
    world.gpu = 0.4
    run(SMOOTH, 100)
    assert world.starts == 4


@pytest.mark.parametrize(
    ("setup", "options"),
    [(SETUP, {"threads": 1}), (SETUP, {"schedule": "depth=1"}), (SETUP, {"on_warning": "error"})],
)
def test_what_asks_for_the_cpu_stays_there(world, fake, setup, options):
    assert run(SMOOTH, 60, setup, **options).target == "numba" and not world.starts


def test_a_card_that_does_not_start_is_asked_once(world, fake):
    asked = []

    def refuse():
        asked.append(1)
        raise RuntimeError("cudaErrorInsufficientDriver")

    fake.cuda.runtime.getDeviceCount = refuse
    assert "could not use the GPU: CuPy finds no GPU (cudaErrorInsufficientDriver)" in run(SMOOTH).choice
    assert run(BUSY).target == "numba" and len(asked) == 1


def test_a_full_card_is_tried_again_in_the_next_run(world, fake):
    fake.emulator.capacity = 3000
    assert "could not use the GPU: it had too little free memory" in run(SMOOTH).choice
    assert world.starts == 1 and not world.ran["gpu"]
    fake.emulator.capacity = 1 << 30
    assert run(SMOOTH).target == "cupy"


def test_a_card_that_stays_full_is_tried_seldom(world, fake):
    fake.emulator.capacity, world.visit = 3000, 1.0
    assert [run(SMOOTH).target for _ in range(4)] == ["numba"] * 4 and world.starts == 3


def test_an_overflow_on_the_gpu_warns(world, fake):
    report = run("for n in range(nt):\n    u *= 1e10\n    v += 1")
    assert report.target == "cupy" and world.ran["gpu"] > 20


def fail_from(fake, action, count, error=RuntimeError):
    """As on a card, every later call fails too. Returns the calls that were counted."""
    seen = []

    def before(called):
        seen.extend([called] * (called == action))
        if len(seen) > count:
            raise error("cudaErrorIllegalAddress")

    fake.before = before
    return seen


def forget_the_trouble():
    for choices in gpu_choice._choices.values():
        for choice in choices.values():
            choice.trouble, choice.next_try = "", 0.0


@pytest.mark.parametrize("action", ["alloc", "up", "launch", "down"])
@pytest.mark.parametrize(
    "cell",
    [
        BUSY,
        SMOOTH + "\n    v += u\n    assert v[0, 0] < 20",
        "while u[0, 0] < 40:\n    u += 1\n    v = v + u",
    ],
    ids=["busy", "failing check", "while"],
)
@pytest.mark.sampled(3)
def test_a_card_may_fail_at_any_point(world, fake, cell, action):
    run(cell, raises=...)
    calls = fail_from(fake, action, np.inf)
    run(cell, raises=...)
    assert calls
    for count in sorted({*range(0, len(calls), len(calls) // 4 + 1), *range(len(calls))[-2:]}):
        error = {"alloc": MemoryError, "launch": [RuntimeError, OSError][count % 2]}.get(action, RuntimeError)
        seen = fail_from(fake, action, count, error)
        report = run(cell, raises=...)
        if report and seen[count:] and action != "alloc":
            assert "cudaErrorIllegalAddress" in repr(report) and report.target == "numba"
        forget_the_trouble()


@pytest.mark.slow
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_any_cell_on_a_card_that_works_and_on_one_that_fails(world, fake, path):
    setup, cell, options = read_case(path)
    world.cpu, expected = 100.0, {"rtol": float(options.get("rtol", 0)), "raises": options.get("raises")}
    for action, count in [("up", np.inf), ("up", np.inf), ("launch", 2), ("down", 1)]:
        fail_from(fake, action, count)
        settings = {"target": "auto", "strict": False, "on_warning": "ignore"}
        assert_matches(cell, lambda: prepare(setup, path), **expected, **settings)
        forget_the_trouble()


def test_a_card_may_fail_after_an_observer_has_fetched_the_arrays(world, fake):
    def observer(progress):
        progress.fetch()

    observer.interval, observer.reads_variables = 0, True
    want = prepare(SETUP, nt=60)
    exec(BUSY, want)
    for count in (5, 6, 7, 8, 20):
        got = prepare(SETUP, nt=60)
        fail_from(fake, "down", count)
        run_cell(session := Session(Options(), observer), BUSY, got)
        assert "cudaErrorIllegalAddress" in session.report.choice
        assert all(np.array_equal(got[name], want[name]) for name in ("u", "v", "w", "log", "top", "n"))
        forget_the_trouble()


def test_an_interrupt_stops_the_repeating_at_a_whole_step(world, fake, monkeypatch):
    cell, namespace = "for n in range(60):\n    u += 1\n    v += 1", prepare("u, v = np.zeros((2, 50))")
    repeat = offloading.OnTheGpu._repeat_on_the_cpu

    def interrupted(running, error):
        running._session.interrupts.pending = 1
        repeat(running, error)

    monkeypatch.setattr(offloading.OnTheGpu, "_repeat_on_the_cpu", interrupted)
    fail_from(fake, "down", 1)
    with pytest.raises(KeyboardInterrupt):
        stencil_nb.run(cell, namespace)
    assert {*namespace["u"], *namespace["v"]} == {namespace["n"] + 1}


def test_a_loop_on_cupys_own_arrays_compiles(world, cupy):
    want = prepare(SETUP, nt=20)
    got = {"u": cupy.asarray(want["u"]), "nt": 20}
    exec(SMOOTH, want)
    report = stencil_nb.run(SMOOTH, got)
    assert (got["u"].get() == want["u"]).all() and report.target == "cupy" and "CUDA kernels" in report.choice


@pytest.mark.parametrize(
    ("visible", "has_driver", "found"), [("0", 1, True), ("", 1, False), ("0", 0, False)]
)
def test_a_card_is_looked_for_by_its_drivers_files(fake, monkeypatch, visible, has_driver, found):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("os.path.exists", lambda path: has_driver and path == "/dev/nvidiactl")
    assert may_have_a_gpu() == found


def test_a_short_cell_on_a_machine_with_a_card_imports_nothing_of_cuda():
    script = f"""
import sys, numpy as np, stencil_nb
from stencil_nb.system import machine
machine.may_have_a_gpu = lambda: True
for target in ("numba", "auto", "auto"):
    report = stencil_nb.run({SMOOTH!r}, {{"u": np.ones((300, 300)), "nt": 500}}, target)
assert report.kernels and not [name for name in sys.modules if "cupy" in name or ".cuda" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("target", ["auto", "cupy:emulated"])
@pytest.mark.parametrize("update", ["np.linalg.solve(A, u)", "np.fft.ifft(0.99 * np.fft.fft(u)).real"])
def test_a_library_call_that_runs_out_of_memory_repeats_no_step(world, monkeypatch, target, update):
    emulator, calls = availability.hardware(usable("cupy:emulated").partition(":")[2]), []

    def in_library(compute):
        calls.append(compute)
        if len(calls) == 3:
            raise MemoryError
        return compute(np)

    monkeypatch.setattr(emulator, "in_library", in_library)
    monkeypatch.setattr(availability, "hardware", lambda place: emulator)
    monkeypatch.setattr(availability, "obstacle", lambda place: "")
    setup = "A, u, clock = np.eye(40) + 0.001, np.arange(40.0), np.zeros(40)"
    cell = f"for n in range(60):\n    clock += 1\n    u[:] = {update}"
    assert_matches(cell, lambda: prepare(setup), target=target, strict=False, rtol=1e-9)
    assert len(calls) >= 3
