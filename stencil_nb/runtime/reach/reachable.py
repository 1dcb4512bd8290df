"""The objects that a cell can change: those that it names, and those that its helpers and their data name.

This is a reachability walk, as in a garbage collector, but from the names that the bytecode reads. For the
cell `step(model)` it finds `step`, the globals that `step` reads, `model`, its class and its attributes.
Installed libraries are not entered.
"""

import builtins
import collections
import dis
import enum
import functools
import math
import numbers
import random
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.aliasing import is_cupy
from stencil_nb.compile.capture.state.environment import MISSING, fetch
from stencil_nb.runtime.session.report import Report

RANDOM = (np.random.BitGenerator, np.random.RandomState, random.Random)
_FIXED = (numbers.Number, np.generic, str, bytes, range, slice, enum.Enum, np.dtype, np.ufunc, types.NoneType)
_FIXED_LIBRARIES = ("datetime", "pathlib", "re", "typing", "dataclasses", "logging", "jax", "jaxlib", "numba")
_OPEN_LIBRARIES = ("numpy", "scipy", "types", "collections", "argparse")
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
BY_ANY_NAME = {"globals", "locals", "vars", "eval", "exec"}
_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("NAME", "GLOBAL", "ATTR")}
_LONGEST_FLAT = 20_000
CACHED = type(functools.lru_cache(abs))
GLOBAL_RANDOM = vars(np.random)["rand"].__self__
ON_GLOBAL_RANDOM = {id(np.random.seed): "seed", id(np.random.ranf): "random", id(np.random.sample): "random"}
"""The methods behind those of NumPy's functions that are not themselves bound to its random state."""
_STATEFUL_MODULES = {"numpy": ("random",), "numpy.random": None, "random": None}


class TooMany(Exception):
    """A walk has met more objects than it may."""


def is_users(function: Any) -> bool:
    """Whether it is a Python function of the user's own, or one marked with `@stencil`."""
    if type(function) is not types.FunctionType:
        return False
    return source.unwrap(function) is not function or not source.is_installed(function)


def library_of(kind: type) -> str | None:
    """The installed package that defines a class, or None if it is the user's."""
    module = sys.modules.get(kind.__module__)
    return kind.__module__.partition(".")[0] if module and is_installed_module(module) else None


def is_installed_module(module: types.ModuleType) -> bool:
    path = getattr(module, "__file__", None)
    return module.__name__ != "__main__" and (source.is_installed_file(path) if path else True)


def is_ours(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of our own machinery, which in a checkout looks like the user's."""
    is_in_package = str(scope.get("__name__")).partition(".")[0] == "stencil_nb"
    return is_in_package and not source.is_own_library_file(str(scope.get("__file__")))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


_disassembled: weakref.WeakKeyDictionary[types.CodeType, list[tuple[str, str]]] = weakref.WeakKeyDictionary()


def _names_in(code: types.CodeType, *instructions: str) -> set[str]:
    if code not in _disassembled:
        steps = (step for each in _codes(code) for step in dis.get_instructions(each))
        _disassembled[code] = list(
            {(step.opname, step.argval) for step in steps if step.opcode in dis.hasname}
        )
    return {name for instruction, name in _disassembled[code] if instruction in instructions}


def globals_read(code: types.CodeType) -> set[str]:
    return _names_in(code, "LOAD_GLOBAL", "LOAD_NAME")


def attributes_of(instance: object) -> dict[str, Any]:
    slotted = (kind for kind in type(instance).__mro__ if "__slots__" in vars(kind))
    parts = (part for kind in slotted for part in vars(kind).values())
    slots = (part.__name__ for part in parts if type(part) is types.MemberDescriptorType)
    held = {name: getattr(instance, name) for name in slots if hasattr(instance, name)}
    return getattr(instance, "__dict__", {}) | held


def _is_flat(container: Any) -> bool:
    """A quick test for a log of numbers or of text."""
    is_short = type(container) is list and len(container) <= _LONGEST_FLAT
    return is_short and {int, float, str}.issuperset(map(type, container))


def _members(path: str, attributes: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f"{path}.{name}", value) for name, value in attributes.items()]


class Reach:
    def __init__(
        self,
        code: types.CodeType,
        namespace: dict[str, Any],
        also: Iterable[str] = (),
        modules: Mapping[str, Any] = sys.modules,
        most: float = math.inf,
    ) -> None:
        """`also` names further variables. `modules` are those that an import finds.

        After `most` objects, the walk raises `TooMany`.
        """
        self._importable, self._left = modules, most
        self.found: dict[int, tuple[str, Any]] = {}
        """By its `id`: the first path to each object that can change or lead to one, and the object."""
        self.scopes: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}
        """By its `id`: each dict of globals, and the names in it that are used."""
        self.foreign: dict[str, Any] = {}
        """By their paths: other libraries' objects, whose state cannot be seen."""
        self.shared: list[Any] = []
        """The libraries' modules, functions and fixed objects."""
        self.stored: set[str] = set()
        """The globals and attributes that any of the code sets or deletes."""
        self.words: set[str] = set()
        """The globals and attributes that any of the code names."""
        self._modules: list[tuple[str, types.ModuleType]] = []
        self._pending: collections.deque[tuple[str, Any]] = collections.deque()
        self._read(code, namespace)
        self._use(namespace, also, "")
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            # Any attribute that any of the code names may be a module's.
            for path, module in self._modules:
                names = self.words.intersection(_STATEFUL_MODULES.get(module.__name__) or self.words)
                self._use(vars(module), sorted(name for name in names if hasattr(module, name)), f"{path}.")

    def _use(self, scope: dict[str, Any], names: Iterable[str], prefix: str) -> None:
        _, used = self.scopes.setdefault(id(scope), (scope, {}))
        for name in names:
            if name in scope and name not in used and not name.startswith("__"):
                used[name] = None
                self._pending.append((prefix + name, scope[name]))

    def _read(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.words.update(name for each in _codes(code) for name in each.co_names)
        self.stored |= _names_in(code, *_STORES)
        for name in sorted(_names_in(code, "IMPORT_NAME")):
            self.words.update(name.split("."))
            self._pending += [(name, self._importable.get(each)) for each in (name, name.partition(".")[0])]
        names = globals_read(code)
        if names & BY_ANY_NAME:
            names |= {name for name in list(scope) if not name.startswith("_") and name not in _NOTEBOOKS_OWN}
        self._use(scope, sorted(names), "")

    def _visit(self, path: str, value: Any) -> None:
        if id(value) not in self.found and not isinstance(value, (*_FIXED, Report)):
            self._left -= len(value) if type(value) in (dict, *_CONTAINERS) and not _is_flat(value) else 1
            if self._left < 0:
                raise TooMany
            parts = self._parts(path, value)
            if parts is not None:
                self.found[id(value)] = path, value
                self._pending += parts
            else:
                self.shared.append(value)

    def _parts(self, path: str, value: Any) -> list[tuple[str, Any]] | None:
        """None for what is shared as it is."""
        kind = type(value)
        if isinstance(value, types.ModuleType):
            is_stateless = is_installed_module(value) and value.__name__ not in _STATEFUL_MODULES
            if is_stateless or is_ours(vars(value)):
                return None
            self._modules.append((path, value))
            return []
        if value is vars(builtins):
            return None
        if id(value) in ON_GLOBAL_RANDOM:
            return [(path, GLOBAL_RANDOM)]
        if kind is CACHED:
            return [(path, value.__wrapped__)] if is_users(value.__wrapped__) else None
        if isinstance(value, np.ma.MaskedArray):
            return [(f"{path}.mask", vars(value)["_mask"])]
        if kind is types.FunctionType:
            return self._function_parts(path, value)
        if isinstance(value, type):
            if library_of(value) or issubclass(value, enum.Enum):
                return None
            return [*((path, base) for base in value.__bases__), *_members(path, class_parts(value))]
        if kind in (types.MethodType, types.BuiltinFunctionType):
            if isinstance(value.__self__, types.ModuleType | None):
                return None
            return [(path, value.__self__), (path, getattr(value, "__func__", None))]
        if kind is types.CellType:
            return [(path, part) for part in [fetch(value, None)] if part is not MISSING]
        if kind in WRAPPERS:
            return [(path, getattr(value, name)) for name in WRAPPERS[kind]]
        if isinstance(value, np.ndarray) or is_cupy(value) or isinstance(value, (*RANDOM, bytearray)):
            holds_objects = getattr(value, "dtype", None) == "O"
            return [(f"{path}[...]", item) for item in value.flat] if holds_objects else []
        if kind is np.random.Generator:
            return [(path, value.bit_generator)]
        library, parts = library_of(kind), []
        if isinstance(value, dict):  # Each is copied first, since another thread may be changing it.
            parts = [(f"{path}[{key!r}]", item) for key, item in list(value.items())]
        elif isinstance(value, _CONTAINERS):
            items = enumerate(() if _is_flat(value) else list(value))
            parts = [(f"{path}[{k}]", item) for k, item in items if not isinstance(item, _FIXED)]
        elif hasattr(kind, "__next__") and library:
            self.foreign[path] = value
            return None
        elif library and library not in _OPEN_LIBRARIES:
            if not (library in _FIXED_LIBRARIES or callable(value) or kind is object or value is Ellipsis):
                self.foreign[path] = value
            return None
        elif library and kind.__name__.startswith("_") and callable(value):
            return None
        return [*parts, (path, kind), *_members(path, attributes_of(value))]

    def _function_parts(self, path: str, function: Any) -> list[tuple[str, Any]] | None:
        if id(inner := source.unwrap(function)) != id(function):
            return [(path, inner)]
        if not is_users(function) or is_ours(function.__globals__):
            return None
        self._read(function.__code__, function.__globals__)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held = function.__defaults__, function.__kwdefaults__, vars(function)
        return [*cells, *((path, part) for part in held)]


WRAPPERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}
_NOTEBOOKS_OWN = ("In", "Out", "exit", "quit", "get_ipython", "open")


def class_parts(kind: type) -> dict[str, Any]:
    """The attributes of a user's class that may be, or lead to, state. The others are Python's own."""

    def is_pythons(name: str, value: Any) -> bool:
        if name in ("__annotate__", "__annotate_func__"):  # Python 3.14 makes a function of the annotations.
            return True
        is_special = name.startswith("__") or name in ("_abc_impl", "_fields", "_field_defaults")
        is_code = type(value) in (types.FunctionType, *WRAPPERS)
        return not is_code and (is_special or hasattr(value, "__set__"))

    return {name: value for name, value in vars(kind).items() if not is_pythons(name, value)}
