"""Source for the elements that one stage touches, and the table of sizes that keeps numbers out of it."""

import contextlib
import statistics
import struct
from collections.abc import Iterator
from typing import assert_never

from stencil_nb.compile.backends.numba.codegen.expressions import Code, code_of
from stencil_nb.compile.backends.numba.support.table_layout import Part
from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.printing import signed_sum
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.stages import STREAMING, CpuStage, grid_axes, plane_of
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

LARGEST_LITERAL_STEP = 4
Terms = list[tuple[str, int]]


def known_strides(buffer: ir.Buffer) -> list[int | None]:
    return [stride if abs(stride) <= 1 else None for stride in buffer.strides]


def unknown_strides(buffer: ir.Buffer, strides: ir.Shape) -> list[int]:
    """Those of a memory's `strides` that a kernel reads from a table, when it views `buffer` there."""
    return [stride for stride, known in zip(strides, known_strides(buffer), strict=True) if known is None]


def folded_planes(kernel: CpuKernel, stage: CpuStage) -> list[ir.Access]:
    """One access for each plane of a folded temporary that a stage touches. Each gets a slot in the ring."""
    return list({plane_of(a): a for a in stage.accesses if a.buffer in kernel.folded}.values())


def memory_name(code: Code, buffer: ir.Buffer) -> str:
    return code.names.of((buffer, "memory"), f"{buffer.name}_memory")


def _as_cell(number: ir.Const) -> int:
    """The integer whose bytes start with the number's."""
    return int(struct.unpack("q", struct.pack(code_of(number), number.value).ljust(8, b"\0"))[0])


class Elements:
    """What it lifts out of the text is appended to `sizes`."""

    def __init__(self, code: Code, kernel: CpuKernel, stage: CpuStage, sizes: list[int]) -> None:
        self._code, self._kernel, self._stage, self._sizes = code, kernel, stage, sizes
        ndim = len(stage.statement.shape)
        self.axes = ["ijk"[n] if ndim <= 3 else code.names.of(("axis", n), f"i{n}") for n in range(ndim)]
        self.wraps: dict[ir.Wrap, Terms] = {}
        """What stands for each wrap that the loops around have worked out."""
        self._lifted: dict[object, tuple[str, int]] = {}
        self._slots: dict[tuple[ir.Buffer, ir.Index | None], str] = {}
        for buffer, index in map(plane_of, folded_planes(kernel, stage)):
            number = sum(other is buffer for other, _ in self._slots)
            self._slots[buffer, index] = code.names.of((buffer, number), f"{buffer.name}_slot{number}")
        self._origins: dict[ir.Buffer, list[int]] = {}
        self._task_cells = 0

    @contextlib.contextmanager
    def in_view(self) -> Iterator[None]:
        """Put the stage's arrays, and all that is lifted meanwhile, ahead of the lines that are added."""
        code, accesses = self._code, self._stage.accesses
        for buffer in dict.fromkeys(access.buffer for access in accesses):
            if buffer in self._kernel.folded:
                self._view_ring(buffer)
            else:
                self.view(buffer, [access for access in accesses if access.buffer is buffer])
        if self._slots:
            slots = self._slots.values()
            code.add(f'{as_tuple(slots)} = read(part, {Part.SLOTS}, "{"q" * len(slots)}")')
        mark = len(code.lines)
        yield
        entries = [(name, "q", value) for name, value in self._lifted.values()]
        entries += [(name, code_of(number), _as_cell(number)) for number, name in code.numbers.items()]
        if entries:
            names, codes, values = zip(*entries, strict=True)
            line = f'{as_tuple(names)} = read(sizes, {len(self._sizes)}, "{"".join(codes)}")'
            code.lines.insert(mark, "    " * code.depth + line)
            self._sizes += values

    def lift(self, key: object, hint: str, value: int) -> str:
        if key not in self._lifted:
            self._lifted[key] = self._code.names.fresh(hint), value
        return self._lifted[key][0]

    def _view_ring(self, buffer: ir.Buffer) -> None:
        """Each job has a ring of its own, so the task says where that is."""
        self._origins[buffer] = [0] * len(buffer.shape)
        self._add_view(buffer, "task", self._task_cells)
        self._task_cells += 1 + known_strides(buffer).count(None)

    def view(self, buffer: ir.Buffer, accesses: list[ir.Access]) -> None:
        """Put the grid's origin at the centre of the stencil, so that its offsets are small and fixed."""
        origin = [0] * len(buffer.shape)
        for axis in range(len(origin)):
            moving = [a.indices[axis].offset for a in accesses if a.indices[axis].terms]
            if moving:
                origin[axis] = statistics.median_low(moving)
        self._origins[buffer] = origin
        self._add_view(buffer, "sizes", len(self._sizes))
        offset = sum(index * stride for index, stride in zip(origin, buffer.strides, strict=True))
        self._sizes += [offset, *unknown_strides(buffer, buffer.strides)]

    def _add_view(self, buffer: ir.Buffer, table: str, first_cell: int) -> None:
        code = self._code
        code.add(f"{code.name(buffer)} = view({memory_name(code, buffer)}, {table}, {first_cell})")

    def terms(self, index: ir.Index) -> Terms:
        terms: Terms = []
        for atom, coefficient in index.terms:
            parts = self._atom(atom)
            if abs(coefficient) > LARGEST_LITERAL_STEP:
                pitch = self.lift((index, atom), "pitch", coefficient)
                terms.append((f"{pitch} * ({signed_sum(parts, 0)})", 1))
            else:
                terms += [(name, factor * coefficient) for name, factor in parts]
        return terms

    def _atom(self, atom: ir.Atom) -> Terms:
        match atom:
            case ir.Axis(number):
                return [(self.axes[number], 1)]
            case ir.Var():
                return [(self._code.name(atom), 1)]
            case ir.Wrap():
                return self.wraps.get(atom) or [(self.remainder(atom)[0], 1)]
            case ir.Lookup(source, period):
                stored = self.element(source) if source.dtype == ir.INT else f"int64({self.element(source)})"
                return [(f"lookup({stored}, {self.lift(('length', period, atom), 'length', period)})", 1)]
            case _:
                assert_never(atom)

    def element(self, access: ir.Access | ir.Position) -> str:
        if isinstance(access, ir.Position):
            first = self.lift(access, "first", access.index.offset)
            return f"({signed_sum([*self.terms(access.index), (first, 1)], 0)})"
        return f"{self._code.name(access.buffer)}[{', '.join(self.indices(access)) or '()'}]"

    def indices(self, access: ir.Access) -> list[str]:
        buffer, texts, kernel = access.buffer, [], self._kernel
        cut = grid_axes(buffer)[: 1 + bool(kernel.tiled)] if buffer in kernel.folded else []
        for axis, index in enumerate(access.indices):
            if axis in cut[:1]:
                moving = self._stage.maps[STREAMING].moving
                texts.append(signed_sum([*self.terms(moving), (self._slots[plane_of(access)], 1)], 0))
                continue
            terms, offset = self.terms(index), index.offset - self._origins[buffer][axis]
            if not terms or not self._is_literal(buffer, axis, offset):
                terms, offset = [*terms, (self.lift((buffer, axis, offset), "at", offset), 1)], 0
            texts.append(signed_sum([*terms, ("wavefront", -1)] if axis in cut else terms, offset))
        return texts

    def _is_literal(self, buffer: ir.Buffer, axis: int, offset: int) -> bool:
        """Whether an offset is part of the stencil's shape: it is small, or the arm has no gap up to it."""
        if abs(offset) <= MAX_DISTANCE:
            return True
        origin, sign = self._origins[buffer][axis], 1 if offset > 0 else -1
        arm = {(access.indices[axis].offset - origin) * sign for access in self._stage.by_buffer[buffer]}
        return arm.issuperset(range(MAX_DISTANCE, abs(offset)))

    def remainder(self, wrap: ir.Wrap) -> tuple[str, str]:
        """Source for a wrap, and for its period."""
        shift = self.lift((wrap, "shift"), "shift", wrap.index.offset % wrap.period)
        period = self.lift(wrap, "period", wrap.period)
        index = signed_sum([*self.terms(wrap.index), (shift, 1)], 0)
        match wrap.index.terms:
            case ((ir.Axis(axis), 1),) if self._stage.statement.shape[axis] <= wrap.period:
                # It comes round once at most, and a division for each row would cost as much as a short row.
                return f"where({index} < {period}, {index}, {index} - {period})", period
        return f"remainder({index}, {period})", period
