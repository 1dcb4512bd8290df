"""Whether a loop runs in one launch, and on how many blocks.

On a small grid a launch takes longer than its work. A *resident* kernel stays on the device for many
iterations, and has a barrier where a launch would end. The model gives each kernel, in clock cycles,

    the barrier or the launch + max(cells for each thread * latency, operations / lanes)

One block has the cheapest barrier and finds its fields in the L1 cache, but has one multiprocessor's lanes.
Several blocks meet in the L2 cache. The constants are round figures, which no card has confirmed, so the run
times the two against each other where they are close.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import cost
from stencil_nb.compile.schedule.gpu.cards import Properties
from stencil_nb.compile.schedule.gpu.fusion import GpuFuser, GpuKernel
from stencil_nb.compile.schedule_settings import ScheduleSettings

RESIDENT_THREADS = 512
"""In a block. With more, a thread would have too few registers for a large stencil."""
MOST_CELLS = 1 << 17
"""Beyond this, the work is worth a launch, and temporal blocking has more to gain."""
_LAUNCH, _GRID_BARRIER, _BLOCK_BARRIER = 5000, 2500, 300
_EACH_ARRIVAL = 20
_L1_LATENCY, _L2_LATENCY = 150, 400
_FLOAT32_LANES = 64
_CLOSE = 3
"""The model may be wrong by this factor."""


@dataclass(frozen=True)
class ResidentPlan:
    reason: str
    """For the report. It is empty where one launch is out of the question."""
    block_counts: tuple[int, ...] = ()
    """Those worth timing, the model's best first. None, if each kernel is launched."""
    turns: int = 1
    """How many kernels are expected to run in an iteration of the outermost loop, or else in the program."""


def plan_resident(program: ir.Program, settings: ScheduleSettings, device: Properties) -> ResidentPlan:
    if settings.resident is False:
        return ResidentPlan("resident=off, as asked")
    if settings.asks_for_tiles or (settings.depth and not settings.resident):
        return ResidentPlan("resident=off, since the settings ask for tiles" if settings.resident else "")
    statements = walk.statements(program.body)
    if not any(isinstance(s, ir.Loop) for s in statements):
        return ResidentPlan("")
    if not settings.resident and max(math.prod(walk.shape_of(s)) for s in statements) > MOST_CELLS:
        return ResidentPlan("")
    kernels = list(_kernels(program.loop.body if program.loop else program.body, GpuFuser(program), 1))
    turns = sum(count for _, count in kernels)
    if not kernels or (turns == 1 and not program.loop):
        return ResidentPlan("")

    def cycles(overhead: float, blocks: int, threads: int) -> float:
        work = sum(count * _cycles(kernel, blocks, threads, device) for kernel, count in kernels)
        return overhead + work / turns

    def resident(blocks: int) -> float:
        barrier = _BLOCK_BARRIER if blocks == 1 else _GRID_BARRIER + _EACH_ARRIVAL * blocks
        return cycles(barrier, blocks, RESIDENT_THREADS)

    launched = cycles(_LAUNCH, device.multiprocessors, device.threads_per_multiprocessor)
    grids = range(2, device.multiprocessors + 1 if device.has_cooperative_launch else 0)
    best, *others = sorted({1, min(_spread(grids), key=resident, default=1)}, key=resident)
    times = (f"{1e6 * each / device.clock_hertz:.1f} µs" for each in (resident(best), launched))
    estimate = "the model gives a kernel {} in one launch, and {} in a launch of its own".format(*times)
    if settings.resident is None and launched < resident(best):
        return ResidentPlan(f"resident=off, since {estimate}")
    rivals = [blocks for blocks in others if settings.tune and resident(blocks) < _CLOSE * resident(best)]
    return ResidentPlan("as asked" if settings.resident else f"since {estimate}", (best, *rivals), turns)


def _spread(counts: range) -> list[int]:
    """The powers of two among them, and the last."""
    return [count for count in counts if count.bit_count() == 1 or count == counts[-1]]


def _kernels(block: ir.Block, fuser: GpuFuser, count: int) -> Iterator[tuple[GpuKernel, int]]:
    """Each kernel, and how often it is expected to run."""
    for step in fuser.fuse(block):
        if isinstance(step, GpuKernel):
            yield step, count
            continue
        repeats = max(step.expected_iterations, 1) if isinstance(step, ir.Loop) else 1
        for inner in walk.blocks(step):
            yield from _kernels(inner, fuser, count * repeats)


def _cycles(kernel: GpuKernel, blocks: int, threads: int, device: Properties) -> float:
    """Of its work, on `blocks` multiprocessors that run `threads` each."""
    cells_for_each = math.ceil(sum(math.prod(part.shape) for part in kernel.parts) / (blocks * threads))
    latency = (_L1_LATENCY if blocks == 1 else _L2_LATENCY) * (1 + len(kernel.reductions))
    operations = 0
    for statement in kernel.statements:
        is_double = statement.value.dtype.char in "dD"
        arithmetic = cost(statement.value) - len(walk.loads(statement.value)) + 1
        operations += (
            math.prod(statement.shape) * arithmetic * (device.float32_to_float64 if is_double else 1)
        )
    repeats = kernel.loop.expected_iterations if kernel.loop else 1
    return repeats * max(cells_for_each * latency, operations / (blocks * _FLOAT32_LANES))
