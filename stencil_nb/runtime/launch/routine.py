"""What the launches of one region in one run have in common. It refers to none of the user's objects."""

from stencil_nb.compile.backends.control_flow import DirectCall
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.bindings import bindings_of
from stencil_nb.runtime.session.float_warnings import WarningPolicy
from stencil_nb.runtime.session.session import Session


class Routine:
    def __init__(self, session: Session, ready: Ready) -> None:
        lowered, program = ready.lowered, ready.lowered.program
        self.loop, self.traffic, self.bindings = program.loop, lowered.traffic, bindings_of(lowered)
        self.span = self.loop.span if self.loop else None
        self.policy, self.written_bytes = _policy_for(session, ready), lowered.written_bytes
        self.is_repeatable = not (self.loop or lowered.footprint.stores)
        """It writes no input, so NumPy can simply run it again."""
        self.is_in_place, self.is_timed = ready.build.main.device is None, not program.sharded
        self.looks_at_each = ready.error_state.can_raise and not session.target.has_float_flags
        """A device has no flags, and the next iteration could overwrite an infinity that has to raise."""
        self.may_abandon = not (program.sharded or session.target.has_remote_ranks)
        self.numpy_seconds = lowered.estimates.numpy_seconds
        self.launches = 0
        self.direct: DirectCall | None = None
        self.listed_in: object = None
        """The report's list of kernels, once it has this region's."""


def _policy_for(session: Session, ready: Ready) -> WarningPolicy | None:
    """`check` runs every iteration in NumPy anyway, and CuPy does not warn of its own arrays."""
    lowered, state = ready.lowered, ready.error_state
    can_warn = (lowered.hazards.can_warn and not lowered.program.on_device) or ready.match.host_errors
    is_pooled = state.can_raise and lowered.program.sharded  # Another rank may have errors in its scalars.
    if not state.watched or session.options.check or not (can_warn or is_pooled):
        return None
    return WarningPolicy(
        state,
        lowered.hazards,
        lowered.ledger if session.ledgers is None else session.ledgers[lowered],
        lowered.iteration_work,
        lowered.estimates.numpy_seconds,
        can_roll_back=not (ready.is_contended or lowered.program.sharded),
    )
