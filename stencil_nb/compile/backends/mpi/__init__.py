"""Numba kernels on MPI ranks, each of which runs its own static program on its own slabs."""

from stencil_nb.compile import backends
from stencil_nb.compile.backends import numba
from stencil_nb.compile.backends.mpi.explain import rank_listing
from stencil_nb.compile.backends.mpi.notebook import cluster
from stencil_nb.compile.backends.mpi.notebook import executable as notebook
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.distribute.partition import NotDistributable
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.passes.shorten import without_short_cuts
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.machine import usable_cores


def pipeline(settings: ScheduleSettings) -> list[Pass]:
    return [Pass(without_short_cuts)]


def listing(program: Program, stage: str, place: str, settings: ScheduleSettings) -> str:
    is_collective = program.sharded and not place
    ranks = world.communicator().size if is_collective else cluster.rank_count(int(place) if place else None)
    try:
        return rank_listing(program, ranks, settings)
    except NotDistributable as reason:
        return f"# Not distributed, because {reason}.\n{numba.listing(program, 'numba', '', settings)}"


def build(
    program: Program, place: str, threads: int, fast_math: bool, settings: ScheduleSettings
) -> backends.Executable:
    """The default number of threads is this machine's, so ranks work out their own instead."""
    total = None if threads == usable_cores() else threads
    if program.sharded:
        from stencil_nb.compile.backends.mpi.spmd import executable as spmd

        return spmd.Executable(program, total, fast_math, settings)
    if world.is_a_rank():
        return numba.build(program, "", threads, fast_math, settings)
    try:
        return notebook.Executable(program, int(place) if place else None, total, fast_math, settings)
    except NotDistributable as reason:
        return notebook.AtHome(program, threads, fast_math, settings, str(reason))
