"""Which location a name stands for."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field

from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.environment import Location
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Value
from stencil_nb.compile.errors import WouldRaise

CONTINUED, BROKE, RETURNED, RESULT = "<continued>", "<broke>", "<returned>", "<result>"
FLAGS = (CONTINUED, BROKE, RETURNED)


@dataclass
class Scope:
    """A cell, a function that the host is running, or an inlined call."""

    filename: str
    globals: HostValue
    calls: tuple[Hashable, ...] = ()
    """The inlined calls that lead here. The same on every attempt at a capture."""
    private: frozenset[str] = frozenset()
    """The locals of an inlined call."""
    cells: HostValue | None = None
    cell_names: dict[str, int] = field(default_factory=dict)
    """The position in `cells` of each variable that lives in a closure cell."""
    mapping: HostValue | None = None
    """The locals of `exec`, where they are not the globals."""
    inner: dict[str, Hashable] = field(default_factory=dict)
    """The variables of the comprehensions that are being evaluated, each with its owner."""
    enclosing: "Scope | None" = None
    """Of a function defined inside the region: where its free variables live."""
    declared_global: frozenset[str] = frozenset()
    has_closures: bool = False

    @property
    def is_function(self) -> bool:
        return bool(self.calls or self.cells)

    def own(self, name: str) -> Location:
        return Location(self.calls, name)

    def location(self, b: Builder, name: str) -> Location:
        return self._local(b, name) or b.env.location(self.mapping or self.globals, name)

    def _local(self, b: Builder, name: str) -> Location | None:
        if name in self.inner:
            return Location(self.inner[name], name)
        if name in self.private:
            return self.own(name)
        if self.cells is not None and name in self.cell_names:
            cell = b.guards.apply(operator.getitem, self.cells, b.guards.constant(self.cell_names[name]))
            return b.env.location(cell, name)
        return self.enclosing._local(b, name) if self.enclosing and name not in self.declared_global else None

    def load(self, b: Builder, name: str) -> Value:
        value = b.read(self.location(b, name))
        if value is None and self._local(b, name) is None:
            value = b.read(b.env.location(self.globals, name))
            if value is None:
                value = b.read(b.env.location(b.env.builtins, name))
        if value is None:
            raise WouldRaise("NameError")
        return value
