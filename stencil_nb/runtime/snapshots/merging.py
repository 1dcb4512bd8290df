"""A three-way merge: give an object the changes that its copy has seen, and keep its own.

Where both have changed one item, the copy wins.
"""

import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

from stencil_nb.compile.capture.state.environment import MISSING
from stencil_nb.runtime.reach.reachable import RANDOM
from stencil_nb.runtime.snapshots.snapshot import Contents, is_same

Translate = Callable[[Any], Any]
"""From the copy's objects to the original's."""


def is_unchanged(value: Any, now: Contents, before: Contents) -> bool:
    if isinstance(value, RANDOM):
        return pickle.dumps(now) == pickle.dumps(before)
    return is_same(now[0], before[0]) and is_same(now[1], before[1])


def merged(
    value: Any, own: Contents, now: Contents, earlier: Sequence[Contents], back: Translate
) -> Contents:
    """`own` is the original's. `now` is the copy's, and counts where it differs from any of `earlier`."""
    items, before = now[0], [each[0] for each in earlier]
    if isinstance(value, dict):
        items = list(merged_dict(dict(own[0]), dict(items), [*map(dict, before)], back).items())
    elif isinstance(value, set):
        gone, usual = set().union(*before) - set(items), set(items).intersection(*before)
        items = list(set(own[0]) - back(gone) | back(set(items) - usual))
    elif isinstance(value, (*RANDOM, types.CellType)):
        items = back(items)
    elif items is not None:
        items = _merged_list(list(own[0]), items, before, back)
    return items, merged_dict(own[1], now[1], [each[1] for each in earlier], back)


def changed_keys(now: dict[Any, Any], earlier: Sequence[dict[Any, Any]]) -> list[Any]:
    keys = dict.fromkeys(key for each in (now, *earlier) for key in each)
    return [key for key in keys if any(now.get(key, MISSING) is not e.get(key, MISSING) for e in earlier)]


def merged_dict(
    own: dict[Any, Any], now: dict[Any, Any], earlier: Sequence[dict[Any, Any]], back: Translate
) -> dict[Any, Any]:
    made = dict(own)
    for key in changed_keys(now, earlier):
        if key in now:
            made[back(key)] = back(now[key])
        else:
            made.pop(back(key), None)
    return made


def _merged_list(own: list[Any], now: Any, earlier: Sequence[Any], back: Translate) -> list[Any]:
    """What the original has gained at its end follows what the copy has."""
    common = min(map(len, (now, *earlier)))
    for k in range(min(common, len(own))):
        if any(now[k] is not each[k] for each in earlier):
            own[k] = back(now[k])
    own[common : len(earlier[-1])] = map(back, now[common:])
    return own
