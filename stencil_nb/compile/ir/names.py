"""Readable, distinct names for symbols in a listing. A hint may be any text, such as a key of a dict."""

import keyword
import re
import unicodedata
from collections.abc import Hashable, Iterable

_MARK = "\N{MIDDLE DOT}"
"""Ends a provisional name. Python takes it for part of an identifier, and `\\w` does not."""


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
        # Python reads an identifier in this form, in which a script letter equals the plain one.
        stem = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", unmarked(hint))).strip("_")[:32]
        return self._take(stem if stem.isidentifier() else "value")

    def _take(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


class ProvisionalNames(Names):
    """Names that give way to every word which the printer itself writes, so that it need not list them.

    Each carries a mark until the text is complete. The words without one are then the printer's own:

        for i in range(n·): u·[i] = i·      ->      for i in range(n): u[i] = i_2
    """

    def __init__(self, keywords: Iterable[str] = (), comment: str = "#") -> None:
        super().__init__(keywords)
        not_variables = rf'{comment}.*|"[^"\n]*"|(?:\.|::|->)\w+(?![\w{_MARK}])'
        self._words = re.compile(rf"{not_variables}|(\w+)({_MARK}?)")
        self.final: list[str] = []
        """The names that stand in the resolved text."""

    def fresh(self, hint: str) -> str:
        return super().fresh(hint) + _MARK

    def resolve(self, text: str) -> str:
        words = dict.fromkeys(self._words.findall(text))
        own = {word for word, mark in words if not mark}
        self._taken |= own
        final = {word: self._take(word) if word in own else word for word, mark in words if mark}
        self.final = list(final.values())
        return self._words.sub(lambda found: final[found[1]] if found[2] else found[0], text)


def unmarked(text: str) -> str:
    """For a use outside the text that is resolved."""
    return text.replace(_MARK, "")
