"""A copy of all that a cell can reach, which it can run on while the notebook goes on."""

import pickle
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.memory import is_cupy
from stencil_nb.compile.capture.world import MISSING, store
from stencil_nb.runtime.state.copying import Copier
from stencil_nb.runtime.state.reach import RANDOM, Reach
from stencil_nb.runtime.state.snapshot import Contents, Snapshot, contents_of, put_back


class CannotIsolate(ValueError):
    pass


def _is_unchanged(value: Any, now: Contents, before: Contents) -> bool:
    if isinstance(value, RANDOM):
        return pickle.dumps(now) == pickle.dumps(before)
    is_array = isinstance(value, np.ndarray) or is_cupy(value)
    same_items = now[0].tobytes() == before[0].tobytes() if is_array else _is_same(now[0], before[0])
    return same_items and _is_same(now[1], before[1])


def _is_same(one: Any, other: Any) -> bool:
    """Whether two lists or dicts hold the very same objects."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) in (tuple, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return type(one) is dict and _is_same(list(one.items()), list(other.items()))


class PrivateCopy:
    def __init__(self, code: types.CodeType, namespace: dict[str, Any], also: Iterable[str] = ()) -> None:
        reach = Reach(code, namespace, also)
        for path, value in reach.foreign.items():
            raise CannotIsolate(
                f"the panel runs on its own copy of the variables, and cannot copy {path}, which is "
                f"of type {type(value).__qualname__}. Make it inside the cell, or use --live alone."
            )
        self._code, copier = code, Copier(reach)
        try:
            self.namespace = copier.scope(namespace)
        except TypeError as error:
            raise CannotIsolate(f"the panel runs on its own copy of the variables, and {error}.") from None
        for _, value in reach.found.values():  # Some only an import leads to.
            copier.of(value)
        originals = [
            *(value for _, value in reach.found.values()),
            *(scope for scope, _ in reach.scopes.values()),
        ]
        self._pairs = {id(copier[id(v)]): (copier[id(v)], v) for v in originals if id(v) in copier}
        """By the `id` of each copy: it, and its original."""
        blocks = zip(copier.blocks, copier.originals, strict=True)
        self._blocks = [
            (at, at + high - low, low, (arrays, made)) for (low, high, at, made), arrays in blocks
        ]
        modules = (v for _, v in reach.found.values() if isinstance(v, types.ModuleType))
        self._modules = {module.__name__: copier[id(module)] for module in modules}
        self._start = Snapshot(self._reach())
        self._written: set[tuple[int, str | None]] = set()

    def _reach(self) -> Reach:
        """Of the copies, where an import would otherwise lead to the originals."""
        return Reach(self._code, self.namespace, self.namespace, self._modules)

    def reset(self) -> None:
        self._start.restore()

    def write_back(self) -> None:
        """Give the notebook's own objects and names all that the run has changed, and leave the rest."""
        reach = self._reach()
        back = Copier(reach, ((key, original) for key, (_, original) in self._pairs.items()), self._blocks)
        back.update((id(value), value) for value in (MISSING, *reach.foreign.values()))
        for key, (value, before) in self._start.contents.items():
            now = contents_of(value)
            if (
                now
                and key in self._pairs
                and ((key, None) in self._written or not _is_unchanged(value, now, before))
            ):
                self._written.add((key, None))
                put_back(self._pairs[key][1], back.of(now))
        for key, (scope, names) in self._start.scopes.items():
            original = self._pairs[key][1]
            for name in (scope.keys() | names.keys()) - {"__builtins__"}:
                if scope.get(name, MISSING) is not names.get(name, MISSING) or (key, name) in self._written:
                    self._written.add((key, name))
                    store(original, name, back.of(scope.get(name, MISSING)))
