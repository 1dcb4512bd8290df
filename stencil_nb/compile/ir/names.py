"""Readable, distinct names for symbols in a listing. A hint may be any text, such as a key of a dict."""

import functools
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
        self._numbers: dict[str, int] = {}
        """The last that has been tried after each stem."""

    def of(self, thing: Hashable, hint: str) -> str:
        """The name of `thing`, made from `hint` the first time."""
        if thing not in self._given:
            self._given[thing] = self.fresh(hint)
        return self._given[thing]

    def fresh(self, hint: str) -> str:
        return self._take(_stem(hint))

    def _take(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._numbers[stem] = number = self._numbers.get(stem, 1) + 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


@functools.lru_cache(maxsize=1024)
def _stem(hint: str) -> str:
    # Python reads an identifier in this form, in which a script letter equals the plain one.
    stem = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", unmarked(hint))).strip("_")[:32]
    return stem if stem.isidentifier() else "value"


class ProvisionalNames(Names):
    """Names that give way to every word which the printer itself writes, so that it need not list them.

    Each carries a mark until the text is complete. The words without one are then the printer's own:

        for i in range(n·): u·[i] = i·      ->      for i in range(n): u[i] = i_2
    """

    def __init__(self, keywords: Iterable[str] = (), comment: str = "#") -> None:
        super().__init__(keywords)
        not_variables = rf'{comment}.*|"[^"\n]*"|(?:\.|::|->)\w+(?![\w{_MARK}])'
        self._words = re.compile(rf"({not_variables}|\w+{_MARK}?)")
        self.final: list[str] = []
        """The names that stand in the resolved text."""

    def fresh(self, hint: str) -> str:
        return super().fresh(hint) + _MARK

    def resolve(self, text: str) -> str:
        parts = self._words.split(text)
        words = parts[1::2]
        own = dict.fromkeys(words)
        self._taken.update(own)
        stems = [word[:-1] for word in own if word[-1] == _MARK and word[:-1].isidentifier()]
        final = {stem + _MARK: self._take(stem) if stem in own else stem for stem in stems}
        self.final = list(final.values())
        parts[1::2] = map(final.get, words, words)
        return "".join(parts)


def unmarked(text: str) -> str:
    """For a use outside the text that is resolved."""
    return text.replace(_MARK, "")
