"""Source for the kernel of a pass: find the tile and its plain planes, and move the wavefront through it."""

import contextlib

from stencil_nb.compile.backends.cuda.codegen.expressions import type_name
from stencil_nb.compile.backends.cuda.codegen.layout import Layout
from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.backends.cuda.codegen.tiles.scope import Scope, flag, plus
from stencil_nb.compile.backends.cuda.codegen.tiles.turns import Turn, write_loaders_turn
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.tiles.grid import AXES, COLUMNS, PLANES, ROWS
from stencil_nb.compile.schedule.gpu.tiles.solver import Solution
from stencil_nb.compile.schedule.gpu.tiles.stages import Stage


class TileKernel:
    def __init__(self, phase: TiledPhase, solution: Solution, layout: Layout) -> None:
        self._scope = scope = Scope(phase, solution.tiles)
        self.name, self.code, self.solution, self._layout = phase.name, scope.code, solution, layout
        self.blocks = solution.tiles.blocks(solution.chunk)
        self._fields: list[tuple[str, ir.Buffer]] = []
        self.code.add(f"if (state->phase != {phase.number}) return;")
        self._fetch()
        self._find_the_tile()
        self._declare_shared_memory()
        if scope.plan.loaders:
            self._loaders()
        self._find_the_masks()
        self._find_the_plain_turns()
        self._march()
        bounds = f"{scope.plan.threads}, {solution.resident_blocks}"
        self.source = self.code.source(self.name, bounds, ["const State* __restrict__ state"])

    def _field(self, role: str, name: ir.Buffer, member: ir.Buffer) -> None:
        scope, grid = self._scope, self._scope.wavefront.grid
        own, strides = grid.axes_of(name), self._layout.stride_texts(self.code, name)
        steps = ", ".join(strides[own[axis]] if axis in own else "0" for axis in AXES)
        box = tuple(range(at, at + n) for at, n in zip(grid.origin(name), grid.extents(name), strict=True))
        kind = f"tiles::Field<{'const ' * (role == 'in')}{type_name(name.dtype)}>"
        parts = f"{self._layout.field(member)}, {{{steps}}}, {scope.places.fixed_box(box)}"
        self.code.add(f"const {kind} {scope.of_field(role, name)} = {{{parts}}};")
        self._fields.append((role, name))

    def _fetch(self) -> None:
        code, scope, field = self.code, self._scope, self._layout.field
        phase, wavefront = scope.phase, scope.wavefront
        code.add(f"const int count = {field(phase.count)};")
        with code.under("if (count == 0)"):
            for name, result in phase.results.items():
                size = code.lift((name, "size"), f"{name.name}_size", name.size)
                code.add(f"tiles::copy_back({field(result)}, {field(phase.sources[name])}, {size});")
            code.add("return;")
        edges = (node.edges_from for node in wavefront.computed if node.edges_from)
        for name in dict.fromkeys([*(node.buffer for node in wavefront.loaded), *edges]):
            self._field("in", name, phase.sources[name])
        for name, result in phase.results.items():
            self._field("out", name, result)
        probed = {stage.statement.target.buffer for stage in scope.stages if stage.is_probe}
        for name in dict.fromkeys(access.buffer for stage in scope.stages for access in stage.in_memory):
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
        code, scope, chunk = self.code, self._scope, self.solution.chunk
        tiles, plan, wavefront = scope.tiles, scope.plan, scope.wavefront
        sides = zip(wavefront.halo, wavefront.grid.domain.is_periodic, strict=True)
        kinds = [f"tiles::Side<{low}, {high}, {flag(is_periodic)}>" for (low, high), is_periodic in sides]
        code.add(f"typedef tiles::Tile<{plan.rows}, {plan.columns}, {plan.warps if tiles.has_rows else 1},")
        code.add(f"    {', '.join(kinds)}> Tile;")
        if tiles.has_rows or plan.warps == 1:
            code.add("const Index number = blockIdx.x;")
        else:
            code.add(f"const Index number = Index(blockIdx.x) * {plan.warps} + tiles::warp_in_block();")
            code.add(f"if (number >= {code.lift('tiles', 'tile_count', tiles.count(chunk))}) return;")
        across = code.lift("across", "tiles_across", tiles.counts[COLUMNS])
        down = code.lift("down", "tiles_down", tiles.counts[ROWS]) if tiles.has_rows else "1"
        positions = f"number / {across} / {down}", f"number / {across} % {down}", f"number % {across}"
        widths = code.lift("chunk", "chunk", chunk), tiles.owned[ROWS], tiles.owned[COLUMNS]
        code.add("const Tile tile = {")
        for axis in AXES:
            least = wavefront.least_width[axis] if axis == PLANES else widths[axis]
            code.add(f"    {{{scope.places.length(axis)}, {positions[axis]}, {widths[axis]}, {least}}},")
        code.add("};")
        first, last = wavefront.turns
        begin = plus("tile.planes.begin", wavefront.halo[PLANES].low + first - plan.prefetch)
        end = plus("tile.planes.owned.last", last)
        code.add(f"const tiles::Range turns = tiles::in_groups({begin}, {end}, {self.solution.unrolling});")

    def _declare_shared_memory(self) -> None:
        """The widest elements come first, so that all are aligned."""
        code, scope, offset = self.code, self._scope, 0
        for node in sorted(scope.wavefront.nodes, key=lambda node: -node.buffer.dtype.itemsize):
            kind = type_name(node.buffer.dtype)
            if rims := node.rims:
                name, shape = scope.of_node("rims", node), ", ".join(map(str, rims))
                code.add(f"const tiles::Rims<{kind}, Tile, {shape}> {name} = {{{offset}}};")
                offset += scope.tiles.rim_bytes(node)
            if scope.plan.is_staged and not node.stage:
                name = scope.of_node("ring", node)
                code.add(f"const tiles::Ring<{kind}, Tile, {scope.plan.warps}> {name} = {{{offset}}};")
                offset += scope.tiles.ring_bytes(node)
        if scope.plan.is_staged:
            code.add(f"int slot = 0, free_slot = {scope.plan.prefetch};")

    def _loaders(self) -> None:
        code = self.code
        with code.under(f"if (tiles::warp_in_block() >= {self._scope.plan.warps})"):
            with code.under("for (Index front = turns.first; front < turns.last; front++)"):
                write_loaders_turn(self._scope)
            code.add("grid::wait_for_copies<0>();")
            code.add("return;")

    def _find_the_masks(self) -> None:
        code, scope = self.code, self._scope
        code.add("const auto owned = tile.owned();")
        for role, name in self._fields:
            cells = f"{'owned & ' * (role == 'out')}tile.within({scope.of_field(role, name)}.box)"
            code.add(f"const auto {scope.of_field(f'{role}_cells', name)} = {cells};")
        for stage in (stage for stage in scope.stages if stage.is_fixed):
            cells = scope.places.cells(stage, scope.places.box(stage))
            code.add(f"const auto {scope.of_stage('cells', stage)} = {cells};")

    def _find_the_plain_turns(self) -> None:
        code, scope, wavefront = self.code, self._scope, self._scope.wavefront
        least = min(node.lag - scope.plan.prefetch * (not node.stage) for node in wavefront.nodes)
        most = max(node.lag for node in wavefront.nodes)
        code.add(f"tiles::Range plain = {{{plus('turns.first', -most)}, {plus('turns.last', -least)}}};")
        code.add(f"if (count < {wavefront.depth}) plain = {{}};")
        boxes = [f"{scope.of_field('in', node.buffer)}.box" for node in wavefront.loaded]
        for box in dict.fromkeys(
            boxes + [scope.places.box(stage) for stage in scope.stages if stage.is_bulk]
        ):
            code.add(f"tile.keep_within(plain, {box});")
        for stage in (stage for stage in scope.stages if not stage.is_bulk):
            self._keep_clear_of(stage)
        code.add(f"plain = {{{plus('plain.first', most)}, {plus('plain.last', least)}}};")

    def _keep_clear_of(self, stage: Stage) -> None:
        """Of a list of points, this also notes which part the tile may have, and in which planes."""
        code, scope, places = self.code, self._scope, self._scope.places
        deciding = [*walk.symbols(*map(ir.Position, stage.place)), *dict(stage.conditions)]
        points, planes = scope.of_stage("points", stage), scope.of_stage("planes", stage)
        if stage.listed:
            code.add(f"tiles::Range {points} = {{}}, {planes} = {{}};")
        each_step = scope.in_step(stage, "step", "for (int step = 0; step < count; step++)")
        with each_step if any(s in scope.phase.each_step for s in deciding) else contextlib.nullcontext():
            if not stage.listed:
                return code.add(f"tile.keep_clear_of(plain, {places.box(stage)});")
            with code.under(f"for (Index point = 0; point < {places.points(stage)}; point++)"):
                code.add(f"const tiles::Box box = {places.box(stage)};")
                code.add("if (!tile.may_meet(box)) continue;")
                code.add("tile.keep_clear_of(plain, box);")
                code.add(
                    f"{points} = {points}.with({{point, point + 1}}), {planes} = {planes}.with(box.planes);"
                )

    def _march(self) -> None:
        code, scope, group = self.code, self._scope, self.solution.unrolling
        for node in (node for node in scope.wavefront.nodes if not (node.stage and node.stage.is_probe)):
            cells, length = f"Tile::Cells<{type_name(node.buffer.dtype)}>", node.kept + scope.early(node) + 1
            code.add(f"tiles::Queue<{cells}, {length}> {scope.queue(node)};")
        with code.under(f"for (Index first = turns.first; first < turns.last; first += {group})"):
            for head, is_plain in ((f"if (plain.holds({{first, first + {group}}}))", True), ("else", False)):
                with code.under(head):
                    code.add("#pragma unroll")
                    with code.under(f"for (int turn = 0; turn < {group}; turn++)"):
                        code.add("const Index front = first + turn;")
                        Turn(scope, is_plain).write()
        if scope.plan.is_staged and not scope.plan.loaders:
            code.add("grid::wait_for_copies<0>();")
