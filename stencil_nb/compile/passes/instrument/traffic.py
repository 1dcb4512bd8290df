"""Count A_eff, the least memory traffic of a step, from which the report works out the throughput T_eff.

A_eff is the bytes that a step needs from before, once, plus those that it leaves for later, once. Temporaries
and copies count nothing. A field that is touched up to a thin halo counts whole. Each iteration of an inner
loop is a step of its own, and a branch adds its arrays each time that it is taken. Only a run can tell how
often those happen, so each gets a counter, its *tally*:

    for n: u += 1; if n: v[:] = u      ->      for n: u += 1; if n: tally += 1; v[:] = u

Needs: an optimised program.
Right because only the host reads a tally.
"""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import reach, reach_from_zero
from stencil_nb.system.pacing import give_way

_HALO = 4
Touch = tuple[ir.Access, ir.Shape]


class _Use(NamedTuple):
    touch: Touch | None
    """None for an `Allocate`."""
    is_store: bool


_Place = tuple[int, ...]
"""Positions in blocks within blocks. Places sort as the text runs."""
_Uses = dict[ir.Buffer, dict[_Use, _Place]]
"""Where each use is first made. To repeat one adds no traffic."""


@dataclass
class Traffic:
    per_step: int = 0
    per_tally: dict[ir.Var, int] = field(default_factory=dict)
    per_iteration: dict[Span, int] = field(default_factory=dict)
    """For each of the user's loops whose iterations are steps, by its span in the source."""
    description: str = ""


def count_traffic(program: ir.Program) -> tuple[ir.Program, Traffic]:
    """The program with its tallies, and what each is worth."""
    traffic = Traffic()
    worths: dict[Span, list[int]] = {}
    lasting = walk.moved_symbols(program.body) | set(() if program.loop else program.outputs)

    def measure(uses: _Uses, around: Sequence[_Uses] = ()) -> int:
        """What the uses add to the traffic of the rest of their step."""
        total = 0
        for buffer, own in uses.items():
            others = [each[buffer] for each in around if buffer in each]
            total += sum(_moved(buffer, [own, *others], lasting)) - sum(_moved(buffer, others, lasting))
        return total

    def tallied(block: ir.Block, worth: int) -> ir.Block:
        if worth <= 0:
            return block
        tally = ir.Var("tally", ir.INT)
        traffic.per_tally[tally] = worth
        return ir.Let(tally, ir.Op("add", (tally, ir.Const(1, ir.INT)), ir.INT)), *block

    def visit(block: ir.Block, place: _Place, around: tuple[_Uses, ...]) -> ir.Block:
        """`around` has the uses of `block`, and of the blocks of its step that hold it."""
        result = list(block)
        for position, statement in enumerate(block):
            give_way()
            if isinstance(statement, ir.Loop) and not _is_sweep(statement):
                uses = _uses(statement.body, ())
                worths.setdefault(statement.span, []).append(worth := measure(uses))
                result[position] = replace(statement, body=tallied(visit(statement.body, (), (uses,)), worth))
            elif isinstance(statement, ir.If) and walk.does_array_work((statement,)):
                sides, inside = [], (*place, position)
                for side in walk.blocks(statement):
                    uses = _uses(side, inside)
                    sides.append(tallied(visit(side, inside, (*around, uses)), measure(uses, around)))
                result[position] = replace(statement, then=sides[0], otherwise=sides[1])
        return tuple(result)

    loop = program.loop
    step = loop.body if loop else program.body
    uses = _uses(step, ())
    moved = {buffer: _moved(buffer, [own], lasting) for buffer, own in uses.items()}
    needed, left = ({b: sides[k] for b, sides in moved.items() if sides[k]} for k in range(2))
    traffic.per_step = sum(needed.values()) + sum(left.values())
    body = visit(step, (), (uses,))
    # A helper's loop may run on grids of several sizes.
    traffic.per_iteration = {span: sum(each) // len(each) for span, each in worths.items()}
    traffic.per_iteration |= {loop.span: traffic.per_step} if loop else {}
    traffic.description = _describe(needed, left, bool(traffic.per_tally)) if loop else ""
    body = (replace(loop, body=body),) if loop else body
    return replace(program, body=body, outputs=(*program.outputs, *traffic.per_tally)), traffic


def _uses(block: ir.Block, place: _Place) -> _Uses:
    """Those of the block's own statements and of its sweeps."""
    found: _Uses = {}
    order = itertools.count()
    for position, outer in enumerate(block):
        give_way()
        statements = walk.statements((outer,)) if _is_sweep(outer) else (outer,)
        sweeps = {statement.counter for statement in statements if isinstance(statement, ir.Loop)}
        for statement in statements:
            for buffer, use in _uses_by(statement, sweeps):
                if not buffer.is_tape:
                    found.setdefault(buffer, {}).setdefault(use, (*place, position, next(order)))
    return found


def _uses_by(statement: ir.Statement, sweeps: set[ir.Var]) -> Iterator[tuple[ir.Buffer, _Use]]:
    if isinstance(statement, ir.Allocate):
        yield statement.buffer, _Use(None, False)
    elif isinstance(statement, ir.Call):
        for buffer in reversed(statement.buffers):
            whole = ir.Access(buffer, ir.identity(len(buffer.shape)))
            yield buffer, _Use((whole, buffer.shape), buffer is statement.result)
    elif isinstance(statement, ir.Reduce | ir.Let) or (
        isinstance(statement, ir.Assign) and not statement.final_only
    ):
        box = walk.shape_of(statement)
        for load in walk.loads(*walk.operands(statement)):
            yield load.buffer, _Use(_swept(load, box, sweeps), False)
        if target := walk.target_of(statement):
            yield target.buffer, _Use(_swept(target, box, sweeps), True)


def _moved(buffer: ir.Buffer, uses: list[dict[_Use, _Place]], lasting: set[ir.Symbol]) -> tuple[int, int]:
    """The bytes of a buffer that a step needs, and those that it leaves."""
    give_way()
    is_fresh, is_read = any(_Use(None, False) in each for each in uses), False
    needed: dict[Touch, None] = {}
    written: dict[Touch, None] = {}
    placed = sorted((item for each in uses for item in each.items()), key=operator.itemgetter(1))
    for (touch, is_store), _ in placed:
        if touch and is_store:
            written[touch] = None
        elif touch:
            is_read = True
            if not (is_fresh or any(_covers(store, touch) for store in written)):
                needed[touch] = None
    is_left = needed or buffer in lasting or not (is_fresh or is_read)
    return _bytes(buffer, needed) if needed else 0, _bytes(buffer, written) if written and is_left else 0


def _is_sweep(statement: ir.Statement) -> bool:
    """Whether it is a loop through the grid, and so part of a step, rather than a loop of steps."""
    if not isinstance(statement, ir.Loop):
        return False
    if walk.calls(statement.body):
        return False
    inner = list(walk.statements(statement.body))
    ndim = max((len(walk.shape_of(each)) for each in inner), default=0)
    if not ndim:
        return statement.stop is not None and not any(
            isinstance(s, ir.Loop) and not statement.extent and s.extent for s in inner
        )
    larger = [access for each in inner for access in walk.accesses(each) if len(access.indices) > ndim]
    return bool(larger) and all(statement.counter in access.atoms() for access in larger)


def _swept(access: ir.Access, shape: ir.Shape, counters: set[ir.Var]) -> Touch:
    """The access on all iterations of the sweeps around it, taken to cross the whole axis."""
    if not counters:
        return access, shape
    indices = list(access.indices)
    for axis, index in enumerate(indices):
        if not counters.isdisjoint(index.atoms()):
            indices[axis], shape = ir.Index.of(ir.Axis(len(shape))), (*shape, access.buffer.shape[axis])
    return ir.Access(access.buffer, tuple(indices)), shape


def _covers(write: Touch, read: Touch) -> bool:
    for outer_index, inner_index in zip(write[0].indices, read[0].indices, strict=True):
        outer, inner = reach(outer_index, write[1]), reach(inner_index, read[1])
        if outer is None or inner is None or inner[0] not in outer or inner[-1] not in outer:
            return False
        if len(inner) > 1 and inner.step % outer.step:
            return False
    return True


def _bytes(buffer: ir.Buffer, touches: Collection[Touch]) -> int:
    """The smaller of the touches' sum and their hull."""
    stored = [axis for axis, stride in enumerate(buffer.strides) if stride]
    spans = [[reach_from_zero(a.indices[axis], shape) for axis in stored] for a, shape in touches]
    hull = math.prod(_union_length({row[k] for row in spans}) for k in range(len(stored)))
    touched = min(hull, sum(math.prod(shape) for _, shape in touches))
    lengths = [buffer.shape[axis] for axis in stored]
    if touched >= math.prod(max(length - _HALO, length / 2) for length in lengths):
        touched = math.prod(lengths)
    return touched * buffer.dtype.itemsize


def _union_length(spans: set[range]) -> int:
    if len(spans) == 1:
        return len(*spans)
    low = min(span.start for span in spans)
    marks = np.zeros(max(span.stop for span in spans) - low, bool)
    for span in spans:
        marks[span.start - low : span.stop - low : span.step] = True
    return int(np.count_nonzero(marks))


def _describe(needed: dict[ir.Buffer, int], left: dict[ir.Buffer, int], has_more: bool) -> str:
    sides = [
        f"{verb} {', '.join(b.name for b in side)}"
        for verb, side in (("reads", needed), ("leaves", left))
        if side
    ]
    total, count = sum(needed.values()) + sum(left.values()), len(needed) + len(left)
    amount = f"{count} array{'s' * (count != 1)}, A_eff = {total / 1e6:.4g} MB"
    sentences = [f"A step {' and '.join(sides)}: {amount}."] if sides else []
    if has_more:
        sentences.append("Inner iterations and branches count each time that they run.")
    return " ".join(sentences)
