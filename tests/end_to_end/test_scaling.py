"""The compiler's own work grows in step with the length of a cell, and comes in small pieces.

Work is counted in calls of Python and of built-in functions, so no machine is too slow or too busy for these.
"""

import sys

import numpy as np
import pytest
from support.oracle import assert_matches, run

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.run.executable import Executable
from stencil_nb.compile.capture import region
from stencil_nb.runtime.dispatch import variants
from stencil_nb.system.pacing import paced

SHORT, LONG = 100, 400
LONGEST_PIECE = 25_000
"""A few milliseconds."""
STEPS = {
    "an array for each update": ["f{k}[1:-1] += c * (f{k}[2:] - f{next}[:-2])"],
    "one array for all": ["f0[1:-1] += c * f0[2:]"],
    "a chain of temporaries": ["t{next} = np.sqrt(t{k}) + f0"],
    "new arrays for old names": ["f{k} = f{k} + c * f{next}"],
    "swaps": ["f{k}[1:] = c * t{k}[:-1]", "f{k}, t{k} = t{k}, f{k}"],
    "reductions": ["f{next} *= 1 / f{k}.max()"],
    "branches on data": ["if f{k}[3, 3] > c: f{next}[1:] += c * f{k}[:-1]"],
    "branches between updates": ["f0 += c", "if n > {k}: f0[1:] += f1[:-1]"],
    "branches that bind": ["if n > {k}: x{k} = f{k} * 2"],
    "joins that are read": ["if n > {k}: x{k} = f{k} * 2", "else: x{k} = f{k} + c", "f{next} += x{k}"],
    "inner loops": ["for m in range(9): f{k}[1:] += c * f{next}[:-1]"],
    "index loops": ["for i in range(1, 23): f{k}[i, 0] = c * f{next}[i + 1, 0]"],
    "recurrences": ["for i in range(1, 23): f{k}[i, 0] = c * f{k}[i - 1, 0]"],
}


class Built(BaseException):
    pass


@pytest.fixture
def pieces(monkeypatch, fresh_sites):
    """For a step: the calls between each two chances to pause, from its capture to its machine code."""
    counts, capture, build = [], variants.capture, Executable.__init__

    def count(frame, event, argument):
        counts[-1] += event in ("call", "c_call")

    def counted_capture(*arguments):
        sys.setprofile(count)
        return capture(*arguments)

    def counted_build(*arguments):
        build(*arguments)
        sys.setprofile(None)
        raise Built

    def measure(lines, length):
        repeats = range(length // len(lines))
        step = [line.format(k=k, next=k + 1) for k in repeats for line in lines]
        arrays = {f"{name}{k}": np.ones((24, 24)) for name in "ft" for k in range(length + 1)}
        counts[:] = [0]
        monkeypatch.setattr(jit, "_loaded", {})
        try:
            with paced(lambda: counts.append(0)), pytest.raises(Built):
                run("\n    ".join(["for n in range(2):", *step]), arrays | {"np": np, "c": 0.1}, strict=True)
        finally:
            sys.setprofile(None)
        return list(counts)

    monkeypatch.setattr(variants, "capture", counted_capture)
    monkeypatch.setattr(Executable, "__init__", counted_build)
    monkeypatch.setattr("support.verifying.verify", lambda *_: None)
    monkeypatch.setattr(jit, "cache_get", lambda *_: None)
    monkeypatch.setattr(jit, "made_once", lambda *_: b"")
    monkeypatch.setattr(jit.machine_code, "load", lambda files, _: [1] * len(files))
    return measure


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.sampled(4)
def test_a_statement_costs_no_more_in_a_longer_step_and_the_compiler_often_gives_way(pieces, kind):
    short, long = (pieces(STEPS[kind], length) for length in (SHORT, LONG))
    assert sum(long) / LONG < 1.1 * sum(short) / SHORT
    assert max(short) < LONGEST_PIECE


@pytest.fixture
def attempts(monkeypatch, fresh_sites):
    """One item for each time that a loop's capture begins."""
    begun, loop = [], region._Region.loop
    monkeypatch.setattr(region._Region, "loop", lambda self: begun.append(self) or loop(self))
    return begun


def test_one_restart_does_for_all_the_arrays_that_overlap(attempts):
    def components():
        field = np.arange(54.0).reshape(9, 6)
        return {f"f{k}": field[:, k] for k in range(6)}

    lines = [f"f{k}[1:] += f{k + 1}[:-1]" for k in range(5)]
    assert_matches("\n    ".join(["for n in range(3):", *lines]), components, strict=True)
    assert len(attempts) == 2


def test_one_restart_does_for_all_the_joins_that_are_read(attempts):
    lines = [line.format(k=k, next=k + 1) for k in range(4) for line in STEPS["joins that are read"]]
    cell = "\n    ".join(["for n in range(6):", *lines])
    assert_matches(cell, lambda: {f"f{k}": np.arange(9.0) + k for k in range(5)} | {"c": 0.1}, strict=True)
    assert len(attempts) <= 3


def test_a_guess_at_a_join_is_never_compiled(fresh_sites):
    """The two sides differ in shape, so the attempt that went on with one of them has to be dropped."""
    cell = "for n in range(4):\n    if u[0] > 1: x = u * 2\n    else: x = u[:1] + 1\n    u += x"
    assert_matches(cell, lambda: {"u": np.arange(5.0)}, strict=False, target="numba")
