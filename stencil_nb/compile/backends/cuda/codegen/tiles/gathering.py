"""The control code's part of a pass: run the scalars of several steps ahead, and hand them to one kernel.

It stands at the top of a loop's iteration. A step joins the pass if it keeps to the main path and is not the
loop's last. Whatever ends the pass is then run again, by the iteration without tiles:

    while (depth || is_away)
        for (count = 0; count < depth; count++) { the step's scalars, or break; note them; advance the loop }
        if (count == 0 && !is_away) break;
        launch the pass, to the spares or back from them; is_away = !is_away;

The depth is a member of `State`, which the host sets when it has chosen and compiled a kernel. So one control
code serves every plan, and none.

Right because scalars, aliases and allocations do the same when they are run again, and because the loop ends
only with the fields in their own memories.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from stencil_nb.compile.backends.cuda.codegen.expressions import Code
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.tiles.solver import DEEPEST, TileableLoop

_INT = np.dtype(np.int32)


def _like(name: ir.Buffer, role: str) -> ir.Buffer:
    return ir.Buffer(f"{name.name}_{role}", *name.layout)


class TiledPhase:
    """The members of `State` through which the control code, the host and the kernel of a pass talk."""

    def __init__(self, loop: TileableLoop, number: int, backs: Mapping[ir.Buffer, ir.Buffer]) -> None:
        """`backs` has the back buffers, which are free between iterations."""
        self.loop, self.number, stored = loop, number, loop.memories.stored
        self.name = f"tiles_at_line_{loop.step.loop.span.line}"
        self.depth, self.count = ir.Var("depth", _INT), ir.Var("steps_in_pass", _INT)
        self.is_away = ir.Var("is_in_spares", ir.BOOL)
        self.iterations = ir.Var("iterations_so_far", ir.INT)
        """With tiles or without, for the host to divide a time by."""
        self.sources = {name: _like(name, "source") for name in (*loop.memories.sources, *stored)}
        self.results = {name: _like(name, "result") for name in stored}
        self.spares = {name: backs.get(name) or _like(name, "spare") for name in stored}
        self.each_step = {
            scalar: ir.dense_buffer(f"{scalar.name}_in_step", scalar.dtype, (DEEPEST,))
            for scalar in loop.step.scalars_in_stages
        }

    @property
    def spans(self) -> tuple[Span, ...]:
        """Of the array statements on the main path."""
        stores = (s for s in walk.statements(self.loop.step.path) if isinstance(s, ir.Assign))
        return tuple(span for store in stores for span in store.spans)

    @property
    def own_memories(self) -> list[ir.Buffer]:
        """What the host has to allocate before it sets a depth."""
        return [*(spare for spare in self.spares.values() if not spare.front), *self.each_step.values()]

    @contextlib.contextmanager
    def gathering(
        self, code: Code, statement: Callable[[ir.Statement], None], advance: Callable[[], None]
    ) -> Iterator[None]:
        """Around the launch. `statement` writes a scalar statement, and `advance` the step to the next."""
        name, loop = code.name, self.loop
        depth, count, is_away = name(self.depth), name(self.count), name(self.is_away)
        for symbol in loop.step.scalars_for_all_steps:
            name(symbol)
        with code.under(f"while ({depth} || {is_away})"):
            for field, source in self.sources.items():
                spare = f"{is_away} ? {name(self.spares[field])} : " if field in self.spares else ""
                code.add(f"{name(source)} = {spare}{name(field)};")
            with code.under(f"for ({count} = 0; {count} < {depth}; {count}++)"):
                tests = [f"!{name(field)}" for field in loop.memories.may_be_unset]
                tests += [f"{name(first)} == {name(second)}" for first, second in loop.memories.distinct]
                if tests:
                    code.add(f"if ({' || '.join(tests)}) break;")
                self._scalars(code, (*loop.step.scalars, *_goes_on(loop.step.loop)), statement)
                for scalar, values in self.each_step.items():
                    code.add(f"{name(values)}[{count}] = {name(scalar)};")
                advance()
            code.add(f"if (!{count} && !{is_away}) break;")
            for field, result in self.results.items():
                code.add(f"{name(result)} = {is_away} ? {name(field)} : {name(self.spares[field])};")
            code.add(f"{is_away} = !{is_away};")
            code.add(f"{name(self.iterations)} += {count};")
            yield
        code.add(f"{name(self.iterations)}++;")

    def _scalars(self, code: Code, block: ir.Block, statement: Callable[[ir.Statement], None]) -> None:
        for each in block:
            if isinstance(each, ir.Check):
                holds = ir.Var("is_on_main_path", ir.BOOL)
                statement(ir.Let(holds, each.condition))
                code.add(f"if (!{code.name(holds)}) break;")
            elif isinstance(each, ir.If):
                assert isinstance(each.condition, ir.Var)
                for sign, branch in (("", each.then), ("!", each.otherwise)):
                    with code.under(f"if ({sign}{code.name(each.condition)})"):
                        self._scalars(code, branch, statement)
            else:
                statement(each)


def _goes_on(loop: ir.Loop) -> list[ir.Check]:
    """That another iteration follows."""
    conditions: list[ir.Expr] = [loop.proceed] if loop.proceed else []
    if loop.stop:
        following = ir.Op("add", (loop.counter, ir.Const(loop.step, ir.INT)), ir.INT)
        conditions.append(ir.Op("less" if loop.step > 0 else "greater", (following, loop.stop), ir.BOOL))
    return [ir.Check(condition, "", loop.span) for condition in conditions]
