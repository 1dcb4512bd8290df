"""Capture a region: a loop, or as many statements of a run as will compile.

The *roots* are the objects from which the region reaches all its variables: the globals, the cells or other
locals, and a `for` loop's range or `Rows`. `capture` returns a `Capture` or a `Decline`, with the
guards under which that holds. A `Capture` is the program, and what the host needs to call it and to store its
results.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stencil_nb.compile.capture.effects import tapes
from stencil_nb.compile.capture.objects import oversized
from stencil_nb.compile.capture.state import binding_order, tables
from stencil_nb.compile.capture.state.builder import Builder, Mode, Products
from stencil_nb.compile.capture.state.channels import Channel
from stencil_nb.compile.capture.state.environment import (
    MAX_OPERATIONS,
    Environment,
    Facts,
    Location,
    OverBudget,
    Restart,
    as_decline,
)
from stencil_nb.compile.capture.state.guards import Guards
from stencil_nb.compile.capture.state.scopes import FLAGS, RESULT, RETURNED, Scope
from stencil_nb.compile.capture.state.values import (
    INT_LIMIT,
    Array,
    Closure,
    CompiledScalar,
    Items,
    Tagged,
    Unknown,
    Value,
    parts_of,
    symbols_of,
)
from stencil_nb.compile.capture.syntax import for_while, loop_carries, rows
from stencil_nb.compile.capture.syntax.expressions import statement_span
from stencil_nb.compile.capture.syntax.statements import Interpreter
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import INT, Block, Buffer, Expr, Program, Symbol, Var

_ESTIMATE_HANDICAP = MAX_OPERATIONS * 3 // 4
"""Figures for the report are worth only a part of the budget."""


@dataclass(frozen=True)
class Region(Mode):
    """Code to capture, and the mode to capture it in."""

    filename: str
    statements: Sequence[ast.stmt]
    is_loop: bool = False
    cell_names: Sequence[str] | None = None
    """In a function, its variables, in the order of their cells."""
    dead: frozenset[str] = frozenset()
    """Variables that nothing can read once an iteration has ended, or the statements have returned."""


@dataclass
class Capture:
    program: Program
    count: int
    """How many of the region's statements it covers."""
    parameters: dict[Var, int]
    """For each scalar input: its entry in the guards."""
    arrays: dict[Buffer, tuple[int, int]]
    """For each input buffer: the entry of an array, and the bytes from its address to the buffer's."""
    members: dict[Buffer, list[int]]
    """For each input buffer: the entries of all the arrays on it."""
    tried_loops: dict[Var, int]
    """The counters of loops that belong here only if they become array statements, by statement number."""
    bindings: dict[Location, Value | Tagged]
    """What to store afterwards."""
    flow: dict[str, Value]
    """The flags for `break`, `continue` and `return`, and the returned value."""
    carried: dict[Location, Value | Tagged] = field(default_factory=dict)
    """What to store if an iteration is abandoned."""
    sums: frozenset[np.dtype] = frozenset()
    """This, `has_garbage`, `numpy_scalars`, `has_masks` and `silent` are as in `Builder`."""
    has_garbage: bool = False
    set_at: dict[Location, Var] = field(default_factory=dict)
    """Where a run decides the order of new names: when each was first set. The other names come first."""
    numpy_scalars: frozenset[Var] = frozenset()
    has_masks: bool = False
    channels: Sequence[Channel] = ()
    silent: frozenset[Buffer] = field(default=frozenset(), kw_only=True)
    differs_on_ranks: bool = field(default=False, kw_only=True)
    """Whether it holds for one process only, since ranks may want other products."""


@dataclass
class Attempt:
    """An outcome, and the assumptions under which it holds."""

    guards: Guards
    outcome: Capture | Decline
    integers: dict[str, int]
    layouts: list[object]
    depends_on_target: bool
    """If so, the outcome holds only for the same `Mode.products`."""


def capture(region: Region, roots: Sequence[object], varying: frozenset[str] = frozenset()) -> Attempt:
    """Capture a loop, or as many leading statements as possible. Integers named in `varying` are passed."""
    facts = Facts(operations=_ESTIMATE_HANDICAP if region.estimating else 0)
    count = len(region.statements)
    while True:
        facts.loops.clear()  # Its locations refer to the guards of one attempt.
        env = Environment(Guards(roots), facts, varying)
        attempt = _Region(region, env)
        outcome: Capture | Decline
        try:
            with env.attempt():
                outcome = attempt.loop() if region.is_loop else attempt.run(count)
        except Restart:
            env.guards.close()
            continue
        except (Decline, OverBudget, RecursionError) as error:
            if attempt.finished:
                count, facts.operations = attempt.finished, 0
                env.guards.close()
                continue
            outcome = as_decline(error, statement_span(region.filename, region.statements[0]))
        except BaseException:
            env.guards.close()
            raise
        env.seal()
        layouts: list[object] = [buffer.layout for buffer in env.inputs]
        return Attempt(env.guards, outcome, env.integers, layouts, facts.depends_on_target)


def _counter_bounds(numbers: range) -> tuple[int, int] | None:
    """Coarse limits, so that loops of different lengths share their code."""
    low, high = sorted((numbers[0], numbers[-1]))
    if max(-low, high, abs(numbers.step)) >= INT_LIMIT // 2:
        return None
    most = 2**31 if max(-low, high) < 2**31 else INT_LIMIT
    return -most if low < 0 else min(low, 1), most


def _step(numbers: range) -> int:
    return numbers.step


def _touched(sharded: dict[Buffer, int], body: Block, outputs: tuple[Symbol, ...]) -> dict[Buffer, int]:
    """One rank may ask a distributed array for its shape, and that must not involve the others."""
    touched = {*outputs, *walk.mentions(body if sharded else ())}
    return {buffer: axis for buffer, axis in sharded.items() if buffer in touched}


class _Region:
    def __init__(self, region: Region, env: Environment) -> None:
        self._region = region
        self._b = Builder(env, statement_span(region.filename, region.statements[0]), region)
        namespace, local = env.guards.roots[:2]
        self._scope = Scope(region.filename, namespace)
        if region.cell_names is not None:
            self._scope.cells = local
            self._scope.cell_names = {name: position for position, name in enumerate(region.cell_names)}
        elif env.guards.assume(_is_given, local):
            self._scope.mapping = local
        self._interpreter = Interpreter(self._b, self._scope)
        self._tried: dict[Var, int] = {}
        self.finished = 0
        """How many leading statements are known to capture."""

    def run(self, count: int) -> Capture:
        b, has_written = self._b, False
        for position, statement in enumerate(self._region.statements[:count]):
            self.finished = position
            start, loops = len(b.path.block), len(b.outermost)
            self._interpreter.execute(statement)
            self._tried |= {new: position for new in b.outermost[loops:] if new not in self._tried}
            emitted = tuple(b.path.block[start:])
            if has_written and walk.has_checks(emitted):
                raise Decline("a region of its own is cheaper to roll back")
            has_written = has_written or not b.env.inputs.keys().isdisjoint(walk.written(emitted))
            if self._interpreter.raised(*FLAGS) is not False:
                count = position + 1
                break
        return self._finish(count)

    def loop(self) -> Capture:
        b, (node,) = self._b, self._region.statements
        assert isinstance(node, ast.For | ast.While)
        b.is_resumable = True
        step, bounds = 1, (0, 0)
        if isinstance(node, ast.For):
            numbers = b.guards.apply(rows.numbers_of, b.guards.roots[2])
            step, bounds = (b.guards.assume(function, numbers) for function in (_step, _counter_bounds))
            if bounds is None:
                raise Decline("the range needs more than 62 bits")
        counter = for_while.counter_of(node, bounds)
        counting = loop_carries.Counting(counter, Var("start", INT), Var("stop", INT), step)

        def iteration() -> bool | Expr:
            item = rows.captured_item(b, b.guards.roots[2], counter) if isinstance(node, ast.For) else counter
            return for_while.iteration(self._interpreter, node, item)

        carried = loop_carries.capture_loop(b, id(node), counting, iteration)
        channels = tapes.settle(b, carried)
        return self._finish(1, {place: value for place, value in carried.items() if place.holder}, channels)

    def _finish(
        self,
        count: int,
        carried: dict[Location, Value | Tagged] | None = None,
        channels: Sequence[Channel] = (),
    ) -> Capture:
        b, scope = self._b, self._scope
        tables.require_unchanged(b, tuple(b.path.block))
        flow = {key: value for key in (*FLAGS, RESULT) if (value := b.read(scope.own(key)))}
        has_left = self._region.is_loop or self._interpreter.raised(RETURNED) is True
        unseen = {scope.location(b, name) for name in self._region.dead if has_left}
        carried = {location: value for location, value in (carried or {}).items() if location not in unseen}
        bindings: dict[Location, Value | Tagged] = {}
        for location, value in b.path.bindings.items():
            result = b.tagged.get(location) if isinstance(value, Unknown) else value
            if result and location.holder and location not in unseen:
                bindings[location] = result
        locations = {mark: location for location, mark in b.marks.items()}
        needless = {
            mark for location, mark in b.marks.items() if location in b.existing or location not in bindings
        }
        body, order, clocks = binding_order.settle(tuple(b.path.block), set(locations), needless)
        results = [*bindings.values(), *flow.values(), *carried.values()]
        outputs = tuple(dict.fromkeys(symbol for value in results for symbol in _symbols(value)))
        body = oversized.settle(b, body, outputs)
        outputs += (*clocks, *(count for each in channels for count in (each.count, each.count_at_head)))
        parameters = {variable: entry for entry, variable in b.parameters.items()}
        sharded = _touched(b.env.sharded, body, outputs)
        arrays = {
            buffer: (known.entry, distance)
            for buffer, (known, distance) in b.env.inputs.items()
            if buffer in sharded or buffer not in b.env.sharded
        }
        program = Program(
            (*arrays, *(tape for channel in channels for tape in channel.tapes), *parameters),
            body,
            outputs,
            self._region.is_loop,
            on_device=bool(b.env.on_device),
            shared=frozenset(b.env.shared),
            sharded=sharded,
            view_copies=frozenset(() if b.env.sharded else b.view_copies),
        )
        return Capture(
            program,
            count,
            parameters,
            arrays,
            b.env.members,
            self._tried,
            {locations[mark]: bindings[locations[mark]] for mark in order} | bindings,
            flow,
            carried,
            frozenset(b.sums),
            b.has_garbage,
            {locations[mark]: mark for mark in clocks if mark in locations},
            frozenset(b.numpy_scalars),
            b.has_masks,
            channels,
            silent=frozenset(b.silent),
            differs_on_ranks=b.env.facts.depends_on_target and b.mode.products is not Products.ON_RANKS,
        )


def _is_given(value: object) -> bool:
    return value is not None


def _symbols(value: Value | Tagged) -> Iterator[Symbol]:
    """What has to come back from compiled code for the value to be rebuilt."""
    match value:
        case CompiledScalar():
            yield from symbols_of(value)
        case Closure() if not value.can_be_remade:
            raise Decline("a function that is used afterwards has no compiled form")
        case Items(types.MappingProxyType):
            raise Decline("a dict's view that is used afterwards has no compiled form")
        case Array(origin=None):
            yield value.buffer
        case Tagged(tag, options):
            yield tag
            for option in options:
                yield from _symbols(option)
        case _:
            for part in parts_of(value):
                yield from _symbols(part)
