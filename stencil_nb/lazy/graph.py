"""The graph: immutable nodes, each with a line of NumPy that computes it from its operands.

Nothing here recurses, since a graph is as deep as the program that built it was long.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype
    weak: type | None = None
    """`int` or `float` for a Python number, whose type gives way to the other operand's."""


class Kind(enum.IntEnum):
    GIVEN = enum.auto()
    """An array or a number from outside."""
    VARIABLE = enum.auto()
    """What a rolled loop carries."""
    POINTWISE = enum.auto()
    FRESH = enum.auto()
    """Any other operation that makes a new array, or a number."""
    VIEW = enum.auto()
    """It may share the memory of its first operand."""
    UPDATE = enum.auto()
    """Its first operand with a part replaced. The template is a statement that does so in place."""


class Operation(NamedTuple):
    kind: Kind
    template: str
    """NumPy source with a numbered field for each operand. None of its text comes from the user."""
    result: Type
    operands: tuple[Type, ...] = ()
    reorders: bool = False
    """Whether operands in C order may give a result that is not."""
    folds: Callable[[int], bool] | None = None
    """Of a pointwise step: whether this integer, as its second operand, makes faster code as a constant."""


_serials = itertools.count()


class Node:
    __slots__ = ("__weakref__", "operands", "operation", "serial", "shape", "type", "value")

    def __init__(self, operation: Operation, operands: tuple[Node, ...] = (), value: Any = None) -> None:
        self.operation, self.operands, self.type = operation, operands, operation.result
        self.shape = self.type.shape
        self.value = value
        """Of a given node. In a rolled loop it may have a leading axis for each loop around it."""
        self.serial = next(_serials)

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)


class Handle:
    """What the user holds."""

    __slots__ = ("_node",)
    _node: Node


@functools.lru_cache(maxsize=1024)
def leaf(kind: Kind, result: Type, reorders: bool = False) -> Operation:
    return Operation(kind, "", result, (), reorders)


def record(
    kind: Kind, template: str, shape: Shape, dtype: np.dtype, *operands: Node, reorders: bool = False
) -> Node:
    """A node for a NumPy call that wants arrays. A node with no axes stands for a scalar, never an array."""
    if not all(operand.shape for operand in operands):
        fields = (
            f"{{{k}}}" if operand.shape or operand.type.weak else f"np.array({{{k}}})"
            for k, operand in enumerate(operands)
        )
        template = template.format(*fields)
    if kind is Kind.VIEW and not (shape and operands[0].shape):
        kind = Kind.FRESH
    types = tuple(operand.type for operand in operands)
    return Node(Operation(kind, template, Type(shape, dtype), types, reorders), operands)


def joined(name: str, nodes: Sequence[Node], axis: int, shape: Shape, fits: bool) -> Node:
    """A node for `np.stack` or `np.concatenate`."""
    if not fits:
        shapes = " and ".join(map(str, dict.fromkeys(node.shape for node in nodes)))
        raise ValueError(f"{name}: the shapes {shapes} do not fit together along axis {axis}")
    fields = ", ".join(f"{{{k}}}" for k in range(len(nodes)))
    template = f"np.{name}([{fields}]{f', {axis}' if axis else ''})"
    result = Type(shape, np.result_type(*{node.dtype for node in nodes}))
    return Node(Operation(Kind.FRESH, template, result, tuple(node.type for node in nodes)), tuple(nodes))


def literal(value: Any) -> str:
    """Source for a fixed argument: None, a dtype, a whole number, or a tuple of these."""
    if isinstance(value, np.dtype):
        return f"np.{value.name}"
    if isinstance(value, tuple):
        return f"({''.join(f'{literal(part)}, ' for part in value)})"
    return "None" if value is None else str(int(operator.index(value)))


def history(results: Iterable[Node]) -> list[Node]:
    """The nodes that the results need, in the order in which the program made them."""
    pending = list(results)
    found = set(pending)
    while pending:
        for operand in pending.pop().operands:
            if operand not in found:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=operator.attrgetter("serial"))


Flat = list[tuple[Operation, tuple[int, ...], Any]]


def flattened(result: Node) -> Flat:
    """A form that `pickle` can follow without recursion."""
    positions = {node: position for position, node in enumerate(history([result]))}
    return [
        (node.operation, tuple(map(positions.__getitem__, node.operands)), node.value) for node in positions
    ]


def restored(flat: Flat) -> Node:
    nodes: list[Node] = []
    for operation, operands, value in flat:
        nodes.append(Node(operation, tuple(map(nodes.__getitem__, operands)), value))
    return nodes[-1]
