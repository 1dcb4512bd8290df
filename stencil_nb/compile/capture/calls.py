"""Calls: to a handler from the tables, to the host, or inlined."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.capture import numpy_calls, python_calls, scalars, source
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.scopes import RESULT, Scope
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import Items, Method, Value, scalar_type
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Allocate, Assign

if TYPE_CHECKING:
    from stencil_nb.compile.capture.statements import Interpreter

MAX_DEPTH = 16
FUNCTIONS = numpy_calls.FUNCTIONS | python_calls.FUNCTIONS
_HASHED_BY_IDENTITY = (type, np.ufunc, type(np.roll), types.FunctionType, types.BuiltinFunctionType)
_CONSUME_AT_ONCE = (sum, min, max, tuple, list)

_signature = functools.cache(inspect.signature)


def call(caller: Interpreter, node: ast.Call) -> Value:
    b = caller.b
    name = getattr(node, "written_as", None) or ast.unparse(node.func)
    unsupported = Decline(f"{name} has no compiled form")
    try:
        callee = caller.evaluate(node.func)
    except Decline as decline:
        raise (
            unsupported
            if decline.reason.endswith(f".{name.rpartition('.')[2]} has no compiled form")
            else decline
        ) from None
    owner = [callee.owner] if isinstance(callee, Method) else []
    target = callee.function if isinstance(callee, Method) else callee
    function = (
        target.value if isinstance(target, Known) and type(target.value) in _HASHED_BY_IDENTITY else None
    )
    handler = numpy_calls.METHODS.get(target) if isinstance(target, str) else FUNCTIONS.get(function)
    inlinable = type(function) is types.FunctionType and not source.is_infrastructure(function)
    if not (handler or inlinable or python_calls.is_pure(function)):
        raise unsupported

    args, keywords = _arguments(caller, node, function)
    args = [*owner, *args]
    if isinstance(target, Known):
        known = [arg for arg in args if isinstance(arg, Known) and scalar_type(arg)]
        if python_calls.is_pure(function) and len(known) == len(args) and not keywords:
            return scalars.on_host(b, function, *known)
        if handler is None and inlinable:
            try:
                return _inline(caller, node, target, args, keywords)
            except Decline:
                if source.is_installed(target.value) and source.unwrap(function) is function:
                    raise unsupported from None
                raise
    if handler is None:
        raise unsupported
    try:
        _signature(handler).bind(b, *args, **keywords)
    except TypeError:
        raise Decline(f"{name} with these arguments has no compiled form") from None
    return handler(b, *args, **keywords)


def _arguments(caller: Interpreter, node: ast.Call, function: object) -> tuple[list[Value], dict[str, Value]]:
    if any(keyword.arg is None for keyword in node.keywords):
        raise Decline("** in a call has no compiled form")
    match node.args:
        case [ast.GeneratorExp() as generator] if function in _CONSUME_AT_ONCE:
            args = [_consumed(caller, generator)]
        case _:
            args = caller.unpacked(node.args)
    return args, {str(keyword.arg): caller.evaluate(keyword.value) for keyword in node.keywords}


def _consumed(caller: Interpreter, generator: ast.GeneratorExp) -> Value:
    """A generator's items, made before any is used. That is right only while making one changes no other."""
    block = caller.b.path.block
    start = len(block)
    items = caller.comprehension(generator)
    made = list(walk.statements(tuple(block[start:])))
    fresh = {statement.buffer for statement in made if isinstance(statement, Allocate)}
    if any(isinstance(statement, Assign) and statement.target.buffer not in fresh for statement in made):
        raise Decline("a generator that changes arrays has no compiled form")
    return Items(list, tuple(items))


def _inline(
    caller: Interpreter, node: ast.Call, function: Known, args: list[Value], keywords: dict[str, Value]
) -> Value:
    b = caller.b
    if len(caller.scope.calls) >= MAX_DEPTH:
        raise Decline(f"helpers are nested more than {MAX_DEPTH} deep")
    inner = b.world.admit(b.tape.apply(source.unwrap, function), "function")
    assert isinstance(inner, Known)
    definition = source.definition(inner.value)
    code = inner.value.__code__

    def part(name: str) -> Known:
        return b.tape.apply(getattr, inner, b.tape.constant(name))

    scope = Scope(
        code.co_filename,
        part("__globals__"),
        calls=(*caller.scope.calls, id(node)),
        private=frozenset(code.co_varnames + code.co_cellvars),
        cells=part("__closure__") if code.co_freevars else None,
        cell_names={name: position for position, name in enumerate(code.co_freevars)},
    )
    bound = _bind(b, definition.args, args, keywords, part("__defaults__"), part("__kwdefaults__"))
    callee = type(caller)(b, scope)
    for name, value in bound.items():
        b.write(scope.own(name), value)
    callee.block(source.body_of(definition))
    result = b.read(scope.own(RESULT))
    assert result is not None
    b.path.bindings = {place: value for place, value in b.path.bindings.items() if place.owner != scope.calls}
    return result


def _count(defaults: Any) -> int:
    return len(defaults or ())


def _bind(
    b: Builder,
    formal: ast.arguments,
    args: list[Value],
    keywords: dict[str, Value],
    defaults: Known,
    named: Known,
) -> dict[str, Value]:
    if formal.kwarg:
        raise Decline("a helper with ** parameters has no compiled form")
    positional = [parameter.arg for parameter in formal.posonlyargs + formal.args]
    by_keyword = [parameter.arg for parameter in formal.args + formal.kwonlyargs]
    bound = dict(zip(positional, args, strict=False))
    surplus = tuple(args[len(positional) :])
    if (surplus and not formal.vararg) or any(name in bound or name not in by_keyword for name in keywords):
        raise WouldRaise("TypeError")
    bound |= keywords
    if formal.vararg:
        bound[formal.vararg.arg] = Items(tuple, surplus)
    for position, name in enumerate(positional):
        if name not in bound:
            default = position - len(positional) + b.tape.assume(_count, defaults)
            if default < 0:
                raise WouldRaise("TypeError")
            bound[name] = b.world.admit(
                b.tape.apply(operator.getitem, defaults, b.tape.constant(default)), name
            )
    for name in by_keyword:
        if name not in bound:
            bound[name] = b.world.admit(b.tape.apply(operator.getitem, named, b.tape.constant(name)), name)
    return bound
