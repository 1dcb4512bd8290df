"""Compiled code on distributed arrays starts only where every rank is about to start the same code.

Under `mpiexec`, each rank runs the script and captures for itself. After `if rank == 0: print(n)`, rank 0
may have cut a loop into pieces that the other ranks have compiled whole, and their messages would not match.
So the ranks compare fingerprints before each launch, and a rank with a larger region offers a smaller one.
"""

import contextvars

import numpy as np

from stencil_nb.compile.errors import Span
from stencil_nb.runtime.dispatch.builds import build_for, build_key
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.outcomes import Match
from stencil_nb.runtime.session.error_state import ErrorState
from stencil_nb.runtime.session.interrupts import Interrupts
from stencil_nb.runtime.session.session import Session

single_operation: contextvars.ContextVar[str | None] = contextvars.ContextVar("operation", default=None)
"""The name of an operation on distributed arrays that is compiled by itself, and has no smaller parts."""


def agree(
    session: Session, lowered: Lowered, match: Match, span: Span, iterations: range, state: ErrorState
) -> bool:
    """Whether every rank has this program with these arguments. If one has to compile, all of them do."""
    from stencil_nb.compile.backends.mpi.spmd.agreement import Proposal, Verdict, propose
    from stencil_nb.compile.backends.mpi.spmd.executable import Executable

    fingerprint, settings, interrupts = lowered.fingerprint, session.options.settings, session.interrupts
    scalars = [np.asarray(match.values[entry]).tolist() for entry in fingerprint.scalars]
    arrays = [match.values[entry].__sharding__().creation_number for entry in fingerprint.arrays]
    text = f"{fingerprint.text}{scalars, arrays, iterations.start, iterations.step, settings}"
    text += str(state) * state.can_raise
    text += " on GPUs" * session.target.has_gpu_ranks
    operation, key = single_operation.get(), build_key(session, lowered.program, False)
    place, size = (operation, ()) if operation else (f"line {span.line}", fingerprint.size)
    verdict = propose(Proposal(place, text, size, key not in lowered.builds, interrupts.pending > 0))
    while verdict is Verdict.BUILD:
        lowered.builds.pop(key, None)
        build_for(session, lowered)
        verdict = propose(Proposal(place, text, size, False, interrupts.pending > 0))
    if verdict is Verdict.SHRINK:
        return False
    if session.outermost:
        interrupts.awaits_ranks = verdict is Verdict.GO
    if isinstance(main := getattr(lowered.builds[key], "main", None), Executable):
        main.expect(len(iterations))
    return True


def has_view_of_a_block(lowered: Lowered, match: Match) -> bool:
    """Whether a NumPy input is part of a distributed one. The program would take them for two arrays."""
    parts = (match.values[entry].__sharding__().local for entry in lowered.fingerprint.arrays)
    inputs = (match.values[entry] for entries in lowered.capture.members.values() for entry in entries)
    plain = [array for array in inputs if isinstance(array, np.ndarray)]
    return any(np.may_share_memory(part.values, array) for part in parts if part.is_lent for array in plain)


def fewest_iterations(iterations: range, is_last: bool, interrupts: Interrupts) -> tuple[range, bool]:
    """As many as every rank can run compiled, and whether some rank can then go no further."""
    from stencil_nb.compile.backends.mpi.spmd.agreement import allreduce_min

    reach, all_interrupted = allreduce_min([2 * len(iterations) + (not is_last), interrupts.pending > 0])
    interrupts.awaits_ranks = not all_interrupted
    count, goes_on = divmod(reach, 2)
    return iterations[: 0 if all_interrupted and not interrupts.mid_step else count], not goes_on
