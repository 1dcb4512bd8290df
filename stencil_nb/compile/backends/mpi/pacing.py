"""How long an iteration is taken to last, for the callers that have to bound a call before it is timed."""

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work

_LOOK_WORK = 2_000_000
"""A GPU's host stops to look, for each exchange. This is a round figure, like the next."""
_GPU_OVER_CPU = 20


def iteration_work(program: ir.Program, ranks: int, gpu: str | None) -> int:
    """On one rank, in a CPU's additions."""
    body = program.loop.body if program.loop else ()
    work = block_work(body) // ranks
    if gpu is None:
        return work
    looks = 1 + sum(each.expected_iterations for each in walk.statements(body) if isinstance(each, ir.Loop))
    return (work if gpu else work // _GPU_OVER_CPU) + looks * _LOOK_WORK
