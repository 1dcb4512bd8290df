"""Lower `for i in vectors(low, high)`: a loop whose iterations are independent, apart from a reduction.

The body is lowered once for each width, and each copy goes on from where the last one stopped:

    while i + 4 <= high: BODY on 4 lanes; i += 4
    while i + 1 <= high: BODY on 1 lane; i += 1         or, with AVX-512, once on 4 lanes under a mask

A variable from outside that the body sets is a reduction's accumulator. Each lane keeps a part of it, and the
lanes are folded in a fixed order, so a sum is the same on every run.
"""

import ast
from dataclasses import replace

from stencil_nb.compile.backends.numba.llvm.emitter import Stream
from stencil_nb.compile.backends.numba.llvm.expressions import ExpressionLowering, unknown
from stencil_nb.compile.backends.numba.llvm.memory import Lanes, Ramp
from stencil_nb.compile.backends.numba.llvm.values import Slot, Value, constant
from stencil_nb.system.pacing import give_way

_NEUTRAL = {"add": 0, "multiply": 1}
"""The other reductions may meet their first value in every lane."""
_SHORT_BODY = 12
"""In instructions. A shorter step of a reduction would wait for the last, so several vectors go at once."""
_MOST_SCALARS = 8
"""At the end of a row. With more lanes than this, a narrower vector comes between."""


class VectorLoop:
    def __init__(self, lowering: ExpressionLowering, loop: ast.For, low: Value, high: Value) -> None:
        assert isinstance(loop.target, ast.Name)
        self._lowering, self._code, self._outer = lowering, lowering.code, lowering.scope
        self._counter_name, self._body, self._low, self._high = loop.target.id, loop.body, low, high
        self._counter = Slot(self._code, low.dtype, 1)
        self._accumulator: tuple[str, ast.expr] | None = None
        match loop.body[-1]:
            case ast.Assign([ast.Name(name)], step):
                self._accumulator = name, step

    def lower(self) -> None:
        code, main = self._code, self._code.main
        with main.when((self._low < self._high).name):
            total = self._outer[self._accumulator[0]].load() if self._accumulator else None
            scalars, scalar_total = code.new_stream(), total and Slot(code, total.dtype, 1)
            # The copy for one lane comes first, since what it does decides the widths of the others.
            code.body = scalars
            survey = self._repeat(1, scalar_total)
            widths = self._widths(survey)
            code.body = code.new_stream()
            self._counter.store(self._low)
            if total and scalar_total:
                self._reduce(widths, total, scalar_total)
            else:
                for width in widths:
                    self._repeat(width, None)
            if widths and not total and survey.are_all_plain and code.processor.has_masks:
                self._finish_under_a_mask(widths[-1])
            else:
                code.body.lines += scalars.lines
                code.body.loaded.clear()
            result = scalar_total and scalar_total.load()
            self._join(code.body)
            if result and self._accumulator:
                self._outer[self._accumulator[0]].store(Value(code, result.name, result.dtype))

    def _join(self, body: Stream) -> None:
        main = self._code.body = self._code.main
        main.lines += body.lines
        main.go_on_at(main.label())

    def _widths(self, survey: Lanes) -> list[int]:
        """The numbers of lanes above 1, the widest first."""
        processor, made = self._code.processor, survey.made
        width = processor.vector_bytes // max(made, default=1)
        if self._accumulator:
            return [4 * width, width] if len(made) <= _SHORT_BODY else [width]
        # Taking a vector apart or putting one together has to be repaid by the arithmetic on it.
        if survey.needs_order or len(made) < 2 * survey.lane_by_lane:
            return []
        is_masked = processor.has_masks and survey.are_all_plain
        return [width, width // 4] if width > _MOST_SCALARS and not is_masked else [width]

    def _reduce(self, widths: list[int], total: Value, scalar_total: Slot) -> None:
        assert self._accumulator
        combine, name = self._lowering.combiner(self._accumulator[1])
        scalar_total.store(total)
        with self._code.body.when((self._high - self._low).compare(">=", widths[-1]).name):
            parts = total.like(_NEUTRAL[name]).with_lane(widths[0], 0, total) if name in _NEUTRAL else total
            for width, following in zip(widths, [*widths[1:], 1], strict=True):
                slot = Slot.holding(parts, width)
                self._repeat(width, slot)
                parts = slot.load()
                while parts.lanes > following:
                    half = parts.lanes // 2
                    parts = combine(parts.shuffled(range(half)), parts.shuffled(range(half, 2 * half)))
            scalar_total.store(parts)

    def _repeat(self, width: int, total: Slot | None) -> Lanes:
        stream, counter = self._code.body, self._counter
        again, done, last = stream.label(), stream.label(), self._high - width
        stream.branch(counter.load().compare("<=", last).name, again, done)
        stream.begin(again)
        with stream.scope():
            lanes = Lanes(counter.load(), width)
            self._once(lanes, total)
            counter.store(lanes.first.stepped(width))
            stream.branch(counter.load().compare("<=", last).name, again, done)
        stream.begin(done)
        return lanes

    def _finish_under_a_mask(self, width: int) -> None:
        lanes = Lanes(self._counter.load(), width)
        with self._code.body.when((lanes.first < self._high).name):
            self._once(replace(lanes, active=lanes.numbers < self._high - lanes.first), None)

    def _once(self, lanes: Lanes, total: Slot | None) -> None:
        lowering, code = self._lowering, self._code
        counter = Ramp(lanes, constant(code, 1), constant(code, 0))
        lowering.scope, lowering.lanes = self._outer | {self._counter_name: counter}, lanes
        if total and self._accumulator:
            lowering.scope[self._accumulator[0]] = total.load()
        code.made = lanes.made
        self._statements(self._body, lanes)
        code.made = []
        if total and self._accumulator:
            total.store(lowering.scope[self._accumulator[0]])
        lowering.scope, lowering.lanes = self._outer, None

    def _statements(self, body: list[ast.stmt], lanes: Lanes) -> None:
        lowering = self._lowering
        for statement in body:
            give_way()
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    lowering.scope[name] = lowering.expression(value)
                case ast.Assign([ast.Subscript(container, key)], value):
                    number = lowering.number(value)
                    grid, indices = lowering.element(container, key)
                    grid.store(indices, number, lanes)
                case ast.If(test, inner, []):  # Every lane computes the value, and some store it.
                    lanes.condition = lowering.condition(test)
                    self._statements(inner, lanes)
                case _:
                    raise unknown(statement)
