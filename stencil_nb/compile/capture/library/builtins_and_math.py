"""Python's built-in functions and the `math` module."""

import ast
import math
import operator
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library import operators
from stencil_nb.compile.capture.library.numpy_table import Handler
from stencil_nb.compile.capture.objects import containers, masked, scalars, static_arguments, union_scalars
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    NUMPY_SCALARS,
    Array,
    CompiledScalar,
    Items,
    Masked,
    Value,
    describe,
    is_a,
    is_union,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, Op, Statement

_NEVER_RAISE = "atan tanh asinh fabs cbrt"
_MAY_RAISE = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos sinh cosh acosh atanh"
_OPERATORS = {"add": ast.Add(), "sub": ast.Sub(), "mul": ast.Mult(), "and_": ast.BitAnd(), "or_": ast.BitOr()}
_BUILT_IN = (tuple, list, dict, str, slice, range, types.NoneType)

_PURE = {abs, min, max, round, int, float, complex, bool, pow, divmod, *NUMPY_SCALARS}
_PURE |= {
    function for function in vars(math).values() if callable(function) and not isinstance(function, type)
}


def declare_pure(function: Callable[[], int]) -> Callable[[], int]:
    _PURE.add(function)
    return function


def is_pure(function: Any) -> bool:
    """Whether the host may call it on scalars ahead of time."""
    return function in _PURE or (
        isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is function
    )


def _native(value: Value, name: str) -> CompiledScalar:
    if not isinstance(value, CompiledScalar):
        raise Decline(f"{name} of {describe(value)} has no compiled form")
    return value


def _abs(b: Builder, value: Value, /) -> Value:
    return operators.apply(b, abs, np.absolute, value)


def _operator(op: ast.operator, b: Builder, left: Value, right: Value, /) -> Value:
    return operators.operate(b, op, left, right)


def _extreme(comparison: str, b: Builder, first: Value, /, *others: Value) -> Value:
    candidates = [first, *others] if others else containers.elements(b, first)
    if not candidates:
        raise WouldRaise("ValueError")
    best = candidates[0]
    for other in candidates[1:]:
        left, right = static_arguments.plain(b, best), static_arguments.plain(b, other)
        if left and right:
            best = scalars.on_host(b, min if comparison == "less" else max, left, right)
        elif (tag_range := union_scalars.tag_range(best, other)) and tag_range[0] < tag_range[1]:
            best = union_scalars.extreme(b, comparison, best, other)
        else:
            best = scalars.extreme(b, comparison, best, other)
    return best


def _sum(b: Builder, items: Value, /, start: Value | None = None) -> Value:
    parts = containers.elements(b, items)
    known = [
        part
        for part in (start or b.guards.constant(0), *parts)
        if isinstance(part, HostValue) and scalar_type(part)
    ]
    if len(known) > len(parts):
        return scalars.on_host(b, _sum_from, *known)
    if any(is_union(part) or scalar_type(part) in (float, complex) for part in parts):
        raise Decline("sum of Python floats rounds differently from one Python version to the next")
    total = start or b.guards.constant(0)
    made: list[Statement] = []
    for part in parts:
        before = len(b.path.block)
        total = operators.on_temporaries(b, ast.Add(), (total, part), made)
        made = b.path.block[before:]
    return total


def _sum_from(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


def _len(b: Builder, value: Value, /) -> Value:
    if isinstance(value, Array) and value.shape:
        return scalars.size(b, value.shape[0])
    if isinstance(value, Masked) and value.axes[0]:
        return scalars.size(b, value.full.shape[0])
    if isinstance(value, Masked):
        return value.counts[0] if value.counts else masked.count(b, value)
    if isinstance(value, HostValue) and type(value.value) in (tuple, list, dict, str):
        return b.guards.apply(len, value)
    return b.guards.constant(len(containers.elements(b, value)))


def _range(b: Builder, *args: Value) -> Items:
    if not 1 <= len(args) <= 3 or not all(map(scalars.is_integer, args)):
        raise Decline("this use of range has no compiled form")
    start, stop = (b.guards.constant(0), args[0]) if len(args) == 1 else args[:2]
    step = args[2] if len(args) == 3 else b.guards.constant(1)
    if scalars.fixed_integer(b, step) == 0:
        raise WouldRaise("ValueError")
    return Items(range, (start, stop, step))


def _slice(b: Builder, first: Value, /, *rest: Value) -> Items:
    if len(rest) > 2:
        raise WouldRaise("TypeError")
    none = b.guards.constant(None)
    return Items(slice, (first, *rest, none)[:3] if rest else (none, first, none))


def _sequence(kind: type, b: Builder, items: Value, /) -> Items:
    return Items(kind, tuple(containers.taken_at_once(b, items)))


def _dict(b: Builder, items: Value | None = None, /, **named: Value) -> Items:
    if items is None or is_a(items, dict):
        return containers.make_dict(b, dict(containers.pairs(b, items) if items else ()) | named)
    rows = [containers.elements(b, row) for row in containers.elements(b, items) if is_a(row, tuple, list)]
    if len(rows) < len(containers.elements(b, items)) or any(len(row) != 2 for row in rows):
        raise Decline("this use of dict has no compiled form")
    return containers.make_dict(b, {containers.key_of(b, key): value for key, value in rows} | named)


def _float(b: Builder, value: Value, /) -> CompiledScalar:
    return scalars.to_float(b, _native(value, "float"))


def _int(b: Builder, value: Value, /) -> CompiledScalar:
    return scalars.to_int(b, _native(value, "int"))


def _bool(b: Builder, value: Value, /) -> Value:
    return scalars.as_bool(b, scalars.truth(b, value))


def _whole(name: str, b: Builder, value: Value, /) -> CompiledScalar:
    """`math.floor`, `math.ceil` and `round`."""
    number = _native(value, name)
    if number.variable.dtype.kind != "f":
        return scalars.to_int(b, number)
    return scalars.to_int(
        b, CompiledScalar(b.let(Op(name, (scalars.expression(b, number, FLOAT),), FLOAT)), float)
    )


def _math_of_two(name: str, b: Builder, left: Value, right: Value, /) -> CompiledScalar:
    args = tuple(scalars.expression(b, value, FLOAT) for value in (left, scalars.opaque(b, right)))
    result = CompiledScalar(b.let(Op(name, args, FLOAT)), float)
    return scalars.finite(b, result, f"math's {name}") if name in ("power", "fmod", "hypot") else result


def _dict_view(name: str, b: Builder, mapping: Value, /) -> Items:
    rows = [(b.guards.constant(key), value) for key, value in containers.pairs(b, mapping)]
    parts: dict[str, list[Value]] = {"keys": [key for key, _ in rows], "values": [value for _, value in rows]}
    return Items(types.MappingProxyType, tuple(parts.get(name, [Items(tuple, row) for row in rows])))


def _dict_get(b: Builder, mapping: Value, key: Value, default: Value | None = None, /) -> Value:
    return (
        dict(containers.pairs(b, mapping)).get(containers.key_of(b, key))
        or default
        or b.guards.constant(None)
    )


def _type_of(b: Builder, value: Value) -> type | None:
    match value:
        case Array() | Masked():
            return (sys.modules["cupy"] if b.env.on_device else np).ndarray
        case Items(kind) if kind in _BUILT_IN:
            return kind
        case HostValue() if type(value.value) in _BUILT_IN:
            return b.guards.assume(type, value)
    return scalar_type(value)


def _isinstance(b: Builder, value: Value, kinds: Value, /) -> Value:
    known, kind = static_arguments.plain(b, kinds), _type_of(b, value)
    if known is None or kind is None or is_union(value):
        raise Decline("this use of isinstance has no compiled form")
    answers = {
        b.guards.assume(issubclass, b.guards.constant(each), known)
        for each in (_array_types(b, value) if isinstance(value, Array) and b.env.sharded else [kind])
    }
    if len(answers) > 1:
        raise Decline("isinstance asks whether a result is distributed, which is decided later")
    return b.guards.constant(*answers)


def _array_types(b: Builder, array: Array) -> set[type]:
    """Those that it may have, beside distributed arrays."""
    if array.buffer in b.env.inputs and array.buffer.size and 0 not in array.shape:
        return {type(b.env.inputs[array.buffer][0].value)}
    return {np.ndarray, *(type(known.value) for known, _ in b.env.inputs.values())}


def _math(name: str, b: Builder, value: Value, /) -> CompiledScalar:
    argument = scalars.expression(b, _native(value, f"math.{name}"), FLOAT)
    if name in ("isnan", "isinf", "isfinite"):
        return CompiledScalar(b.let(Op(name, (argument,), BOOL)), bool)
    ufunc = f"arc{name[1:]}" if name.startswith("a") else name
    result = CompiledScalar(b.let(Op(ufunc, (argument,), FLOAT)), float)
    return scalars.finite(b, result, f"math.{name}") if name in _MAY_RAISE.split() else result


DICT_METHODS: dict[str, Handler] = {"get": _dict_get} | {
    name: partial(_dict_view, name) for name in ("items", "keys", "values")
}

FUNCTIONS: dict[Any, Handler] = {
    abs: _abs,
    min: partial(_extreme, "less"),
    max: partial(_extreme, "greater"),
    sum: _sum,
    len: _len,
    range: _range,
    slice: _slice,
    tuple: partial(_sequence, tuple),
    list: partial(_sequence, list),
    dict: _dict,
    **{getattr(operator, name): partial(_operator, op) for name, op in _OPERATORS.items()},
    float: _float,
    int: _int,
    bool: _bool,
    isinstance: _isinstance,
    round: partial(_whole, "rint"),
    math.floor: partial(_whole, "floor"),
    math.ceil: partial(_whole, "ceil"),
    math.hypot: partial(_math_of_two, "hypot"),
    math.atan2: partial(_math_of_two, "arctan2"),
    math.pow: partial(_math_of_two, "power"),
    math.fmod: partial(_math_of_two, "fmod"),
    math.copysign: partial(_math_of_two, "copysign"),
    **{
        getattr(math, name): partial(_math, name)
        for name in f"{_NEVER_RAISE} {_MAY_RAISE} isnan isinf isfinite".split()
    },
}
