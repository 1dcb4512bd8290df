"""`--check`: run each compiled region again in NumPy, from the same inputs, and compare.

Statements that Python runs anyway are not repeated, and rounding cannot pile up from step to step. After a
difference, the same step runs again a statement at a time to find the first that differs, and the rest of
the run is NumPy's. The variables always end with NumPy's values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.backends import Request
from stencil_nb.compile.capture.state.environment import MISSING, fetch, store
from stencil_nb.compile.ir import walk
from stencil_nb.runtime.dispatch.rollback import saved
from stencil_nb.runtime.dispatch.sites import Ready, Site
from stencil_nb.runtime.launch.replay import replay
from stencil_nb.runtime.launch.start import Flow, Running

if TYPE_CHECKING:
    from stencil_nb.runtime.host.frame import Frame


Slack = tuple[float, float]
"""The share of the largest value by which floats may differ, and the largest input."""


def run_checked(frame: Frame, site: Site, running: Running, item: int = 0) -> Flow | None:
    """Run a region, or one iteration of it. None if Python has to, in which case nothing has changed."""
    session, ready = frame.session, running.ready
    capture, values = ready.lowered.capture, ready.values
    places = [(values[place.holder.entry], place.key) for place in capture.bindings if place.holder]
    inputs = [
        (buffer.name, values[entry]) for buffer, entries in capture.members.items() for entry in entries
    ]
    step = loop.step if (loop := ready.lowered.program.loop) else 1
    iteration = range(item, item + step, step)
    before = [fetch(*place) for place in places]
    put_back = saved(running.batches.parts(ready.lowered.footprint.stores, iteration))
    slack = _slack(ready, [array for _, array in inputs], session.options.is_exact)

    def state(jump: str | None, goes_on: bool, value: Any) -> list[tuple[str, Any]]:
        seen = [*inputs, *((str(key), fetch(holder, key)) for holder, key in places), ("the result", value)]
        if capture.has_garbage:  # Elements that were never written cannot be told from the others.
            seen = [
                *inputs,
                *((name, thing) for name, thing in seen if isinstance(thing, float | int | np.generic)),
            ]
        return [(name, _copied(thing)) for name, thing in (*seen, ("the path taken", (jump, goes_on)))]

    def restore() -> None:
        put_back()
        for (holder, key), value in zip(places, before, strict=True):
            store(holder, key, value)

    with running.shield():
        inspector = running.inspector()
        is_safe = not inspector or inspector.advance(iteration, False, lambda: Request.CONTINUE)
        if not (is_safe and running.advance(iteration, True, lambda: Request.CONTINUE)):
            session.mirrors.release()
            return None
        jump, value = running.commit()
        session.mirrors.release()
        compiled = state(jump, not running.launch.ended and (jump is None or not site.region.is_loop), value)
        restore()
        with session.off_the_clock():
            ending = replay(site.region, capture.count, values, item)
            expected = state(ending.jump, ending.goes_on or not site.region.is_loop, ending.value)
            found = (
                _difference(name, got, want, slack)
                for (name, got), (_, want) in zip(compiled, expected, strict=True)
            )
            difference = next(filter(None, found), None)
        session.report.checked += 1
        if difference is None:
            return ending.jump, ending.value
        restore()
    spans = [span for statement in walk.statements(capture.program.body) for span in walk.spans_of(statement)]
    session.checker.note(session, difference, spans or [site.span])
    return None


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return list(map(_copied, value.values()))
    return list(map(_copied, value)) if type(value) in (tuple, list) else value


def _slack(ready: Ready, inputs: list[np.ndarray], has_exact_arithmetic: bool) -> Slack:
    """Cancellation and division can magnify a last-place difference, so half the digits are allowed to go."""
    inexact = ready.lowered.inexact_types(has_exact_arithmetic)
    share = max((float(np.finfo(t).eps) ** 0.5 for t in inexact if t.kind in "fc"), default=0.0)
    numbers = [np.asarray(ready.values[entry]) for entry in ready.lowered.capture.parameters.values()]
    return share, max(map(_largest, [*inputs, *numbers]), default=0.0) if share else 0.0


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind in "fc" else 0.0


def _difference(name: str, got: Any, want: Any, slack: Slack) -> str | None:
    if type(got) is not type(want) or (want is MISSING) != (got is MISSING):
        return f"{name} is of type {type(got).__name__}, where NumPy gives {type(want).__name__}"
    if type(want) is list:
        found = (_difference(name, *pair, slack) for pair in zip(got, want, strict=False))
        return next(filter(None, found), None) if len(got) == len(want) else f"{name} has another length"
    if not isinstance(want, np.ndarray | np.generic | float | complex):
        return (
            f"{name} is {got!r}, where NumPy gives {want!r}"
            if isinstance(want, int | str) and got != want
            else None
        )
    got, want = np.asarray(got), np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{name} is {got.dtype}{list(got.shape)}, where NumPy gives {want.dtype}{list(want.shape)}"
    alike = got == want
    if want.dtype.kind in "fc":
        allowed = slack[0] and max(slack[0], np.finfo(want.dtype).eps) * max(slack[1], _largest(want))
        alike = np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
    if alike.all():
        return None
    at = tuple(map(int, np.unravel_index(np.argmin(alike), alike.shape)))
    return f"{name}{list(at) if at else ''} is {got[at].item()!r}, where NumPy gives {want[at].item()!r}"
