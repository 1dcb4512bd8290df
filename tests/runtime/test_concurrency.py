"""Other threads, other processes and signal handlers are part of the program."""

import contextlib
import mmap
import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.oracle import run
from support.tiers import tiers

import stencil_nb
from stencil_nb.runtime.dispatch import builds
from stencil_nb.runtime.session.concurrency import ConcurrencyProbe, ConcurrentCode

SMOOTH = "u[1:-1] = 0.5 * (u[2:] + u[:-2]); count += 1"
PATIENCE = 60


@contextlib.contextmanager
def beside(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    yield
    thread.join(PATIENCE)
    assert not thread.is_alive()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


WAITS = {
    "an attribute": (f"while not control.stop:\n    {SMOOTH}", "control.stop = True"),
    "a variable": (f"for n in range(10**15):\n    {SMOOTH}\n    if stop: break", "stop = True"),
    "an element": (f"while flag[0] == 0:\n    {SMOOTH}", "flag[0] = 1"),
    "a table": (f"while True:\n    {SMOOTH}\n    (done,) = table\n    if done: break", "table[0] = 1"),
    "a list": (f"while not inbox:\n    {SMOOTH}", "inbox.append(1)"),
    "an inner loop": (f"for n in range(2):\n    while not stop:\n        {SMOOTH}", "stop = True"),
    "a long inner loop that records": (
        f"for n in range(2):\n  for t in range(10**7):\n    {SMOOTH}\n"
        "    log[n, t] = u[1, 1]\n    if stop: break",
        "stop = True",
    ),
    "its own counter": (f"while count >= 0:\n    {SMOOTH}", "count = -10**12"),
}


def waiting_state():
    control = types.SimpleNamespace(stop=False)
    arrays = {"u": np.zeros((300, 300)), "flag": np.zeros(1), "log": np.zeros((2, 10**7))}
    return arrays | {"control": control, "stop": False, "inbox": [], "count": 0, "table": np.zeros(1, int)}


@pytest.mark.parametrize("name", WAITS)
def test_a_thread_sees_progress_and_ends_the_loop(name, target, eager_threads):
    (cell, order), namespace, ended = WAITS[name], waiting_state(), threading.Event()

    def stop():
        until(lambda: namespace["count"] > 3)
        exec(order, namespace)
        deadline = time.monotonic() + PATIENCE
        # `count += 1` may race, as in Python.
        while name == "its own counter" and not ended.wait(0.5) and time.monotonic() < deadline:
            exec(order, namespace)

    with beside(stop):
        report = run(cell, namespace, target=target, threads=2, strict=True)
        ended.set()
    assert report.kernels and not 0 <= namespace["count"] <= 3


@pytest.mark.parametrize("name", ["an attribute", "a list"])
def test_a_librarys_thread_ends_the_loop(name, monkeypatch):
    """Until its callback runs, nothing tells it from one of Jupyter's."""
    monkeypatch.setattr(ConcurrencyProbe, "look", lambda self, afresh: ConcurrentCode())
    (cell, order), namespace = WAITS[name], waiting_state()
    namespace["u"][0] = 1
    with beside(lambda: (until(lambda: namespace["u"][9, 0] > 0), exec(order, namespace))):
        run(cell, namespace, strict=True)
    assert namespace["count"] > 0


OWN_ROWS = {
    "a row": "data[0] += 1",
    "an update from neighbours": "data[:-1, 1:] = data[:-1, :-1] + 1",
    "a mask": "data[mine] += 1",
    "a slice that grows": "data[: n % 3] += 1",
    "a step that is undone": "data[0] += 1\n    if data[0, 0] % 50 == 0: id(0)",
}


@pytest.mark.parametrize("name", OWN_ROWS)
def test_another_threads_writes_are_kept(name, target):
    data, mine = np.zeros((4, 600)), np.arange(2400).reshape(4, 600) < 1800
    namespace = {"data": data, "mine": mine, "stop": False}

    def fill():
        until(lambda: data[0].any())
        for k in range(600):
            data[3, k] = 1
            time.sleep(0.0005)
        namespace["stop"] = True

    with beside(fill):
        run(
            f"for n in range(10**15):\n    {OWN_ROWS[name]}\n    if stop: break",
            namespace,
            target=target,
            strict=True,
        )
    assert data[3].sum() == 600


@pytest.mark.parametrize("options", [{}, {"check": True}])
def test_nothing_that_reached_shared_memory_is_undone(options):
    u = np.frombuffer(mmap.mmap(-1, 80))
    cell = "for n in range(9):\n    u += 1\n    u[int(u[0]) * 2] = 0.5"
    with pytest.raises(IndexError):
        run(cell, {"u": u}, **options)
    expected = np.zeros(10)
    with pytest.raises(IndexError):
        exec(cell, {"u": expected})
    assert np.array_equal(u, expected)
    report = run("for n in range(2):\n    u[0] += 1\n    u[int(u[1])] = 0.5", {"u": u}, **options)
    assert "shared memory" in str(report)


SKIPS_ROWS = "for t in range(9):\n    if t % 2: a[t] = 1\n    b[k[0]] += 1"
REACHING = {
    "by name": "def work(): ended.wait(); a",
    "through a helper": "def peek(): a\ndef work(): ended.wait(); peek()",
    "through a view's base": "row = a[8]\ndef work(): ended.wait(); row",
    "from a local variable": "def work(kept=[a]): mine = kept.pop(); ended.wait()",
    "through an object": "class Box: pass\nbox = Box(); box.a = a\ndef work(): ended.wait(); box",
    "through a bound method": "put = a.__setitem__\ndef work(): ended.wait(); put",
    "through a queue": "import queue; inbox = queue.Queue(); inbox.put(a)\ndef work(): ended.wait(); inbox",
    "through a generator": "rows = (row for row in a)\ndef work(): ended.wait(); rows",
    "through a decorator": (
        "import contextlib\n@contextlib.contextmanager\ndef peek(): yield a\ndef work(): ended.wait(); peek"
    ),
    "by a computed name": "def work(): ended.wait(); globals()",
    "among very many objects": "many = [[] for _ in range(999)] + [a]\ndef work(): ended.wait(); many",
}
APART = {
    "waiting": "def work(): ended.wait()",
    "with an array and a log of its own": (
        "import time; mine, log = np.zeros(9), [0.5] * 999\n"
        "def work():\n    while not ended.wait(0.01): mine[0] += 1; log.append(time.time())"
    ),
    "at an empty queue": "import queue; inbox = queue.Queue()\ndef work(): ended.wait(); inbox",
}


@contextlib.contextmanager
def beside_the_work_of(setup):
    arrays = {"a": np.zeros((9, 9)), "b": np.zeros(9), "k": np.zeros(1, int)}
    namespace = arrays | {"np": np, "ended": threading.Event()}
    exec(compile(setup, "<cell>", "exec"), namespace)
    with beside(namespace["work"]):
        try:
            yield namespace
        finally:
            namespace["ended"].set()


@pytest.mark.parametrize("way", REACHING)
def test_no_step_that_may_skip_rows_is_undone_within_reach_of_a_thread(way):
    with beside_the_work_of(REACHING[way]) as namespace:
        report = run(SKIPS_ROWS, namespace)
    assert "another thread's writes" in report.split_loops[0].reason


@pytest.mark.parametrize("way", APART)
def test_a_thread_that_cannot_reach_the_arrays_is_no_obstacle(way):
    with beside_the_work_of(APART[way]) as namespace:
        report = run(SKIPS_ROWS, namespace)
    assert report.kernels and not (report.split_loops or report.fallbacks)
    assert (namespace["a"].sum(), namespace["b"][0]) == (36, 9)


def test_auto_makes_no_machine_code_that_could_not_run(monkeypatch, fresh_sites):
    compiled, compile = [], builds._compile
    monkeypatch.setattr(builds, "_compile", lambda *args: compiled.append(args[0]) or compile(*args))
    with beside_the_work_of(REACHING["by name"]) as namespace, tiers():
        report = stencil_nb.run(SKIPS_ROWS, namespace)
    assert report.split_loops and compiled and not any(program.loop for program in compiled)


def test_idle_library_threads_are_no_bystanders():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert not ConcurrencyProbe().look()
        release = threading.Event()
        busy = pool.submit(release.wait)
        until(lambda: ConcurrencyProbe().look())
        assert ConcurrencyProbe().look().has_threads
        release.set()
        busy.result()


@pytest.fixture
def handle():
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGVTALRM)}
    yield signal.signal
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("loop", ["while not stop:", "for n in range(2):\n  while not stop:"])
def test_a_handler_sees_one_step_and_ends_the_loop(loop, target, handle, eager_threads):
    namespace, seen = {"a": np.zeros((200, 200)), "b": np.zeros((200, 200)), "step": 0, "stop": False}, []

    def save(*_):
        if namespace["step"] and not namespace["stop"]:
            seen.append((namespace["step"], namespace["a"].min(), namespace["a"].max()))
            namespace["stop"] = len(seen) > 4

    handle(signal.SIGVTALRM, save)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    cell = f"{loop}\n    b[:] = a + 1\n    a, b = b, a\n    step += 1"
    run(cell, namespace, target=target, threads=2, strict=True)
    assert len(seen) == 5 and all(step == least == most for step, least, most in seen)
    assert signal.getsignal(signal.SIGVTALRM) is save


def test_the_users_own_handler_for_interrupts_stops_nothing_by_itself(handle):
    namespace, calls = waiting_state(), []
    handle(signal.SIGINT, lambda *_: namespace.update(stop=len(calls) > 1) or calls.append(1))

    def press():
        for count in range(3):
            until(lambda: namespace["count"] and len(calls) == count)  # noqa: B023
            signal.raise_signal(signal.SIGINT)

    with beside(press):
        run(WAITS["an inner loop"][0], namespace, strict=True)
    assert (len(calls), namespace["n"]) == (3, 1)
