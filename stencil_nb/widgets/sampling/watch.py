"""Follow a field through a run: a variable, or an expression of variables."""

import contextlib
import difflib
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.errors import RankError
from stencil_nb.runtime.session.observer import Progress
from stencil_nb.widgets.sampling.fields import Curve, Cut, Image, Unplottable, sample
from stencil_nb.widgets.sampling.origin import Origin, origin_of

Lookup = Callable[[str], Any]


def _names(code: types.CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part))
    return [*code.co_names, *inner]


class Watch:
    def __init__(self, text: str, option: str = "--live") -> None:
        self.text, self._option = text, option
        self._code = compile(text, "<field>", "eval", dont_inherit=True)
        self.names = _names(self._code)
        self.latest: Curve | Image | str = f"Waiting for {text}."
        """The newest sample, or the reason that there is none."""
        self.cut = Cut()
        self.shape: tuple[int, ...] = ()
        self._variables: dict[str, Any] | None = None
        self._is_local = False

    def during_run(self, progress: Progress, namespace: Mapping[str, Any]) -> None:
        variables = self._look_up(progress.lookup)
        if self.text.isidentifier() and not variables:
            return
        self._is_local = any(value is not namespace.get(name) for name, value in variables.items())
        self._variables = variables
        if self.text.isidentifier():
            progress.inspect(variables[self.text], self._take)
        elif not self._take_on_the_device(progress, variables):
            progress.fetch()
            self.again()

    def _take_on_the_device(self, progress: Progress, variables: dict[str, Any]) -> bool:
        """NumPy hands work on CuPy's arrays to CuPy. A user's function could read any array, though."""
        if not all(
            value is np or type(value) is np.ndarray or np.isscalar(value) for value in variables.values()
        ):
            return False

        def evaluate(arrays: list[str], held: dict[str, Any]) -> None:
            if arrays:
                name, *others = arrays
                progress.inspect(variables[name], lambda array: evaluate(others, held | {name: array}))
            else:
                self._take(eval(self._code, variables | held))

        try:
            with np.errstate(all="ignore"):
                evaluate([name for name, value in variables.items() if type(value) is np.ndarray], {})
        except RankError:
            raise
        except Exception:
            return False
        return True

    def after_run(self, namespace: Mapping[str, Any]) -> None:
        # A function's local keeps its last frame: a global of the same name may be the initial state.
        if not self._is_local:
            self._variables = self._look_up(namespace.__getitem__) or self._variables
        if self._variables or not self.text.isidentifier():
            self.again()
        else:
            arrays = {
                name.lower(): name for name, value in namespace.items() if isinstance(value, np.ndarray)
            }
            nearest = difflib.get_close_matches(self.text.lower(), arrays, n=1)
            hint = f" Did you mean {arrays[nearest[0]]}?" if nearest else ""
            self.latest = f"{self._option}: there is no variable named {self.text}.{hint}"

    def again(self) -> None:
        """Sample the variables as they were last seen. They have to be on the host."""
        try:
            with np.errstate(all="ignore"):
                value = eval(self._code, dict(self._variables or {}))
        except Exception as error:
            self.latest = f"{self._option}: {self.text} raises {type(error).__name__}: {error}"
        else:
            self._take(value)

    def origin(self) -> Origin:
        """Of the latest sample."""
        return origin_of(self.text, self.shape, self._variables or {})

    def index_of_the_cut(self, axis: int) -> int:
        return self.shape[axis] // 2 if self.cut.index is None else min(self.cut.index, self.shape[axis] - 1)

    def _look_up(self, lookup: Lookup) -> dict[str, Any]:
        found = {}
        for name in self.names:
            with contextlib.suppress(KeyError):
                found[name] = lookup(name)
        return found

    def _take(self, value: Any) -> None:
        try:
            self.latest, self.shape = sample(self.text, value, self.cut), tuple(value.shape)
        except Unplottable as reason:
            self.latest = f"{self._option}: {reason}"
