"""What a pass is, and how a list of passes is run.

The list for all targets is in this package's `__init__.py`. Each back end's `pipeline` gives its own.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from stencil_nb.compile.ir.nodes import Program
from stencil_nb.system.pacing import give_way


@dataclass(frozen=True)
class Pass:
    function: Callable[..., Program]
    arguments: tuple[Any, ...] = ()
    """They follow the program."""
    makes: tuple[object, ...] = ()
    """What it may add that only its target knows, as `verify` takes them."""

    def run(self, program: Program) -> Program:
        return self.function(program, *self.arguments)


def run_passes(program: Program, passes: Iterable[Pass]) -> Program:
    for each in passes:
        give_way()
        program = each.run(program)
    return program


def names_of(passes: Iterable[Pass]) -> list[str]:
    """As `--show ir:NAME` takes them. A pass that runs again has its turn added: `eliminate_dead_code2`."""
    turns, names = Counter[str](), []
    for name in (each.function.__name__ for each in passes):
        turns[name] += 1
        names.append(name if turns[name] == 1 else f"{name}{turns[name]}")
    return names
