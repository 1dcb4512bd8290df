"""Several steps of a loop as one wavefront, which a tile moves through its planes.

In each *turn*, every stage of every step computes one plane of its value. It *lags* behind the front by as
many planes as it reads ahead, so that what it needs is there. A value keeps its last few planes in a queue of
registers. For two steps of `u[i] = u[i - 1] + u[i + 1]`, in turn 7:

    u0, lag 0      loads plane 7                    keeps planes 5 and 6
    u1, lag 1      computes plane 6 from 5 and 7    keeps planes 4 and 5
    u2, lag 2      computes plane 5 from 4 and 6    stores it

Another warp's rows come through shared memory, and only from an earlier turn. One barrier a turn then serves
all the stages.

A pass may take fewer steps than its depth, so the values after each step may be the ones to store.

Right because no stage reads a plane of a turn to come, and `TileBounds` gives the halo that this takes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.bounds import Halo, Offset, TileBounds
from stencil_nb.compile.schedule.gpu.tiles.grid import PLANES, ROWS
from stencil_nb.compile.schedule.gpu.tiles.memories import Memories
from stencil_nb.compile.schedule.gpu.tiles.stages import Stage
from stencil_nb.compile.schedule.gpu.tiles.step import Step

HERE = (0, 0, 0)


class Read(NamedTuple):
    source: "Node"
    offset: Offset

    @property
    def delay(self) -> int:
        """The least number of turns by which the reader lags behind the source."""
        return self.offset[PLANES] + bool(self.offset[ROWS])


@dataclass(eq=False)
class Node:
    """A stage in one step or, with no stage, a field as the pass finds it."""

    buffer: ir.Buffer
    stage: Stage | None = None
    step: int = -1
    reads: dict[ir.Access, Read] = field(default_factory=dict)
    previous: "Node | None" = None
    edges_from: ir.Buffer | None = None
    """In place of `previous`: a field that is needed only outside the stage's box, and is loaded there."""
    stores: dict[ir.Buffer, list[int]] = field(default_factory=dict)
    """The names that have this value at the end of a pass, each after which numbers of steps."""
    lag: int = 0
    readers: list[tuple["Node", Read]] = field(default_factory=list)

    @property
    def sources(self) -> list[Read]:
        return [*self.reads.values(), *([Read(self.previous, HERE)] if self.previous else [])]

    @property
    def is_result(self) -> bool:
        return bool(self.stores or (self.stage and self.stage.is_probe))

    @property
    def words(self) -> int:
        """The registers that one cell takes."""
        return -(-self.buffer.dtype.itemsize // 4)

    def age_of(self, read: Read) -> int:
        """How many turns ago the plane that this node reads was computed."""
        return self.lag - read.offset[PLANES] - read.source.lag

    @property
    def kept(self) -> int:
        """The planes that its queue keeps from earlier turns."""
        return max((reader.age_of(read) for reader, read in self.readers), default=0)

    @property
    def rims(self) -> "Rims | None":
        across = [(read.offset[ROWS], node.age_of(read)) for node, read in self.readers if read.offset[ROWS]]
        if not across:
            return None
        distances, ages = zip(*across, strict=True)
        return Rims(max(0, *distances), -min(0, *distances), 1 << max(ages).bit_length())


class Rims(NamedTuple):
    """The rows of a value that other warps read."""

    first: int
    last: int
    copies: int
    """One for each turn during which they are read, and one to write, rounded up to a power of two."""


class Wavefront:
    def __init__(self, step: Step, memories: Memories, depth: int) -> None:
        self.step, self.memories, self.depth, self.grid = step, memories, depth, step.grid
        self._nodes: dict[tuple[ir.Buffer, int], Node] = {}
        computed = [self._computed(stage, number) for number in range(depth) for stage in step.stages]
        for count in range(1, depth + 1):
            for name in memories.stored:
                self._node(name, count).stores.setdefault(name, []).append(count)
        nodes = [*(node for node in self._nodes.values() if not node.stage), *computed]
        stages = [(node, node.stage.box, node.sources) for node in computed if node.stage]
        bounds = TileBounds(stages, (n for n in nodes if n.is_result), self.grid.domain)
        self.halos: dict[Node, Halo] = {node: bounds.halos[node] for node in nodes if node in bounds.halos}
        self.halo, self.least_width = bounds.widest, bounds.least_width
        sides = zip(self.halo, self.grid.shape, self.grid.domain.is_periodic, strict=True)
        self.wraps_once = all(max(margin) <= length for margin, length, is_periodic in sides if is_periodic)
        """Whether no halo is longer than its periodic axis."""
        self.computed = [node for node in computed if node in self.halos]
        for node in self.computed:
            for read in node.sources:
                read.source.readers.append((node, read))
        self.loaded = [node for node in self.halos if not node.stage and not _load_only_its_edges(node)]
        self._set_lags()

    def _node(self, value: ir.Buffer, number: int) -> Node:
        """What a value of one step stands for in step `number`."""
        while value not in self.step.made and number > 0:
            value, number = self.step.following.get(value, value), number - 1
        if value in self.step.made:
            return self._nodes[value, number]
        return self._nodes.setdefault((value, -1), Node(value))

    def _computed(self, stage: Stage, number: int) -> Node:
        node = Node(stage.statement.target.buffer, stage, number)
        node.reads = {load: Read(self._node(load.buffer, number), at) for load, at in stage.reads.items()}
        node.previous = self._node(stage.previous, number) if stage.previous else None
        if not stage.is_probe:
            self._nodes[node.buffer, number] = node
        return node

    def _set_lags(self) -> None:
        """Each stage runs as early as it can, and then as late as it can if that takes no more registers."""
        latest_probes: dict[Stage | None, int] = {}
        for node in self.computed:
            node.lag = max((read.source.lag + read.delay for read in node.sources), default=0)
            if node.stage and node.stage.is_probe:  # A later step may store to the same element.
                node.lag = latest_probes[node.stage] = max(node.lag, latest_probes.get(node.stage, node.lag))
        for node in reversed([*self.loaded, *self.computed]):
            affected = {node, *(read.source for read in node.sources)}
            early, before = node.lag, sum(each.kept * each.words for each in affected)
            node.lag = min((reader.lag - read.delay for reader, read in node.readers), default=early)
            if sum(each.kept * each.words for each in affected) > before:
                node.lag = early

    @property
    def nodes(self) -> list[Node]:
        return [*self.loaded, *self.computed]

    @property
    def turns(self) -> tuple[int, int]:
        """A tile's first turn, counted from its first plane, and its last, counted from its last plane."""
        first = min(node.lag - self.halos[node][PLANES].low for node in self.nodes)
        return first, max(node.lag for node in self.nodes if node.is_result)


def _load_only_its_edges(field: Node) -> bool:
    """Keep a field out of the registers if it only supplies the cells that bulk stages leave alone."""
    readers = [reader for reader, _ in field.readers]
    are_bulk = all(reader.stage and reader.stage.is_bulk and not reader.stage.has_gaps for reader in readers)
    is_read = any(read.source is field for reader in readers for read in reader.reads.values())
    if field.stores or is_read or not are_bulk:
        return False
    for reader in readers:
        reader.previous, reader.edges_from = None, field.buffer
    return True
