"""What the user has asked the panel to show, and how the magic's options spell it."""

import ast
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

SEQUENTIAL_MAPS = ("viridis", "inferno", "magma", "plasma", "cividis", "turbo", "gray")
DIVERGING_MAPS = ("coolwarm", "RdBu", "PuOr", "BrBG")
COLOUR_MAPS = ("auto", *SEQUENTIAL_MAPS, *DIVERGING_MAPS)
"""Matplotlib's names. As there, `_r` at the end reverses a map."""

_AXIS = re.compile(r"(?P<name>[^\[\]=:,]+)(\[(?P<unit>[^\[\]]*)\])?\s*(=(?P<places>.+))?")


@dataclass(frozen=True)
class Axis:
    name: str
    unit: str
    expressions: tuple[str, ...]
    """One for an array of coordinates, or two for the first coordinate and the last."""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


@dataclass(frozen=True)
class View:
    fields: Sequence[str]
    axes: Sequence[Axis] = ()
    colour_maps: Sequence[str] = ()
    """One for each field. The last serves for the rest."""
    arrows: Sequence[str] = ()
    """The components of a velocity, along x, y and perhaps z."""


def parse_axis(text: str) -> Axis:
    """From `x[m]=0:L`, `x[m]=coordinates`, or `x[m]` where the coordinates are in `x`."""
    problem = f"{text!r} is not of the form x=0:2, x[m]=0:L, or x[m] for an array of coordinates"
    if not (parts := _AXIS.fullmatch(text.strip())):
        raise ValueError(problem)
    name = parts["name"].strip()
    try:
        # Python's own parser tells the colon between the ends from one in `xs[1:-1]`.
        places = ast.parse(f"_[{parts['places'] or name}]", mode="eval").body
    except SyntaxError:
        raise ValueError(problem) from None
    match places:
        case ast.Subscript(ast.Name(), ast.Slice(ast.expr() as first, ast.expr() as last, None)):
            ends = ast.unparse(first), ast.unparse(last)
            if ends[0] == ends[1]:
                raise ValueError(f"{text!r} needs two different ends")
            return Axis(name, parts["unit"] or "", ends)
        case ast.Subscript(ast.Name(), array) if not isinstance(array, ast.Slice | ast.Tuple | ast.Constant):
            return Axis(name, parts["unit"] or "", (ast.unparse(array),))
        case _:
            raise ValueError(problem)


def parse_colour_map(text: str) -> str:
    names = {name.lower(): name for name in COLOUR_MAPS} | {"grey": "gray"}
    forwards = text.lower().removesuffix("_r")
    if forwards in names and text.lower() != "auto_r":
        return names[forwards] + text.lower().removeprefix(forwards)
    nearest = difflib.get_close_matches(forwards, names, n=1)
    hint = f". Did you mean {names[nearest[0]]}?" if nearest else ""
    raise ValueError(f"unknown colour map {text!r}: the maps are {', '.join(COLOUR_MAPS)}{hint}")
