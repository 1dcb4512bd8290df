"""Follow a variable by name through a run."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from stencil_nb.runtime.observer import Progress
from stencil_nb.widgets.fields import Curve, Image, Unplottable, sample


class Watch:
    def __init__(self, name: str) -> None:
        self.name = name
        self.latest: Curve | Image | str = f"Waiting for a variable named {name}."
        """The newest sample, or the reason that there is none."""
        self._found = False
        self._is_local = False

    def during_run(self, progress: Progress, namespace: Mapping[str, Any]) -> None:
        try:
            value = progress.lookup(self.name)
        except KeyError:
            return
        self._is_local = value is not namespace.get(self.name)
        progress.inspect(value, self._take)

    def after_run(self, namespace: Mapping[str, Any]) -> None:
        # A function's local keeps its last frame: a global of the same name may be the initial state.
        if self.name in namespace and not self._is_local:
            self._take(namespace[self.name])
        elif not self._found:
            arrays = {
                name.lower(): name for name, value in namespace.items() if isinstance(value, np.ndarray)
            }
            nearest = difflib.get_close_matches(self.name.lower(), arrays, n=1)
            hint = f" Did you mean {arrays[nearest[0]]}?" if nearest else ""
            self.latest = f"--live: there is no variable named {self.name}.{hint}"

    def _take(self, value: object) -> None:
        self._found = True
        try:
            self.latest = sample(self.name, value)
        except Unplottable as reason:
            self.latest = f"--live: {reason}"
