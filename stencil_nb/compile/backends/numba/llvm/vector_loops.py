"""Lower `for i in vectors(low, high)`: a loop whose iterations are independent, apart from a reduction.

The body is lowered once for each width. Where it stores whole vectors, those overlap at the ends of a row, so
that the others lie on cache lines and none is partly empty:

    lines       |       |       |       |
    vectors         aaaaaaaa       dddddddd         An update in place has to read the old values, so it
                        bbbbbbbbcccccccc            stores each vector only when the next is computed.

Otherwise, and in a row that is shorter than a vector, each copy goes on from where the last one stopped:

    while i + 4 <= high: BODY on 4 lanes; i += 4
    while i + 1 <= high: BODY on 1 lane; i += 1         or, with AVX-512, once on 4 lanes under a mask

A variable from outside that the body sets is a reduction's accumulator. Each lane keeps a part of it, and the
lanes are folded in a fixed order, so a sum is the same on every run. In a body that also stores, the
reduction has to be one that may take an element twice.
"""

import ast
from dataclasses import replace

from stencil_nb.compile.backends.numba.llvm.emitter import Stream
from stencil_nb.compile.backends.numba.llvm.expressions import ExpressionLowering, unknown
from stencil_nb.compile.backends.numba.llvm.memory import Lanes, Ramp, moved, store_at
from stencil_nb.compile.backends.numba.llvm.neighbours import neighbours_in
from stencil_nb.compile.backends.numba.llvm.primitives import address_of
from stencil_nb.compile.backends.numba.llvm.values import POINTER, Slot, Value, constant
from stencil_nb.system.pacing import give_way

_NEUTRAL = {"add": 0, "multiply": 1}
"""The other reductions may meet their first value in every lane."""
_SHORT_BODY = 12
"""In instructions. A shorter step of a reduction would wait for the last, so several vectors go at once."""
_MOST_SCALARS = 8
"""At the end of a row. With more lanes than this, a narrower vector comes between."""
_FEWEST_ALIGNED = 15
"""The vectors in a row that repay one more, to reach a cache line."""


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
            done = code.body.label()
            if total and scalar_total:
                scalar_total.store(total)
            if widths and survey.stores and all(survey.stores):
                widths = widths[:1]
                with code.body.when((self._high - self._low).compare(">=", widths[0]).name):
                    parts = total and Slot.holding(total, widths[0])
                    self._overlapping(widths[0], survey, parts)
                    if parts and scalar_total:
                        scalar_total.store(self._folded(parts.load(), 1))
                    code.body.jump(done)
                    code.body.begin(code.body.label())
            elif total and scalar_total:
                self._reduce(widths, total, scalar_total)
            else:
                for width in widths:
                    self._repeat(width, None)
            if widths and not total and survey.are_all_plain and code.processor.has_masks:
                self._finish_under_a_mask(widths[-1])
            else:
                code.body.lines += scalars.lines
                code.body.loaded.clear()
            code.body.go_on_at(done)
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
        if self._accumulator and not survey.stores:
            return [4 * width, width] if len(made) <= _SHORT_BODY else [width]
        # Taking a vector apart or putting one together has to be repaid by the arithmetic on it.
        if not self._accumulator and (survey.needs_order or len(made) < 2 * survey.lane_by_lane):
            return []
        is_masked = processor.has_masks and survey.are_all_plain
        return [width, width // 4] if width > _MOST_SCALARS and not is_masked else [width]

    def _reduce(self, widths: list[int], total: Value, scalar_total: Slot) -> None:
        assert self._accumulator
        _, name = self._lowering.combiner(self._accumulator[1])
        with self._code.body.when((self._high - self._low).compare(">=", widths[-1]).name):
            parts = total.like(_NEUTRAL[name]).with_lane(widths[0], 0, total) if name in _NEUTRAL else total
            for width, following in zip(widths, [*widths[1:], 1], strict=True):
                slot = Slot.holding(parts, width)
                self._repeat(width, slot)
                parts = self._folded(slot.load(), following)
            scalar_total.store(parts)

    def _folded(self, parts: Value, lanes: int) -> Value:
        assert self._accumulator
        combine, _ = self._lowering.combiner(self._accumulator[1])
        while parts.lanes > lanes:
            half = parts.lanes // 2
            parts = combine(parts.shuffled(range(half)), parts.shuffled(range(half, 2 * half)))
        return parts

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

    def _overlapping(self, width: int, survey: Lanes, total: Slot | None) -> None:
        """One copy of the body serves three pieces: the first vector, the aligned ones, and the last."""
        code, stream, counter, last = self._code, self._code.body, self._counter, self._high - width
        end, resumed = Slot.holding(last, 1), Slot.holding(last, 1)
        with stream.when((self._high - self._low).compare(">=", _FEWEST_ALIGNED * width).name):
            gap = self._gap_to_line(width, survey)
            end.store(last.unless(gap > 0, self._low))
            resumed.store(last.unless(gap > 0, gap + self._low))
        held = []
        if survey.may_read_its_stores:
            nowhere = Value(code, code.reserve(f"[{width} x i64]"), POINTER)
            zeros = [constant(code, 0, store[1].dtype) for store in survey.stores if store]
            held = [(Slot.holding(nowhere, 1), Slot.holding(zero, width)) for zero in zeros]

        def store_held() -> None:
            for address, value in held:
                store_at(address.load(), value.load(), width)

        turn, between, done = stream.label(), stream.label(), stream.label()
        stream.go_on_at(turn)
        with stream.scope():
            neighbours = neighbours_in(survey.offsets)
            lanes = Lanes(counter.load(), width, neighbours=neighbours, holds_stores=bool(held))
            self._once(lanes, total)
            store_held()
            for slots, store in zip(held, lanes.stores, strict=False):
                for slot, part in zip(slots, store or (), strict=True):
                    slot.store(part)
            counter.store(following := lanes.first.stepped(width))
            stream.branch(following.compare("<=", end.load()).name, turn, between)
            stream.begin(between)
            counter.store(resumed.load())
            resumed.store(last)
            end.store(last)
            stream.branch((following < self._high).name, turn, done)
        stream.begin(done)
        store_held()

    def _gap_to_line(self, width: int, survey: Lanes) -> Value:
        """The elements before the first aligned store. Most of a stencil's loads line up with that."""
        assert survey.first_target and survey.stores[0]
        dtype = survey.stores[0][1].dtype
        start = address_of(moved(survey.first_target, dtype, self._counter.load()))
        return (-start & (width * dtype.itemsize - 1)) >> (dtype.itemsize.bit_length() - 1)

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
                case ast.Expr(value):
                    lowering.expression(value)
                case ast.If(test, inner, []):  # Every lane computes the value, and some store it.
                    lanes.condition = lowering.condition(test)
                    self._statements(inner, lanes)
                case _:
                    raise unknown(statement)
