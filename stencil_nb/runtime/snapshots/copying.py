"""`deepcopy`, with views rebuilt on the copied memory, and functions and classes on the copied globals."""

import builtins
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import aliasing, ownership, source
from stencil_nb.compile.capture.state.aliasing import view_at
from stencil_nb.compile.capture.state.environment import MISSING, fetch
from stencil_nb.runtime.reach.reachable import (
    CACHED,
    GLOBAL_RANDOM,
    ON_GLOBAL_RANDOM,
    WRAPPERS,
    Reach,
    class_parts,
)
from stencil_nb.runtime.snapshots.deepcopy import deep_copy
from stencil_nb.runtime.snapshots.elements import copy_into_zeros, sparse_copy

Block = tuple[int, int, int, np.ndarray]
"""Some memory's first address and its end, the address of its copy, and what keeps the copy alive."""


class Copier(dict[int, Any]):
    """It is `deepcopy`'s memo, and answers for what `deepcopy` would share or break."""

    def __init__(
        self,
        reach: Reach,
        known: Iterable[tuple[int, Any]] = (),
        blocks: Iterable[Block] = (),
        copies_files: bool = True,
    ) -> None:
        """A mapped file that no array here can write is never copied."""
        super().__init__(known)
        self._reach, self.blocks = reach, list(blocks)
        self.originals: list[list[np.ndarray]] = [[] for _ in self.blocks]
        """The arrays on each block."""
        self.update((id(part), part) for part in reach.shared)
        self._builtins = vars(builtins) | {"__import__": self._import}
        arrays = [v for key, (_, v) in reach.found.items() if isinstance(v, np.ndarray) and key not in self]
        self._bare = {id(array): np.asarray(array) for array in arrays}
        """Each array without its subclass."""
        numeric = (array for array in self._bare.values() if array.size and not array.dtype.hasobject)
        arrays = [array for array in numeric if not self._on_a_block(array)]
        descriptors = list(map(aliasing.Descriptor.of, arrays))
        for group in aliasing.groups(descriptors):
            members = [arrays[k] for k in group]
            is_writeable = any(array.flags.writeable for array in members)
            if ownership.is_private(members[0]) or (copies_files and is_writeable):
                self._copy_memory(members, [descriptors[k].bounds for k in group])
            else:
                shared = set(map(id, members))
                self.update((key, reach.found[key][1]) for key, v in self._bare.items() if id(v) in shared)

    def _copy_memory(self, arrays: list[np.ndarray], bounds: list[tuple[int, int]]) -> None:
        low, high, first = min(low for low, _ in bounds), max(high for _, high in bounds), arrays[0]
        self.originals.append(arrays)
        if len(arrays) == 1 and first.flags.forc:
            made = self[id(first)] = sparse_copy(first)
            made.flags.writeable = first.flags.writeable
            self.blocks.append((low, high, made.ctypes.data, made))
            return
        made = np.zeros(high - low + 16, np.uint8)
        self.blocks.append((low, high, made.ctypes.data + low % 16, made))
        for array in arrays:
            copy_into_zeros(view_at(array.ctypes.data - low + self.blocks[-1][2], array, made), array)
            self._on_a_block(array)

    def _on_a_block(self, array: np.ndarray) -> bool:
        for low, high, address, owner in self.blocks:
            if low <= array.ctypes.data < high:
                view = self[id(array)] = view_at(array.ctypes.data - low + address, array, owner)
                view.flags.writeable = array.flags.writeable
                return True
        return False

    def of(self, value: Any) -> Any:
        return deep_copy(value, self)

    def _import(self, *args: Any, **keywords: Any) -> Any:
        module = __import__(*args, **keywords)
        return self.get(id(module), module)

    def scope(self, original: dict[str, Any]) -> dict[str, Any]:
        """A copy of a dict of globals, with the variables that are used."""
        if id(original) not in self:
            made = self[id(original)] = {"__name__": original.get("__name__"), "__builtins__": self._builtins}
            self._fill(made, original)
        return self[id(original)]

    def _fill(self, made: dict[str, Any], original: dict[str, Any]) -> None:
        for name in self._reach.scopes.get(id(original), (None, ()))[1]:
            made[name] = self.of(original[name])

    def get(self, key: int, default: Any = None) -> Any:
        if key not in self and key in self._reach.found:
            self._rebuild(key, self._reach.found[key][1])
        return super().get(key, default)

    def _rebuild(self, key: int, value: Any) -> None:
        """What can lead back to itself is entered before it is filled."""
        kind = type(value)
        if isinstance(value, types.ModuleType):
            module = self[key] = types.ModuleType(value.__name__)
            vars(module).update(vars(value))
            self[id(vars(value))] = vars(module)
            self._fill(vars(module), vars(value))
        elif isinstance(value, np.ndarray):
            if id(self._bare[key]) in self:
                made = self[key] = self[id(self._bare[key])].view(kind)
                attributes = dict(getattr(value, "__dict__", {}))
                if isinstance(value, np.memmap):  # As after its own `copy`.
                    attributes.update(dict.fromkeys(("_mmap", "filename", "offset", "mode")))
                getattr(made, "__dict__", {}).update(self.of(attributes))
        elif key in ON_GLOBAL_RANDOM:
            self[key] = getattr(self.of(GLOBAL_RANDOM), ON_GLOBAL_RANDOM[key])
        elif kind is CACHED:
            self[key] = functools.lru_cache(**value.cache_parameters())(self.of(value.__wrapped__))
        elif kind is types.FunctionType:
            self._function(key, value)
        elif isinstance(value, type):
            parts, slots = class_parts(value), (types.MemberDescriptorType, types.GetSetDescriptorType)
            fixed = {k: v for k, v in vars(value).items() if k not in parts and not isinstance(v, slots)}
            made = self[key] = kind(value.__name__, self.of(value.__bases__), fixed)
            for name, part in parts.items():
                setattr(made, name, self.of(part))
        elif kind is types.CellType:
            cell = self[key] = types.CellType()
            if fetch(value, None) is not MISSING:
                cell.cell_contents = self.of(value.cell_contents)
        elif kind is types.MethodType:
            self[key] = kind(self.of(value.__func__), self.of(value.__self__))
        elif kind is types.BuiltinFunctionType:
            self[key] = getattr(self.of(value.__self__), value.__name__)
        elif kind in WRAPPERS and kind is not functools.partial:
            made = self[key] = kind(*(self.of(getattr(value, name)) for name in WRAPPERS[kind]))
            if kind is functools.cached_property:
                made.attrname = value.attrname

    def _function(self, key: int, function: Any) -> None:
        if id(inner := source.unwrap(function)) != key:
            self[key] = self.of(inner)
            return
        scope = function.__globals__
        for _, module in self._reach.found.values():
            if isinstance(module, types.ModuleType) and vars(module) is scope:
                self.of(module)
        copied, cells = self.scope(scope), self.of(function.__closure__)
        if key not in self:  # Those may have led back to it.
            made = self[key] = types.FunctionType(function.__code__, copied, function.__name__, None, cells)
            made.__defaults__, made.__kwdefaults__ = self.of((function.__defaults__, function.__kwdefaults__))
            made.__qualname__, made.__dict__ = function.__qualname__, self.of(vars(function))
