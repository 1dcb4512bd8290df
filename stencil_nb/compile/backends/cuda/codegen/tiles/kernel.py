"""Source for the kernel of a pass: each tile moves a wavefront through its planes.

A turn is written twice. In the *plain* planes of a tile, where it touches no edge, source or probe, only the
bulk stages run, with no tests. The other turns test every cell, and also serve a pass that is short of its
depth. Both work on the same queues of registers.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator

from stencil_nb.compile.backends.cuda.codegen.expressions import Code, ascii_name, type_name
from stencil_nb.compile.backends.cuda.codegen.layout import Layout
from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.backends.cuda.codegen.tiles.places import SIDES, Places
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.printing import signed_sum
from stencil_nb.compile.schedule.gpu.tiles.grid import AXES, COLUMNS, PLANES, ROWS
from stencil_nb.compile.schedule.gpu.tiles.solver import Solution
from stencil_nb.compile.schedule.gpu.tiles.step import Stage
from stencil_nb.compile.schedule.gpu.tiles.wavefront import HERE, Node, Read
from stencil_nb.compile.schedule.gpu.tiles.work import arithmetic_of

_MOST_UNROLLED = 1500
"""The operations in the unrolled plain turns. More would overflow the instruction cache."""


def _flag(value: object) -> str:
    return str(bool(value)).lower()


class TileKernel:
    def __init__(self, phase: TiledPhase, solution: Solution, layout: Layout) -> None:
        self._phase, self.solution, self._layout = phase, solution, layout
        self._tiles, self._plan, self._wavefront = solution.tiles, solution.plan, solution.tiles.wavefront
        self.name, self.code = phase.name, Code()
        self._grid = self._wavefront.grid
        self._places = Places(self.code, self._grid)
        self._stages = list(dict.fromkeys(node.stage for node in self._wavefront.computed if node.stage))
        code = self.code
        code.add(f"if (state->phase != {phase.number}) return;")
        self._fetch()
        self._find_the_tile()
        self._declare_shared_memory()
        if self._plan.loaders:
            self._loaders()
        self._find_the_plain_turns()
        self._march()
        bounds = f"{self._plan.threads}, {solution.resident_blocks}"
        self.source = code.source(self.name, bounds, ["const State* __restrict__ state"])

    @property
    def blocks(self) -> int:
        return self._tiles.blocks(self.solution.chunk)

    def _named(self, role: str, key: Hashable, buffer: ir.Buffer) -> str:
        return self.code.names.of((role, key), ascii_name(f"{buffer.users_name}_{role}"))

    def _queue(self, node: Node) -> str:
        return self._named(f"step{node.step + 1}", node, node.buffer)

    def _field(self, name: ir.Buffer, role: str, member: ir.Buffer) -> None:
        grid, strides = self._grid, self._layout.stride_texts(self.code, name)
        own, kind = grid.axes_of(name), f"{'const ' * (role == 'in')}{type_name(name.dtype)}"
        steps = ", ".join(strides[own[axis]] if axis in own else "0" for axis in AXES)
        box = tuple(range(at, at + n) for at, n in zip(grid.origin(name), grid.extents(name), strict=True))
        parts = f"{self._layout.field(member)}, {{{steps}}}, {self._places.fixed_box(box)}"
        self.code.add(f"const tiles::Field<{kind}> {self._named(role, name, name)} = {{{parts}}};")

    def _fetch(self) -> None:
        code, phase, field, wavefront = self.code, self._phase, self._layout.field, self._wavefront
        code.add(f"const int count = {field(phase.count)};")
        with code.under("if (count == 0)"):
            for name, result in phase.results.items():
                size = code.lift((name, "size"), f"{name.name}_size", name.size)
                code.add(f"tiles::copy_back({field(result)}, {field(phase.sources[name])}, {size});")
            code.add("return;")
        edges = (node.edges_from for node in wavefront.computed if node.edges_from)
        for name in dict.fromkeys([*(node.buffer for node in wavefront.loaded), *edges]):
            self._field(name, "in", phase.sources[name])
        for name, result in phase.results.items():
            self._field(name, "out", result)
        probed = {stage.statement.target.buffer for stage in self._stages if stage.is_probe}
        for name in dict.fromkeys(access.buffer for stage in self._stages for access in stage.in_memory):
            array = (
                f"grid::Array<{'const ' * (name not in probed)}{type_name(name.dtype)}, {len(name.shape)}>"
            )
            strides = ", ".join(self._layout.stride_texts(code, name))
            code.add(f"const {array} {code.name(name)} = {{{field(phase.sources[name])}, {{{strides}}}}};")
        for scalar in wavefront.step.scalars_for_all_steps:
            code.add(f"const {type_name(scalar.dtype)} {code.name(scalar)} = {field(scalar)};")
        for scalar, values in phase.each_step.items():
            code.add(f"const {type_name(scalar.dtype)}* const {code.name(values)} = {field(values)};")

    def _find_the_tile(self) -> None:
        code, tiles, plan, wavefront = self.code, self._tiles, self._plan, self._wavefront
        periodic = self._grid.domain.is_periodic
        kinds = [
            f"tiles::Side<{wavefront.halo[k].low}, {wavefront.halo[k].high}, {_flag(periodic[k])}>"
            for k in AXES
        ]
        warps = plan.warps if tiles.has_rows else 1
        code.add(f"typedef tiles::Tile<{plan.rows}, {plan.columns}, {warps},")
        code.add(f"    {', '.join(kinds)}> Tile;")
        number = "blockIdx.x" if tiles.has_rows else f"Index(blockIdx.x) * {plan.warps} + threadIdx.x / 32"
        code.add(f"const Index number = {number};")
        if not tiles.has_rows:
            code.add(
                f"if (number >= {code.lift('tiles', 'tile_count', tiles.count(self.solution.chunk))}) return;"
            )
        across = code.lift("across", "tiles_across", tiles.counts[COLUMNS])
        down = code.lift("down", "tiles_down", tiles.counts[ROWS]) if tiles.has_rows else "1"
        chunk = code.lift("chunk", "chunk", self.solution.chunk)
        sides = [
            (f"number / {across} / {down}", chunk, wavefront.least_width[PLANES]),
            (f"number / {across} % {down}", tiles.owned[ROWS], tiles.owned[ROWS]),
            (f"number % {across}", tiles.owned[COLUMNS], tiles.owned[COLUMNS]),
        ]
        code.add("const Tile tile = {")
        for axis, (position, width, least) in enumerate(sides):
            code.add(f"    {{{self._places.length(axis)}, {position}, {width}, {least}}},")
        code.add("};")
        first, last = wavefront.turns
        begin = signed_sum([("tile.planes.begin", 1)], wavefront.halo[PLANES].low + first - plan.prefetch)
        code.add(
            f"const tiles::Range turns = {{{begin}, {signed_sum([('tile.planes.owned.last', 1)], last)}}};"
        )

    def _declare_shared_memory(self) -> None:
        """The widest elements come first, so that all are aligned."""
        code, tiles, offset = self.code, self._tiles, 0
        for node in sorted(self._wavefront.nodes, key=lambda node: -node.buffer.dtype.itemsize):
            kind = type_name(node.buffer.dtype)
            if rims := node.rims:
                name = self._named("rims", node, node.buffer)
                code.add(
                    f"const tiles::Rims<{kind}, Tile, {', '.join(map(str, rims))}> {name} = {{{offset}}};"
                )
                offset += tiles.rim_bytes(node)
            if self._plan.is_staged and not node.stage:
                name = self._named("ring", node, node.buffer)
                code.add(f"const tiles::Ring<{kind}, Tile, {self._plan.warps}> {name} = {{{offset}}};")
                offset += tiles.ring_bytes(node)
        if self._plan.is_staged:
            code.add(f"int slot = 0, free_slot = {self._plan.prefetch};")

    def _plane(self, node: Node, ahead: int = 0) -> str:
        return signed_sum([("front", 1)], ahead - node.lag)

    def _start_copies(self, function: str) -> None:
        for node in self._wavefront.loaded:
            field, plane = self._named("in", node.buffer, node.buffer), self._plane(node, self._plan.prefetch)
            self.code.add(
                f"{self._named('ring', node, node.buffer)}.{function}(free_slot, tile, {field}, {plane});"
            )
        self.code.add("grid::commit_copies();")

    def _turn_the_ring(self) -> None:
        self.code.add(f"free_slot = slot, slot = slot == {self._plan.prefetch} ? 0 : slot + 1;")

    def _loaders(self) -> None:
        code, plan = self.code, self._plan
        with code.under(f"if (threadIdx.x >= 32 * {plan.warps})"):
            with code.under("for (Index front = turns.first; front < turns.last; front++)"):
                self._start_copies(f"fetch_for_all<{plan.loaders}>")
                code.add(f"grid::wait_for_copies<{plan.prefetch - 1}>();")
                self._turn_the_ring()
                code.add("grid::barrier();")
            code.add("grid::wait_for_copies<0>();")
            code.add("return;")

    @contextlib.contextmanager
    def _in_step(self, stage: Stage, step: int | str) -> Iterator[None]:
        """A scope that has the step's own scalars."""
        code = self.code
        with code.under(""):
            for scalar in stage.scalars:
                if values := self._phase.each_step.get(scalar):
                    value = f"grid::element({code.name(values)} + {step})"
                    code.add(f"const {type_name(scalar.dtype)} {code.name(scalar)} = {value};")
            yield

    def _conditions(self, stage: Stage) -> list[str]:
        return [f"{'!' * (not wanted)}{self.code.name(scalar)}" for scalar, wanted in stage.conditions]

    def _under(self, tests: list[str]) -> contextlib.AbstractContextManager[None]:
        return self.code.under(f"if ({' && '.join(tests)})") if tests else contextlib.nullcontext()

    def _find_the_plain_turns(self) -> None:
        code, wavefront = self.code, self._wavefront
        lags = [node.lag - self._plan.prefetch * (not node.stage) for node in wavefront.nodes]
        least, most = min(lags), max(node.lag for node in wavefront.nodes)
        first, last = signed_sum([("turns.first", 1)], -most), signed_sum([("turns.last", 1)], -least)
        code.add(f"tiles::Range plain = {{{first}, count == {self._plan.depth} ? {last} : 0}};")
        fields = [self._named("in", node.buffer, node.buffer) for node in wavefront.loaded]
        fields += [self._named("out", name, name) for name in self._phase.results]
        boxes = [f"{field}.box" for field in fields] + [
            self._places.box(s) for s in self._stages if s.is_bulk
        ]
        for box in dict.fromkeys(boxes):
            code.add(f"tile.keep_within(plain, {box});")
        for stage in (stage for stage in self._stages if not stage.is_bulk):
            self._keep_clear_of(stage)
        first, last = signed_sum([("plain.first", 1)], most), signed_sum([("plain.last", 1)], least)
        code.add(f"plain = turns.within({{{first}, {last}}});")

    def _keep_clear_of(self, stage: Stage) -> None:
        code, each_step = self.code, self._phase.each_step
        deciding = [*walk.symbols(*map(ir.Position, stage.place)), *dict(stage.conditions)]
        points, planes = (
            self._named(role, stage, stage.statement.target.buffer) for role in ("points", "planes")
        )
        if stage.listed:
            code.add(f"tiles::Range {points} = {{}}, {planes} = {{}};")
        with contextlib.ExitStack() as scopes:
            if any(symbol in each_step for symbol in deciding):
                scopes.enter_context(code.under("for (int step = 0; step < count; step++)"))
                scopes.enter_context(self._in_step(stage, "step"))
                scopes.enter_context(self._under(self._conditions(stage)))
            if not stage.listed:
                return code.add(f"tile.keep_clear_of(plain, {self._places.box(stage)});")
            with code.under(f"for (Index point = 0; point < {self._places.points(stage)}; point++)"):
                code.add(f"const tiles::Box box = {self._places.box(stage)};")
                code.add("if (!tile.may_meet(box)) continue;")
                code.add("tile.keep_clear_of(plain, box);")
                code.add(
                    f"{points} = {points}.with({{point, point + 1}}), {planes} = {planes}.with(box.planes);"
                )

    def _early(self, node: Node) -> int:
        """The planes of its queue that are still on their way from memory."""
        return 0 if node.stage or self._plan.is_staged else self._plan.prefetch

    def _unrolling(self) -> int:
        """Enough turns that each queue comes round to the same registers, as far as the code stays small."""
        stages = [node.stage for node in self._wavefront.computed if node.stage and node.stage.is_bulk]
        operations = sum(sum(arithmetic_of(stage.statement.value)[:2]) + 1 for stage in stages)
        most = _MOST_UNROLLED / max(operations * self._plan.rows * self._plan.columns, 1)
        prefetch = 1 if self._plan.is_staged else self._plan.prefetch
        # A plane that is on its way must not be moved, since a move waits for it.
        return math.lcm(3, prefetch) if math.lcm(3, prefetch) <= most else prefetch

    def _march(self) -> None:
        code = self.code
        for node in self._wavefront.nodes:
            if not (node.stage and node.stage.is_probe):
                cells, length = (
                    f"Tile::Cells<{type_name(node.buffer.dtype)}>",
                    node.kept + self._early(node) + 1,
                )
                code.add(f"tiles::Queue<{cells}, {length}> {self._queue(node)};")
        with code.under("for (Index front = turns.first;; front++)"):
            with code.under("if (front == plain.first)"):
                code.add(f"#pragma unroll {self._unrolling()}")
                with code.under("for (; front < plain.last; front++)"):
                    self._turn(is_plain=True)
            code.add("if (front >= turns.last) break;")
            self._turn(is_plain=False)
        if self._plan.is_staged and not self._plan.loaders:
            code.add("grid::wait_for_copies<0>();")

    def _turn(self, is_plain: bool) -> None:
        code, plan, wavefront = self.code, self._plan, self._wavefront
        if plan.is_staged and not plan.loaders:
            self._start_copies(f"fetch<{_flag(is_plain)}>")
            code.add(f"grid::wait_for_copies<{plan.prefetch}>();")
        for node in wavefront.loaded:
            field, plane = self._named("in", node.buffer, node.buffer), self._plane(node, plan.prefetch)
            taken = f"{self._named('ring', node, node.buffer)}.take(slot)"
            patch = taken if plan.is_staged else f"tile.load<{_flag(is_plain)}>({field}, {plane})"
            code.add(f"{self._queue(node)}.push({patch});")
            self._pass_on(node, is_plain)
        for node in wavefront.computed:
            self._compute(node, is_plain)
            self._pass_on(node, is_plain)
        if plan.is_staged:
            self._turn_the_ring()
        if plan.loaders or any(node.rims for node in wavefront.nodes):
            code.add("grid::barrier();")

    def _pass_on(self, node: Node, is_plain: bool) -> None:
        code, patch = self.code, f"{self._queue(node)}[{self._early(node)}]"
        if node.rims:
            code.add(f"{self._named('rims', node, node.buffer)}.publish(front, {patch});")
        for name, counts in node.stores.items():
            field = self._named("out", name, name)
            store = f"tile.store<{_flag(is_plain)}>({field}, {self._plane(node)}, {patch});"
            if not is_plain:
                code.add(f"if ({' || '.join(f'count == {count}' for count in counts)}) {store}")
            elif self._plan.depth in counts:
                code.add(store)

    def _held(self, node: Node, read: Read) -> str:
        return f"{self._queue(read.source)}[{node.age_of(read) + self._early(read.source)}]"

    def _compute(self, node: Node, is_plain: bool) -> None:
        code, stage = self.code, node.stage
        assert stage
        is_skipped = is_plain and not stage.is_bulk
        if not is_skipped:
            code.quote(stage.statement.spans)
        if not stage.is_probe:
            is_needed = node.previous and (is_skipped or not is_plain or stage.has_gaps)
            previous = self._held(node, Read(node.previous, HERE)) if is_needed and node.previous else "{}"
            code.add(f"{self._queue(node)}.push({previous});")
        if is_skipped:
            return
        with contextlib.ExitStack() as scopes:
            if not is_plain:
                scopes.enter_context(code.under(f"if (count > {node.step})"))
            scopes.enter_context(self._in_step(stage, node.step))
            scopes.enter_context(self._under(self._conditions(stage)))
            plane = self._plane(node)
            code.add(f"const Index i = {plane if is_plain else f'tile.planes.wrapped({plane})'};")
            if stage.listed:
                points, planes = (self._named(role, stage, node.buffer) for role in ("points", "planes"))
                scopes.enter_context(self._under([f"{planes}.has(i)"]))
                scopes.enter_context(
                    code.under(f"for (Index point = {points}.first; point < {points}.last; point++)")
                )
            code.add(f"const tiles::Box box = {self._places.box(stage)};")
            if not stage.is_bulk:
                scopes.enter_context(self._under(["box.planes.has(i)", "tile.may_meet(box)"]))
            self._cells(node, stage, is_plain)

    def _neighbours(self, node: Node, read: Read) -> str:
        _, down, right = read.offset
        if not (down or right):
            return self._held(node, read)
        code, source = self.code, read.source
        name = code.names.fresh(ascii_name(f"{source.buffer.users_name}_beside"))
        turn = signed_sum([("front", 1)], -node.age_of(read))
        shared = f", {self._named('rims', source, source.buffer)}, {turn}" if down else ""
        code.add(f"const auto {name} = Tile::beside<{down}, {right}>({self._held(node, read)}{shared});")
        return name

    def _cells(self, node: Node, stage: Stage, is_plain: bool) -> None:
        code, indices = self.code, self._places.indices(stage)
        patches = {read: self._neighbours(node, read) for read in dict.fromkeys(node.reads.values())}

        def element(part: ir.Access | ir.Position) -> str:
            if isinstance(part, ir.Position):
                return indices.position(part)
            return f"{patches[node.reads[part]]}(r, c)" if part in node.reads else indices.element(part)

        with code.under("FOR_CELLS(Tile, r, c)"):
            j, k = "tile.row(r)", "tile.column(c)"
            if not is_plain:
                j, k = f"tile.{SIDES[ROWS]}.wrapped({j})", f"tile.{SIDES[COLUMNS]}.wrapped({k})"
            code.add(f"const Index j = {j}, k = {k};")
            tests = (
                self._places.tests(stage, is_plain)
                + [f"tile.owns({self._plane(node)}, r, c)"] * stage.is_probe
            )
            target = (
                indices.element(stage.statement.target) if stage.is_probe else f"{self._queue(node)}[0](r, c)"
            )
            with self._under(tests):
                code.add(f"{target} = {code.expression(stage.statement.value, element)};")
            if node.edges_from and not is_plain:
                field = self._named("in", node.edges_from, node.edges_from)
                code.add(
                    f"else if ({field}.box.has(i, j, k)) {target} = grid::element({field}.address(i, j, k));"
                )
