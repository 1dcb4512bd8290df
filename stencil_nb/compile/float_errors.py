"""The floating-point errors that NumPy warns of, as compiled code reports them."""

import cmath
import contextvars
import enum
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

Result = TypeVar("Result")


class FloatError(enum.IntFlag):
    """A sign that NumPy would have warned, and no proof. The first four have NumPy's own values."""

    DIVIDE = 1
    OVERFLOW = 2
    UNDERFLOW = 4
    """Only on distributed arrays. Other code is left to NumPy where underflows matter."""
    INVALID = 8
    NOT_FINITE = 16
    """Where flags are lacking or say nothing new: an array holds more infinities and NaNs than before."""
    HELD_BEFORE = 32
    """With `NOT_FINITE`: they held some already, which may merely have spread."""


NO_ERROR = FloatError(0)


def with_error_handling(
    action: Callable[[], Result], call: Callable[[str, int], object] | None = None
) -> Result:
    """Ignore floating-point errors in `action`, or pass them to `call`. Underflows are always ignored.

    The settings end with a copy of the context. An interrupt could skip a `with`'s exit, and they would stay.
    """

    def under_settings() -> Result:
        settings = np.errstate(all="call", under="ignore", call=call) if call else np.errstate(all="ignore")
        settings.__enter__()
        return action()

    return contextvars.copy_context().run(under_settings)


RAISED: contextvars.ContextVar[FloatError] = contextvars.ContextVar("raised", default=NO_ERROR)
"""The errors that NumPy has met in a context from `recording_errors`."""


def _record(_: str, flags: int) -> None:
    errors = FloatError.DIVIDE | FloatError.OVERFLOW | FloatError.INVALID
    RAISED.set(RAISED.get() | (errors & flags))


def _recording_context() -> contextvars.Context:
    context = contextvars.Context()
    context.run(np.errstate(all="call", under="ignore", call=_record).__enter__)
    return context


recording_errors = _recording_context().copy
"""Gives a context in which errors are only recorded. That takes a twentieth of the time of `np.errstate`."""
(NUMPYS_SETTINGS,) = _recording_context()
"""The context variable in which NumPy keeps its settings. `np.seterr` gives it a new object."""


class Census(NamedTuple):
    infinities: int = 0
    nans: int = 0


def census_of(values: Any) -> Census:
    """For an array of NumPy, JAX or CuPy, or a number. Where all is finite, this is one pass."""
    if isinstance(values, int | float | complex | np.generic):
        return Census(int(cmath.isinf(values)), int(cmath.isnan(values)))

    def count() -> Census:
        if np.isfinite(values.sum().item()):
            return Census()
        nans = int((values != values).sum())
        return Census(int((values - values != 0).sum()) - nans, nans)

    return with_error_handling(count) if values.dtype.kind in "fc" else Census()


class FinitenessWatch:
    """Stands in for flags. Each array counts apart, since one may lose NaNs while another gains them."""

    def __init__(self) -> None:
        self._counts: Mapping[Hashable, Census] = {}

    def errors(self, counts: Mapping[Hashable, Census]) -> FloatError:
        """Since the last call, given the census of everything that a launch holds."""
        before, self._counts = self._counts, counts
        pairs = [(now, before.get(key, Census())) for key, now in counts.items()]
        has_more_infinities = any(now.infinities > then.infinities for now, then in pairs)
        if not (has_more_infinities or any(now.nans > then.nans for now, then in pairs)):
            return NO_ERROR
        # No infinity comes of a NaN.
        held = (then.infinities or (then.nans and not has_more_infinities) for then in before.values())
        return FloatError.NOT_FINITE | (FloatError.HELD_BEFORE if any(held) else NO_ERROR)
