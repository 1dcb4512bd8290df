"""What can be known of a GPU's tiles without a card: the plans, their registers, and their traffic.

python benchmarks/gpu_plans.py
"""

import contextlib
import functools
from unittest import mock

import numpy as np

import stencil_nb
from stencil_nb.bench.cell_files import workload
from stencil_nb.compile.backends import cuda
from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.cuda.codegen.module import generate
from stencil_nb.compile.backends.cuda.codegen.tiles.selection import best_kernels, without_tiles
from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.schedule.gpu.cards import CARDS
from stencil_nb.compile.schedule_settings import parse_settings

LARGE = {
    **dict.fromkeys(["jacobi2d", "gray_scott", "wave_loops", "flame"], 8192),
    **dict.fromkeys(["heat3d", "heat3d_fluxes", "acoustic3d"], 512),
    "red_black": 8193,
    "navier_stokes3d": 256,
}
COUNTED = {"jacobi2d": 1024, "gray_scott": 1024, "wave_loops": 1024, "heat3d": 128, "acoustic3d": 96}
"""Sizes that the emulator gets through in a minute or so."""
_SMALL = 41


@functools.cache
def large_program(name, dtype=None):
    """As the CUDA back end gets it. It is never run, and its arrays' pages are never touched."""
    cell, namespace = workload(name, (_SMALL, 7))
    variables = namespace()
    variables["n"] = LARGE[name]
    for key, value in variables.items():
        if isinstance(value, np.ndarray) and value.ndim > 1:
            variables[key] = np.empty(np.add(value.shape, LARGE[name] - _SMALL), dtype or value.dtype)
    refusing = mock.patch.object(cuda, "build", side_effect=NotImplementedError)
    with refusing as build, contextlib.suppress(stencil_nb.CompileError):
        stencil_nb.run(f"{cell}\n# {dtype}\n", variables, "cupy:emulated", strict=True)
    return build.call_args_list[0].args[0]


def large_module(name, schedule="", dtype=None):
    return generate(large_program(name, dtype), parse_settings(schedule), CARDS["H100"].properties)


def chosen_kernel(module, card, spills=lambda source: False):
    """For its one loop in tiles, or None."""
    (phase,) = module.control.tiled
    return next(best_kernels(module, phase, CARDS[card].properties, spills), None)


def built_kernel(module, card):
    return chosen_kernel(module, card, lambda source: nvrtc.spills(source, CARDS[card].architecture))


def modelled_gain(module, kernel, card):
    single = without_tiles(module, *module.control.tiled, CARDS[card].properties)
    return single.seconds / kernel.solution.estimate.seconds if kernel else 1


def bytes_of_a_step(name, size, steps, schedule):
    """With a perfect cache within each launch, and with none that blocks share.

    The difference between two runs leaves out the last step, which has no tiles.
    """
    counts = []
    for more in (0, steps):
        cell, namespace = workload(name, (size, 1 + more))
        with availability.hardware("emulated").counting() as traffic:
            stencil_nb.run(cell, namespace(), "cupy:emulated", strict=True, schedule=schedule)
        counts.append((traffic.read + traffic.written, traffic.read_by_blocks + traffic.written_by_blocks))
    return tuple(np.subtract(counts[1], counts[0]) / steps)


def print_plans():
    print(
        "| Workload | Card | Plan | Registers | Spilled | Gain by the model | Its bound |\n"
        + "|---" * 7
        + "|"
    )
    for name in LARGE:
        module = large_module(name)
        for card in CARDS:
            cells = ["no tiles", "", "", "", ""]
            if kernel := built_kernel(module, card):
                compiled = nvrtc.compile_source(module.source_with(kernel), CARDS[card].architecture, False)
                gain, solution = f"{modelled_gain(module, kernel, card):.1f}", kernel.solution
                cells = [solution.settings, *compiled.usage[kernel.name], gain, solution.estimate.bound]
            print("|", " | ".join(map(str, [name, card, *cells])), "|", flush=True)


def print_traffic():
    print("\n| Workload | Size | Depth | Share of the bytes | If tiles share no cache |\n" + "|---" * 5 + "|")
    for name, size in COUNTED.items():
        solution = built_kernel(large_module(name), "H100").solution
        single, _ = bytes_of_a_step(name, size, 2, "depth=1")
        shares = [
            count / single
            for count in bytes_of_a_step(name, size, 2 * solution.plan.depth, solution.settings)
        ]
        print(f"| {name} | {size} | {solution.plan.depth} | {shares[0]:.2f} | {shares[1]:.2f} |", flush=True)


if __name__ == "__main__":
    print_plans()
    print_traffic()
