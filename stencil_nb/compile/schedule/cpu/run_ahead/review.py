"""Divide an iteration between the loop that runs ahead and the review, which follows with the scalars.

    err = max(abs(v - u))               ahead:      kept[slot, i] = max(abs(v[i] - u[i]))
    log[n] = err / u[5, 5]    ->                    probe[slot] = u[5, 5]
                                        review:     err = max(kept[slot]); log[n] = err / probe[slot]

Right because a kernel that gives a scalar also leaves a result for each plane, which are then combined in
order. So a sum has the same bits either way. A 1-D grid has a result for each thread instead, which serves
only reductions that no order changes.
"""

from dataclasses import replace

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.run_ahead.usual_path import Stretch
from stencil_nb.compile.schedule.obstacles import Obstacle
from stencil_nb.system.machine import MAX_THREADS

_MOST_TRIPS, _FEWEST_TRIPS = 128, 16
"""Between two reviews."""
_KEPT_SHARE, _FEW_BYTES = 1 / 16, 1 << 19
"""The planes' results may take that share of the reduced array's memory, or else that many bytes."""
_COMPLEX = np.dtype(np.complex128)


class Review:
    def __init__(self, path: list[Stretch], program: ir.Program) -> None:
        """Raises Obstacle."""
        block = tuple(statement for stretch in path for statement in stretch.block)
        statements = walk.statements(block)
        self.slot, self.stands = ir.Var("slot", ir.INT), ir.Var("stands", ir.BOOL)
        self.thread = ir.Var("own", ir.INT)
        moved = walk.alias_classes(program.body).keys()
        stored: set[ir.Symbol] = {target.buffer for target in map(walk.target_of, statements) if target}
        self.logs = stored.difference(moved, walk.allocated(block))
        """The arrays that only the review touches, one element at a time."""
        self.logs -= {a.buffer for s in statements if walk.shape_of(s) for a in walk.accesses(s)}
        self._fields = stored.union(moved) - self.logs

        found = [
            (s.result, s) for s in statements if isinstance(s, ir.Reduce) and isinstance(s.result, ir.Var)
        ]
        if len(reductions := dict(found)) < len(found):
            raise Obstacle("two reductions have one result")
        if any(len(s.shape) < 2 and _kept_type(s) == _COMPLEX for s in reductions.values()):
            raise Obstacle("it sums a single row, which has no planes")
        self._in_rows = {result for result, s in reductions.items() if len(s.shape) < 2}
        parts = {r: MAX_THREADS if r in self._in_rows else s.shape[0] for r, s in reductions.items()}
        row = sum(parts[result] * _kept_type(s).itemsize for result, s in reductions.items())
        largest = max((a.buffer.nbytes for s in statements for a in walk.accesses(s)), default=0)
        room = int(max(_KEPT_SHARE * largest, _FEW_BYTES)) // max(row, 1)
        self.most_trips = min(max(room, _FEWEST_TRIPS), _MOST_TRIPS)
        self.kept: dict[ir.Var, ir.Buffer] = {}
        """For each reduction's result: its parts in each iteration. No two threads share a cache line."""
        for result, reduction in reductions.items():
            shape, order = (self.most_trips, parts[result]), (1, 0) if result in self._in_rows else (0, 1)
            self.kept[result] = ir.Buffer(
                "partials", _kept_type(reduction), shape, ir.dense_strides(shape, order)
            )

        self.probes: list[ir.Buffer] = []
        """Each has a row for each iteration, with an element of a field that the review reads."""
        self.path = list(map(self._with_probes, path))

    def _with_probes(self, stretch: Stretch) -> Stretch:
        def probed(statement: ir.Statement) -> ir.Block:
            stores: list[ir.Statement] = []

            def probe(load: ir.Access) -> ir.Access:
                if load.buffer not in self._fields:
                    return load
                self.probes.append(ir.dense_buffer("probe", load.dtype, (self.most_trips,)))
                kept = ir.Access(self.probes[-1], (ir.Index.of(self.slot),))
                stores.append(ir.Assign(kept, load, (), walk.spans_of(statement) or (stretch.span,)))
                return kept

            is_reviewed = isinstance(statement, ir.Let | ir.If | ir.Check) or self._is_log(statement)
            statement = walk.map_loads(statement, probe) if is_reviewed else statement
            return *stores, statement

        block = walk.expand(ir.Program((), stretch.block, ()), probed).body
        if not stretch.goes_on:
            return stretch._replace(block=block)
        *stores, test = probed(ir.Let(self.stands, stretch.goes_on))
        assert isinstance(test, ir.Let)
        return Stretch((*block, *stores), test.value, stretch.span)

    def _element(self, result: ir.Var) -> ir.Access:
        return ir.Access(self.kept[result], (ir.Index.of(self.slot), *ir.identity(1)))

    def _is_log(self, statement: ir.Statement) -> bool:
        return isinstance(statement, ir.Assign) and statement.target.buffer in self.logs

    def left_to_arrays(self, block: ir.Block) -> ir.Block:
        def part(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, ir.Reduce) and isinstance(result := statement.result, ir.Var):
                element, kept = self._element(result), int(result not in self._in_rows)
                element = element if kept else element.substitute((ir.Index.of(self.thread),))
                return (replace(statement, result=element, kept=kept, by_planes=True),)
            return () if isinstance(statement, ir.Check) or self._is_log(statement) else (statement,)

        return walk.expand(ir.Program((), block, ()), part).body

    def block(self) -> ir.Block:
        """One iteration, which sets `stands` to whether the loop goes on after it."""

        def part(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, ir.Reduce) and isinstance(result := statement.result, ir.Var):
                return (replace(statement, value=self._element(result), shape=self.kept[result].shape[1:]),)
            is_scalar = isinstance(statement, ir.Let | ir.If | ir.Check)
            return (statement,) if is_scalar or self._is_log(statement) else ()

        rest: ir.Block = (ir.Let(self.stands, ir.Const(True, ir.BOOL)),)
        for block, goes_on, span in reversed(self.path):
            rest = (ir.If(goes_on, rest, (), span),) if goes_on else rest
            rest = walk.expand(ir.Program((), block, ()), part).body + rest
        return ir.Let(self.stands, ir.Const(False, ir.BOOL)), *rest


def _kept_type(reduction: ir.Reduce) -> np.dtype:
    dtype = reduction.value.dtype
    return _COMPLEX if reduction.op == "add" and dtype.kind == "f" else dtype
