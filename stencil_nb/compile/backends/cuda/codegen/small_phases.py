"""Kernels of a few elements, which the last block of an earlier kernel runs: they get no launch.

Sources and receivers at index arrays may touch what any thread has written, and have checks of their indices
between them, so they cannot be fused. But a few hundred points take one block less time than a launch would.
Such kernels make *small phases*, and the block that has called `go_on` stays for as long as those follow:

    go_on; while the phase is small: its kernels, each with a barrier; go_on

After so many turns it leaves before `go_on`, so that the host can stop a loop that never ends. To the host,
a small phase is therefore one that has no kernels.

Right because the last block has seen all that the others stored, and no other block is still at work.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from stencil_nb.compile.backends.cuda.codegen.expressions import Code
from stencil_nb.compile.backends.cuda.codegen.kernel import KernelSource
from stencil_nb.compile.backends.cuda.codegen.launch_shape import launch_shape
from stencil_nb.compile.backends.cuda.devices.protocol import THREADS, Properties
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.fusion import GpuKernel

_MOST_BLOCKS = 4
"""The one block takes them in turn."""
_MOST_LOADS = 8
"""A kernel with more would need more registers than the large kernel that it joins."""
_MOST_TURNS = 1024
GO_ON_AS_A_BLOCK = "go_on_through_small_phases"
HEAD = f"__device__ void {GO_ON_AS_A_BLOCK}(State* state, int finished)"
CONTROL_KERNEL = f"""\
extern "C" __global__ void __launch_bounds__({THREADS}) control(State* state, int finished)
{{
    if (__syncthreads_or(state->phase == finished)) {GO_ON_AS_A_BLOCK}(state, finished);
}}
"""


def is_small(kernel: GpuKernel, largest_statement: int) -> bool:
    """Both for a block and for this program."""
    boxes = [part.shape for part in kernel.parts]
    fits = sum(launch_shape(box, Properties()).blocks for box in boxes) <= _MOST_BLOCKS
    fits &= len(walk.loads(*(statement.value for statement in kernel.statements))) <= _MOST_LOADS
    is_plain = not (kernel.loop or any(reduction.kept for reduction in kernel.reductions))
    return fits and is_plain and 4 * max(map(math.prod, boxes)) <= largest_statement


class SmallKernel(KernelSource):
    """A function for one block. It is inlined into large kernels, and has to do with their registers.

    So its loops are not unrolled, and its sizes stay in `State` until they are needed.
    """

    block, read_only, is_launched, may_unroll = "block", "", False, False

    def _open(self) -> None:
        self._blocks = self.code.parameter("blocks", "blocks", "unsigned")

    @contextlib.contextmanager
    def _in_each_block(self) -> Iterator[None]:
        self._no_unrolling()
        with self.code.under(f"for (unsigned block = 0; block < {self._blocks}; block++)"):
            yield

    def close(self, control_touches_arrays: bool, go_on_as_a_block: str) -> None:
        code, layout, declarations = self.code, self._layout, []
        for reduction, scratch in zip(self.kernel.reductions, self.scratch, strict=True):
            code.add("__syncthreads();")
            code.add(self._combination(reduction, [scratch], self._blocks))
        code.add("__syncthreads();")
        blocks, values = self.geometry(Properties())
        for key, (kind, name) in code.parameters.items():
            member = ir.Var(name, ir.INT if kind == "long long" else layout.index_type)
            layout.constants[member] = blocks if key == "blocks" else values[key]
            declarations.append(f"    const auto& {name} = {layout.field(member)};")
        self.source = code.function(f"DEVICE void {self.name}(State* state)", declarations)


def small_phases_source(kernels: Sequence[SmallKernel]) -> str:
    code = Code()
    with code.under(f"for (int turn = 0; turn < {_MOST_TURNS}; turn++)"):
        code.add("if (threadIdx.x == 0) go_on(state, finished);")
        code.add("__syncthreads();")
        with code.under("switch (finished = state->phase)"):
            for phase, own in itertools.groupby(kernels, lambda kernel: kernel.phase):
                code.add(f"case {phase}: {' '.join(f'{kernel.name}(state);' for kernel in own)} break;")
            code.add("default: return;")
    return code.function(HEAD)
