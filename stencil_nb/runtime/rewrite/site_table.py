"""The sites of one rewritten cell or function. The rewritten code knows them by number."""

import ast
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from stencil_nb.compile.capture.region import Region
from stencil_nb.runtime.dispatch.sites import Site


class Operation(enum.Enum):
    ARITHMETIC = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()
    CALL = enum.auto()


@dataclass
class SiteTable:
    filename: str
    cell_names: list[str] | None = None
    """In a function, its variables, in the order of their closure cells."""
    private_names: frozenset[str] = frozenset()
    """A function's variables that no closure shares."""
    sites: list[Site] = field(default_factory=list)
    operations: dict[int, Operation] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    """The callee of each call, as it is written, and the attribute of each access."""
    keeps_device_data: set[int] = field(default_factory=set)
    """The calls around which nothing reads an array, so that data may stay on a device across them."""

    def add(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    def add_attribute(self, name: str, statements: Sequence[ast.stmt]) -> int:
        """A site that is never offered, and only gives the report a place."""
        number = self.add(Site(Region(self.filename, statements)))
        self.names[number] = name
        return number

    def add_operation(self, operation: Operation, statements: Sequence[ast.stmt]) -> int:
        """A site whose variables are the templates' `operand_0`, `operand_1` and so on."""
        number = self.add(Site(Region(self.filename, statements)))
        self.operations[number] = operation
        return number
