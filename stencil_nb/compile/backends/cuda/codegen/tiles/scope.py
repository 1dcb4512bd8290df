"""What the parts of a pass's kernel share: the function that is being written, and the names in it."""

import contextlib
from collections.abc import Hashable, Iterator

from stencil_nb.compile.backends.cuda.codegen.expressions import Code, ascii_name, type_name
from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.backends.cuda.codegen.tiles.places import Places
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.printing import signed_sum
from stencil_nb.compile.schedule.gpu.tiles.model import Tiles
from stencil_nb.compile.schedule.gpu.tiles.stages import Stage
from stencil_nb.compile.schedule.gpu.tiles.wavefront import Node


def flag(value: object) -> str:
    return str(bool(value)).lower()


def plus(name: str, number: int) -> str:
    return signed_sum([(name, 1)], number)


class Scope:
    def __init__(self, phase: TiledPhase, tiles: Tiles) -> None:
        self.phase, self.tiles, self.plan, self.wavefront = phase, tiles, tiles.plan, tiles.wavefront
        self.code = Code()
        self.places = Places(self.code, self.wavefront.grid)
        self.stages = list(dict.fromkeys(node.stage for node in self.wavefront.computed if node.stage))

    def named(self, role: str, key: Hashable, buffer: ir.Buffer) -> str:
        return self.code.names.of((role, key), ascii_name(f"{buffer.users_name}_{role}"))

    def queue(self, node: Node) -> str:
        return self.named(f"step{node.step + 1}", node, node.buffer)

    def of_node(self, role: str, node: Node) -> str:
        return self.named(role, node, node.buffer)

    def of_stage(self, role: str, stage: Stage) -> str:
        return self.named(role, stage, stage.statement.target.buffer)

    def of_field(self, role: str, name: ir.Buffer) -> str:
        return self.named(role, name, name)

    def early(self, node: Node) -> int:
        """The planes of its queue that are still on their way from memory."""
        return 0 if node.stage or self.plan.is_staged else self.plan.prefetch

    def under(self, tests: list[str]) -> contextlib.AbstractContextManager[None]:
        return self.code.under(f"if ({' && '.join(tests)})") if tests else contextlib.nullcontext()

    @contextlib.contextmanager
    def in_step(self, stage: Stage, step: int | str, header: str) -> Iterator[None]:
        """A block that has the step's own scalars, and runs if the stage's conditions hold."""
        code = self.code
        with code.under(header):
            for scalar in stage.scalars:
                if values := self.phase.each_step.get(scalar):
                    value = f"grid::element({code.name(values)} + {step})"
                    code.add(f"const {type_name(scalar.dtype)} {code.name(scalar)} = {value};")
            with self.under(
                [f"{'!' * (not wanted)}{code.name(scalar)}" for scalar, wanted in stage.conditions]
            ):
                yield
