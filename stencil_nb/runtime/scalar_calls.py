"""Recognise the calls of a compiled function that can do no array work, so that they need no session.

A cell may define `def f(x): return k * x**2`, which `scipy.integrate.quad` then calls thousands of times with
a float. A *survey* follows the function's arguments, globals and helpers, and finds whether any leads to an
array. Later calls only test that what the survey saw still holds.

A wrong "no" costs a session's microseconds, and a wrong "yes" leaves a call in NumPy. So whatever is unknown
counts as array work.
"""

import ast
import functools
import types
import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.environment import fetch
from stencil_nb.runtime.dispatch.syntax import mentions
from stencil_nb.runtime.host import duck_arrays
from stencil_nb.runtime.reach.reachable import is_users

SCALARS = frozenset(
    {bool, int, float, complex, str, bytes, range, types.NoneType, object, np.ufunc}
    | {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool)}
)
"""The types whose values are no arrays, and lead to none."""
_SCALAR_MODULES = {"builtins", "math", "cmath", "operator", "_operator", "random", "time"}
_KEEP_SCALARS = (np.where, np.clip, np.round, np.real, np.imag, np.angle, np.sinc, np.isclose, np.max, np.min)
_REACH_ANYTHING = {"globals", "vars", "getattr", "eval", "exec", "__import__"}
_LOOPS = (ast.For, ast.While, ast.comprehension)
_SAMPLE, _MOST_ENTRIES = 8, 64
_Globals = dict[str, weakref.ref[Any] | None]
"""Names that are read, each with its value if that need not be looked into again."""


@dataclass(frozen=True)
class _Uses:
    """What a function's text does with the values that it is given."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    tables: dict[str, int]
    """The names that are only ever indexed, outside any loop and with no slice. With the fewest indices."""
    is_opaque: bool


@functools.lru_cache(maxsize=512)
def _uses_of(definition: source.Definition, code: types.CodeType) -> _Uses:
    body = source.body_of(definition)
    nodes, named = [node for statement in body for node in ast.walk(statement)], mentions(body)
    dimensions: dict[str, int] = {}
    picks: Counter[str] = Counter()
    for node in () if any(isinstance(node, _LOOPS) for node in nodes) else nodes:
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name):
            name = node.value.id
            indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            picks[name] += all(map(_may_be_a_number, indices))
            dimensions[name] = min(dimensions.get(name, len(indices)), len(indices))
    own = {*source.locals_of(definition, code), *code.co_freevars}
    imports = any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)
    return _Uses(
        tuple(name for name in named if name not in own),
        frozenset(node.attr for node in nodes if isinstance(node, ast.Attribute)),
        {name: count for name, count in dimensions.items() if picks[name] == named[name]},
        imports or not _REACH_ANYTHING.isdisjoint(named),
    )


def _may_be_a_number(index: ast.expr) -> bool:
    if isinstance(index, ast.Constant):
        return type(index.value) is int
    return not isinstance(index, ast.Slice | ast.Starred | ast.List)


class ScalarCalls:
    """Those of one function. It holds none of the user's objects."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function: Any = weakref.ref(function)
        self._last: tuple[_Globals, set[str]] | None = None
        """What the last survey that found no array work has noted."""

    def recognises(self, *arguments: Any) -> bool:
        """Whether the last survey holds for this call too. Every call pays for this."""
        if self._last is None or (function := self._function()) is None:
            return False
        names, attributes = self._last
        for cell in function.__closure__ or ():
            arguments += (fetch(cell, None),)
        for value in arguments:
            if type(value) not in SCALARS and not _is_scalar(value, attributes):
                return False
        for name in names:
            if type(value := function.__globals__.get(name)) not in SCALARS:
                fixed = names[name]
                if not (fixed() is value if fixed else _is_scalar(value, attributes)):
                    return False
        return True

    def includes(self, arguments: tuple[Any, ...]) -> bool:
        """`arguments` are in the order of the code's variables."""
        survey = _Survey()
        if is_scalar := survey.follows(self._function(), arguments):
            self._last = survey.globals, survey.attributes
        return is_scalar


class _Survey:
    """Follows a function through its helpers, and notes what they read."""

    def __init__(self) -> None:
        self.globals: _Globals = {}
        """Those in the first function's namespace."""
        self.attributes: set[str] = set()
        self._entered: list[Any] = []

    def follows(self, function: Any, arguments: tuple[Any, ...]) -> bool:
        if function in self._entered:
            return True
        self._entered.append(function)
        definition, code = source.syntax_of(function), source.plain_code(function)
        if not isinstance(definition, source.Definition) or (uses := _uses_of(definition, code)).is_opaque:
            return False
        self.attributes |= uses.attributes
        scope, home = function.__globals__, self._entered[0].__globals__
        named = [
            *zip(code.co_varnames, arguments, strict=False),
            *zip(code.co_freevars, (fetch(cell, None) for cell in function.__closure__ or ()), strict=True),
            *((name, scope.get(name)) for name in uses.globals),
        ]
        for name, value in named:
            is_table = type(value) is np.ndarray and value.ndim <= uses.tables.get(name, -1)
            if not (is_table or _is_scalar(value, self.attributes, self)):
                return False
            if scope is home and name in uses.globals:
                self.globals[name] = weakref.ref(value) if is_table or _is_fixed(value, home) else None
        return True


def _is_fixed(value: Any, home: dict[str, Any]) -> bool:
    """Whether only a change to the globals in `home` can make it lead to an array."""
    if type(value) is types.ModuleType:
        return value is np or value.__name__ in _SCALAR_MODULES
    if type(value) is types.FunctionType:
        return value.__globals__ is home and not value.__closure__
    return type(value) is types.BuiltinFunctionType


def _is_scalar(value: Any, attributes: set[str], survey: _Survey | None = None, depth: int = 4) -> bool:
    """Whether code that names only these attributes can get no array from the value."""
    kind = type(value)
    parts: Collection[Any]
    if kind in SCALARS:
        return True
    if kind is dict and len(value) <= _MOST_ENTRIES:
        parts = value.values()
    elif kind is list or issubclass(kind, tuple):
        parts = value if len(value) <= _MOST_ENTRIES else (*value[:_SAMPLE], *value[-_SAMPLE:])
    elif kind is types.SimpleNamespace:
        parts = vars(value).values()
    elif kind is types.ModuleType:
        # A module may make an attribute on demand, as NumPy does `random`.
        if attributes.intersection(vars(value).get("__all__", ())).difference(vars(value)):
            return False
        parts = list(map(vars(value).get, attributes))
    elif is_users(value):
        function: Any = source.unwrap(value)
        if not (survey and survey.follows(function, ())):
            return False
        parts = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    elif callable(value):
        return _is_scalar_routine(value)
    elif kind.__base__ is object and kind.__dictoffset__ and not duck_arrays.is_array(value):
        parts = *vars(value).values(), *map(vars(kind).get, attributes)
    else:
        return duck_arrays.is_tracer(value)
    return SCALARS.issuperset(map(type, parts)) or (
        depth > 0 and all(_is_scalar(part, attributes, survey, depth - 1) for part in tuple(parts))
    )


def _is_scalar_routine(routine: Any) -> bool:
    """Whether a library's function or class, given only scalars, does no array work."""
    if any(routine is known for known in _KEEP_SCALARS) or (type(routine) is type and routine in SCALARS):
        return True
    owner = getattr(routine, "__self__", None)
    is_method = not isinstance(owner, types.ModuleType | None)
    return getattr(type(owner) if is_method else routine, "__module__", None) in _SCALAR_MODULES
