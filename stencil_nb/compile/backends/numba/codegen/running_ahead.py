"""Source for the driver's part in running ahead: how far to go, and the way back.

`schedule/cpu/run_ahead/` shows the form of the loop. Going back wastes the trips since the last review, so
a loop runs ahead only as far as its tests are likely to let it. Each side of a test such as `err > tol` is
extrapolated from the last two looks at it. The trips are also kept in proportion to the loop's *age*, the
iterations that it has finished, so a short solve runs nothing ahead.
"""

from collections.abc import Callable
from typing import TypeGuard

from stencil_nb.compile.backends.control_flow import carry_moves, next_counter
from stencil_nb.compile.backends.numba.codegen.driver_state import DriverCode
from stencil_nb.compile.backends.numba.codegen.expressions import type_name
from stencil_nb.compile.backends.numba.codegen.reductions import Accumulator
from stencil_nb.compile.backends.numba.support.table_layout import Team
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_FIRST_LOOK = 2
"""The age at which the tests are first looked at."""
FEWEST_TRIPS = 4
"""That repay a copy of the arrays."""
_GROWTH = 4
"""The most trips for each iteration of age, if the end can be foreseen. Otherwise they are half the age."""


class RunningAhead:
    def __init__(self, code: DriverCode, loop: ir.Loop, unrolled: ir.UnrolledLoop) -> None:
        """`unrolled` runs ahead, at the top of the body of `loop`."""
        assert unrolled.ahead
        self._code, self._loop, self._unrolled, self._ahead = code, loop, unrolled, unrolled.ahead
        self._age, self._looked_at, self._last_at = (
            ir.Var(n, ir.INT) for n in ("age", "looked_at", "last_at")
        )
        self._gaps = {test: ir.Var("gap", ir.INT) for test in self._ahead.tests}
        halves = (s for s in walk.statements(unrolled.body) if isinstance(s, ir.Reduce) and s.by_planes)
        self._first_halves = {s.result.buffer: s for s in halves if isinstance(s.result, ir.Access)}
        self.remembered = [self._age, self._looked_at, *self._gaps.values(), *sum(self._gaps, ())]
        """What a loop that resumes needs from the call before."""

    def begin(self) -> None:
        """Before an inner loop's first iteration."""
        self._code.add(" = ".join([*map(self._code.name, (self._age, self._looked_at, self._last_at)), "0"]))

    def write(self, goes_on: str, lead: Callable[[], None], block: Callable[[str], None]) -> None:
        """`lead` prints the loop that runs ahead, and `block` another part of `ir.RunAhead`, by its name."""
        code, loop, ahead, until = self._code, self._loop, self._ahead, self._unrolled.stop
        assert isinstance(until, ir.Var)
        # The text below comes ahead of the plain iteration that first sets these.
        made, fixed = walk.allocated(self._unrolled.body), walk.written(ahead.prologue)
        used = [
            s for each in walk.statements((self._unrolled,)) for s in (*walk.reads(each), *walk.writes(each))
        ]
        code.take(*(s for s in used if s in fixed or (isinstance(s, ir.Buffer) and s not in made)))
        code.take(*self.remembered, self._last_at)
        age, last_at, slot, counter = map(code.name, (self._age, self._last_at, ahead.slot, loop.counter))
        trips, flags = code.names.fresh("trips"), code.names.fresh("flags")
        scalars = [move for move in carry_moves(loop) if isinstance(move[0], ir.Var)]
        tallies = [s.variable for s in walk.statements(ahead.review) if _is_tally(s)]
        rewound = [loop.counter, *(symbol for symbol, _ in scalars)]
        undone = list(dict.fromkeys([*rewound, *(c.symbol for c in loop.carries), *tallies]))
        at_start = {symbol: code.names.fresh(f"{symbol.name}_at_start") for symbol in undone}

        def rewind(symbols: list[ir.Symbol]) -> None:
            code.add(f"{', '.join(map(code.name, symbols))} = {', '.join(at_start[s] for s in symbols)}")

        code.add("# Run ahead of the reductions, and then review them.")
        is_due = f"{age} >= {max(ahead.first, _FIRST_LOOK * bool(loop.proceed))}"
        is_due += f" and {counter} != {code.value(loop.start)}" if ahead.prologue else ""
        with code.under(f"while {is_due}"):
            code.add(f"{trips} = {code.lift((ahead.slot, 'most'), 'most_trips', ahead.most_trips)}")
            if loop.stop:
                short = f"{code.value(loop.stop)} - {counter} {'-' if loop.step > 0 else '+'} 1"
                code.add(f"{trips} = min({trips}, ({short}) // {loop.step})")
            if loop.proceed:
                self._foresee(trips)
            with code.under(f"if {trips} < {FEWEST_TRIPS if loop.proceed else 2} or not ({goes_on})"):
                code.add("break")
            code.add(f"{', '.join(at_start.values())} = {', '.join(map(code.name, at_start))}")
            if loop.proceed:
                code.add(f"{flags} = raised_flags(me)")
                with code.under(f"if not {last_at}"):
                    block("save")
            self._clear_own_parts(trips)
            code.add(f"{slot}, {code.name(until)} = 0, {counter} + ({trips} + 1) * {loop.step}")
            lead()
            code.add("flush(me)")
            code.add(f"{trips}, {slot} = {slot}, 0")
            rewind(rewound)
            with code.under(f"while {slot} < {trips}"):
                block("review")
                with code.under(f"if not {code.name(ahead.stands)}"):
                    code.add("break")
                if scalars:
                    code.add(
                        " = ".join(", ".join(map(code.name, side)) for side in zip(*scalars, strict=True))
                    )
                code.add(f"{counter}, {slot} = {next_counter(loop, counter)}, {slot} + 1")
            code.add("wait(me)")
            if loop.proceed:
                with code.under(f"if {slot} < {trips}"):
                    code.add(
                        "# The loop ends among these trips. Go back, and run only those before its last."
                    )
                    code.add(f"{last_at}, {slot} = {age} + {slot}, 0")
                    rewind(undone)
                    block("restore")
                    code.add(f"forget_flags_but(me, {flags})")
            code.add(f"{age} += {slot}")
        code.add(f"{age} += 1")

    def _foresee(self, trips: str) -> None:
        code, names = self._code, self._code.names
        age, looked_at, last_at = map(code.name, (self._age, self._looked_at, self._last_at))
        with code.under(f"if {last_at}"):
            code.add(f"{trips} = min({trips}, {last_at} - {age})")
        with code.under("else"):
            reach, lasts, now = names.fresh("reach"), names.fresh("lasts"), names.fresh("now")
            code.add(f"{reach} = {age} >> 1")
            for sides, gap in self._gaps.items():
                is_float = sides[0].dtype == ir.FLOAT
                levels = (f"magnitude(me, {code.name(s)})" if is_float else code.name(s) for s in sides)
                code.add(f"{now} = {' - '.join(levels)}")
                code.add(f"{lasts} = trips_until_closed({now}, {code.name(gap)}, {age} - {looked_at})")
                code.add(f"{code.name(gap)} = {now}")
                with code.under(f"if {lasts} >= 0"):
                    code.add(f"{trips} = min({trips}, {lasts})")
                    if is_float and self._ahead.is_foreseeable:
                        code.add(f"{reach} = {_GROWTH} * {age}")
            code.add(f"{trips}, {looked_at} = min({trips}, {reach}) if {looked_at} else 0, {age}")

    def _clear_own_parts(self, trips: str) -> None:
        code, slot = self._code, self._code.name(self._ahead.slot)
        for kept, reduction in self._first_halves.items():
            if not reduction.kept:
                own = ir.Access(kept, (ir.Index.of(self._ahead.slot), ir.Index.of(self._ahead.thread)))
                code.add(f"{code.name(self._ahead.thread)} = thread")
                with code.under(f"for {slot} in range({trips})"):
                    code.add(f"{code.element(own)} = {Accumulator(reduction.op, kept.dtype).neutral()}")

    def parts_of(self, reduction: ir.Reduce, part: ir.Var) -> tuple[Accumulator, str, str]:
        """For a reduction in the review: how to combine its parts, and source for one and for their count."""
        code, (kept,) = self._code, walk.loads(reduction.value)
        first_half = self._first_halves[kept.buffer]
        accumulator = Accumulator(reduction.op, reduction.result.dtype, first_half.value)
        total = accumulator.finish(accumulator.resumed(code.element(kept.substitute((ir.Index.of(part),)))))
        count = code.lift(kept, "parts", *reduction.shape) if first_half.kept else f"team[{Team.THREADS}]"
        return accumulator, f"{type_name(reduction.result.dtype)}({total})", count


def _is_tally(statement: ir.Statement) -> TypeGuard[ir.Let]:
    return isinstance(statement, ir.Let) and statement.variable in walk.reads(statement)
