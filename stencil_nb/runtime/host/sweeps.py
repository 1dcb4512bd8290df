"""Parameter sweeps: how many cases are to come, and hooks for a function that `map` calls."""

import gc
import itertools
import math
import operator
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.runtime.host.callees import NOT_INSTRUMENTED
from stencil_nb.runtime.session.race import LAP_SECONDS
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.tier_up import Outlook

_COLLECTIONS: list[Any] = [(), [], range(0), set(), {}, {}.keys(), {}.values(), {}.items()]
_SIZED = {np.ndarray, type(iter(np.empty(0))), *map(type, _COLLECTIONS), *map(type, map(iter, _COLLECTIONS))}
_MOST_LIGHT_CALLS = 8
"""In a row. After these, `map` calls the function as it is written."""


def items_in(iterable: Any) -> int | None:
    """Where that can be told without running any of the user's code."""
    kind = type(iterable)
    if kind in _SIZED or (kind.__module__.startswith("tqdm") and getattr(iterable, "total", True)):
        try:
            return operator.length_hint(iterable)
        except OverflowError:
            return None
    if kind not in (enumerate, zip, itertools.product):
        return None
    # These show what they go through only to the garbage collector.
    held = [part for part in gc.get_referents(iterable) if part is not kind]
    sources = held[:1] if kind is enumerate else held[0] if held and type(held[0]) is tuple else ()
    if kind is itertools.product and held[1:]:  # It has begun.
        return None
    counts = [count for source in sources if (count := items_in(source)) is not None]
    if not counts or len(counts) < len(sources):
        return None
    return math.prod(counts) if kind is itertools.product else min(counts)


def hooked_map(session: Session, with_hooks: Callable[[], Any], function: Any, *iterables: Any) -> "map[Any]":
    """As `map`. Any code may run between two items, so `auto` counts the cases to come only during a call."""
    counts = [count for count in map(items_in, iterables) if count is not None]
    outlook, thread, light_calls = Outlook(min(counts, default=None)), threading.get_ident(), 0

    def call(*arguments: Any) -> Any:
        nonlocal light_calls
        loops = session.tier_up.loops if session.tier_up else []
        start, launches = time.perf_counter(), session.recorder.launches
        loops.append(outlook)
        try:
            callee = with_hooks()
            return (function if isinstance(callee, NOT_INSTRUMENTED) else callee)(*arguments)
        finally:
            loops.remove(outlook)
            outlook.done += 1
            is_light = session.recorder.launches == launches and time.perf_counter() < start + LAP_SECONDS
            light_calls = (light_calls + 1) * (is_light and session.may_go_plain)

    def next_callee() -> Any:
        is_ours = threading.get_ident() == thread and not session.has_ended
        return call if is_ours and light_calls < _MOST_LIGHT_CALLS else None

    return map(
        operator.call, itertools.chain(iter(next_callee, None), itertools.repeat(function)), *iterables
    )
