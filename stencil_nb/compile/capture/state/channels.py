"""Channels: how a compiled loop appends, prints and draws random numbers without leaving compiled code.

A *channel* is a list, a dict, the program's output, or a random generator. Each place that uses one is an
`Effect`, with a *tape* for each value that passes. The loop counts the channel's effects, and the count picks
the row of a tape. The host reads or fills the rows between two batches of iterations:

    history.append(change)      ->      history_tape[count & mask] = change;  count = count + 1

So to a back end a tape is one more input, and a count one more carried scalar. A rollback restores the count,
and so it never has to save a tape.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stencil_nb.compile.capture.state.environment import Location
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.ir.nodes import Buffer, Var


@dataclass(frozen=True)
class Known:
    """An entry of the guards."""

    entry: int


@dataclass(frozen=True)
class Taped:
    """A scalar of this type or an array, from the effect's row of a tape."""

    tape: Buffer
    type: type


@dataclass(frozen=True)
class Applied:
    function: Callable[..., Any]
    args: tuple[Recipe, ...]


Recipe = Known | Taped | Applied
"""How the host makes a value."""


@dataclass(eq=False)
class Effect:
    count: Var
    """The channel's count after it. Only an effect whose count is set in the program has been kept."""
    action: Applied
    tapes: list[Buffer]
    """Of a draw: the one that the action's result fills."""
    repeats: int
    """The most times that one iteration may take it."""
    site: int
    """The identity of its node in the syntax tree."""


class Role(enum.Enum):
    CONTAINER = enum.auto()
    OUTPUT = enum.auto()
    GENERATOR = enum.auto()


@dataclass(eq=False)
class OpenChannel:
    """A channel, as it is while the loop is being captured."""

    role: Role
    name: str
    owner: HostValue
    count: Location
    order: Buffer | None
    effects: list[Effect] = field(default_factory=list)


@dataclass(frozen=True)
class Channel:
    role: Role
    owner: int
    """Its entry in the guards."""
    effects: dict[int, Effect]
    """By their numbers. A generator's take turns in this order."""
    order: Buffer | None
    """Where there are several and a run decides their order: a tape of their numbers."""
    count: Var
    count_at_head: Var
    """At the start of the last iteration that was begun."""

    @property
    def tapes(self) -> list[Buffer]:
        own = [tape for effect in self.effects.values() for tape in effect.tapes]
        return [*own, self.order] if self.order else own

    @property
    def most_in_an_iteration(self) -> int:
        return sum(effect.repeats for effect in self.effects.values())

    @property
    def iterations(self) -> int:
        """How many iterations the tapes last for."""
        rows = min((tape.shape[0] for tape in self.tapes), default=1 << 30)
        return max(rows // self.most_in_an_iteration, 1)
