"""Calls that make an iterator, such as `zip(a, b)`. They are understood only where it is used up at once."""

import ast
import itertools
from typing import NamedTuple

import numpy as np

from stencil_nb.compile.capture.objects import attributes, containers, scalars, static_arguments, subscripts
from stencil_nb.compile.capture.state import tables
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.scopes import Scope
from stencil_nb.compile.capture.state.values import Array, Items, Value, is_a
from stencil_nb.compile.errors import Decline, WouldRaise

_OPTIONS: dict[type, str | None] = {
    zip: "strict",
    enumerate: "start",
    reversed: None,
    itertools.product: "repeat",
    np.ndindex: None,
    np.ndenumerate: None,
}
"""Each kind of iterator, with the keyword that it may be given."""


class IteratorCall(NamedTuple):
    kind: type
    arguments: list[ast.expr]
    option: ast.expr | None


def recognised(b: Builder, scope: Scope, node: ast.expr) -> IteratorCall | None:
    match node:
        case ast.Call(ast.Name(name), [_, *_] as arguments, keywords):
            function = scope.load(b, name)
        case ast.Call(
            ast.Attribute(ast.Name(owner), "product" | "ndindex" | "ndenumerate" as name), arguments, keywords
        ):
            if not is_a(module := scope.load(b, owner), type(np)):
                return None
            function = attributes.get_attribute(b, module, name)
        case _:
            return None
    kind = next(
        (kind for kind in _OPTIONS if isinstance(function, HostValue) and function.value is kind), None
    )
    if kind is None or any(not keyword.arg or keyword.arg != _OPTIONS[kind] for keyword in keywords):
        return None
    options = [keyword.value for keyword in keywords]
    if kind in (enumerate, reversed):
        if any(isinstance(argument, ast.Starred) for argument in arguments):
            return None
        arguments, options = arguments[:1], arguments[1:] + options
    if len(options) > bool(_OPTIONS[kind]) or (kind is reversed and recognised(b, scope, arguments[0])):
        raise Decline(f"this use of {kind.__name__} has no compiled form")
    return IteratorCall(kind, arguments, options[0] if options else None)


def is_strict(b: Builder, kind: type | None, option: Value | None) -> bool:
    return kind is zip and option is not None and bool(scalars.fixed_integer(b, option))


def check_lengths(lengths: list[int]) -> None:
    """What `zip(..., strict=True)` demands."""
    if len(set(lengths)) > 1:
        raise WouldRaise("ValueError")


def items(b: Builder, kind: type | None, arguments: list[Value], option: Value | None) -> list[Value]:
    """All that the iterator gives. Without a `kind`, the items of the one argument."""
    if kind is np.ndenumerate:
        return _numbered_elements(b, arguments)
    if kind is np.ndindex:
        lengths = static_arguments.several(b, arguments[0]) if len(arguments) == 1 else arguments
        if not all(scalars.is_integer(n) and scalars.fixed_integer(b, n) >= 0 for n in lengths):
            raise Decline("this use of np.ndindex has no compiled form")
        arguments = [Items(range, (b.guards.constant(0), n, b.guards.constant(1))) for n in lengths]
    sequences = [containers.elements(b, argument) for argument in arguments]
    if kind is None or kind is reversed:
        return sequences[0][:: -1 if kind else 1]
    if kind is enumerate:
        first = scalars.fixed_integer(b, option) if option else 0
        sequences.insert(0, [b.guards.constant(first + k) for k in range(len(sequences[0]))])
    if is_strict(b, kind, option):
        check_lengths([len(sequence) for sequence in sequences])
    if kind in (zip, enumerate):
        return [Items(tuple, row) for row in zip(*sequences, strict=False)]
    repeat = scalars.fixed_integer(b, option) if option else 1
    if not 0 <= repeat <= containers.MAX_UNROLL:
        raise Decline("this use of product has no compiled form")
    rows = list(itertools.islice(itertools.product(*sequences, repeat=repeat), containers.MAX_UNROLL + 1))
    containers.require_short(len(rows))
    return [Items(tuple, row) for row in rows]


def _numbered_elements(b: Builder, arguments: list[Value]) -> list[Value]:
    """`np.ndenumerate`. It reads each element only in its turn, so the array must not change meanwhile."""
    array = arguments[0] if len(arguments) == 1 else None
    if not (isinstance(array, Array) and tables.is_never_written(b, array.buffer)):
        raise Decline("this use of np.ndenumerate has no compiled form")
    shape = Items(tuple, tuple(map(b.guards.constant, array.shape)))
    with b.unrolling():
        return [
            Items(tuple, (at, subscripts.load(b, array, at))) for at in items(b, np.ndindex, [shape], None)
        ]
