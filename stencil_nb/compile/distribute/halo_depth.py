"""How many iterations each loop takes between two exchanges.

A deeper halo means fewer messages, and lets those iterations share a pass over memory. Its price is the
planes that two ranks both compute.
"""

from stencil_nb.compile.distribute.halo_inference import Needs
from stencil_nb.compile.distribute.partition import Splitting
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work

_DEPTHS = (1, 2, 4, 8, 16, 32)
_WORK_PER_EXCHANGE = 50_000
"""A message's latency, in additions."""
_MEMORY_OVER_ARITHMETIC = 0.9
"""What a pass over memory adds to an iteration, where the slabs do not fit in cache."""
_CACHED_BYTES = 4 << 20
"""It is no measurement, because ranks on different machines have to agree."""


def choose_depths(program: ir.Program, splitting: Splitting, requested: int | None) -> dict[ir.Var, int]:
    """By the counter of each innermost loop. Any other exchanges on every iteration."""
    loops = [s for s in walk.statements(program.body) if isinstance(s, ir.Loop) and _is_innermost(s)]
    if requested:
        return {loop.counter: requested for loop in loops}
    rank = splitting.ranks // 2
    one, two = (Needs(program, splitting, rank, {loop.counter: k for loop in loops}) for k in (1, 2))
    depths = {}
    for loop in loops:
        first, second = (needs.halos[loop.counter, False] for needs in (one, two))
        # The share of a slab by which the halo grows with each iteration.
        growth = max(
            (
                (len(second[b]) - len(first.get(b, ()))) * splitting.ranks / splitting.length(b)
                for b in second
            ),
            default=0,
        )
        inside = list(walk.statements(loop.body))
        touched = {splitting.memory(a.buffer) for statement in inside for a in walk.accesses(statement)}
        is_cached = sum(buffer.nbytes for buffer in touched) <= _CACHED_BYTES * splitting.ranks
        is_blocked = not (is_cached or any(isinstance(statement, ir.AllReduce) for statement in inside))
        latency = _WORK_PER_EXCHANGE * splitting.ranks / max(block_work(loop.body), 1)
        most = max(_DEPTHS) if loop is program.loop else max(loop.expected_iterations, 1)
        costs = {
            k: (1 + growth * k) * (1 + is_blocked * _MEMORY_OVER_ARITHMETIC / k) + latency / k
            for k in _DEPTHS
            if k == 1 or (k <= most and growth * k <= 0.75)  # Only the neighbours have planes of the halo.
        }
        depths[loop.counter] = min(costs, key=costs.__getitem__)
    return depths


def _is_innermost(loop: ir.Loop) -> bool:
    return not any(isinstance(statement, ir.Loop) for statement in walk.statements(loop.body))
