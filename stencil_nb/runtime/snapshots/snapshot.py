"""Put objects back as they were, in place. Helpers keep their globals, so a copied namespace would not do.

Only what differs is stored. Mapped files and shared memory are neither read nor put back.
"""

import collections
import random
import types
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.aliasing import is_cupy
from stencil_nb.compile.capture.state.environment import fetch, store
from stencil_nb.compile.capture.state.ownership import is_private
from stencil_nb.runtime.reach.reachable import (
    CACHED,
    ON_GLOBAL_RANDOM,
    RANDOM,
    WRAPPERS,
    Reach,
    attributes_of,
    class_parts,
)
from stencil_nb.runtime.reach.sharing import SharedState
from stencil_nb.runtime.snapshots.elements import sparse_copy, write_changes

_HAS_NO_STATE = (types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, *WRAPPERS)
_LISTS = (list, collections.deque, bytearray)

Contents = tuple[Any, dict[str, Any]]
"""An object's own items or data, and its attributes."""


def is_same(one: Any, other: Any) -> bool:
    """Whether two lists or dicts hold the very same objects."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) in (tuple, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) is dict and is_same(list(one.items()), list(other.items()))


def mask_of(array: Any) -> dict[str, Any]:
    """The one attribute of an array that counts as its state."""
    return {"_mask": vars(array)["_mask"]} if isinstance(array, np.ma.MaskedArray) else {}


def contents_of(value: Any) -> Contents | None:
    """A shallow copy of what can change in an object, or None if nothing in it is to be put back."""
    if is_cupy(value):
        return value.copy("K"), {}
    if isinstance(value, np.ndarray):
        is_kept = value.flags.writeable and is_private(value)
        return (sparse_copy(np.asarray(value)), mask_of(value)) if is_kept else None
    if isinstance(value, RANDOM):
        return (value.getstate() if isinstance(value, random.Random) else value.__getstate__()), {}
    if type(value) is types.CellType:
        return fetch(value, None), {}
    is_code = isinstance(value, (*_HAS_NO_STATE, CACHED)) or id(value) in ON_GLOBAL_RANDOM
    if is_code or type(value) in (tuple, frozenset, np.random.Generator):
        return None
    if isinstance(value, type):
        return None, class_parts(value)
    return _items_of(value), attributes_of(value)


def _items_of(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return list(value.items())
    return list(value) if isinstance(value, (*_LISTS, set)) else None


def put_back(value: Any, contents: Contents) -> None:
    items, attributes = contents
    if is_cupy(value):
        value[...] = items
    elif isinstance(value, np.ndarray):
        write_changes(np.asarray(value), items, np.asarray(value))
        getattr(value, "__dict__", {}).update(attributes)
    elif isinstance(value, RANDOM):
        getattr(value, "setstate" if isinstance(value, random.Random) else "__setstate__")(items)
    elif type(value) is types.CellType:
        store(value, None, items)
    else:
        if isinstance(value, bytearray):  # It cannot be cleared while an array looks at it.
            value[:] = items
        elif items is not None and not is_same(items, _items_of(value)):
            value.clear()
            refill = value.extend if isinstance(value, _LISTS) else value.update
            refill(dict(items) if isinstance(value, dict) else items)
        base: Any = type if isinstance(value, type) else object
        now = class_parts(value) if isinstance(value, type) else attributes_of(value)
        for name in now.keys() - attributes.keys():
            base.__delattr__(value, name)
        for name, part in attributes.items():
            if name not in now or now[name] is not part:
                base.__setattr__(value, name, part)


class Snapshot:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self.scopes = {key: (scope, dict(scope)) for key, (scope, _) in reach.scopes.items()}
        self.contents: dict[int, tuple[Any, Contents]] = {}
        for key, (_, value) in reach.found.items():
            if contents := contents_of(value):
                self.contents[key] = value, contents
        self._left_names: dict[int, set[str]] = collections.defaultdict(set)

    def leave_to(self, others: SharedState) -> list[str]:
        """Never restore what other code can change. Return the paths of the cell's own state among that."""
        found, left = self._reach.found, []
        # Every helper has a dict of attributes, and every object a class, and those seldom hold any state.
        unused = {id(vars(v)) for _, v in found.values() if type(v) is types.FunctionType and not vars(v)}
        for key, (value, _) in list(self.contents.items()):
            if key not in unused and not _holds_only_code(value) and others.can_change(value):
                del self.contents[key]
                left.append(found[key][0])
        for key, (scope, names) in self.scopes.items():
            theirs = others.names_set_in(scope)
            self._left_names[key] |= {*scope, *names} if theirs is None else theirs
            used = {*self._reach.stored, *self._reach.scopes[key][1]}
            left += sorted(name for name in used & self._left_names[key] if name in scope)
        return left

    def restore(self) -> None:
        for key, (scope, names) in self.scopes.items():
            left = self._left_names[key]
            for name in scope.keys() - names.keys() - left:
                # A package gains its parts as they are imported, and has to keep them.
                if not ("__path__" in scope and isinstance(scope[name], types.ModuleType)):
                    del scope[name]
            scope.update((name, value) for name, value in names.items() if name not in left)
        for value, contents in self.contents.values():
            put_back(value, contents)


def _holds_only_code(kind: Any) -> bool:
    return isinstance(kind, type) and all(isinstance(v, _HAS_NO_STATE) for v in class_parts(kind).values())
