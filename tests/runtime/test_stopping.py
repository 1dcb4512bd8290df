"""Stopping between steps: interrupts and observers."""

import signal
import time

import numpy as np
import pytest
from support.oracle import run
from support.stopping import LOOPS, Watcher, assert_whole_step, interrupt_when, state

from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options


@pytest.mark.parametrize("length", [50, 400_000])
@pytest.mark.parametrize(("loop", "target"), [*((loop, "numba") for loop in LOOPS), ("for", "numpy")])
def test_an_interrupt_leaves_a_whole_step(loop, target, length):
    run(LOOPS[loop], state(length, 3), target=target)
    namespace = state(length, 10**15)
    first = namespace["a"]
    interrupt_when(lambda: first[0] > 2)
    with pytest.raises(KeyboardInterrupt):
        run(LOOPS[loop], namespace, target=target, threads=2, strict=True)
    assert_whole_step(namespace)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("length", [50, 400_000])
@pytest.mark.parametrize("extra", ["", "    print(end='')\n", "    id(0)\n"])
def test_a_second_interrupt_leaves_an_endless_inner_loop(length, extra):
    cell = f"for n in range(5):\n{extra}    count += 1\n    while n == 2 and a[0] >= 0:\n        a += 1"
    namespace = state(length, 0)
    a = namespace["a"]
    interrupt_when(lambda: a[0] > 2, times=2)
    with pytest.raises(KeyboardInterrupt):
        run(cell, namespace, threads=2, strict=True)
    assert namespace["count"] in (2, 3)
    assert (a == a[0]).all()


@pytest.mark.parametrize("length", [50, 400_000])
def test_another_signals_exception_leaves_a_whole_step(length):
    def time_is_up(*_):
        raise TimeoutError

    run(LOOPS["for"], state(length, 3), threads=2)
    namespace = state(length, 10**15)
    first, previous = namespace["a"], signal.signal(signal.SIGTERM, time_is_up)
    interrupt_when(lambda: first[0] > 2, number=signal.SIGTERM)
    with pytest.raises(TimeoutError):
        run(LOOPS["for"], namespace, threads=2)
    signal.signal(signal.SIGTERM, previous)
    assert_whole_step(namespace)


FEWEST_STEPS_SEEN = dict.fromkeys(LOOPS, 101) | {"nested": 2, "while on data": 2}


@pytest.mark.parametrize(("loop", "fewest_seen"), FEWEST_STEPS_SEEN.items())
def test_an_observer_sees_whole_steps_and_the_run_resumes(loop, fewest_seen, monkeypatch, fresh_sites):
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.executable._WORK_PER_CALL", 10_000)
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.executable._FEWEST_ITERATIONS_IN_CALLER", 1)
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.thread_pool._POLL_SECONDS", 1e-5)
    watcher, namespace = Watcher(), state(300, 5000)
    run_cell(Session(Options(strict=True, schedule="depth=4"), watcher), LOOPS[loop], namespace)
    assert_whole_step(namespace)
    assert (watcher.steps[0], watcher.steps[-1], namespace["count"]) == (0, 5000, 5000)
    assert watcher.steps == sorted(watcher.steps)
    assert len(set(watcher.steps)) >= fewest_seen


@pytest.mark.parametrize("loop", LOOPS)
def test_a_device_stops_and_resumes_between_steps(loop, device_target, monkeypatch, fresh_sites):
    monkeypatch.setattr("stencil_nb.compile.backends.batch_size._SECONDS_PER_CALL", 1e-4)
    watcher, namespace = Watcher(), state(300, 300)
    run_cell(Session(Options(device_target, strict=True), watcher), LOOPS[loop], namespace)
    assert_whole_step(namespace)
    assert namespace["count"] == 300
    assert len(set(watcher.steps)) > 3

    namespace, began = state(300, 10**15), time.monotonic()
    interrupt_when(lambda: time.monotonic() > began + 0.3 and namespace["count"] > 0)
    with pytest.raises(KeyboardInterrupt):
        run_cell(Session(Options(device_target, strict=True), Watcher()), LOOPS[loop], namespace)
    assert_whole_step(namespace)


def test_a_second_interrupt_leaves_an_endless_inner_loop_on_a_device(device_target):
    cell = "for n in range(5):\n    count += 1\n    while n == steps and a[0] >= 0:\n        a += 1"
    run(cell, state(50, 9), target=device_target, strict=True)
    namespace = state(50, 2)
    interrupt_when(lambda: time.sleep(0.5) or True, times=2)
    with pytest.raises(KeyboardInterrupt):
        run(cell, namespace, target=device_target, strict=True)
    assert namespace["count"] <= 3
    assert (namespace["a"] == namespace["a"][0]).all()


@pytest.mark.parametrize("resident", ["on", "off"])
@pytest.mark.parametrize("device_target", ["cupy:emulated"], indirect=True)
def test_a_second_interrupt_leaves_an_endless_loop_over_a_few_elements(device_target, resident):
    cell = "for n in range(5):\n    b += 1\n    while n == steps and a[0] >= 0:\n        a[:9] += 1"
    options = {"target": device_target, "strict": True, "schedule": f"resident={resident}"}
    run(cell, state(500, 9), **options)
    namespace = state(500, 2)
    interrupt_when(lambda: time.sleep(0.5) or True, times=2)
    with pytest.raises(KeyboardInterrupt):
        run(cell, namespace, **options)
    assert (namespace["a"][:9] == namespace["a"][0]).all()


def test_one_interrupt_stops_a_loop_on_a_device_whose_steps_have_grown_dear(device_target):
    cell = "for n in range(10**9):\n    if n >= steps: a[0] += 1\n"
    cell += "    while a[0] - b[0] > 1e-9:\n        b += 0.01 * (a[0] - b)"
    namespace, began = state(300, 2000), time.monotonic()
    interrupt_when(lambda: namespace.get("n", 0) > 2000 and time.monotonic() > began + 1)
    with pytest.raises(KeyboardInterrupt):
        run_cell(Session(Options(device_target, strict=True), Silent()), cell, namespace)
    assert namespace["a"][0] == namespace["n"] - 1999 == round(namespace["b"][0])


class Silent(Watcher):
    def __call__(self, progress):
        pass


ENDLESS = {
    "an inner loop": "for n in range(2):\n    u[0] = 1\n    while u[0] > 0:\n        u += 1",
    "a sweep in a sweep": "for n in range(2):\n    for i in range(size):\n        for j in range(1, size):\n"
    "            u[j] = 0.5 * u[j - 1] + 1 + u[i] / 8",
    "one product": "u[0] = 1\nprint(end='')\nw = k @ k.T",
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ENDLESS)
def test_one_interrupt_stops_a_kernel_that_would_run_for_hours(name, threads):
    size, began = 10**7, []
    square = np.broadcast_to(np.ones(1, int), (3000, 10**7))
    namespace = {"u": np.zeros(size), "size": size, "k": square}
    interrupt_when(lambda: namespace["u"][:9].any() and (began.append(1) or len(began) > 100))
    with pytest.raises(KeyboardInterrupt):
        run(ENDLESS[name], namespace, threads=threads, strict=True)
    assert "w" not in namespace
