"""The MPI back end: each rank runs Numba kernels, or CUDA kernels (`gpu/`), on its own blocks.

`compile/distribute/` makes a program for each rank, and `rank/` compiles and runs that program. The ranks
have one of two callers:

- `spmd/`: a script that all ranks run under `mpiexec`, on arrays from `stencil_nb.distributed`.
- `notebook/`: one process with NumPy arrays, which treats the ranks as a device.

A rank cannot stop early without leaving the others waiting, so both callers bound the length of each call.
"""

import functools

from stencil_nb.compile import backends
from stencil_nb.compile.backends import numba
from stencil_nb.compile.backends.mpi.availability import (
    gpu_awareness_setting,
    gpu_named,
    grid_named,
    named_cluster,
)
from stencil_nb.compile.backends.mpi.explain import rank_listing
from stencil_nb.compile.backends.mpi.notebook import cluster
from stencil_nb.compile.backends.mpi.notebook import executable as notebook
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.distribute.decomposition import choose_partition, decomposition_passes
from stencil_nb.compile.distribute.distribution import RankGrid
from stencil_nb.compile.distribute.partition import NotDistributable
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.schedule_settings import ScheduleSettings


def _grid(program: Program, place: str = "") -> RankGrid:
    if grid := grid_named(place):
        return grid
    if program.sharded:
        return (world.communicator().size,)
    if gpu_named(place) == "" and not named_cluster():
        from stencil_nb.compile.backends.cuda import availability

        if not availability.obstacle(""):
            return (availability.gpu_count(),)
    return (cluster.rank_count(None),)


def pipeline(settings: ScheduleSettings) -> list[Pass]:
    """For listings, with the default number of ranks. A pass that refuses a program leaves it as it is."""

    def lenient(original: Pass) -> Pass:
        @functools.wraps(original.function)
        def run(program: Program) -> Program:
            try:
                return original.function(program, *original.arguments)
            except NotDistributable:
                return program

        return Pass(run, makes=original.makes)

    return list(map(lenient, decomposition_passes(lambda program: choose_partition(program, _grid(program)))))


def listing(program: Program, stage: str, place: str, settings: ScheduleSettings) -> str:
    try:
        return rank_listing(program, _grid(program, place), settings, gpu_named(place))
    except NotDistributable as reason:
        return f"# Not distributed, because {reason}.\n{numba.listing(program, 'numba', '', settings)}"


def build(
    program: Program, place: str, threads: int, fast_math: bool, settings: ScheduleSettings
) -> backends.Executable:
    """The default for `threads` counts this machine's cores, so in that case each rank counts its own."""
    total, gpu = threads if settings.has_fixed_threads else None, gpu_named(place)
    if gpu is not None:
        gpu_awareness_setting()  # A bad setting is no failure of the ranks.
    if program.sharded:
        from stencil_nb.compile.backends.mpi.spmd import executable as spmd

        return spmd.Executable(program, grid_named(place), total, fast_math, settings, gpu)
    if world.is_a_rank():
        return numba.build(program, "", threads, fast_math, settings)
    try:
        return notebook.Executable(program, _grid(program, place), total, fast_math, settings, gpu)
    except NotDistributable as reason:
        return notebook.Undistributed(program, threads, fast_math, settings, str(reason))
