"""Calls: to a handler from the tables, to the host, or inlined."""

from __future__ import annotations

import ast
import functools
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stencil_nb.compile.capture.effects import draws, lists
from stencil_nb.compile.capture.library import builtins_and_math, numpy_table
from stencil_nb.compile.capture.library.host_calls import table as host_calls
from stencil_nb.compile.capture.objects import attributes, containers, scalars
from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    Array,
    Closure,
    Items,
    Masked,
    Method,
    Value,
    is_a,
    scalar_type,
)
from stencil_nb.compile.capture.syntax import consuming, inlining
from stencil_nb.compile.errors import Decline, UnsupportedArgument, UnsupportedAttribute, WouldRaise

if TYPE_CHECKING:
    from stencil_nb.compile.capture.syntax.statements import Interpreter

FUNCTIONS = numpy_table.FUNCTIONS | builtins_and_math.FUNCTIONS
_HASHED_BY_IDENTITY = (type, np.ufunc, type(np.roll), types.FunctionType, types.BuiltinFunctionType)
_TO_NUMPY = (np.array, np.asarray, np.ascontiguousarray)
"""NumPy does not hand these on to CuPy."""


def _spelling(node: ast.expr) -> str:
    """As `ast.unparse`, which is slow."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)


def call(caller: Interpreter, node: ast.Call) -> Value:
    name = getattr(node, "written_as", None) or _spelling(node.func)
    try:
        callee = attributes.call_method(caller.b, caller.evaluate(node.func))
    except UnsupportedAttribute as decline:
        raise (_unsupported(name) if decline.name == name.rpartition(".")[2] else decline) from None
    function = _function(callee)
    is_partial = isinstance(callee, HostValue) and type(callee.value) is functools.partial
    is_users = (
        is_partial or isinstance(callee, Closure) or _is_inlinable(function) or function is functools.reduce
    )
    if not (_handler(callee) or is_users or draws.is_one(callee) or builtins_and_math.is_pure(function)):
        raise _unsupported(name)
    return invoke(caller, node, name, callee, *_arguments(caller, node, function))


def _unsupported(name: str) -> Decline:
    return Decline(f"{name} has no compiled form")


def _function(callee: Value) -> object:
    target = callee.function if isinstance(callee, Method) else callee
    if isinstance(target, HostValue) and (namesake := _numpys_for(target.value)):
        return namesake
    return (
        target.value if isinstance(target, HostValue) and type(target.value) in _HASHED_BY_IDENTITY else None
    )


def _numpys_for(function: object) -> object:
    """The function of NumPy's that one of CuPy's stands for."""
    cupy, kind = sys.modules.get("cupy"), type(function)
    if not cupy or not (kind is types.FunctionType or kind.__module__.startswith("cupy")):
        return None
    name = str(getattr(function, "__name__", "")).removeprefix("cupy_")
    return getattr(np, name, None) if vars(cupy).get(name) is function else None


def _handler(callee: Value) -> numpy_table.Handler | None:
    if isinstance(callee, Method) and isinstance(callee.function, str):
        if is_a(callee.owner, np.ufunc):
            return numpy_table.UFUNC_METHODS.get(callee.function)
        return (builtins_and_math.DICT_METHODS if is_a(callee.owner, dict) else numpy_table.METHODS).get(
            callee.function
        )
    function = _function(callee)
    return FUNCTIONS.get(function) or numpy_table.scipy_handler(function) or host_calls.handler_of(callee)


def _is_inlinable(function: object) -> bool:
    return type(function) is types.FunctionType and not source.is_infrastructure(function)


def invoke(
    caller: Interpreter,
    node: ast.AST,
    name: str,
    callee: Value,
    args: list[Value],
    keywords: dict[str, Value],
) -> Value:
    b, function, handler = caller.b, _function(callee), _handler(callee)
    if isinstance(callee, Closure):
        return inlining.call_closure(caller, node, callee, args, keywords)
    target, args = (callee.function, [callee.owner, *args]) if isinstance(callee, Method) else (callee, args)
    if draws.is_one(callee):
        return draws.draw(b, node, args[0], str(target), args[1:], keywords)
    if function is functools.reduce and not keywords:
        return _reduced(caller, node, name, args)
    if function is len and len(args) == 1 and not keywords and lists.is_growing(b, args[0]):
        return lists.length(b, args[0])
    known = [
        arg for arg in args if isinstance(arg, HostValue) and (scalar_type(arg) or type(arg.value) is str)
    ]
    is_all_known = len(known) == len(args) and not keywords
    if is_all_known and callable(function) and builtins_and_math.is_pure(function):
        return scalars.on_host(b, function, *known)
    if handler:
        if not numpy_table.accepts(handler, b, *args, **keywords):
            raise _unsupported(f"{name} with these arguments")
        try:
            result = handler(b, *args, **keywords)
        except UnsupportedArgument as decline:
            raise Decline(decline.reason_for(name), decline.span) from None
        if isinstance(target, HostValue) and _numpys_for(target.value):
            b.env.use_library(is_cupy=True)
        elif isinstance(result, Array) and (
            function in _TO_NUMPY or not _holds_array([*args, *keywords.values()])
        ):
            b.env.use_library(is_cupy=False)
        return result
    if isinstance(target, HostValue) and type(target.value) is functools.partial:
        inner, first, named = (b.env.attribute(target, part, name) for part in ("func", "args", "keywords"))
        args = [*containers.elements(b, first), *args]
        return invoke(caller, node, name, inner, args, dict(containers.pairs(b, named)) | keywords)
    if not (isinstance(target, HostValue) and _is_inlinable(function)):
        raise _unsupported(name)
    try:
        return inlining.call_function(caller, node, target, args, keywords)
    except Decline:
        # What a library does inside is no use to the reader of a report.
        if source.is_installed(target.value) and source.unwrap(function) is function:
            raise _unsupported(name) from None
        raise


def _holds_array(values: Sequence[Value]) -> bool:
    return any(
        isinstance(value, Array | Masked) or (isinstance(value, Items) and _holds_array(value.parts))
        for value in values
    )


def _arguments(caller: Interpreter, node: ast.Call, function: object) -> tuple[list[Value], dict[str, Value]]:
    position = consuming.POSITIONS.get(function, len(node.args))
    ahead, rest = node.args[:position], node.args[position + 1 :]
    # Python has the later arguments before it makes any item, so the order must not matter for those.
    is_last = not rest or (function in (sum, functools.reduce) and all(map(_is_plain, rest)))
    if node.args[position:] and is_last and not any(isinstance(each, ast.Starred) for each in node.args):
        args = [
            *caller.unpacked(ahead),
            consuming.evaluate(caller, node.args[position]),
            *caller.unpacked(rest),
        ]
    else:
        args = caller.unpacked(node.args)
    named: list[tuple[str, Value]] = []
    for keyword in node.keywords:
        value = caller.evaluate(keyword.value)
        named += [(keyword.arg, value)] if keyword.arg else containers.pairs(caller.b, value)
    if len(dict(named)) < len(named) or not all(isinstance(name, str) for name, _ in named):
        raise WouldRaise("TypeError")
    return args, dict(named)


def _is_plain(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Constant)


def _reduced(caller: Interpreter, node: ast.AST, name: str, args: list[Value]) -> Value:
    """`functools.reduce`."""
    if len(args) not in (2, 3) or not (items := [*args[2:], *containers.elements(caller.b, args[1])]):
        raise WouldRaise("TypeError")

    def step(total: Value, item: Value) -> Value:
        return invoke(caller, node, name, args[0], [total, item], {})

    with caller.b.going_through_items():
        return consuming.made_ahead(caller, lambda: [functools.reduce(step, items)]).parts[0]
