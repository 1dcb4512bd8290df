"""Source for the *resident kernel*, which runs a whole loop nest in one launch.

`schedule/gpu/resident.py` says when. Each kernel becomes a function, and the resident kernel takes *turns*:

    for each turn:
        the kernels of the phase that has the turn, each followed by a barrier
        go_on

It returns at a phase that has no kernels (the end, a failed check, a library call), or when its turns are
used up. `State` then says where it is, so the host can stop the loop or launch it again.

Each block runs the control code for itself, on its own copy of `State`, which needs no further barrier.
Control code that touches elements runs in the first block alone, and the others wait for its copy.

Right because the barriers order all that the ends of launches did, and no load takes the read-only path,
whose cache may keep what an earlier turn has since overwritten. Sums are grouped as in separate launches.
"""

import contextlib
import textwrap
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from stencil_nb.compile.backends.cuda.codegen.expressions import Code
from stencil_nb.compile.backends.cuda.codegen.kernel import KernelSource
from stencil_nb.compile.backends.cuda.codegen.launch_shape import LaunchShape, launch_shape
from stencil_nb.compile.backends.cuda.codegen.layout import Layout
from stencil_nb.compile.backends.cuda.devices.protocol import THREADS, Properties
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.gpu.resident import RESIDENT_THREADS

NAME = "resident"
TEAMS = RESIDENT_THREADS // THREADS
"""A resident block is this many *teams*, each of which does what a block of an ordinary kernel does."""
TURNS = ir.Var("turns_taken", np.dtype(np.int64))
MOST_SHARED_BYTES = 16 * 1024
"""For `State` and the sizes. Reductions may need 28 kB, and a kernel can declare 48."""
_BLOCKS = "blocks"


class ResidentFunction(KernelSource):
    """A kernel as a function, which reads its sizes from a table."""

    block, thread, read_only, is_launched = "block", "grid::thread()", "", False
    may_unroll = False

    @contextlib.contextmanager
    def _in_each_block(self) -> Iterator[None]:
        blocks = self.code.parameters[_BLOCKS][1]
        with self.code.under(
            f"for (unsigned block = grid::team(); block < {blocks}; block += grid::teams())"
        ):
            yield

    def _result_number(self, results: str) -> str:
        """A team that is left over takes the last result again, since it has to reach the same barriers."""
        return f"np::minimum<Index>(block, {results} - 1)"

    def _open(self) -> None:
        self.code.parameter(_BLOCKS, "blocks", "unsigned")

    def close(self, control_touches_arrays: bool, go_on_as_a_block: str) -> None:
        code, declarations = self.code, list[str]()
        self.scratch += [replace(each, name="other_totals") for each in self.scratch]
        kinds = {name: kind if kind == "long long" else "Index" for kind, name in code.parameters.values()}
        for kind in dict.fromkeys(kinds.values()):
            sizes = [f"{name}=sizes[{place}]" for place, name in enumerate(kinds) if kinds[name] == kind]
            lines = textwrap.wrap(", ".join(sizes), 80, break_long_words=False)
            declarations += [f"    const {kind} {line.replace('=', ' = ').rstrip(',')};" for line in lines]
        head = f"DEVICE void {self.name}(const State* state, const long long* sizes)"
        self.source = code.function(head, declarations)

    def sizes(self, teams: int) -> list[int]:
        """Its part of the table. The first is the number of blocks that the teams share out."""

        def shape_of(box: ir.Shape) -> LaunchShape:
            blocks = launch_shape(box, Properties()).blocks
            return launch_shape(box, Properties(), least_coarsening=-(-blocks // teams))

        blocks, values = self._geometry(shape_of)
        if self.kernel.reductions:  # They have barriers, so a block's teams go round equally often.
            blocks += -blocks % TEAMS
        table: dict[Hashable, int] = {**values, _BLOCKS: blocks}
        return [table[key] for key in self.code.parameters]

    def geometry(self, device: Properties) -> tuple[int, dict[Hashable, int]]:
        blocks, values = super().geometry(device)
        return blocks + -blocks % TEAMS, values

    def combinations(self, blocks: str) -> Iterator[str]:
        count = len(self.scratch) // 2
        for reduction, *memories in zip(
            self.kernel.reductions, self.scratch[:count], self.scratch[count:], strict=False
        ):
            yield self._combination(reduction, memories, blocks)


class ResidentKernel:
    def __init__(self, kernels: Sequence[KernelSource], touches_arrays: bool, layout: Layout) -> None:
        self.functions = [kernel for kernel in kernels if isinstance(kernel, ResidentFunction)]
        self.words = sum(len(function.code.parameters) for function in self.functions)
        """The length of the table of sizes."""
        self._code = code = Code()
        code.add("__shared__ State state[1];")
        code.add(f"__shared__ long long sizes[{self.words}];")
        code.add("grid::copy(state, stored);")
        code.add("grid::copy(&sizes, table);")
        with code.under("for (int turn = 0; turn < most_turns; turn++)"):
            self._run_phase()
            first = "blockIdx.x == 0 && " * touches_arrays
            with code.under(f"if ({first}threadIdx.x == 0)"):
                code.add(f"{layout.field(TURNS)}++;")
                code.add("go_on(state, state->phase);")
            code.add("grid::broadcast(state, stored, arrivals);" if touches_arrays else "__syncthreads();")
        code.add("grid::put_back(state, stored);")
        parameters = "State* stored", "const long long* table", "unsigned* arrivals", "int most_turns"
        self.source = code.source(NAME, f"{RESIDENT_THREADS}, 1", parameters)

    def _run_phase(self) -> None:
        code, place = self._code, 0
        with code.under("switch (state->phase)"):
            for before, function in zip([None, *self.functions], self.functions, strict=False):
                if before is None or before.phase != function.phase:
                    self._label(f"case {function.phase}:")
                code.add(f"{function.name}(state, sizes + {place});")
                code.add("grid::meet(arrivals);")
                for line in function.combinations(f"sizes[{place}]"):
                    code.add(line)
                if function.ends_phase:
                    code.add("break;")
                place += len(function.code.parameters)
            self._label("default:  // A phase without kernels is the host's, which may then go on from it.")
            code.add("if (turn > 0) return grid::put_back(state, stored);")
            code.add("grid::meet(arrivals);")

    def _label(self, text: str) -> None:
        self._code.lines.append("    " * (self._code.depth - 1) + text)

    def table(self, blocks: int) -> np.ndarray:
        return np.array([size for each in self.functions for size in each.sizes(TEAMS * blocks)], np.int64)
