"""A model of a step on many ranks, checked against the compiler's own messages. It starts no ranks.

Usage: python scaling_model.py
"""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import numpy as np
from harness import print_header, print_row

import stencil_nb
from stencil_nb.bench.cell_files import workload
from stencil_nb.compile import boxes
from stencil_nb.compile.backends import numba
from stencil_nb.compile.distribute.decomposition import Decomposition
from stencil_nb.compile.distribute.distribution import Distribution
from stencil_nb.compile.distribute.exchange_plan import tag_at
from stencil_nb.compile.schedule_settings import parse_settings

DEPTHS = 1, 2, 4, 8, 16, 32
_SMALL = 21


@dataclass(frozen=True)
class Machine:
    cell: float
    """Seconds to update one."""
    step: float
    """Seconds that a step takes besides, as to launch a kernel."""
    latency: float
    message: float
    """Seconds that each message of an exchange adds."""
    bandwidth: float


# The two ranks of the README's section, whose latency includes a message.
JACOBI_CORE = Machine(0.45e-9, 0, 1.7e-6, 1.7e-6, 14e9)
HEAT_CORE = Machine(0.94e-9, 0, 1.7e-6, 1.7e-6, 14e9)
# Assumed, and not measured: 24 bytes a cell at 2 TB/s, and a link of 200 Gbit/s for each GPU.
HEAT_GPU = Machine(24 / 2e12, 5e-6, 10e-6, 1e-6, 25e9)


@dataclass(frozen=True)
class Step:
    """That of the rank with the most neighbours, for a star of radius 1 on one field of float64."""

    cells: float
    messages: float
    bytes: float


def least_surface(shape, ranks):
    parts = {cut.axis: cut.parts for cut in Distribution.in_blocks(shape, range(len(shape)), (ranks,)).cuts}
    return tuple(parts.get(axis, 1) for axis in range(len(shape)))


def modelled(shape, grid, depth):
    faces = [min(parts - 1, 2) for parts in grid]
    block = [length / parts for length, parts in zip(shape, grid, strict=True)]
    computed = [side + count * (depth - 1) for side, count in zip(block, faces, strict=True)]
    cells = math.prod(computed)
    read = cells * (1 + sum(count / side for side, count in zip(computed, faces, strict=True)))
    neighbours = sum(faces) if depth == 1 else math.prod(count + 1 for count in faces) - 1
    return Step(cells, neighbours / depth, 8 * (read - math.prod(block)) / depth)


def efficiency(machine, shape, grid, reductions=0):
    """At the best depth, and that depth. A halo reaches no further than the next block."""
    ranks, thinnest = math.prod(grid), min(length / parts for length, parts in zip(shape, grid, strict=True))

    def seconds(depth):
        step = modelled(shape, grid, depth)
        exchange = machine.latency / depth + step.messages * machine.message + step.bytes / machine.bandwidth
        meetings = reductions * (machine.latency + machine.message) * math.ceil(math.log2(ranks))
        return step.cells * machine.cell + machine.step + exchange + meetings

    best = min((depth for depth in DEPTHS if depth <= thinnest), key=seconds)
    return math.prod(shape) * machine.cell / ranks / seconds(best), best


def program_of(name, shape):
    """As a back end gets it. It is never run, and its arrays' pages are never touched."""
    cell, namespace = workload(name, (_SMALL, 7))
    variables = {
        key: np.empty(shape) if np.ndim(value) == len(shape) else value
        for key, value in namespace().items()
        if isinstance(value, np.ndarray | int | float) or callable(value)
    }
    refusing = mock.patch.object(numba, "build", side_effect=NotImplementedError)
    with refusing as build, contextlib.suppress(stencil_nb.CompileError):
        stencil_nb.run(f"{cell}\n# {shape}\n", variables, "numba", strict=True)
    return build.call_args_list[0].args[0]


def counted(program, ranks, depth):
    """The most messages and bytes that any rank receives in a step."""
    decomposition = Decomposition(program, (ranks,), parse_settings(f"halo={depth}"))
    exchanges = [
        [parts for (tag, _), parts in decomposition.receive_sets(rank).items() if tag == tag_at(0)]
        for rank in range(ranks)
    ]
    cells = (sum(boxes.size(box) for parts in messages for _, box in parts) for messages in exchanges)
    return max(map(len, exchanges)) / depth, 8 * max(cells) / depth


def _crossed(grid):
    return "x".join(map(str, grid))


def print_counts():
    print_header("Step", "Ranks", "Halo depth", "Messages", "In the model", "Bytes", "In the model")
    for name, shape in (("heat3d", (384,) * 3), ("jacobi2d", (4320,) * 2)):
        program = program_of(name, shape)
        for ranks, depth in ((8, 1), (8, 4), (27, 1), (27, 4)):
            grid = least_surface(shape, ranks)
            (messages, size), model = counted(program, ranks, depth), modelled(shape, grid, depth)
            figures = f"{messages:g}", f"{model.messages:g}", f"{size:,.0f}", f"{model.bytes:,.0f}"
            print_row(f"`{name}`, {shape[0]}{'²³'[len(shape) - 2]}", _crossed(grid), str(depth), *figures)


def print_forecasts():
    counts = 4, 16, 64, 256
    print_header("Efficiency in the model, on cores", *(f"{ranks} ranks" for ranks in counts))
    for title, machine, shape, reductions in (
        ("2-D Jacobi, 1024²", JACOBI_CORE, (1024,) * 2, 0),
        ("The same, with a reduction in every step", JACOBI_CORE, (1024,) * 2, 1),
        ("2-D Jacobi, 16384²", JACOBI_CORE, (16384,) * 2, 0),
        ("3-D heat, 1024³", HEAT_CORE, (1024,) * 3, 0),
    ):
        shares = (efficiency(machine, shape, least_surface(shape, ranks), reductions)[0] for ranks in counts)
        print_row(title, *(f"{share:.0%}" for share in shares))
    print()
    print_header("3-D heat on 1,024 GPUs: a model", "Blocks", "Efficiency", "With a reduction", "In slabs")
    for side in (1024, 2048, 4096, 8192):
        shape = (side,) * 3
        grid = least_surface(shape, 1024)
        cases = (grid, 0), (grid, 1), ((1024, 1, 1), 0)
        print_row(
            f"{side}³", _crossed(grid), *(f"{efficiency(HEAT_GPU, shape, *each)[0]:.0%}" for each in cases)
        )


def main():
    print_counts()
    print()
    print_forecasts()


if __name__ == "__main__":
    main()
