"""Put objects back as they were, in place. Helpers keep their globals, so a copied namespace would not do."""

import collections
import random
import types
from typing import Any

import numpy as np

from stencil_nb.compile.capture.memory import is_cupy
from stencil_nb.compile.capture.world import fetch, store
from stencil_nb.runtime.state.reach import (
    CACHED,
    ON_GLOBAL_RANDOM,
    RANDOM,
    WRAPPERS,
    Reach,
    attributes_of,
    class_parts,
)

_HAS_NO_STATE = (types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, *WRAPPERS)
_LISTS = (list, collections.deque, bytearray)

Contents = tuple[Any, dict[str, Any]]
"""An object's own items or data, and its attributes."""


def _bare(array: Any) -> Any:
    return array if is_cupy(array) else np.asarray(array)


def contents_of(value: Any) -> Contents | None:
    """A shallow copy of what can change in an object, or None if nothing can."""
    if isinstance(value, np.ndarray) or is_cupy(value):
        mask = {"_mask": vars(value)["_mask"]} if isinstance(value, np.ma.MaskedArray) else {}
        return (_bare(value).copy("K"), mask) if is_cupy(value) or value.flags.writeable else None
    if isinstance(value, RANDOM):
        return (value.getstate() if isinstance(value, random.Random) else value.__getstate__()), {}
    if type(value) is types.CellType:
        return fetch(value, None), {}
    if (
        isinstance(value, (*_HAS_NO_STATE, CACHED))
        or id(value) in ON_GLOBAL_RANDOM
        or type(value) in (tuple, frozenset, np.random.Generator)
    ):
        return None
    if isinstance(value, type):
        return None, class_parts(value)
    items = (
        list(value.items())
        if isinstance(value, dict)
        else list(value)
        if isinstance(value, (*_LISTS, set))
        else None
    )
    return items, attributes_of(value)


def put_back(value: Any, contents: Contents) -> None:
    items, attributes = contents
    if isinstance(value, np.ndarray) or is_cupy(value):
        _bare(value)[...] = items
        getattr(value, "__dict__", {}).update(attributes)
    elif isinstance(value, RANDOM):
        getattr(value, "setstate" if isinstance(value, random.Random) else "__setstate__")(items)
    elif type(value) is types.CellType:
        store(value, None, items)
    else:
        if items is not None:
            value.clear()
            value.extend(items) if isinstance(value, _LISTS) else value.update(
                dict(items) if isinstance(value, dict) else items
            )
        base: Any = type if isinstance(value, type) else object
        now = class_parts(value) if isinstance(value, type) else attributes_of(value)
        for name in now.keys() - attributes.keys():
            base.__delattr__(value, name)
        for name, part in attributes.items():
            if name not in now or now[name] is not part:
                base.__setattr__(value, name, part)


class Snapshot:
    def __init__(self, reach: Reach) -> None:
        self.scopes = {key: (scope, dict(scope)) for key, (scope, _) in reach.scopes.items()}
        self.contents: dict[int, tuple[Any, Contents]] = {}
        for key, (_, value) in reach.found.items():
            if contents := contents_of(value):
                self.contents[key] = value, contents

    def restore(self) -> None:
        for scope, names in self.scopes.values():
            for name in scope.keys() - names.keys():
                # A package gains its parts as they are imported, and has to keep them.
                if not ("__path__" in scope and isinstance(scope[name], types.ModuleType)):
                    del scope[name]
            scope.update(names)
        for value, contents in self.contents.values():
            put_back(value, contents)
