"""One variant for all the ways in which arrays that are only read may be the same.

    advect(u, u, v); advect(v, u, v); advect(dye, u, v)

Capture gives equal arguments one buffer, so these calls would compile three times. But code that was made for
distinct arrays, and that neither writes them nor hands them on, is right whichever of them overlap.
"""

import types
from collections.abc import Sequence

import numpy as np

from stencil_nb.compile.capture.region import Attempt, Capture
from stencil_nb.compile.capture.state.aliasing import overlap_pattern
from stencil_nb.compile.capture.state.environment import _identity_pattern, fetch
from stencil_nb.compile.capture.state.values import Array, Tagged, Value, parts_of
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.footprint import Footprint

_MOST_COPIED = 1 << 24
"""In bytes."""


def with_distinct_arrays(roots: Sequence[object]) -> Sequence[object] | None:
    """A function's roots, with a copy of each array that an earlier variable holds too, if there is one."""
    namespace, cells, *others = roots
    if type(cells) is not tuple or others:
        return None
    seen, distinct = set(), []
    for cell in cells:
        value = fetch(cell, None)
        is_repeated = type(value) is np.ndarray and id(value) in seen and value.nbytes <= _MOST_COPIED
        distinct.append(types.CellType(value.copy("K")) if is_repeated and value.flags.forc else cell)
        seen.add(id(value))
    return (
        None
        if all(new is old for new, old in zip(distinct, cells, strict=True))
        else (namespace, tuple(distinct))
    )


def forget_overlaps(attempt: Attempt) -> bool:
    """Drop the guards on which arrays overlap, and say so, if the capture does not rest on them."""
    capture, guards = attempt.outcome, attempt.guards
    if not isinstance(capture, Capture) or not _only_reads(capture):
        return False
    steps = []
    for step in guards.steps:
        if step.function is _identity_pattern:
            arrays = [guards.values[arg] for arg in step.args if type(guards.values[arg]) is np.ndarray]
            if len(set(map(id, arrays))) < len(arrays):
                return False
            rest = tuple(arg for arg in step.args if type(guards.values[arg]) is not np.ndarray)
            pattern = _identity_pattern(*(guards.values[arg] for arg in rest))
            steps.append(step._replace(args=rest, expected=pattern))
        elif step.function is not overlap_pattern:
            steps.append(step)
        elif step.expected:
            return False
    guards.steps = steps
    return True


def _only_reads(capture: Capture) -> bool:
    program = capture.program
    if program.loop or program.on_device or program.sharded or program.shared:
        return False
    if Footprint(program).stores or not walk.written(program.body).isdisjoint(capture.arrays):
        return False

    def is_fresh(value: Value | Tagged) -> bool:
        if isinstance(value, Array):
            return value.origin is None and value.buffer not in capture.arrays
        return not isinstance(value, Tagged) and all(map(is_fresh, parts_of(value)))

    return all(map(is_fresh, [*capture.bindings.values(), *capture.flow.values()]))
