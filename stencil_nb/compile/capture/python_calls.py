"""Python's built-in functions and the `math` module."""

import ast
import math
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture import objects, operators, scalars
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.numpy_calls import Handler
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import NUMPY_SCALARS, Array, Items, Native, Value, describe
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, FLOAT, Op

_NEVER_RAISE = "atan tanh asinh fabs cbrt"
_MAY_RAISE = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos sinh cosh acosh atanh"

_PURE = {abs, min, max, round, int, float, bool, pow, divmod, *NUMPY_SCALARS}
_PURE |= {
    function for function in vars(math).values() if callable(function) and not isinstance(function, type)
}


def is_pure(function: Any) -> bool:
    """Whether the host may call it on scalars ahead of time."""
    return function in _PURE or (
        isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is function
    )


def _native(value: Value, name: str) -> Native:
    if not isinstance(value, Native):
        raise Decline(f"{name} of {describe(value)} has no compiled form")
    return value


def _abs(b: Builder, value: Value, /) -> Value:
    return operators.apply(b, abs, np.absolute, value)


def _extreme(comparison: str, b: Builder, first: Value, /, *others: Value) -> Value:
    candidates = [first, *others] if others else objects.elements(b, first)
    if not candidates:
        raise WouldRaise("ValueError")
    best = candidates[0]
    for other in candidates[1:]:
        left, right = objects.plain(b, best), objects.plain(b, other)
        if left and right:
            best = scalars.on_host(b, min if comparison == "less" else max, left, right)
        else:
            best = scalars.extreme(b, comparison, best, other)
    return best


def _sum(b: Builder, items: Value, /, start: Value | None = None) -> Value:
    parts = objects.elements(b, items)
    if not all(isinstance(part, Array) for part in parts):
        raise Decline("sum of scalars rounds differently from one Python version to the next")
    total = start or b.tape.constant(0)
    for part in parts:
        total = operators.operate(b, ast.Add(), total, part)
    return total


def _len(b: Builder, value: Value, /) -> Value:
    if isinstance(value, Array) and value.shape:
        return objects.size(b, value.shape[0])
    if isinstance(value, Known) and type(value.value) in (tuple, list, dict, str):
        return b.tape.apply(len, value)
    return b.tape.constant(len(objects.elements(b, value)))


def _range(b: Builder, *args: Value) -> Items:
    if not 1 <= len(args) <= 3 or not all(map(scalars.is_integer, args)):
        raise Decline("this use of range has no compiled form")
    start, stop = (b.tape.constant(0), args[0]) if len(args) == 1 else args[:2]
    step = args[2] if len(args) == 3 else b.tape.constant(1)
    if scalars.fixed_integer(b, step) == 0:
        raise WouldRaise("ValueError")
    return Items(range, (start, stop, step))


def _slice(b: Builder, first: Value, /, *rest: Value) -> Items:
    if len(rest) > 2:
        raise WouldRaise("TypeError")
    none = b.tape.constant(None)
    return Items(slice, (first, *rest, none)[:3] if rest else (none, first, none))


def _sequence(kind: type, b: Builder, items: Value, /) -> Items:
    return Items(kind, tuple(objects.elements(b, items)))


def _float(b: Builder, value: Value, /) -> Native:
    return scalars.to_float(b, _native(value, "float"))


def _int(b: Builder, value: Value, /) -> Native:
    return scalars.to_int(b, _native(value, "int"))


def _bool(b: Builder, value: Value, /) -> Value:
    truth = scalars.truth(b, value)
    return b.tape.constant(truth) if isinstance(truth, bool) else Native(b.let(truth), bool)


def _math(name: str, b: Builder, value: Value, /) -> Native:
    argument = scalars.expression(b, _native(value, f"math.{name}"), FLOAT)
    if name in ("isnan", "isinf", "isfinite"):
        return Native(b.let(Op(name, (argument,), BOOL)), bool)
    ufunc = f"arc{name[1:]}" if name.startswith("a") else name
    result = Native(b.let(Op(ufunc, (argument,), FLOAT)), float)
    return scalars.finite(b, result, f"math.{name}") if name in _MAY_RAISE.split() else result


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
    float: _float,
    int: _int,
    bool: _bool,
    **{
        getattr(math, name): partial(_math, name)
        for name in f"{_NEVER_RAISE} {_MAY_RAISE} isnan isinf isfinite".split()
    },
}
