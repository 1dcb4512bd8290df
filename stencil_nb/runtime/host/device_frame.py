"""The further hooks for a target that works on copies of the arrays. `escape` gives the rule for them."""

from typing import Any

from stencil_nb.runtime.dispatch.outcomes import Ready, Skip
from stencil_nb.runtime.host import escape
from stencil_nb.runtime.host.frame import Frame
from stencil_nb.runtime.session.session import Session


def frame_class(session: Session) -> type[Frame]:
    return DeviceFrame if session.needs_syncs else Frame


class DeviceFrame(Frame):
    def try_on_device(self, number: int, must_be_exact: bool) -> bool:
        """As `try_expression`, but the arrays stay on the device if capture understands the whole expression.

        After False, `runs_as_written` says that Python can evaluate the expression without reading an array.
        """
        self.runs_as_written = bool(self.session.suspended)
        if self.runs_as_written or not self.session.mirrors:
            return False
        outcome = self._sites[number].offer(self.session, self.roots)
        self.runs_as_written = isinstance(outcome, Skip)
        if (
            isinstance(outcome, Ready)
            and (outcome.lowered.is_exact or not must_be_exact)
            and self._run(self._sites[number], outcome)
        ):
            return True
        if not self.runs_as_written:
            self.sync_to_host()
        return False

    def sync_if_array(self, value: Any) -> Any:
        """For a value that Python is about to test or print."""
        if not escape.is_array_free(value):
            self.sync_to_host()
        return value

    def sync_before_unpacking(self, value: Any) -> Any:
        if type(value) not in (tuple, list):
            self.sync_to_host()
        return value

    def sync_before_getattr(self, owner: Any, name: str) -> None:
        if self.session.mirrors and not escape.is_plain_attribute(owner, name):
            self.sync_to_host()

    def sync_on_return(self) -> None:
        if not self._call.keeps_device_data:
            self.sync_to_host()

    def output_callee(self, function: Any) -> Any:
        """For the `print` or `append` of a statement, which may be the user's own function of that name."""
        if escape.is_plain_output(function):
            return function

        def after_syncing(*args: Any, **keywords: Any) -> Any:
            self.sync_to_host()
            return self.exempt_callee(function)(*args, **keywords)

        return after_syncing
