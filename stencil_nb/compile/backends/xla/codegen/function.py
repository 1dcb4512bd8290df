"""A program as a pure JAX function.

A block that runs once is `run(state, given)`, and a loop that can stop is `advance(start, stop, state,
given, final)`. Both return the next `state`, whose memory XLA may reuse, and the other results.
"""

import re

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.printer import as_tuple, printable
from stencil_nb.compile.backends.xla import support
from stencil_nb.compile.backends.xla.codegen.blocks import Blocks, Slot
from stencil_nb.compile.backends.xla.codegen.expressions import SUPPORT, Code
from stencil_nb.compile.backends.xla.codegen.stores import Stores
from stencil_nb.compile.backends.xla.passes import liveness
from stencil_nb.compile.backends.xla.passes.aliasing import tracked_buffers
from stencil_nb.compile.backends.xla.passes.liveness import Live
from stencil_nb.compile.backends.xla.passes.safe_select import droppable_operations
from stencil_nb.compile.backends.xla.patterns import Patterns
from stencil_nb.compile.backends.xla.sharding.plan import plan_sharding
from stencil_nb.compile.backends.xla.sharding.reads import SlabCode
from stencil_nb.compile.backends.xla.sharding.stores import SlabStores
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


class Function:
    def __init__(
        self,
        program: ir.Program,
        patterns: Patterns,
        fast_math: bool = False,
        trip_counts: dict[ir.Var, int] | None = None,
        devices: int = 1,
    ) -> None:
        """`program` has been through the passes in `xla/passes/pipeline.py`.

        With `trip_counts`, by the counter of each fixed loop, the function is for JAX's transformations.
        """
        self.patterns, pure = patterns, trip_counts is not None
        self.tracked = tracked_buffers(program.body)
        self.program = program
        self.plan = plan_sharding(program, devices)
        if self.plan.devices == 1:
            code = Code(self.tracked, patterns, fast_math)
            stores = Stores(code)
        else:
            code = SlabCode(self.tracked, patterns, fast_math, self.plan)
            stores = SlabStores(code)
        code.droppable = droppable_operations(program.body) if pure else set()
        self._code, self._blocks = code, Blocks(program, code, stores, trip_counts)
        updated = [] if pure else [s for s in program.inputs if s in walk.written(program.body)]
        after = frozenset((*program.outputs, *updated))
        self.slots: list[Slot]
        self.shown: list[ir.Symbol]
        """The results that are not part of the state."""
        self.given: list[ir.Symbol]
        self.unroll = 1
        if program.loop:
            head = "def advance(start, stop, state, given, final=False):"
            self._outermost(program.loop, after)
        else:
            head = "def run(state, given):"
            self._once(updated, after)
        self._remarks = [*self.plan.describe(program), *stores.remarks()]
        self.source = self._module(head)

    def _module(self, head: str) -> str:
        body = "\n".join(self._code.lines)
        called = set(re.findall(r"(?<![.\w])(\w+)\(", re.sub(r"#.*", "", body)))
        imports = ["import jax.numpy as jnp", "from jax import lax"]
        for module, names in SUPPORT.items():
            if used := [name for name in names.split() if name in called]:
                imports.append(f"from {support.__name__}.{module} import {', '.join(used)}")
        notes = [f"# {printable(remark)}" for remark in self._remarks]
        if self.plan.devices > 1:
            imports.append(f"from {support.__name__} import slabs")
            devices = self.plan.devices
            notes.insert(0, f"# Each of {devices} devices runs this on its own slabs, under jax.shard_map.")
        return self._code.names.resolve("\n".join([*imports, "", "", *notes, head, body, ""]))

    @property
    def kernels(self) -> list[KernelSummary]:
        """XLA decides what to fuse, so the whole function counts as one."""
        working = (
            s for s in walk.statements(self.program.body) if isinstance(s, ir.Assign | ir.Reduce | ir.Call)
        )
        spans = tuple(span for statement in working for span in statement.spans)
        name = "advance" if self.program.loop else "run"
        return [KernelSummary(name, spans, "", schedule="; ".join(self._remarks))]

    def _once(self, updated: list[ir.Symbol], after: Live) -> None:
        program, code = self.program, self._code
        needed = liveness.live_into(program.body, after)
        self.slots = [Slot(symbol, symbol, symbol) for symbol in updated]
        self.shown = self._blocks.in_order(after.difference(updated))
        self._blocks.unpack(updated, "state")
        self.given = code.take_arguments([s for s in program.inputs if s in needed and s not in updated])
        for symbol in self._blocks.in_order(needed.difference(program.inputs)):
            code.add(f"{code.name(symbol)} = {self._blocks.unset(symbol)}")
        self._blocks.add(program.body, after)
        state, shown = (as_tuple(self._blocks.names(symbols)) for symbols in (updated, self.shown))
        code.add(f"return {state}, {shown}")

    def _outermost(self, loop: ir.Loop, after: Live) -> None:
        code, across = self._code, liveness.live_across_iterations(loop, after)
        slots = self._blocks.slots(loop, after)
        is_shown = [
            self.program.has_final_iteration and isinstance(slot.tail, ir.Buffer) and slot.first is None
            for slot in slots
        ]
        self.slots = [slot for slot, shown in zip(slots, is_shown, strict=True) if not shown]
        self.shown = [slot.tail for slot, shown in zip(slots, is_shown, strict=True) if shown]
        self.given = code.take_arguments(self._blocks.in_order(across - walk.written(loop.body)))
        iteration = self._blocks.iteration(loop, self.slots, after, self.shown)
        if self.shown:
            with code.under("if final"):
                code.add(f"return {iteration}(start, *state)")
            iteration = f"lambda *state: {iteration}(*state)[0]"
        self.unroll = self._blocks.period(loop)
        code.add(f"return {self._blocks.repeat(loop, iteration, 'start', 'stop', 'state')}, ()")
