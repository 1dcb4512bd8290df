"""Many runs, many interrupts, and very large arrays."""

import functools
import gc
import hashlib
import inspect
import itertools
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import weakref
import zlib

import numpy as np
import pytest
from support.leaks import assert_flat
from support.oracle import forget_sites, run, usable
from support.processes import finish, start

STEP = """
    before = a.copy()
    b[1:-1] = a[1:-1] + 0.01 * (a[2:] - 2 * a[1:-1] + a[:-2]) + 1
    a, b = b, a
    count += 1
"""
COMPILED = f"for n in range(steps):{STEP}"
OPENED = COMPILED.replace("    a, b", "    id(0)\n    a, b")
LOOPS = {
    "compiled": (COMPILED, 2000, {"threads": 1}),
    "blocked over time": (COMPILED, (40, 100), {"threads": 2, "schedule": "depth=4"}),
    "opened": (OPENED, 2000, {"threads": 1}),
    "while": (f"while count < steps:{STEP}", 2000, {"threads": 2}),
    "checked on data": (f"{COMPILED}    assert a[3] >= 0", 2000, {"threads": 1}),
}
SCHEDULES = dict.fromkeys(LOOPS, "") | {"blocked over time": "4 trips"}
"""What the first kernel's schedule has to say. The cost model chooses the others."""


def state(shape, steps):
    a = np.random.default_rng(0).random(shape)
    return {"a": a, "b": a.copy(), "count": 0, "steps": steps}


def digest(namespace):
    arrays = (namespace[name].tobytes() for name in ("a", "b", "before") if name in namespace)
    return namespace["count"], hashlib.sha1(b"".join(arrays)).hexdigest()


def assert_whole_steps(digests, shape):
    """Each is what NumPy has after as many steps as it counts."""
    namespace = state(shape, 0)
    for count, found in sorted(digests):
        namespace["steps"] = count - namespace["count"]
        exec(COMPILED, namespace)
        assert (count, found) == digest(namespace)


def interrupted(action, delay):
    """The interrupt comes that long after the start, whether or not the action has ended."""
    begin = threading.Event()
    timer = threading.Thread(
        target=lambda: (begin.wait(), time.sleep(delay), signal.raise_signal(signal.SIGINT))
    )
    timer.start()
    gc.disable()  # Until the run has begun, Python would lose an interrupt in a collection's callbacks.
    try:
        with pytest.raises(KeyboardInterrupt):
            begin.set()
            action()
            timer.join()
    finally:
        gc.enable()
    timer.join()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("times", [40, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("loop", "schedule"), SCHEDULES.items())
def test_interrupts_at_random_moments(loop, schedule, times, eager_threads, monkeypatch):
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.thread_pool._POLL_SECONDS", 1e-4)
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.executable._WORK_PER_CALL", 3_000_000)
    (cell, shape, options), chance, digests = LOOPS[loop], random.Random(times), []
    report = run(cell, state(shape, 9), strict=True, **options)
    assert schedule in report.kernels[0].schedule
    for _ in range(times):
        namespace = state(shape, 50_000)
        if is_new := chance.random() < 0.15:
            forget_sites()  # This one may come during capture.
        interrupted(lambda n=namespace: run(cell, n, strict=True, **options), chance.uniform(0, 0.01))
        digests.append(digest(namespace))
        if is_new:
            run(cell, state(shape, 9), strict=True, **options)
    assert len(set(digests)) > 2
    assert_whole_steps(digests, shape)


def interrupt_at_call(number, action):
    """Python takes signals as a function starts. Whether the action made that many calls."""
    calls, sent = itertools.count(), []

    def count(frame, event, _):
        if event == "call" and next(calls) >= number and not sent and not is_unfair(frame):
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not sent, f"the interrupt at call {number} was lost"
    return False


def is_unfair(frame):
    """In a finaliser before or after the run. A generator that a profiler stops skips its clean-up."""
    callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    is_callback = frame.f_code.co_name == "<lambda>" or any(
        code.co_filename == weakref.__file__ for code in callers
    )
    is_outside = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return (is_callback and is_outside) or frame.f_code.co_flags & inspect.CO_GENERATOR


@pytest.mark.parametrize(
    ("loop", "target"), [("compiled", "numba"), ("opened", "numba"), ("compiled", "cupy:emulated")]
)
def test_an_interrupt_at_each_call_in_turn(loop, target):
    cell, digests, hook = LOOPS[loop][0], [], sys.unraisablehook
    run(cell, state(20, 2), target=usable(target))
    # A run makes up to 1,400. The emulator adds some for each block that a stopped finaliser leaves.
    for number in range(2500):
        namespace = state(20, 2)
        if not interrupt_at_call(number, lambda n=namespace: run(cell, n, target=target)):
            break
        digests.append(digest(namespace))
        assert (signal.getsignal(signal.SIGINT), sys.unraisablehook) == (signal.default_int_handler, hook)
    assert {count for count, _ in digests} >= {0, 2}
    assert_whole_steps(set(digests), 20)


class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("after", [COMPILED, OPENED, "pass"], ids=["compiled", "opened", "nothing"])
def test_an_interrupt_in_a_finaliser_stops_the_run(after):
    namespace, hook = state(20, 9) | {"Finalised": Finalised}, sys.unraisablehook
    with pytest.raises(KeyboardInterrupt):
        run(f"Finalised()\n{after}", namespace)
    assert (namespace["count"], sys.unraisablehook) == (0, hook)


def test_an_error_in_a_finaliser_is_reported_as_usual(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: reported.append(unraisable.exc_type))
    run("class Faulty:\n    def __del__(self): 1 / 0\nFaulty()\npass", {})
    assert reported == [ZeroDivisionError]


def test_interrupts_while_the_back_end_is_imported_and_compiles(tmp_path):
    code = """
        import numpy as np, signal, stencil_nb, sys
        u, stops = np.zeros(9), 0

        def count(frame, event, _):
            global calls
            packages = frame.f_globals.get("__name__", "").split(".")
            calls += event == "call" and ("numba" in packages or "llvmlite" in packages)
            if calls == due:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        cell = "for n in range(3): u[1:] += u[:-1] + 1"
        for due in (30, 30, 300, 1000, 1000, 2000):
            calls = 0
            sys.setprofile(count)
            try:
                stencil_nb.run(cell, dict(u=u), strict=True)
            except KeyboardInterrupt:
                stops += 1
        sys.setprofile(None)
        stencil_nb.run(cell, dict(u=u), strict=True)
        print(stops, u[-1])
        """
    assert finish(start(code, STENCIL_NB_CACHE=tmp_path)) == ["6", "7.0"]


HELPED = """
def slope(u):
    return u[2:] - u[:-2]
for n in range(3):
    d = slope(u)
    u[1:-1] += c * d
"""
SAME = {"u": np.ones(20_000), "c": 0.0}
RUNS = {
    "the same arrays": lambda k: run(HELPED, SAME),
    "fresh arrays and coefficients": lambda k: run(HELPED, {"u": np.ones(20_000), "c": k / 1e4}),
    "threads": lambda k: run(HELPED, {"u": np.ones(20_000), "c": 0.1}, threads=2),
}


@pytest.mark.parametrize("way", RUNS)
@pytest.mark.sampled(3)
def test_a_thousand_runs_keep_memory_flat(way, request):
    if way == "threads":
        request.getfixturevalue("eager_threads")
    assert_flat(RUNS[way])


@pytest.mark.slow
def test_a_thousand_shapes_keep_memory_flat():
    assert_flat(lambda k: run(HELPED, {"u": np.ones(1000 + k), "c": 0.1}))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["auto", "numba"])
def test_a_thousand_edits_keep_memory_flat(target):
    cell = "for n in range(3): u[1:] += {} * u[:-1]"
    assert_flat(lambda k: run(cell.format(0.1001 + k / 1e6), {"u": np.ones(99)}, target=target), settling=300)


def test_text_lasts_as_long_as_a_function_or_a_report_needs_it(fresh_sites):
    namespace = {"u": np.ones(3)}
    report = run("u += 1  # the report's", namespace)
    run("def twice(u):\n    u *= 2", namespace)
    forget_sites()
    gc.collect()
    assert "the report's" in report.source()
    assert run("twice(u)", namespace, strict=True).kernels
    assert type(pickle.loads(pickle.dumps(namespace["twice"].__code__.co_filename))) is str


@pytest.mark.parametrize("cell", [COMPILED, OPENED, f"{COMPILED}    assert a[3] >= 0"], ids=range(3))
def test_a_run_holds_no_array_once_it_has_ended(cell, target, fresh_sites):
    namespace = state(99, 3)
    report = run(cell, namespace, target=target)
    arrays = [weakref.ref(namespace[name]) for name in ("a", "b", "before")]
    del namespace
    gc.collect()
    assert (bool(report.kernels), [array() is None for array in arrays]) == (True, [True] * 3)


HUGE = 2**31 + 4096
CUBE = 2**11 + 1, 2**10, 2**10
LARGE_CELLS = [
    (HUGE, "u[N - 9 : N - 1] = u[N - 8 :] + 1"),
    (HUGE, "for i in range(N - 9, N): u[i] += u[i - 1] + 1"),
    (HUGE, "for i in range(N - 3, N + 2): w[i - N + 3] = u[i % N]\nv = w"),
    (CUBE, "u[-1, 1:-1, -4:] = u[-1, 2:, -4:] + u[-2, 1:-1, -4:]\nv = [u.max()]"),
]
LARGE_CELLS += [
    pytest.param(*case, marks=pytest.mark.slow)
    for case in (
        (HUGE, "u[:: -(2**28)] += 1"),
        (HUGE, "v = u.sum(), u.max()"),
        (HUGE, "for i in range(N - 9, N - 1): u[i] = u[i + 1] + i % 5"),
        (HUGE, "for i in range(9): u[i * 2**28] = i + 1"),
        (HUGE, "v = u[at]\nu[at] += 1"),
        (HUGE, "for n in range(3): u[1:-1] = u[2:] + u[:-2] + 1"),
        (CUBE, "v = u.sum(axis=(1, 2)), u.max(axis=0)"),
        (CUBE, "for i in range(0, 2049, 256):\n  for j in range(2): u[i, j, 3] = u[i, 1023, 1022 + j] + 1"),
        ((2, HUGE), "u[1:, :3] = u[:-1, -3:] + u[1:, -3:]"),
        ((2**15 + 16, 2**16), "for n in range(4): u[1:, 1:] = u[:-1, 1:] + u[1:, :-1] + 1"),
    )
]


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on untouched pages taking no memory")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("shape", "cell"), LARGE_CELLS)
def test_more_elements_than_32_bits_can_count(shape, cell):
    def outcome(execute):
        u = np.zeros(shape, np.int8)
        u.reshape(-1)[-3:] = 5, 7, 6
        namespace = {
            "u": u,
            "v": (),
            "w": np.ones(5, np.int8),
            "N": HUGE,
            "at": np.array([HUGE - 1, -2, 2**31]),
        }
        execute(cell, namespace)
        return zlib.crc32(u), [np.asarray(part).tobytes() for part in namespace["v"]]

    assert outcome(functools.partial(run, strict=True)) == outcome(exec)
