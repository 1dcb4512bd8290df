"""The ways of writing one program for XLA. None changes a result, and each platform has its own choice."""

import os
from dataclasses import dataclass, replace

from stencil_nb.compile.errors import TargetError

PATTERNS_VARIABLE = "STENCIL_NB_XLA"


@dataclass(frozen=True)
class Patterns:
    """benchmarks/README.md describes each, under "XLA patterns"."""

    writes: str = "by_size"
    stepped: str = "select"
    boundaries: str = "separate"
    rolls: str = "select"
    unroll: str = "on"
    barriers: str = "on"
    donate: str = "on"
    hoist: str = "off"


CHOICES = {
    "writes": ("by_size", "select", "update", "scatter"),
    "stepped": ("select", "update", "scatter"),
    "boundaries": ("separate", "merged"),
    "rolls": ("select", "concatenate"),
    **dict.fromkeys(("unroll", "barriers", "donate", "hoist"), ("on", "off")),
}
_ON_ACCELERATORS = Patterns(writes="select", boundaries="merged", rolls="concatenate")
FOR_TRANSFORMS = Patterns(writes="update", stepped="update", unroll="off", barriers="off")
"""A select computes elements that it then drops, and a NaN among those would spoil a gradient."""


def patterns_for(platform: str) -> Patterns:
    patterns = Patterns() if platform == "cpu" else _ON_ACCELERATORS
    for setting in os.environ.get(PATTERNS_VARIABLE, "").replace(",", " ").split():
        name, _, choice = setting.partition("=")
        if choice not in CHOICES.get(name, ()):
            allowed = ", ".join(f"{each}={'|'.join(choices)}" for each, choices in CHOICES.items())
            raise TargetError(f"{PATTERNS_VARIABLE} holds {setting!r}. It takes {allowed}.")
        patterns = replace(patterns, **{name: choice})
    return patterns
