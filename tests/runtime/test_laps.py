"""Loops that Python runs without hooks behave as they do with them."""

import signal
import sys
import textwrap

import numpy as np
import pytest
from support.oracle import assert_matches, prepare, run
from support.tiers import tiers

import stencil_nb
from stencil_nb.runtime.host.frame import Frame
from stencil_nb.runtime.host.laps import Lap
from stencil_nb.runtime.host.loop import RunningLoop
from stencil_nb.runtime.session.clock import Clock

SETUP = """
u, log = np.zeros(8), []
def numbers(count):
    try:
        for n in range(count):
            log.append(("made", n))
            yield n
    finally:
        log.append("ended")
class Epochs:
    epoch = 0
    def __iter__(self):
        self.epoch, self.left = self.epoch + 1, 15
        return self
    def __next__(self):
        self.left -= 1
        if self.left < 0: raise StopIteration
        return self.epoch
"""
CELLS = {
    "else": "for n in range(20):\n    log.append(n)\nelse:\n    log.append('else')",
    "break": "for n in range(20):\n    if n == 13: break\n    log.append(n)\nelse:\n    log.append('else')",
    "continue": "for n in range(3, 40, 2):\n    if n % 3: continue\n    log.append(n)",
    "generator": "for n in numbers(20):\n    log.append(n)",
    "left generator": "g = numbers(20)\nfor n in g:\n    if n == 11: break\nrest = list(g)\ndel g",
    "closed": "for n in numbers(20):\n  if n == 11: break\nlog.append(any(abs(n) > 9 for n in numbers(20)))",
    "own iterator": "for n in Epochs(): log.append(n)\nlog += [abs(n) for n in Epochs()]",
    "growing list": "todo = [0]\nfor n in todo:\n    if n < 30: todo.append(n + 1)",
    "unpacking": "for k, (a, b) in enumerate(zip(u, range(9))):\n    log.append(k + a + b)",
    "rows": "x = np.arange(30.0)\nfor k, (a, b) in enumerate(zip(x, x[1:])):\n    log.append((k, a + b))",
    "while else": "n = 0\nwhile (m := n) < 20:\n    n += 1\n    log.append(m)\nelse:\n    log.append('else')",
    "while break": "n = 0\nwhile not log.append(n):\n    n += 1\n    if n == 17: break\nelse:\n    n = -1",
    "while continue": "n = 0\nwhile n < 20:\n    n += 1\n    if n % 2: continue\n    log.append(n)",
    "nested": "for i in range(9):\n    for j in range(i):\n        if j == 5: break\n    else: log.append(i)",
    "return": "def f():\n  for n in range(20):\n    if n == 14: return n\n    log.append(n)\nr = f()",
    "global": "def f():\n  for n in range(20):\n    global last\n    last = n\n    log.append(n)\nf()",
    "caught": "try:\n    for n in range(20): log.append(1 // (13 - n))\nexcept ZeroDivisionError: pass",
    "comprehension": "r = [abs(n) * m for n in numbers(20) if log.append(n) or n % 3 for m in range(n % 4)]",
    "empty": "r = [abs(n) for n in range(0)] + [abs(n) for n in ()] + [abs(n) for n in range(9, -9, -2)]",
    "lazy": "g = (n + len(log) for n in numbers(20))\nr = [log.append(n) for n in g]\ndel g",
    "dict": "r = {str(n): [abs(m) for m in range(n)] for n in range(20)}",
    "recursion": "def f(n): return n if n < 2 else f(n - 1) + f(n - 2)\nlog.append(f(12))",
}


@pytest.mark.parametrize("target", ["auto", "numpy", "numba"])
@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_laps_keep_pythons_meaning(cell, target, fresh_sites):
    for size in (1, 2, 3, 7, 100):
        with tiers(in_numpy=lambda race: True, lap=lambda size=size: size):
            assert_matches(cell, lambda: prepare(SETUP), target=target, strict=False)


@pytest.mark.parametrize("target", ["auto", "numpy", "numba"])
@pytest.mark.parametrize(
    "cell",
    [
        "for n in range(20_000): log.insert(0, n % 7); log.pop()",
        "for n in list(range(20_000)): log.insert(0, n % 7); log.pop()",
        "n = 0\nwhile n < 20_000: n += 1; log.insert(0, n); log.pop()",
        "for i in range(200):\n    for j in range(100): log.insert(0, i); log.pop()",
        "log = [hash(str(n)) + 1 for n in range(20_000)]",
        "log = sum(hash(str(n)) + 1 for n in range(20_000))",
    ],
)
def test_a_lap_calls_no_hook(cell, target, fresh_sites):
    calls = []
    with tiers(in_numpy=lambda race: True, lap=lambda: 4000):
        stencil_nb.run(cell, {"log": []}, target)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
        try:
            stencil_nb.run(cell, {"log": []}, target)
        finally:
            sys.setprofile(None)
    assert len(calls) < (30_000 if cell.startswith("log = sum") else 10_000)  # A generator is a call an item.


def test_a_nest_of_short_loops_comes_to_run_in_laps(fresh_sites, monkeypatch):
    cell = (
        "".join(f"{' ' * depth}for i{depth} in range(2):\n" for depth in range(8)) + " " * 8 + "log.append(0)"
    )
    hooked, begin = [], RunningLoop._begin_iteration
    monkeypatch.setattr(RunningLoop, "_begin_iteration", lambda loop: hooked.append(begin(loop)))
    with tiers(in_numpy=lambda race: True):
        stencil_nb.run(cell, {"log": (log := [])}, "numba")
    assert len(hooked) < len(log) / 4 == 64


@pytest.mark.parametrize("target", ["auto", "numpy", "numba"])
def test_a_recursion_loses_its_hooks(target, fresh_sites, monkeypatch):
    cell = "def a(n): return n if n < 2 else b(n - 1) + b(n - 2)\ndef b(n): return a(n)\nlog = [a(18)]"
    frames, enter = [], Frame.__init__
    monkeypatch.setattr(Clock, "seconds", lambda clock: 0.0)
    monkeypatch.setattr(Frame, "__init__", lambda *args, **named: frames.append(enter(*args, **named)))
    assert_matches(cell, lambda: prepare(""), target=target, strict=False)
    assert 0 < len(frames) < 200


@pytest.mark.parametrize("head", ["for n in range(100):", "for n in iter(range(100)):", "while u[0] < 100:"])
def test_an_interrupt_ends_a_lap_at_the_end_of_its_step(head, fresh_sites, monkeypatch):
    monkeypatch.setattr("stencil_nb.runtime.session.interrupts._PATIENCE_SECONDS", 1e9)
    body = "u += 1\nif u[0] == 40: signal.raise_signal(signal.SIGINT)\nv += 1"
    namespace = {"u": np.zeros(3), "v": np.zeros(3), "signal": signal}
    with tiers(in_numpy=lambda race: True, lap=lambda: 1000), pytest.raises(KeyboardInterrupt):
        run(f"{head}\n{textwrap.indent(body, '    ')}", namespace, target="numpy")
    assert namespace["u"][0] == namespace["v"][0] == 40


@pytest.mark.parametrize(
    "cell",
    [
        "for n in range(50):\n    u += 1\n    for m in range(9): v[1:] += v[:-1] * 0",
        "n = 0\nwhile n < 50: n += 1; u += v",
        "for n in range(50):\n    u += 1\n    for m in range(n): v[1:] += v[:-1] * 0",
    ],
)
def test_laps_are_counted_as_hooked_iterations_are(cell, fresh_sites, monkeypatch):
    def figures():
        report = run(cell, {"u": np.zeros(30), "v": np.ones(30)}, target="numpy")
        return report.steps, report.effective_bytes

    with tiers(in_numpy=lambda race: True, lap=lambda: 11):
        plain = figures()
    monkeypatch.setattr(RunningLoop, "_plain_iterations", lambda loop: 0)
    assert plain == figures() > (50, 0)


def test_a_lap_ends_when_its_time_is_up(monkeypatch):
    taken = []
    monkeypatch.setattr("time.perf_counter", lambda: float(len(taken) > 9))
    lap = Lap(iter(range(100)), stride=4)
    taken.extend(lap.turns)
    assert (taken, lap.end()) == (list(range(12)), 12)


def test_one_interrupt_stops_a_plain_step_that_never_ends(fresh_sites, monkeypatch):
    monkeypatch.setattr("stencil_nb.runtime.session.interrupts._PATIENCE_SECONDS", 0.01)
    cell = "for n in range(100):\n    if n == 40:\n        signal.raise_signal(2)\n        while True: pass"
    with tiers(in_numpy=lambda race: True, lap=lambda: 1000), pytest.raises(KeyboardInterrupt):
        run(cell, {"signal": signal}, target="numpy")


def test_a_fallback_is_charged_for_the_laps_too(fresh_sites, monkeypatch):
    namespace = {"np": np, "u": np.ones(8), "log": []}
    monkeypatch.setattr("time.perf_counter", lambda: float(len(namespace["log"])))
    namespace["slow"] = eval("lambda u: log.append(0)", namespace)
    with tiers(in_numpy=lambda race: True, lap=lambda: 11):
        report = run("for n in range(100): slow(u)", namespace)
    assert [fallback.seconds for fallback in report.fallbacks] == [100]
