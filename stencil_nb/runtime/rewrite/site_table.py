"""The sites of one rewritten cell or function. The rewritten code knows them by number."""

import ast
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from stencil_nb.compile.capture.region import Region
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.session.session import Session


class Operation(enum.Enum):
    ARITHMETIC = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()
    CALL = enum.auto()


class Detail(enum.IntEnum):
    """The smallest things that get hooks. Each level takes several times as long to write as the last."""

    LOOPS = enum.auto()
    """And callees, for the sake of their loops."""
    STATEMENTS = enum.auto()
    OPERATIONS = enum.auto()


@dataclass
class SiteTable:
    """All levels of detail share one, and so share the captures of their loops and statements."""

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
    has_declines: bool = False
    """`auto` has met a statement that does not compile whole."""
    _numbers: dict[tuple[ast.stmt, bool], int] = field(default_factory=dict)

    def detail_for(self, session: Session, only_loops: bool = False) -> Detail:
        if only_loops or not session.may_compile:
            return Detail.LOOPS
        return Detail.STATEMENTS if session.tier_up and not self.has_declines else Detail.OPERATIONS

    def number_of(self, region: Region, counters: frozenset[str]) -> int:
        key = region.statements[0], region.is_loop
        if key not in self._numbers:
            self._numbers[key] = self.add(Site(region, counters))
        return self._numbers[key]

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
