"""Turn the repeats of a straight program into loops, from the outside in."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stencil_nb.lazy.building import indexing, shapes
from stencil_nb.lazy.building.inputs import as_operand
from stencil_nb.lazy.computing.repeats import Repeat, Source, Wire, find_repeats
from stencil_nb.lazy.graph import Kind, Node, Operation, Type, leaf


class Carry(NamedTuple):
    variable: Node
    """Its value at the head of an iteration."""
    initial: Node
    final: Node
    """Its value after the loop."""


@dataclass(frozen=True)
class Loop:
    iterations: int
    carries: list[Carry]
    fixed: list[Node]
    """The computed nodes from outside that it reads."""
    body: Block
    """Its results are the carries' next values."""

    @property
    def operands(self) -> list[Node]:
        return [*self.fixed, *(carry.initial for carry in self.carries)]


@dataclass(frozen=True)
class Block:
    steps: list[Node | Loop]
    results: list[Node]
    rows: dict[Node, tuple[Node, int]]
    """The nodes that are one iteration's part of an array that a loop has collected."""


def roll(steps: Sequence[Node], results: Sequence[Node], depth: int = 0) -> Block:
    """`depth` is the number of loops around the steps. Each at least halves them, so it stays small."""
    roller, done = _Roller(steps, depth), 0
    for repeat in find_repeats(steps, results):
        roller.keep(steps[done : repeat.start])
        roller.loop(repeat)
        done = repeat.stop
    roller.keep(steps[done:])
    return Block(roller.steps, [roller.now(result) for result in results], roller.rows)


def _variable(kind: Type) -> Node:
    return Node(leaf(Kind.VARIABLE, kind))


class _Roller:
    def __init__(self, original: Sequence[Node], depth: int) -> None:
        self.steps: list[Node | Loop] = []
        self.rows: dict[Node, tuple[Node, int]] = {}
        self._original, self._depth = original, depth
        self._replaced: dict[Node, Node] = {}
        self._collected: dict[Node, tuple[Node, int]] = {}

    def now(self, node: Node) -> Node:
        """What stands for one of the original nodes."""
        if node not in self._replaced and node in self._collected:
            row = self._replaced[node] = self._add(indexing.subscript(*self._collected[node]))
            self.rows[row] = self._collected[node]
        return self._replaced.get(node, node)

    def _add(self, node: Node) -> Node:
        self.steps.append(node)
        return node

    def keep(self, steps: Sequence[Node]) -> None:
        for step in steps:
            if step.operation.template.startswith(shapes.STACK) and step.operation.template.endswith("])"):
                operands = self._pieces(step.operands)
                if operands:
                    whole = operands[0] if len(operands) == 1 else self._add(shapes.concatenate(operands))
                    self._replaced[step] = whole
                    continue
            operands = [self.now(operand) for operand in step.operands]
            if tuple(operands) != step.operands:
                self._replaced[step] = Node(step.operation, tuple(operands))
            self._add(self._replaced.get(step, step))

    def _pieces(self, stacked: Sequence[Node]) -> list[Node]:
        """A stack as runs of collected rows and single nodes, to concatenate. Empty if it has no rows."""
        if self._collected.keys().isdisjoint(stacked):
            return []

        def run_of(item: tuple[int, Node]) -> tuple[Node | None, int]:
            array, row = self._collected.get(item[1], (None, 0))
            return array, item[0] - row

        pieces = []
        for (array, offset), run in itertools.groupby(enumerate(stacked), run_of):
            positions = [position for position, _ in run]
            if array is None:
                pieces.append(self._add(indexing.subscript(self.now(stacked[positions[0]]), None)))
            elif len(positions) == array.shape[0]:
                pieces.append(array)
            else:
                rows = slice(positions[0] - offset, positions[-1] + 1 - offset)
                pieces.append(self._add(indexing.subscript(array, rows)))
        return pieces

    def loop(self, repeat: Repeat) -> None:
        body, wires = _Body(self._depth), iter(repeat.wires)
        copies = [
            self._original[repeat.start + k : repeat.stop : repeat.period] for k in range(repeat.period)
        ]
        stores = []
        for step, nodes in enumerate(copies):
            columns = zip(*(node.operands for node in nodes), strict=True)
            made = body.add(nodes[0].operation, *(self._operand(body, next(wires), each) for each in columns))
            body.by_step.append(made)
            if step in repeat.collected:  # At once, so that its memory is free to be updated.
                array = self._add(indexing.blank((repeat.iterations, *made.shape), made.dtype))
                carry = Carry(_variable(array.type), array, _variable(array.type))
                store = indexing.overwrite(array, 0, made).operation
                stores.append(
                    (carry, body.add(store, carry.variable, body.integers(range(repeat.iterations)), made))
                )
                self._collected |= {node: (carry.final, row) for row, node in enumerate(nodes)}
        carried = []
        for (step, firsts), variable in body.queues.items():
            carry = Carry(variable, firsts[0], _variable(variable.type))
            carried.append((carry, body.queues[step, firsts[1:]] if firsts[1:] else body.by_step[step]))
            self._replaced[copies[step][-len(firsts)]] = carry.final
        carries, following = zip(*carried, *stores, strict=True)
        fixed = [node for node in body.fixed if node.operation.kind is not Kind.GIVEN]
        self.steps.append(
            Loop(repeat.iterations, list(carries), fixed, roll(body.steps, following, self._depth + 1))
        )

    def _operand(self, body: _Body, wire: Wire, column: tuple[Node, ...]) -> Node:
        """What stands in the body for an operand that was each of `column` in turn."""
        match wire.source:
            case Source.FIXED:
                return body.outside(self.now(column[0]))
            case Source.TABLE:
                return body.table(column)
            case Source.ROWS:
                array = body.outside(self._collected[column[0]][0])
                rows = body.integers(self._collected[node][1] for node in column)
                return body.add(indexing.subscript(array, 0).operation, array, rows)
        if wire.age:
            return body.earlier(wire.step, tuple(map(self.now, column[: wire.age])))
        return body.by_step[wire.step]


class _Body:
    """One iteration of a loop, in nodes of its own."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self.steps: list[Node] = []
        self.by_step: list[Node] = []
        """The node for each of the original iteration's steps."""
        self.fixed: dict[Node, None] = {}
        self.queues: dict[tuple[int, tuple[Node, ...]], Node] = {}
        """The variable for a step's earlier value, by the step and what stands for it on the first
        iterations.
        """
        self._tables: dict[tuple[Node, ...], Node] = {}

    def add(self, operation: Operation, *operands: Node) -> Node:
        self.steps.append(Node(operation, operands))
        return self.steps[-1]

    def outside(self, node: Node) -> Node:
        self.fixed[node] = None
        return node

    def earlier(self, step: int, firsts: tuple[Node, ...]) -> Node:
        for age in range(len(firsts)):
            self.queues.setdefault((step, firsts[age:]), _variable(firsts[0].type))
        return self.queues[step, firsts]

    def integers(self, numbers: Iterable[int]) -> Node:
        return self.table(tuple(map(as_operand, numbers)))

    def table(self, column: tuple[Node, ...]) -> Node:
        """A given node whose value has an axis for each loop, of length 1 where it does not change."""
        if column not in self._tables:
            self._tables[column] = Node(leaf(Kind.GIVEN, column[0].type), (), _stacked(column, self._depth))
        return self._tables[column]


def _stacked(column: Sequence[Node], depth: int) -> np.ndarray:
    first, values = column[0], [node.value for node in column]
    dtype = object if first.type.weak is int else first.dtype
    if depth:
        arrays = [np.asarray(value, dtype) for value in values]
        padded = (np.expand_dims(a, tuple(range(a.ndim - first.ndim, depth))) for a in arrays)
        table = np.ascontiguousarray(np.stack(np.broadcast_arrays(*padded), depth))
    else:
        table = np.array(values, dtype)
    if first.shape:
        return table
    head = table[..., :1].copy()
    if dtype is object:
        return head if (table == head).all() else table
    # Bytes tell -0.0 from 0.0, and find that NaN is NaN.
    return head if table.tobytes() == head.repeat(len(column), -1).tobytes() else table
