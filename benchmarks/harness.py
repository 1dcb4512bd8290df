"""Interleaved timing with checked answers."""

import contextlib
import ctypes
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numba
import numpy as np

import stencil_nb
from stencil_nb.system.machine import usable_cores

CHECKED_AT_ONCE = 1 << 16


class Stopwatch:
    """Times its `with` block, which starts once no thread of the process is busy."""

    def __enter__(self):
        wait_until_idle()
        self.start = time.perf_counter()

    def __exit__(self, *exception):
        self.seconds = time.perf_counter() - self.start


def wait_until_idle():
    """OpenMP's and XLA's threads spin for a while after their work."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
    raise RuntimeError("some thread never goes idle, and would slow the others: is OMP_WAIT_POLICY active?")


@contextlib.contextmanager
def float_mode_restored():
    """Devito and pystencils leave subnormals flushed to zero, and new threads would inherit that."""
    if sys.platform == "win32":
        yield
        return
    libc, mode = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.fegetenv(mode)
    try:
        yield
    finally:
        libc.fesetenv(mode)


@dataclass(frozen=True)
class Contender:
    run: Callable
    """Takes the variables and a `Stopwatch` for its time loop, and leaves its answer in the variables."""
    warm_ups: int = 1
    most_rounds: float = math.inf
    namespace: Callable | None = None
    """Where it starts from, if not from the race's own variables."""


def timed_whole(function, **options):
    def run(variables, stopwatch):
        with stopwatch:
            function(variables)

    return Contender(run, **options)


def ours(cell, reports=None, **options):
    """The whole of a call to `run`. It warms up twice, since it tunes itself."""

    def run(variables):
        report = stencil_nb.run(cell, variables, "numba", strict=True, **options)
        if reports is not None:
            reports.append(report)

    return timed_whole(run, warm_ups=2)


def built_once(namespace):
    """Like `namespace`, but each call resets the same dictionary, which the helpers have as their globals."""
    variables = namespace()
    bindings = dict(variables)
    contents = [(value, value.copy()) for value in bindings.values() if isinstance(value, np.ndarray)]

    def reset():
        variables.clear()
        variables.update(bindings)
        for array, saved in contents:
            array[...] = saved
        return variables

    return reset


def race(contenders, namespace, fields, rounds):
    """Seconds for each contender in each round. A plain function of the variables is timed whole.

    Every answer is checked against the first on the same grid.
    """
    entries = [
        (name, entry if isinstance(entry, Contender) else timed_whole(entry))
        for name, entry in contenders.items()
    ]
    times, answers = {name: [] for name in contenders}, {}
    for number in range(-max(entry.warm_ups for _, entry in entries), rounds):
        # The order alternates, so that no contender always inherits the same caches and pages.
        for name, entry in entries[:: -1 if number % 2 else 1]:
            if not -entry.warm_ups <= number < entry.most_rounds:
                continue
            variables, stopwatch = (entry.namespace or namespace)(), Stopwatch()
            with float_mode_restored():
                entry.run(variables, stopwatch)
            if number >= 0:
                times[name].append(stopwatch.seconds)
            for field in fields:
                got = np.asarray(variables[field])
                if (key := (field, variables.get("n"))) not in answers:
                    answers[key] = name, got.copy()
                first, want = answers[key]
                if not agree(got, want):
                    raise AssertionError(f"{name} and {first} disagree about {field}")
    return times


def agree(got, want):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if want.dtype.kind == "i":
        return np.array_equal(got, want)
    tolerance = 1e4 * np.finfo(want.dtype).eps * max(want.max(), -want.min())
    pieces = (np.array_split(array, math.ceil(want.size / CHECKED_AT_ONCE)) for array in (got, want))
    return all(np.abs(a - b).max(initial=0) <= tolerance for a, b in zip(*pieces, strict=True))


def spread(values, unit=""):
    middle = f"{statistics.median(values):.3g}{unit}"
    return f"{middle} ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else middle


def ratios(numerators, denominators):
    """Round by round. Numerators that sat some rounds out are set against the denominators' median."""
    if len(numerators) < len(denominators):
        return [each / statistics.median(denominators) for each in numerators]
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def fastest(times, among):
    return min(among, key=lambda name: statistics.median(times[name]))


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}, Numba {numba.__version__}"
    print(f"{model[1] if model else platform.machine()}, {usable_cores()} cores; {versions}\n")
