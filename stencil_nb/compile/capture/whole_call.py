"""Capture one call as a whole, loops included, as a program whose only effect is what it returns."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import containers
from stencil_nb.compile.capture.state.builder import Builder, Mode, Products
from stencil_nb.compile.capture.state.environment import (
    Environment,
    Facts,
    OverBudget,
    Restart,
    StandIn,
    as_decline,
)
from stencil_nb.compile.capture.state.guards import Guards, HostValue
from stencil_nb.compile.capture.state.scopes import Scope
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    CompiledScalar,
    Items,
    Value,
    describe,
    is_a,
)
from stencil_nb.compile.capture.syntax import inlining
from stencil_nb.compile.capture.syntax.statements import Interpreter
from stencil_nb.compile.errors import Decline, Span
from stencil_nb.compile.ir.nodes import Buffer, Program, Symbol, Var


@dataclass(frozen=True)
class Call:
    program: Program
    scalars: dict[Var, Any]
    """The scalar inputs that are known. The others are the variables of stand-ins."""
    arrays: dict[Buffer, tuple[list[np.ndarray], int]]
    """For each input buffer: the arrays on it, and the bytes from the first one's address to its own."""
    result: Any
    """What the function returns, with a symbol in the place of each value that the program computes."""


def capture_call(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any], stand_in: StandIn, span: Span
) -> Call:
    """Raises `Decline`, with a span."""
    facts, node = Facts(), ast.parse("function()", mode="eval").body
    while True:
        facts.loops.clear()
        env = Environment(Guards([{}, function, *args, *keywords.values()]), facts, frozenset(), stand_in)
        b = Builder(env, span, Mode(products=Products.COMPILED), has_no_host=True)
        namespace, callee, *operands = env.guards.roots
        names = [*function.__code__.co_varnames[: min(len(args), function.__code__.co_argcount)]]
        names += ["argument"] * (len(args) - len(names)) + [*keywords]
        try:
            with env.attempt():
                values = [env.admit(operand, name) for operand, name in zip(operands, names, strict=True)]
                caller = Interpreter(b, Scope(span.filename, namespace))
                named = dict(zip(keywords, values[len(args) :], strict=True))
                returned = inlining.call_function(caller, node, callee, values[: len(args)], named)
                outputs: list[Symbol] = []
                result = _with_symbols(b, returned, outputs.append)
        except Restart:
            continue
        except (Decline, OverBudget, RecursionError) as error:
            decline = as_decline(error, span)
            raise Decline(decline.reason, decline.span) from None  # `WouldRaise` is for faults of a run.
        host_values = env.guards.values
        known = {variable: host_values[entry] for entry, variable in b.parameters.items()}
        arrays = {
            buffer: ([host_values[entry] for entry in env.members[buffer]], distance)
            for buffer, (_, distance) in env.inputs.items()
        }
        inputs: tuple[Symbol, ...] = (*arrays, *known, *env.unknowns)
        return Call(Program(inputs, tuple(b.path.block), tuple(outputs)), known, arrays, result)


def _with_symbols(b: Builder, value: Value, note: Callable[[Symbol], None]) -> Any:
    symbol: Symbol
    match value:
        case CompiledScalar(variable):
            symbol = b.let(variable, "result")
        case Array():
            copy = b.allocate(value.shape, value.dtype)
            b.assign(copy, b.access(value))
            symbol, symbol.name = copy.buffer, "result"
        case HostValue() if isinstance(value.value, str | None) or type(value.value) in SCALARS:
            return value.value
        case _ if is_a(value, dict):
            return {key: _with_symbols(b, item, note) for key, item in containers.pairs(b, value)}
        case _:
            kind = value.kind if isinstance(value, Items) else type(getattr(value, "value", None))
            if not issubclass(kind, tuple | list):
                raise Decline(
                    f"it returns {describe(value)}: return arrays and numbers, in tuples, lists or dicts"
                )
            parts = value.parts if isinstance(value, Items) else containers.elements(b, value)
            items = [_with_symbols(b, part, note) for part in parts]
            return kind(items) if kind in (tuple, list) else kind(*items)
    note(symbol)
    return symbol
