"""Readable, distinct names for symbols in a listing."""

import keyword
import re
from collections.abc import Hashable, Iterable


class Names:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._given: dict[Hashable, str] = {}

    def of(self, thing: Hashable, hint: str) -> str:
        """The name of `thing`, made from `hint` the first time."""
        if thing not in self._given:
            self._given[thing] = self.fresh(hint)
        return self._given[thing]

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"\W+", "_", hint).strip("_")[:32]
        stem = stem if stem.isidentifier() else "value"
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name
