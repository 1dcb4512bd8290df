"""Source for a turn of the wavefront, in which each field loads a plane and each stage computes one.

A turn has two forms, on the same queues of registers. In a tile's *plain* planes, where it touches no edge,
source or probe, only the bulk stages run, with no tests. The other form runs every stage, under a mask. It
also serves a pass that is short of its depth.
"""

import contextlib

from stencil_nb.compile.backends.cuda.codegen.expressions import ascii_name, type_name
from stencil_nb.compile.backends.cuda.codegen.tiles.scope import Scope, flag, plus
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.tiles.stages import Stage
from stencil_nb.compile.schedule.gpu.tiles.wavefront import HERE, Node, Read


def _plane(node: Node, ahead: int = 0) -> str:
    return plus("front", ahead - node.lag)


def _turn_the_ring(scope: Scope) -> None:
    scope.code.add(f"free_slot = slot, slot = slot == {scope.plan.prefetch} ? 0 : slot + 1;")


def write_loaders_turn(scope: Scope) -> None:
    """By the barrier, the planes of the next turn have arrived."""
    code, plan = scope.code, scope.plan
    for node in scope.wavefront.loaded:
        arguments = f"free_slot, tile, {scope.of_field('in', node.buffer)}, {_plane(node, plan.prefetch)}"
        code.add(f"{scope.of_node('ring', node)}.fetch_for_all<{plan.loaders}>({arguments});")
    code.add("grid::commit_copies();")
    code.add(f"grid::wait_for_copies<{plan.prefetch - 1}>();")
    _turn_the_ring(scope)
    code.add("grid::barrier();")


class Turn:
    """That of the warps which compute."""

    def __init__(self, scope: Scope, is_plain: bool) -> None:
        self._scope, self._code, self._is_plain = scope, scope.code, is_plain

    def write(self) -> None:
        scope, code, wavefront = self._scope, self._code, self._scope.wavefront
        self._load()
        for node in wavefront.computed:
            assert node.stage
            self._compute(node, node.stage)
            self._publish(node)
        for name in wavefront.memories.stored:
            self._store(name)
        if scope.plan.is_staged:
            _turn_the_ring(scope)
        if scope.plan.loaders or any(node.rims for node in wavefront.nodes):
            code.add("grid::barrier();")

    def _field(self, role: str, name: ir.Buffer) -> str:
        return f"{self._scope.of_field(role, name)}, {self._scope.of_field(f'{role}_cells', name)}"

    def _load(self) -> None:
        scope, code, plan, is_plain = self._scope, self._code, self._scope.plan, flag(self._is_plain)
        planes = {
            n: f"{self._field('in', n.buffer)}, {_plane(n, plan.prefetch)}" for n in scope.wavefront.loaded
        }
        if plan.is_staged and not plan.loaders:
            for node, plane in planes.items():
                code.add(f"{scope.of_node('ring', node)}.fetch<{is_plain}>(free_slot, tile, {plane});")
            code.add("grid::commit_copies();")
            code.add(f"grid::wait_for_copies<{plan.prefetch}>();")
        for node, plane in planes.items():
            taken = f"{scope.of_node('ring', node)}.take(slot)" if plan.is_staged else ""
            code.add(f"{scope.queue(node)}.push({taken or f'tile.load<{is_plain}>({plane})'});")
            self._publish(node)

    def _newest(self, node: Node) -> str:
        return f"{self._scope.queue(node)}[{self._scope.early(node)}]"

    def _publish(self, node: Node) -> None:
        if node.rims:
            self._code.add(f"{self._scope.of_node('rims', node)}.publish(front, {self._newest(node)});")

    def _store(self, name: ir.Buffer) -> None:
        """Its value after the pass's last step."""
        code, wavefront, field = self._code, self._scope.wavefront, self._field("out", name)
        after = {count: node for node in wavefront.nodes for count in node.stores.get(name, ())}
        last = after.pop(wavefront.depth)
        store = f"tile.store({field}, {_plane(last)}, {self._newest(last)});"
        if self._is_plain or not after:
            return code.add(store)
        code.add(f"if (count == {wavefront.depth}) {store}")
        with code.under("else"):
            code.add(f"auto result = {self._newest(after[1])};")
            code.add(f"Index i = {_plane(after.pop(1))};")
            for count, node in sorted(after.items()):
                code.add(f"if (count == {count}) result = {self._newest(node)}, i = {_plane(node)};")
            code.add(f"tile.store({field}, i, result);")

    def _held(self, node: Node, read: Read) -> str:
        return f"{self._scope.queue(read.source)}[{node.age_of(read) + self._scope.early(read.source)}]"

    def _compute(self, node: Node, stage: Stage) -> None:
        scope, code, is_plain = self._scope, self._code, self._is_plain
        is_skipped, is_whole = (
            is_plain and not stage.is_bulk,
            is_plain and stage.is_bulk and not stage.has_gaps,
        )
        if not is_skipped:
            code.quote(stage.statement.spans)
        if not stage.is_probe:
            previous = self._held(node, Read(node.previous, HERE)) if node.previous and not is_whole else "{}"
            code.add(f"{scope.queue(node)}.push({previous});")
        if is_skipped:
            return
        # A step beyond the pass's last computes garbage, which is harmless unless an address depends on it.
        is_harmless = is_plain or (stage.is_fixed and not stage.in_memory)
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(
                scope.in_step(stage, node.step, f"if (count > {node.step})" * (not is_harmless))
            )
            code.add(
                f"const Index i = {_plane(node) if is_plain else f'tile.planes.wrapped({_plane(node)})'};"
            )
            if stage.listed:
                points = scope.of_stage("points", stage)
                blocks.enter_context(scope.under([f"{scope.of_stage('planes', stage)}.has(i)"]))
                blocks.enter_context(
                    code.under(f"for (Index point = {points}.first; point < {points}.last; point++)")
                )
            code.add(f"const tiles::Box box = {scope.places.box(stage)};")
            tests = scope.places.plane_tests(stage, is_plain)
            if not stage.is_bulk:
                blocks.enter_context(scope.under([*tests, "tile.may_meet(box)"]))
                tests = []
            self._cells(node, stage, self._mask(node, stage, tests, is_whole))

    def _mask(self, node: Node, stage: Stage, plane_tests: list[str], is_whole: bool) -> bool:
        """Define `inside`, the cells that the stage sets. False if those are all."""
        scope = self._scope
        masks = [scope.of_stage("cells", stage) if stage.is_fixed else scope.places.cells(stage, "box")]
        masks = masks * (not is_whole) + ["owned"] * stage.is_probe
        plane_tests = plane_tests + [f"tile.planes.owned.has({_plane(node)})"] * stage.is_probe
        if masks:
            masks[-1] += f".when({' && '.join(plane_tests)})" * bool(plane_tests)
            self._code.add(f"const auto inside = {' & '.join(masks)};")
        if node.edges_from and not is_whole:
            cells = f"{self._field('in', node.edges_from)} & ~inside"
            self._code.add(f"{self._newest(node)} = tile.load<false>({cells}, {_plane(node)});")
        return bool(masks)

    def _neighbours(self, node: Node, read: Read) -> str:
        (_, down, right), source = read.offset, read.source
        if not (down or right):
            return self._held(node, read)
        name = self._code.names.fresh(ascii_name(f"{source.buffer.users_name}_beside"))
        shared = (
            f", {self._scope.of_node('rims', source)}, {plus('front', -node.age_of(read))}" if down else ""
        )
        self._code.add(
            f"const auto {name} = Tile::beside<{down}, {right}>({self._held(node, read)}{shared});"
        )
        return name

    def _cells(self, node: Node, stage: Stage, is_masked: bool) -> None:
        scope, code, statement = self._scope, self._code, stage.statement
        indices = scope.places.indices(stage)
        patches = {read: self._neighbours(node, read) for read in dict.fromkeys(node.reads.values())}

        def element(part: ir.Access | ir.Position) -> str:
            if isinstance(part, ir.Position):
                return indices.position(part)
            return f"{patches[node.reads[part]]}(r, c)" if part in node.reads else indices.element(part)

        target = indices.element(statement.target) if stage.is_probe else f"{self._newest(node)}(r, c)"
        with code.under("FOR_CELLS(Tile, r, c)"):
            if stage.in_memory or ir.Position in map(type, walk.subexpressions(statement.value)):
                j, k = "tile.row(r)", "tile.column(c)"
                j, k = (j, k) if self._is_plain else (f"tile.rows.wrapped({j})", f"tile.columns.wrapped({k})")
                code.add(f"const Index j = {j}, k = {k};")
            if stage.in_memory or not is_masked:
                with scope.under(["inside(r, c)"] * is_masked):
                    code.add(f"{target} = {code.expression(statement.value, element)};")
            else:  # A select is cheaper than a branch.
                value = code.expression(statement.value, element)
                code.add(f"const {type_name(node.buffer.dtype)} value = {value};")
                code.add(f"if (inside(r, c)) {target} = value;")
