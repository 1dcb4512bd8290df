"""The subscripts of `np.einsum`, as a label for each axis."""

import string
from collections import Counter
from collections.abc import Sequence
from types import EllipsisType

Label = str | int
"""A letter, or for an axis that an ellipsis stands for, its negative position among those."""
Labels = tuple[Label, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def parse(subscripts: str, ndims: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. NumPy must have accepted the subscripts."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [
        _expanded(term, ndim - len(term.replace("...", "")))
        for term, ndim in zip(inputs.split(","), ndims, strict=True)
    ]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if counts[letter] == 1)
    return terms, _expanded(output, sum(isinstance(label, int) for label in counts))


def _expanded(term: str, hidden: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return (*before, *range(-hidden if ellipsis else 0, 0), *after)


def spelled(sublist: Sequence[int | EllipsisType]) -> str:
    """One operand's subscripts, from the form that numbers its axes. Raises KeyError for a bad number."""
    spellings: dict[object, str] = dict(enumerate(_LETTERS))
    spellings[...] = "..."
    return "".join(spellings[item] for item in sublist)
