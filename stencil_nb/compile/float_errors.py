"""The floating-point errors that NumPy warns of, as compiled code reports them."""

import enum
from collections.abc import Iterable
from typing import Any

import numpy as np


class FloatError(enum.IntFlag):
    """A sign that NumPy would have warned, and no proof. The first three have NumPy's own values."""

    DIVIDE = 1
    OVERFLOW = 2
    INVALID = 8
    NOT_FINITE = 16
    """From a device, which has no flags: its arrays hold more infinities and NaNs than before."""
    HELD_BEFORE = 32
    """With `NOT_FINITE`: they held some already, which may merely have spread."""


NO_ERROR = FloatError(0)


def count_not_finite(values: Any) -> int:
    """For an array of NumPy, JAX or CuPy, or a number. Where all is finite, this is one pass."""
    with np.errstate(all="ignore"):
        values = values if hasattr(values, "dtype") else np.asarray(values)
        if values.dtype.kind not in "fc" or np.isfinite(values.sum().item()):
            return 0
        return int((values - values != 0).sum())


class FinitenessWatch:
    """Stands in for the flags that a device lacks."""

    def __init__(self) -> None:
        self._count = 0

    def errors(self, counts: Iterable[int]) -> FloatError:
        """Since the last call, given `count_not_finite` of everything that a launch holds."""
        before, self._count = self._count, sum(counts)
        if self._count <= before:
            return NO_ERROR
        return FloatError.NOT_FINITE | (FloatError.HELD_BEFORE if before else NO_ERROR)
