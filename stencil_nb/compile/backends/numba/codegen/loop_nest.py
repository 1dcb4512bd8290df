"""Source for one stage of a kernel: a nest of loops over the planes and columns that it is given."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from stencil_nb.compile.backends.numba.codegen.addressing import LARGEST_LITERAL_STEP, Elements
from stencil_nb.compile.backends.numba.codegen.cache_hints import is_streamed, leading_rows
from stencil_nb.compile.backends.numba.codegen.expressions import Code
from stencil_nb.compile.backends.numba.codegen.reductions import Accumulator
from stencil_nb.compile.backends.numba.llvm.processor import host
from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import unmarked
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.row_fusion import RowLoop
from stencil_nb.compile.schedule.cpu.stages import STREAMING, SUM_BLOCK
from stencil_nb.compile.schedule_settings import ScheduleSettings

_BOUNDS = ("start", "stop"), ("left", "right")
"""A kernel's names for the indices that one call covers, along the streaming and the tiled dimension."""
_ZERO = "0"
_SHORT_ROW = 512
"""In bytes. Longer rows gain nothing from going two at a time."""


class Nest:
    def __init__(
        self,
        code: Code,
        kernel: CpuKernel,
        loop: RowLoop,
        sizes: list[int],
        partials: Mapping[ir.Var, ir.Buffer],
        settings: ScheduleSettings,
    ) -> None:
        self._code, self._kernel, self._loop, self._stage = code, kernel, loop, loop.as_stage()
        self._partials, self._settings = partials, settings
        self._elements = Elements(code, kernel, self._stage, sizes)
        self._axes = self._elements.axes
        self._streamed: ir.Access | None = None

    def write(self, is_single_pass: bool) -> None:
        statement = self._stage.statement
        self._code.quote(span for each in self._loop.statements for span in each.spans)
        if self._stage.is_final_only:
            self._code.add("# Only on the final iteration: nothing else reads it.")
        with self._elements.in_view():
            if isinstance(statement, ir.Reduce):
                self._reduce(statement)
            elif is_single_pass and host().streams_stores and is_streamed(self._stage, self._kernel):
                self._streamed, name = statement.target, self._code.name(statement.target.buffer)
                self._code.add(f"{name} = streamed({name})")
                self._assign(statement)
                self._code.add("finish_streaming(part)")
            else:
                self._assign(statement)

    def _assign(self, statement: ir.Assign) -> None:
        last = len(self._axes) - 1
        if chains := self._stage.maps[STREAMING].chains:
            return self._along_chains(statement, *chains)
        if self._settings.simd and (pair := self._loop.jammed(self._kernel.folded)):
            return self._two_rows_at_once(pair)
        bounds = self._range(last) if self._axes else ("", "")
        with self._where_ready(-1), self._loops(range(last)), self._innermost(*bounds):
            self._fetch_ahead()
            if self._loop.statements[1:]:
                self._store_together(self._loop.statements)
            else:
                self._code.store(statement, self._elements.element, self._settings.has_other_writers)

    def _two_rows_at_once(self, pair: tuple[ir.Assign, ir.Assign]) -> None:
        code, row, (low, high), columns = self._code, self._axes[0], self._range(0), self._range(1)
        code.add(f"{row} = {low}")
        most = _SHORT_ROW // pair[0].target.dtype.itemsize
        with code.under(f"while {row} + 1 < {high} and {columns[1]} - {columns[0]} <= {most}"):
            with self._for(1, *columns):
                self._store_together(pair)
            code.add(f"{row} += 2")
        with code.under(f"while {row} < {high}"):
            with self._for(1, *columns):
                code.store(pair[0], self._elements.element, self._settings.has_other_writers)
            code.add(f"{row} += 1")

    def _store_together(self, statements: Sequence[ir.Assign | ir.Reduce]) -> str:
        """Compute all the values, and then store them. Returns the name of the last."""
        code, element = self._code, self._elements.element
        values = code.expressions([statement.value for statement in statements], element)
        for number, (statement, value) in enumerate(zip(statements, values, strict=True)):
            if not unmarked(value).isidentifier():
                hint = f"new_{statement.target.buffer.name}" if isinstance(statement, ir.Assign) else "term"
                values[number] = code.names.fresh(hint)
                code.add(f"{values[number]} = {value}")
        for statement, value in zip(statements, values, strict=True):
            if isinstance(statement, ir.Assign):
                code.add(f"{element(statement.target)} = {value}")
        return values[-1]

    def _fetch_ahead(self) -> None:
        if self._takes_vectors:
            for access in leading_rows(self._stage, self._kernel, self._loop.members[0]):
                name, indices = self._code.name(access.buffer), self._elements.indices(access)
                if access != self._streamed:
                    self._code.add(f"fetch_ahead({name}, {as_tuple(indices)})")

    def _along_chains(self, statement: ir.Assign, heads: ir.Buffer, links: ir.Buffer) -> None:
        """Go through the points of each plane. A point's number counts through the leading axes."""
        code, leading = self._code, self._stage.maps[STREAMING].last_axis + 1
        plane, point = code.names.fresh("plane"), code.names.fresh("point")
        with self._where_ready(-1), code.under(f"for {plane} in range(start, stop)"):
            code.add(f"{point} = {code.name(heads)}[{plane}]")
            with code.under(f"while {point} >= 0"), contextlib.ExitStack() as stack:
                rest = point
                for axis in range(leading - 1, 0, -1):
                    length = self._range(axis)[1]
                    code.add(f"{self._axes[axis]} = remainder({rest}, {length})")
                    rest = f"{rest} // {length}"
                code.add(f"{self._axes[0]} = {rest}")
                code.add(f"{point} = {code.name(links)}[{point}]")
                for axis in range(len(self._axes)):
                    inner = self._where_ready(axis) if axis < leading else self._for(axis, *self._range(axis))
                    stack.enter_context(inner)
                code.store(statement, self._elements.element, self._settings.has_other_writers)

    def _where_ready(self, axis: int) -> contextlib.AbstractContextManager[None]:
        """Test the places that are known once the loop along this axis has been entered.

        Only the planes are gone through in chains, although the columns may share their table.
        """
        tests = [
            f"{low} <= {self._elements.element(ir.Position(affine.place))} < {high}"
            for direction, (affine, (low, high)) in enumerate(zip(self._stage.maps, _BOUNDS, strict=True))
            if affine.place and affine.last_axis == axis and not (affine.chains and direction == STREAMING)
        ]
        return self._code.under(f"if {' and '.join(tests)}") if tests else contextlib.nullcontext()

    def _reduce(self, statement: ir.Reduce) -> None:
        code, last = self._code, len(self._axes) - 1
        dtype = statement.value.dtype if statement.by_planes else statement.result.dtype
        accumulator = Accumulator(statement.op, dtype, statement.value)
        result, outer, element = statement.result, statement.kept or 1, self._elements.element
        if isinstance(result, ir.Var):
            self._elements.view(self._partials[result], [])
            partials = code.name(self._partials[result])
        total, part = code.names.fresh("total"), code.names.fresh("part")
        block = code.names.of("block", "block")

        def run(into: str, low: str, high: str) -> None:
            with self._innermost(low, high):
                self._fetch_ahead()
                shared = self._loop.statements
                value = (
                    self._store_together(shared) if shared[1:] else code.expression(statement.value, element)
                )
                code.add(f"{into} = {accumulator.combine(into, value)}")

        @contextlib.contextmanager
        def each_block() -> Iterator[None]:
            low, high = self._range(last)
            with code.under(f"for {block} in range({low}, {high}, {SUM_BLOCK})"):
                code.add(f"{part} = {accumulator.neutral()}")
                run(part, block, f"min({block} + {SUM_BLOCK}, {high})")
                yield

        if statement.by_planes and not statement.kept and isinstance(result, ir.Access):
            code.add(f"{total} = {element(result)}")
            run(total, *self._range(last))
            return code.add(f"{element(result)} = {total}")
        if self._stage.is_1d_reduction:
            with each_block():
                code.add(f"{partials}[{block} // {SUM_BLOCK}] = {part}")
            return
        with self._loops(range(outer)):
            target = f"{partials}[{self._axes[0]}]" if isinstance(result, ir.Var) else element(result)
            resumed = f"{accumulator.resumed(target)} if left else " * statement.by_planes
            code.add(f"{total} = {resumed}{accumulator.start()}")
            with self._loops(range(outer, last)):
                if accumulator.is_compensated:
                    with each_block():
                        code.add(f"{total} = {accumulator.gather(total, part)}")
                else:
                    run(total, *self._range(last))
            code.add(f"{target} = {(accumulator.kept if statement.by_planes else accumulator.finish)(total)}")

    def _range(self, axis: int) -> tuple[str, str]:
        for affine, bounds in zip(self._stage.maps, _BOUNDS, strict=True):
            if axis == affine.axis:
                return bounds
        length = self._stage.statement.shape[axis]
        return _ZERO, self._elements.lift(("extent", axis), f"n{self._axes[axis]}", length)

    @contextlib.contextmanager
    def _for(self, axis: int, low: str, high: str) -> Iterator[None]:
        bounds = high if low == _ZERO else f"{low}, {high}"
        is_vectorised = axis == len(self._axes) - 1 and self._takes_vectors
        head = f"for {self._axes[axis]} in {'vectors' if is_vectorised else 'range'}({bounds})"
        with self._code.under(head), self._where_ready(axis):
            yield

    @property
    def _takes_vectors(self) -> bool:
        """A sum's order follows from its vectors, so no setting changes those."""
        is_reduction = isinstance(self._stage.statement, ir.Reduce)
        return is_reduction or (self._settings.simd and not self._stage.is_at_points)

    @contextlib.contextmanager
    def _loops(self, axes: range) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self._for(axis, *self._range(axis)))
            yield

    @cached_property
    def _plain_wraps(self) -> list[ir.Wrap]:
        parts = [*self._stage.accesses, *walk.subexpressions(*(each.value for each in self._loop.statements))]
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
                self._elements.wraps[wrap] = [(self._wrapped(wrap)[0], 1)]
        if not self._wraps_in_rows:
            with self._for(axis, low, high) if self._axes else contextlib.nullcontext():
                yield
            return
        with self._pieces(low, high) as (piece, end):
            counter, limits = self._axes[axis], [high]
            for wrap in self._wraps_in_rows:
                (value, period), slope = self._wrapped(wrap), wrap.index.slope(axis)
                room, moved = f"{period} - 1 - {value}" if slope > 0 else value, f"({counter} - {piece})"
                if (size := abs(slope)) != 1:
                    is_small = size <= LARGEST_LITERAL_STEP
                    factor = size if is_small else self._elements.lift((wrap, "slope"), "slope", size)
                    room, moved = f"({room}) // {factor}", f"{factor} * {moved}"
                if slope:
                    limits.append(f"{piece} + 1 + {room}")
                self._elements.wraps[wrap] = [(value, 1), (moved, 1 if slope > 0 else -1)]
            code.add(f"{end} = min({', '.join(limits)})" if limits[1:] else f"{end} = {high}")
            with self._for(axis, piece, end):
                yield

    def _wrapped(self, wrap: ir.Wrap) -> tuple[str, str]:
        """The names of a wrap's present value and of its period."""
        (text, period), value = self._elements.remainder(wrap), self._code.names.fresh("wrapped")
        self._code.add(f"{value} = {text}")
        return value, period
