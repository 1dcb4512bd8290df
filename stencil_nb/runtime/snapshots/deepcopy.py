"""A deep copy that asks its memo about every object.

From Python 3.14 on, `copy.deepcopy` shares functions and classes without asking, and those hold the very
globals that a private copy must not reach.
"""

import copy
import copyreg
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

_ABSENT = object()
_UNCHANGING = {
    *map(type, (None, ..., NotImplemented)),
    *(bool, int, float, complex, str, bytes, range, property, weakref.ref),
    *(types.CodeType, types.FunctionType, types.BuiltinFunctionType),
}


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """The memo is that of `copy.deepcopy`, which an object's own `__deepcopy__` goes on with."""
    key, kind = id(value), type(value)
    if (made := memo.get(key, _ABSENT)) is not _ABSENT:
        return made
    if kind in _UNCHANGING or isinstance(value, type):
        return value
    if hasattr(kind, "__deepcopy__"):
        return copy.deepcopy(value, memo)
    memo.setdefault(id(memo), []).append(value)  # Or a later object could get its `id`.
    if kind is tuple:
        items = tuple(deep_copy(item, memo) for item in value)
        # An item may have led back to it.
        return value if all(map(operator.is_, items, value)) else memo.setdefault(key, items)
    recipe = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    return value if isinstance(recipe, str) else _follow(key, memo, *recipe)


def _follow(
    key: int,
    memo: dict[int, Any],
    make: Callable[..., Any],
    arguments: tuple[Any, ...],
    state: Any = None,
    items: Iterable[Any] | None = None,
    pairs: Iterable[tuple[Any, Any]] | None = None,
) -> Any:
    """Build an object by pickle's recipe for it. Lists and dicts have one too."""
    made = memo[key] = deep_copy(make, memo)(*deep_copy(arguments, memo))
    if state is not None:
        _restore(made, deep_copy(state, memo))
    for item in items or ():
        made.append(deep_copy(item, memo))
    for name, item in pairs or ():
        made[deep_copy(name, memo)] = deep_copy(item, memo)
    return made


def _restore(made: Any, state: Any) -> None:
    if hasattr(made, "__setstate__"):
        made.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes:
        vars(made).update(attributes)
    for name, value in (slots or {}).items():
        setattr(made, name, value)
