"""Loops that count their steps, and ways to stop them."""

import signal
import threading
import time

import numpy as np

STEP = """
    before = a.copy()
    b[1:] = a[:-1] + 1
    b[0] = a[-1] + 1
    a, b = b, a
    count += 1
"""
LOOPS = {
    "for": f"for n in range(steps):{STEP}",
    "while": f"while count < steps:{STEP}",
    "while on data": f"while a.max() < steps:{STEP}",
    "opened": f"for n in range(steps):{STEP}    id(0)",
    "nested": f"for n in range(steps):{STEP}    for _ in range(3): b *= 1",
    "in a function": f"def go():\n  global a, b, before, count\n  for n in range(steps):{STEP}go()",
}


def state(length, steps):
    return {"a": np.zeros(length), "b": np.zeros(length), "count": 0, "steps": steps}


def assert_whole_step(namespace):
    count = namespace["count"]
    assert count > 0
    assert (namespace["a"] == count).all()
    assert (namespace["b"] == count - 1).all()
    assert (namespace["before"] == count - 1).all()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def interrupt_when(started, times=1, number=signal.SIGINT):
    def send():
        wait_until(started)
        for sent in range(times):
            time.sleep(0.05)
            if sent:  # Python merges two that wait.
                wait_until(lambda: signal.getsignal(number).__self__.pending)
            signal.raise_signal(number)

    threading.Thread(target=send, daemon=True).start()


class Watcher:
    interval, reads_variables = 0.0, True

    def __init__(self):
        self.steps = []

    def __call__(self, progress):
        self.steps.append(progress.step)
        if progress.step:
            assert progress.lookup("count") == progress.step == progress.report.steps
            assert_whole_step(
                {
                    name: progress.inspect(progress.lookup(name), on_host)
                    for name in ("a", "b", "before", "count")
                }
            )


def on_host(value):
    return value.get() if hasattr(value, "get") else np.array(value)
