"""What `np.errstate` and the warning filters would make of a floating-point error just now."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.float_errors import NO_ERROR, NUMPYS_SETTINGS, FloatError

WORDING = {
    FloatError.DIVIDE: "divide by zero",
    FloatError.OVERFLOW: "overflow",
    FloatError.INVALID: "invalid value",
}
SETTINGS = {"divide": FloatError.DIVIDE, "over": FloatError.OVERFLOW, "invalid": FloatError.INVALID}
_OPERATIONS = [name for name, value in vars(np).items() if isinstance(value, np.ufunc)] + ["cast", "reduce"]


class ErrorState(NamedTuple):
    watched: FloatError
    """The signs that matter. None does where all is ignored."""
    can_raise: bool
    """An error may end the program or run its code, so it has to happen on the very line and step."""
    minds_underflow: bool

    def on_ranks(self) -> "ErrorState":
        """Distributed arrays cannot be left to NumPy, so there an underflow is traced as the others are."""
        if not self.minds_underflow:
            return self
        return ErrorState(self.watched | FloatError.UNDERFLOW, True, False)


_latest: tuple[object, object, ErrorState] = object(), [], ErrorState(NO_ERROR, False, False)
"""NumPy's settings, the filters, and what they came to."""


def error_state() -> ErrorState:
    global _latest
    settings, filters, state = _latest
    if settings is not NUMPYS_SETTINGS.get(None) or filters != warnings.filters:
        present: list[Any] = list(warnings.filters)
        state = _error_state(tuple(np.geterr().items()), tuple(present))
        _latest = NUMPYS_SETTINGS.get(None), present, state
    return state


@functools.lru_cache(maxsize=32)
def _error_state(settings: tuple[tuple[str, str], ...], filters: tuple[Any, ...]) -> ErrorState:
    modes, watched, can_raise = dict(settings), NO_ERROR, False
    for setting, kind in SETTINGS.items():
        actions = _actions(WORDING[kind], filters) if modes[setting] == "warn" else {modes[setting]}
        watched |= kind | FloatError.NOT_FINITE if actions != {"ignore"} else NO_ERROR
        can_raise |= not actions.isdisjoint(("error", "raise", "call", "log", "print"))
    under = _actions("underflow", filters) if modes["under"] == "warn" else {modes["under"]}
    return ErrorState(watched, can_raise, under != {"ignore"})


def _actions(wording: str, filters: tuple[Any, ...]) -> set[str]:
    """Those that the filters may take, whatever the operation, the module and the line."""
    found: set[str] = set()
    messages = [f"{wording} encountered in {kind}{name}" for name in _OPERATIONS for kind in ("", "scalar ")]
    for action, pattern, category, module, line in filters:
        if issubclass(RuntimeWarning, category):
            unmatched = [text for text in messages if pattern is not None and not _matches(pattern, text)]
            found |= {action} if len(unmatched) < len(messages) else set()
            messages = messages if module or line else unmatched
    return found | ({"default"} if messages else set())


def _matches(pattern: Any, text: str) -> bool:
    return bool(pattern == text if isinstance(pattern, str) else pattern.match(text))
