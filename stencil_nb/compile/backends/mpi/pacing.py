"""How long an iteration is taken to last, for the callers that have to bound a call before it is timed."""

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work

_LOOK_WORK = 2_000_000
"""A GPU's host stops to look, for each exchange. This is a round figure, like the next."""
_GPU_OVER_CPU = 20
_COLLECTIVE_WORK = 1_000_000
"""A collective call goes through Python, and waits for other ranks."""


def _calls_in(block: ir.Block) -> int:
    total = 0
    for statement in block:
        repeats = statement.expected_iterations if isinstance(statement, ir.Loop) else 1
        total += isinstance(statement, ir.Call) + repeats * sum(map(_calls_in, walk.blocks(statement)))
    return total


def iteration_work(program: ir.Program, ranks: int, gpu: str | None) -> int:
    """On one rank, in a CPU's additions."""
    body = program.loop.body if program.loop else ()
    work = block_work(body) // ranks + _calls_in(body) * _COLLECTIVE_WORK
    if gpu is None:
        return work
    looks = 1 + sum(each.expected_iterations for each in walk.statements(body) if isinstance(each, ir.Loop))
    return (work if gpu else work // _GPU_OVER_CPU) + looks * _LOOK_WORK
