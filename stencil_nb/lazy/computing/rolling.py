"""Turn the repeats of a straight program into loops, from the outside in."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stencil_nb.lazy.building import indexing, shapes
from stencil_nb.lazy.computing.repeats import Repeat, Source, find_repeats
from stencil_nb.lazy.graph import Kind, Node, Type, leaf


class Carry(NamedTuple):
    variable: Node
    """Its value at the head of a trip."""
    initial: Node
    final: Node
    """Its value after the loop."""


@dataclass(frozen=True)
class Loop:
    trips: int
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
    """The nodes that are one trip's part of an array that a loop has collected."""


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
        def on_each_trip(step: int) -> Sequence[Node]:
            return self._original[repeat.start + step : repeat.stop : repeat.period]

        body: list[Node] = []
        fixed: dict[Node, None] = {}
        # A step, and the values that stand in for it on the first trips, make a queue of variables.
        queues: dict[tuple[int, tuple[Node, ...]], Node] = {}
        tables: dict[tuple[Node, ...], Node] = {}
        wires = iter(repeat.wires)
        for step in range(repeat.period):
            copies, operands = on_each_trip(step), []
            for slot, wire in enumerate(itertools.islice(wires, len(copies[0].operands))):
                if wire.source is Source.FIXED:
                    operand = self.now(copies[0].operands[slot])
                    fixed[operand] = None
                elif wire.source is Source.TABLE:
                    column = tuple([copy.operands[slot] for copy in copies])
                    operand = tables[column] = tables.get(column) or self._table(column)
                elif wire.age:
                    firsts = tuple(self.now(copy.operands[slot]) for copy in copies[: wire.age])
                    for age in range(len(firsts)):
                        queues.setdefault((wire.step, firsts[age:]), _variable(firsts[0].type))
                    operand = queues[wire.step, firsts]
                else:
                    operand = body[wire.step]
                operands.append(operand)
            body.append(Node(copies[0].operation, tuple(operands)))

        carries, following = [], []
        for (step, firsts), variable in queues.items():
            carries.append(Carry(variable, firsts[0], _variable(variable.type)))
            following.append(queues[step, firsts[1:]] if firsts[1:] else body[step])
            self._replaced[on_each_trip(step)[-len(firsts)]] = carries[-1].final
        for step in repeat.collected:
            array = self._add(indexing.blank((repeat.trips, *body[step].shape), body[step].dtype))
            carries.append(Carry(_variable(array.type), array, _variable(array.type)))
            following.append(self._stored(carries[-1].variable, body[step]))
            self._collected |= {node: (carries[-1].final, row) for row, node in enumerate(on_each_trip(step))}
        body = _with_stores(body, following[len(queues) :])
        outside = [node for node in fixed if node.operation.kind is not Kind.GIVEN]
        self.steps.append(Loop(repeat.trips, carries, outside, roll(body, following, self._depth + 1)))

    def _stored(self, array: Node, row: Node) -> Node:
        """`array` with `row` in this trip's place."""
        store = indexing.overwrite(array, 0, row)
        counter = np.arange(array.shape[0]).reshape(*[1] * self._depth, -1)
        return Node(store.operation, (array, Node(store.operands[1].operation, (), counter), row))

    def _table(self, column: Sequence[Node]) -> Node:
        """A given node whose value has an axis for each loop, of length 1 where it does not change."""
        first, depth = column[0], self._depth
        values = [node.value for node in column]
        dtype = object if first.type.weak is int else first.dtype
        if depth:
            arrays = [np.asarray(value, dtype) for value in values]
            padded = (np.expand_dims(a, tuple(range(a.ndim - first.ndim, depth))) for a in arrays)
            table = np.stack(np.broadcast_arrays(*padded), depth)
        else:
            table = np.array(values, dtype)
        if not first.shape:
            head = table[..., :1]
            # Bytes tell -0.0 from 0.0, and find that NaN is NaN.
            is_fixed = (
                (table == head).all()
                if dtype is object
                else table.tobytes() == head.repeat(len(column), -1).tobytes()
            )
            table = head if is_fixed else table
        return Node(leaf(Kind.GIVEN, first.type), (), np.ascontiguousarray(table))


def _with_stores(body: list[Node], stores: list[Node]) -> list[Node]:
    """Each store follows the step that it keeps, whose memory is then free to be updated."""
    after = {store.operands[-1]: store for store in stores}
    return [node for step in body for node in ((step, after[step]) if step in after else (step,))]
