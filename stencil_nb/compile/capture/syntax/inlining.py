"""Inlining: capture a helper's body where it is called, in a scope of its own."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from stencil_nb.compile.capture.objects import containers
from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.scopes import FLAGS, RESULT, Scope
from stencil_nb.compile.capture.state.values import Closure, Items, Value
from stencil_nb.compile.errors import Decline, WouldRaise

if TYPE_CHECKING:
    from stencil_nb.compile.capture.syntax.statements import Interpreter

MAX_DEPTH = 24


def call_function(
    caller: Interpreter, node: ast.AST, function: HostValue, args: list[Value], keywords: dict[str, Value]
) -> Value:
    b = caller.b
    inner = b.env.admit(b.guards.apply(source.unwrap, function), "function")
    assert isinstance(inner, HostValue)
    definition, code = source.definition(inner.value), inner.value.__code__

    def part(name: str) -> HostValue:
        return b.guards.apply(getattr, inner, b.guards.constant(name))

    def default(name: str) -> Value:
        if name in code.co_varnames[: code.co_argcount]:
            table, key = (
                part("__defaults__"),
                b.guards.constant(code.co_varnames.index(name) - code.co_argcount),
            )
        else:
            table, key = part("__kwdefaults__"), b.guards.constant(name)
        return b.env.admit(b.guards.apply(operator.getitem, table, key), name)

    scope = Scope(
        code.co_filename,
        part("__globals__"),
        calls=_path_to(caller, node),
        private=frozenset(source.locals_of(definition, code)),
        cells=part("__closure__") if code.co_freevars else None,
        cell_names={name: position for position, name in enumerate(code.co_freevars)},
    )
    with b.mode.around_helper(code, b.path.block):
        return _run(caller, definition, scope, _bind(b, definition.args, args, keywords, default))


def call_closure(
    caller: Interpreter, node: ast.AST, closure: Closure, args: list[Value], keywords: dict[str, Value]
) -> Value:
    def default(name: str) -> Value:
        if name not in closure.defaults:
            raise WouldRaise("TypeError")
        return closure.defaults[name]

    outer = closure.scope
    own, declared_global = map(frozenset, source.own_names(closure.definition))
    scope = Scope(
        outer.filename,
        outer.globals,
        _path_to(caller, node),
        own,
        enclosing=outer,
        declared_global=declared_global,
    )
    return _run(
        caller, closure.definition, scope, _bind(caller.b, closure.definition.args, args, keywords, default)
    )


def _path_to(caller: Interpreter, node: ast.AST) -> tuple[Hashable, ...]:
    """A name for this call. One from the same line may have left variables behind for its closures."""
    if len(caller.scope.calls) >= MAX_DEPTH:
        raise Decline(f"helpers are nested more than {MAX_DEPTH} deep")
    taken = {location.owner for location in caller.b.path.bindings}
    paths = ((*caller.scope.calls, (id(node), number)) for number in itertools.count())
    path = next(path for path in paths if path not in taken)
    caller.b.finished_calls.discard(path)
    return path


def _run(
    caller: Interpreter, definition: source.Definition, scope: Scope, arguments: dict[str, Value]
) -> Value:
    b = caller.b
    callee = type(caller)(b, scope)
    for name, value in arguments.items():
        b.write(scope.own(name), value)
    callee.block(source.body_of(definition))
    result = b.read(scope.own(RESULT))
    assert result is not None
    if scope.has_closures:
        b.finished_calls.add(scope.calls)
    for name in (*FLAGS, RESULT, *(() if scope.has_closures else scope.private)):
        b.path.bindings.pop(scope.own(name), None)
    return result


def _bind(
    b: Builder,
    formal: ast.arguments,
    args: list[Value],
    keywords: dict[str, Value],
    default: Callable[[str], Value],
) -> dict[str, Value]:
    positional = [parameter.arg for parameter in formal.posonlyargs + formal.args]
    by_keyword = [parameter.arg for parameter in formal.args + formal.kwonlyargs]
    bound = dict(zip(positional, args, strict=False))
    surplus = tuple(args[len(positional) :])
    named = {name: value for name, value in keywords.items() if name in by_keyword}
    others: dict[Any, Value] = {name: value for name, value in keywords.items() if name not in named}
    if (surplus and not formal.vararg) or (others and not formal.kwarg) or bound.keys() & named.keys():
        raise WouldRaise("TypeError")
    bound |= named
    bound |= {name: default(name) for name in dict.fromkeys(positional + by_keyword) if name not in bound}
    if formal.vararg:
        bound[formal.vararg.arg] = Items(tuple, surplus)
    if formal.kwarg:
        bound[formal.kwarg.arg] = containers.make_dict(b, others)
    return bound
