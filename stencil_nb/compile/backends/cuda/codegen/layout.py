"""How buffers lie on the device, and the state that kernels share."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from stencil_nb.compile.backends.control_flow import PoolMemory
from stencil_nb.compile.backends.cuda.codegen.expressions import KEYWORDS, Code, ascii_name, type_name
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import Names
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

PHASE = ir.Var("phase", np.dtype(np.int32))
"""Which kernels have the turn."""
FINAL_ITERATION = ir.Var("is_final_iteration", ir.BOOL)
FINISHED_BLOCKS = ir.Var("finished_blocks", np.dtype(np.uint32))
"""How many blocks of the running kernel have ended. It is zero between kernels."""
NARROW_LIMIT = 2**30
"""Below this, an index fits 32 bits with room for a block's overhang and a wrap's second period."""


@dataclass(frozen=True)
class Scratch:
    """Memory that is no array of the program's."""

    name: str
    owner: object


Field = ir.Symbol | Scratch | PoolMemory


class Layout:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self._names = Names(KEYWORDS)
        self.fields: dict[Field, str] = {PHASE: self._names.fresh(PHASE.name)}
        """The members of the `State` struct."""
        self.constants: dict[Field, int] = {}
        """The members that hold a size, which the host sets."""
        sizes = [1]
        for statement in walk.statements(program.body):
            # A kernel's box may be a little larger than the statement's.
            sizes.append(math.prod(length + MAX_DISTANCE for length in walk.shape_of(statement)))
            for buffer in (access.buffer for access in walk.accesses(statement)):
                lengths = zip(buffer.shape, self.strides(buffer), strict=True)
                sizes += [sum(length * abs(stride) for length, stride in lengths), *buffer.shape]
        self.index_type = np.dtype(np.int32 if max(sizes) < NARROW_LIMIT else np.int64)

    def strides(self, buffer: ir.Buffer) -> ir.Shape:
        """CuPy's arrays are used as they are. Copies of NumPy's are packed."""
        return buffer.strides if self.program.on_device else buffer.packed_strides

    def stride_texts(self, code: Code, buffer: ir.Buffer) -> list[str]:
        return [
            "1" if stride == 1 else code.lift((buffer, axis, "stride"), f"{buffer.name}_stride", stride)
            for axis, stride in enumerate(self.strides(buffer))
        ]

    def field(self, field: Field) -> str:
        if field not in self.fields:
            self.fields[field] = self._names.fresh(ascii_name(field.name))
        return f"state->{self.fields[field]}"

    @functools.cached_property
    def record(self) -> np.dtype:
        """`State` as NumPy sees it, once all the code is written."""
        kinds = [(name, f.dtype if isinstance(f, ir.Var) else np.uint64) for f, name in self.fields.items()]
        return np.dtype(kinds, align=True)

    def declaration(self) -> str:
        def kind(field: Field) -> str:
            if isinstance(field, Scratch | PoolMemory):
                return "void*"
            return type_name(field.dtype) + "*" * isinstance(field, ir.Buffer)

        members = [f"    {kind(field)} {name};" for field, name in self.fields.items()]
        agrees = f'static_assert(sizeof(State) == {self.record.itemsize}, "the host has the same layout");'
        return "\n".join(["struct State {", *members, "};", agrees, ""])
