"""Floating-point errors that are set to raise, on distributed arrays: all ranks raise together.

The ranks pool their signs, so all roll back to the same iteration. Python then runs that iteration in ever
smaller regions, down to a single operation. NumPy cannot take that one over, so its result stands, and its
signs are reported as NumPy would report them.
"""

import sys
from collections.abc import Iterable

import numpy as np

from stencil_nb.compile.backends import Launch
from stencil_nb.compile.float_errors import NO_ERROR, Census, FloatError
from stencil_nb.runtime.dispatch.rank_agreement import single_operation
from stencil_nb.runtime.session.error_state import SETTINGS, WORDING
from stencil_nb.runtime.session.float_warnings import Unreplayed, warn_at_users_line

_KINDS = {"under": FloatError.UNDERFLOW} | SETTINGS
_WORDING = {FloatError.UNDERFLOW: "underflow"} | WORDING


class RankErrors:
    """All ranks make the same calls."""

    def __init__(self, launch: Launch) -> None:
        from stencil_nb.compile.backends.mpi.spmd import executable

        assert isinstance(launch, executable.Launch)
        self._launch = launch
        self.is_final = bool(single_operation.get())
        """Whether there is no smaller region to go to."""
        self._before = launch.census(of_results=False) if self.is_final else Census()

    def pooled(self, signs: FloatError) -> FloatError:
        from stencil_nb.compile.backends.mpi.spmd.agreement import allreduce_min

        signs |= self._launch.underflows()
        lacking = allreduce_min([kind not in signs for kind in FloatError])
        return FloatError(sum(kind for kind, lacks in zip(FloatError, lacking, strict=True) if not lacks))

    def made(self) -> Census:
        """The infinities and NaNs that the results have, beyond those of the operands."""
        after = self._launch.census(of_results=True)
        return Census(*(max(now - then, 0) for now, then in zip(after, self._before, strict=True)))

    def report(self, found: Iterable[Unreplayed]) -> None:
        found = list(found)
        if found and any(self._before):  # Compiled code raises flags for infinities that it merely passes on.
            infinities, nans = self.made()
            has_made = {FloatError.INVALID: nans, FloatError.UNDERFLOW: True}
            found = [each for each in found if has_made.get(each[1], infinities)]
        modes = {_KINDS[setting]: mode for setting, mode in np.geterr().items()}
        flags = int(sum((kind for _, kind, _ in found), NO_ERROR))
        for _, kind, ((name, _), *_) in found:
            message, handler = f"{_WORDING[kind]} encountered in {name}", np.geterrcall()
            if modes[kind] == "raise":
                raise FloatingPointError(message)
            if modes[kind] == "warn":
                warn_at_users_line(message)
            elif modes[kind] == "print":
                print(f"Warning: {message}", file=sys.stderr)
            elif modes[kind] == "log":
                handler.write(f"Warning: {message}\n")  # type: ignore[union-attr]
            else:
                handler(_WORDING[kind], flags)  # type: ignore[misc, operator]
