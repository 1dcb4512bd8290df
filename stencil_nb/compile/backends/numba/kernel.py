"""Source for a fused kernel, or a part of a long one: a nest of loops for each stage.

A call does one stage over the planes and columns that it is given. No size of the grid appears in the text.
Extents, origins, strides and far offsets are read from tables, so another grid of the same structure, and
every tiling, has the same source, and therefore the same machine code.
"""

import contextlib
import statistics
from collections.abc import Collection, Iterator
from functools import cached_property

from stencil_nb.compile.backends.numba.code import Code, type_name
from stencil_nb.compile.backends.numba.folding import Fold
from stencil_nb.compile.backends.numba.support.layout import Part
from stencil_nb.compile.backends.writing import as_tuple
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.printing import signed_sum
from stencil_nb.compile.schedule.fuse import Kernel
from stencil_nb.compile.schedule.lines import MAX_DISTANCE
from stencil_nb.compile.schedule.stages import ACROSS, MARCH, SUM_BLOCK, Stage, grid_axes, plane_of

STAGES_PER_FUNCTION = 16
"""Numba's compile time grows faster than the length of a function."""
_LARGEST_LITERAL_STEP = 4
Terms = list[tuple[str, int]]


def known_strides(buffer: ir.Buffer) -> list[int | None]:
    return [stride if abs(stride) <= 1 else None for stride in buffer.strides]


def windows(kernel: Kernel, stage: Stage) -> list[ir.Access]:
    """One access for each plane of a folded temporary that a stage touches."""
    return list({plane_of(a): a for a in stage.accesses if a.buffer in kernel.folded}.values())


def _stores_rows(stage: Stage) -> bool:
    """Whether the last loop stores to one element after another."""
    target, last = stage.target, len(stage.statement.shape) - 1
    if target and any(isinstance(atom, ir.Wrap) for atom in target.atoms()):
        return False
    if not isinstance(stage.statement, ir.Assign) or not target or target.is_indirect or stage.is_final_only:
        return False
    return (
        sum(i.slope(last) * stride for i, stride in zip(target.indices, target.buffer.strides, strict=True))
        == 1
    )


class KernelSource:
    def __init__(
        self, kernel: Kernel, stages: list[Stage], name: str, visible: Collection[ir.Symbol], simd: bool
    ) -> None:
        self.kernel, self.stages, self.name, self.simd = kernel, stages, name, simd
        self.sizes: list[int] = []
        self.partials: dict[ir.Var, ir.Buffer] = {}
        """For each reduction, a result for each of its planes or blocks."""
        for stage in stages:
            if isinstance(stage.statement, ir.Reduce) and isinstance(
                result := stage.statement.result, ir.Var
            ):
                planes = stage.tracks[MARCH].count
                count = -(-planes // SUM_BLOCK) if stage.is_blocked else planes
                self.partials[result] = ir.Buffer("partials", result.dtype, (count,), (1,))
        used = walk.symbols(*(e for stage in stages for e in (*stage.accesses, stage.statement.value)))
        self.arguments: list[ir.Symbol] = [*used, *self.partials.values()]
        self.shown = [buffer for buffer in kernel.folded if buffer in visible and buffer in used]
        """The folded temporaries that the final trip also stores whole."""
        self.code = code = Code("task sizes part stage start stop left right front i j k")
        for symbol in self.arguments:
            code.name(symbol)
        code.add("stage = task[0]")
        code.add('start, stop, left, right, front = read(part, 0, "qqqqq")')
        for number, stage in enumerate(stages):
            with code.under(f"{'elif' if number else 'if'} stage == {number}"):
                _StageSource(self, stage)
        formals = ["task: Table", "sizes: Table", "part: Table", *map(self._formal, self.arguments)]
        self.source = "\n".join(
            [f"def {name}(", *(f"    {formal}," for formal in formals), "):", *code.lines, ""]
        )

    def memory(self, buffer: ir.Buffer) -> str:
        return self.code.names.of((buffer, "memory"), f"{buffer.name}_memory")

    def _formal(self, symbol: ir.Symbol) -> str:
        if isinstance(symbol, ir.Var):
            return f"{self.code.name(symbol)}: {type_name(symbol.dtype)}"
        strides = "".join(f", {stride}" for stride in known_strides(symbol))
        return f"{self.memory(symbol)}: Memory({type_name(symbol.dtype)}{strides})"


class _StageSource:
    def __init__(self, owner: KernelSource, stage: Stage) -> None:
        self._owner, self._code, self._stage = owner, owner.code, stage
        code, statement = owner.code, stage.statement
        rank = len(statement.shape)
        self._axes = ["ijk"[n] if rank <= 3 else code.names.of(("axis", n), f"i{n}") for n in range(rank)]
        self._lifted: dict[object, tuple[str, int]] = {}
        self._wraps: dict[ir.Wrap, Terms] = {}
        self._slots: dict[tuple[ir.Buffer, ir.Index | None], str] = {}
        for buffer, index in map(plane_of, windows(owner.kernel, stage)):
            number = sum(other is buffer for other, _ in self._slots)
            self._slots[buffer, index] = code.names.of((buffer, number), f"{buffer.name}_slot{number}")
        self._origins: dict[ir.Buffer, list[int]] = {}
        self._task_cells = 1

        code.quote(statement.spans)
        if stage.is_final_only:
            code.add("# Only on the final trip: nothing else reads it.")
        for buffer in dict.fromkeys(access.buffer for access in stage.accesses):
            if buffer in owner.kernel.folded:
                self._view_ring(buffer)
            else:
                self._view(buffer, [access for access in stage.accesses if access.buffer is buffer])
        if self._slots:
            code.add(
                f'{as_tuple(self._slots.values())} = read(part, {Part.SLOTS}, "{"q" * len(self._slots)}")'
            )
        mark = len(code.lines)
        if isinstance(statement, ir.Assign):
            self._assign(statement)
        else:
            self._reduce(statement)
        if self._lifted:
            names, values = zip(*self._lifted.values(), strict=True)
            line = f'{as_tuple(names)} = read(sizes, {len(owner.sizes)}, "{"q" * len(names)}")'
            code.lines.insert(mark, "    " * code.depth + line)
            owner.sizes += values

    def _lift(self, key: object, hint: str, value: int) -> str:
        if key not in self._lifted:
            number = sum(name.startswith(hint) for name, _ in self._lifted.values())
            self._lifted[key] = self._code.names.of((hint, number), hint), value
        return self._lifted[key][0]

    def _view_ring(self, buffer: ir.Buffer) -> None:
        """Each job has a ring of its own, so the task says where that is."""
        self._origins[buffer] = [0] * len(buffer.shape)
        self._code.add(
            f"{self._code.name(buffer)} = view({self._owner.memory(buffer)}, task, {self._task_cells})"
        )
        self._task_cells += 1 + known_strides(buffer).count(None)

    def _view(self, buffer: ir.Buffer, accesses: list[ir.Access]) -> None:
        """Put the grid's origin at the centre of the stencil, so that its offsets are small and fixed."""
        origin = [0] * len(buffer.shape)
        for axis in range(len(origin)):
            moving = [a.indices[axis].offset for a in accesses if a.indices[axis].terms]
            if moving:
                origin[axis] = statistics.median_low(moving)
        self._origins[buffer] = origin
        sizes = self._owner.sizes
        self._code.add(f"{self._code.name(buffer)} = view({self._owner.memory(buffer)}, sizes, {len(sizes)})")
        sizes.append(sum(offset * stride for offset, stride in zip(origin, buffer.strides, strict=True)))
        sizes += [
            stride
            for stride, known in zip(buffer.strides, known_strides(buffer), strict=True)
            if known is None
        ]

    def _terms(self, index: ir.Index) -> Terms:
        terms: Terms = []
        for atom, coefficient in index.terms:
            match atom:
                case ir.Axis(number):
                    parts = [(self._axes[number], 1)]
                case ir.Wrap() if atom in self._wraps:
                    parts = self._wraps[atom]
                case ir.Wrap():
                    parts = [(self._remainder(atom)[0], 1)]
                case ir.Lookup(source, period):
                    stored = (
                        self._element(source) if source.dtype == ir.INT else f"int64({self._element(source)})"
                    )
                    parts = [
                        (f"lookup({stored}, {self._lift(('length', period, atom), 'length', period)})", 1)
                    ]
                case _:
                    parts = [(self._code.name(atom), 1)]
            if abs(coefficient) > _LARGEST_LITERAL_STEP:
                terms.append(
                    (f"{self._lift((index, atom), 'pitch', coefficient)} * ({signed_sum(parts, 0)})", 1)
                )
            else:
                terms += [(name, factor * coefficient) for name, factor in parts]
        return terms

    def _element(self, access: ir.Access | ir.Position) -> str:
        if isinstance(access, ir.Position):
            first = self._lift(access, "first", access.index.offset)
            return f"({signed_sum([*self._terms(access.index), (first, 1)], 0)})"
        buffer, texts, kernel = access.buffer, [], self._owner.kernel
        cut = grid_axes(buffer)[: 1 + bool(kernel.across)] if buffer in kernel.folded else []
        for axis, index in enumerate(access.indices):
            if axis in cut[:1]:
                moving = self._stage.tracks[MARCH].moving
                texts.append(signed_sum([*self._terms(moving), (self._slots[plane_of(access)], 1)], 0))
                continue
            terms, offset = self._terms(index), index.offset - self._origins[buffer][axis]
            if not terms or abs(offset) > MAX_DISTANCE:
                terms, offset = [*terms, (self._lift((buffer, axis, offset), "at", offset), 1)], 0
            texts.append(signed_sum([*terms, ("front", -1)] if axis in cut else terms, offset))
        return f"{self._code.name(buffer)}[{', '.join(texts) or '()'}]"

    def _range(self, axis: int) -> tuple[str, str]:
        if axis == self._stage.tracks[MARCH].axis:
            return "start", "stop"
        if axis == self._stage.tracks[ACROSS].axis:
            return "left", "right"
        return "0", self._lift(("extent", axis), f"n{self._axes[axis]}", self._stage.statement.shape[axis])

    def _for(self, axis: int, low: str, high: str) -> contextlib.AbstractContextManager[None]:
        return self._code.under(
            f"for {self._axes[axis]} in range({high if low == '0' else f'{low}, {high}'})"
        )

    @contextlib.contextmanager
    def _loops(self, axes: range) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self._for(axis, *self._range(axis)))
            yield

    @cached_property
    def _plain_wraps(self) -> list[ir.Wrap]:
        parts = [*self._stage.accesses, *walk.subexpressions(self._stage.statement.value)]
        atoms = [atom for part in parts if isinstance(part, ir.Access | ir.Position) for atom in part.atoms()]
        wraps = dict.fromkeys(atom for atom in atoms if isinstance(atom, ir.Wrap))
        return [wrap for wrap in wraps if not any(isinstance(atom, ir.Lookup) for atom in wrap.index.atoms())]

    @cached_property
    def _wraps_in_rows(self) -> list[ir.Wrap]:
        return [wrap for wrap in self._plain_wraps if ir.Axis(len(self._axes) - 1) in wrap.index.atoms()]

    @contextlib.contextmanager
    def _pieces(self, low: str, high: str) -> Iterator[tuple[str, str]]:
        """A loop over pieces of the last axis. Its body has to set where each ends."""
        code = self._code
        piece, end = code.names.of("piece", "piece"), code.names.of("end", "end")
        code.add(f"{end} = {low}")
        with code.under(f"while {end} < {high}"):
            code.add(f"{self._axes[-1]} = {piece} = {end}")
            yield piece, end

    @contextlib.contextmanager
    def _innermost(self, low: str, high: str) -> Iterator[None]:
        """The last loop, in pieces between the points where an index wraps, so that each vectorises."""
        code, axis = self._code, len(self._axes) - 1
        for wrap in self._plain_wraps:
            if wrap not in self._wraps_in_rows:
                self._wraps[wrap] = [(self._wrapped(wrap)[0], 1)]
        if not self._wraps_in_rows:
            with self._for(axis, low, high) if self._axes else contextlib.nullcontext():
                yield
            return
        with self._pieces(low, high) as (piece, end):
            counter, limits = self._axes[axis], [high]
            for wrap in self._wraps_in_rows:
                (value, period), slope = self._wrapped(wrap), wrap.index.slope(axis)
                pace = (
                    str(abs(slope))
                    if abs(slope) <= _LARGEST_LITERAL_STEP
                    else self._lift((wrap, "pace"), "pace", abs(slope))
                )
                if slope:
                    room = f"{period} - 1 - {value}" if slope > 0 else value
                    limits.append(f"{piece} + 1 + {room if pace == '1' else f'({room}) // {pace}'}")
                moved = f"({counter} - {piece})" if pace == "1" else f"{pace} * ({counter} - {piece})"
                self._wraps[wrap] = [(value, 1), (moved, 1 if slope > 0 else -1)]
            code.add(f"{end} = min({', '.join(limits)})" if limits[1:] else f"{end} = {high}")
            with self._for(axis, piece, end):
                yield

    @contextlib.contextmanager
    def _rows(self, target: ir.Access) -> Iterator[None]:
        """The last two loops. The columns before the first whole vector are a piece apart.

        The rows of a plane take their pieces together, which costs short rows nothing. In a solid, going
        down those columns alone would miss the cache.
        """
        last = len(self._axes) - 1
        low, high = self._range(last)
        outer, rows = (range(last - 1, last), range(0)) if last > 1 else (range(0), range(last))
        with self._loops(outer), self._pieces(low, high) as (piece, end):
            for axis in rows:
                self._code.add(f"{self._axes[axis]} = {self._range(axis)[0]}")
            name, indices = self._element(target).removesuffix("]").split("[", 1)
            self._code.add(f"{end} = until_aligned({name}, ({indices}), {piece}, {high})")
            with self._loops(rows), self._innermost(piece, end):
                yield

    def _remainder(self, wrap: ir.Wrap) -> tuple[str, str]:
        """Source for a wrap, and for its period."""
        shift, period = (
            self._lift((wrap, "shift"), "shift", wrap.index.offset),
            self._lift(wrap, "period", wrap.period),
        )
        return f"remainder({signed_sum([*self._terms(wrap.index), (shift, 1)], 0)}, {period})", period

    def _wrapped(self, wrap: ir.Wrap) -> tuple[str, str]:
        """The names of a wrap's present value and of its period."""
        (text, period), value = self._remainder(wrap), self._code.names.fresh("wrapped")
        self._code.add(f"{value} = {text}")
        return value, period

    def _assign(self, statement: ir.Assign) -> None:
        last = len(self._axes) - 1
        is_face = any(len(other.statement.shape) > last + 1 for other in self._owner.kernel.stages)
        is_plain = not (is_face or self._wraps_in_rows or self._stage.is_at_points)
        aligns = self._owner.simd and is_plain and _stores_rows(self._stage)
        rows = (
            self._rows(statement.target)
            if aligns
            else self._innermost(*(self._range(last) if self._axes else ("", "")))
        )
        with self._loops(range(last - aligns)), rows:
            with self._where_due():
                value = self._code.expression(statement.value, self._element)
                self._code.add(f"{self._element(statement.target)} = {value}")
            if self._axes and not self._stage.is_at_points:
                self._code.add("vector_by_vector()" if self._owner.simd else "one_by_one()")

    def _where_due(self) -> contextlib.AbstractContextManager[None]:
        tests = [
            f"{low} <= {signed_sum(self._terms(track.moving), 0)} < {high}"
            for track, (low, high) in zip(
                self._stage.tracks, (("start", "stop"), ("left", "right")), strict=True
            )
            if track.lookup
        ]
        return self._code.under(f"if {' and '.join(tests)}") if tests else contextlib.nullcontext()

    def _reduce(self, statement: ir.Reduce) -> None:
        code, fold, last = self._code, Fold(statement), len(self._axes) - 1
        result, outer = statement.result, statement.kept or 1
        if isinstance(result, ir.Var):
            self._view(self._owner.partials[result], [])
            partials = code.name(self._owner.partials[result])
        total, part, block = (
            code.names.fresh("total"),
            code.names.fresh("part"),
            code.names.of("block", "block"),
        )

        def run(into: str, low: str, high: str) -> None:
            with self._innermost(low, high):
                code.add(f"{into} = {fold.combine(into, code.expression(statement.value, self._element))}")

        @contextlib.contextmanager
        def each_block() -> Iterator[None]:
            low, high = self._range(last)
            with code.under(f"for {block} in range({low}, {high}, {SUM_BLOCK})"):
                code.add(f"{part} = {fold.neutral()}")
                run(part, block, f"min({block} + {SUM_BLOCK}, {high})")
                yield

        if self._stage.is_blocked:
            with each_block():
                code.add(f"{partials}[{block} // {SUM_BLOCK}] = {part}")
            return
        with self._loops(range(outer)):
            code.add(f"{total} = {fold.start()}")
            with self._loops(range(outer, last)):
                if fold.is_compensated:
                    with each_block():
                        code.add(f"{total} = {fold.gather(total, part)}")
                else:
                    run(total, *self._range(last))
            target = f"{partials}[{self._axes[0]}]" if isinstance(result, ir.Var) else self._element(result)
            code.add(f"{target} = {fold.finish(total)}")
