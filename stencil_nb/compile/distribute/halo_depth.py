"""Choose the halo depth of each loop: the number of iterations between two halo exchanges.

    depth 1:  exchange 1 plane, step, exchange 1 plane, step          depth 2:  exchange 2 planes, step, step

A deeper halo means fewer messages, and lets temporal blocking run several iterations in one pass over memory.
The price is redundant work: neighbouring ranks both compute the planes near their boundary. A cost model
weighs the two, after bounds inference at depths 1 and 2 has shown how fast the halo grows.

Needs: a program from `insert_collectives`.
Right because bounds inference is right for any depth. Nothing is measured, so all ranks choose alike.
"""

from stencil_nb.compile.distribute.exchange_plan import tag_at
from stencil_nb.compile.distribute.halo_inference import RankBounds
from stencil_nb.compile.distribute.partition import Partition
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work
from stencil_nb.compile.schedule.regions import NOWHERE, IntervalSet, Region

_DEPTHS = (1, 2, 4, 8, 16, 32)
_WORK_PER_EXCHANGE = 50_000
"""A message's latency, in additions."""
_MEMORY_OVER_ARITHMETIC = 0.9
"""What a pass over memory adds to an iteration, where the blocks do not fit in cache."""
_CACHED_BYTES = 4 << 20
"""For each rank. The machine is not asked, because ranks on different machines have to agree."""


def choose_depths(program: ir.Program, partition: Partition, requested: int | None) -> dict[ir.Var, int]:
    """By the counter of each innermost loop. Any other loop exchanges halos on every iteration."""
    statements = enumerate(walk.statements(program.body))
    loops = {tag_at(k): s for k, s in statements if isinstance(s, ir.Loop) and _is_innermost(s)}
    counters, ranks = [loop.counter for loop in loops.values()], partition.ranks
    if requested:
        return dict.fromkeys(counters, requested)
    rank = partition.middle_rank
    one, two = (RankBounds(program, partition, dict.fromkeys(counters, k), rank).halos for k in (1, 2))
    depths = {}
    for tag, loop in loops.items():
        added = (
            _thickness(partition, buffer, halo) - _thickness(partition, buffer, one[tag].get(buffer, NOWHERE))
            for buffer, halo in two[tag].items()
        )
        growth = max(added, default=0)  # The fraction of a block by which the halo grows with each iteration.
        inside = list(walk.statements(loop.body))
        touched = {partition.memory(a.buffer) for statement in inside for a in walk.accesses(statement)}
        is_cached = sum(buffer.nbytes for buffer in touched) <= _CACHED_BYTES * ranks
        is_blocked = not (is_cached or any(isinstance(each, ir.AllReduce | ir.Call) for each in inside))
        latency = _WORK_PER_EXCHANGE * ranks / max(block_work(loop.body), 1)
        most = max(_DEPTHS) if loop is program.loop else max(loop.expected_iterations, 1)
        costs = {
            k: (1 + growth * k) * (1 + is_blocked * _MEMORY_OVER_ARITHMETIC / k) + latency / k
            for k in _DEPTHS
            if k == 1 or (k <= most and growth * k <= 0.75)  # Only the neighbours have planes of the halo.
        }
        depths[loop.counter] = min(costs, key=costs.__getitem__)
    return depths


def _thickness(partition: Partition, buffer: ir.Buffer, halo: Region) -> float:
    """The planes of a halo as a fraction of the block's, summed over the cuts."""
    block = partition.owned(buffer, partition.middle_rank)
    return sum(
        len(halo.planes(cut.axis) - IntervalSet.of(block[cut.axis])) * cut.parts / buffer.shape[cut.axis]
        for cut in partition.distribution(buffer).cuts
    )


def _is_innermost(loop: ir.Loop) -> bool:
    return not any(isinstance(statement, ir.Loop) for statement in walk.statements(loop.body))
