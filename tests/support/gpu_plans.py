"""The workloads as the CUDA back end gets them, at sizes that are never run."""

import functools

import numpy as np
import pytest

import stencil_nb
from stencil_nb.bench.cell_files import workload
from stencil_nb.compile.backends import cuda
from stencil_nb.compile.backends.cuda.codegen.module import generate
from stencil_nb.compile.backends.cuda.codegen.tiles.selection import best_kernels
from stencil_nb.compile.schedule.gpu.cards import CARDS
from stencil_nb.compile.schedule_settings import parse_settings

LARGE = {
    **dict.fromkeys(["jacobi2d", "gray_scott", "wave_loops", "flame"], 8192),
    **dict.fromkeys(["heat3d", "heat3d_fluxes", "acoustic3d"], 512),
    "red_black": 8193,
    "navier_stokes3d": 256,
}
_SMALL = 41


@functools.cache
def large_program(name, dtype=None):
    """Its arrays' pages are never touched."""
    cell, namespace = workload(name, (_SMALL, 7))
    namespace, programs = namespace(), []
    for key, value in namespace.items():
        if isinstance(value, np.ndarray) and value.ndim > 1:
            namespace[key] = np.empty(np.add(value.shape, LARGE[name] - _SMALL), dtype or value.dtype)
    namespace["n"] = LARGE[name]

    def catch(program, *_):
        programs.append(program)
        raise NotImplementedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(stencil_nb.CompileError):
        patch.setattr(cuda, "build", catch)
        stencil_nb.run(f"{cell}\n# {dtype}\n", namespace, "cupy:emulated", strict=True)
    return programs[0]


def large_module(name, schedule="", dtype=None):
    return generate(large_program(name, dtype), parse_settings(schedule), CARDS["H100"].properties)


def chosen_kernel(module, card, spills=lambda source: False):
    """For its one loop in tiles, or None."""
    (phase,) = module.control.tiled
    return next(best_kernels(module, phase, CARDS[card].properties, spills), None)
