"""Open a channel, give an effect its tapes, and settle the channels once the loop is captured."""

import math
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from stencil_nb.compile.capture.objects import scalars, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.channels import Applied, Channel, Effect, OpenChannel, Role
from stencil_nb.compile.capture.state.environment import Location, Restart
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import INT_LIMIT, Array, CompiledScalar, Tagged, Value
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_MOST_ROWS = 1 << 14
_TAPE_BYTES = {Role.CONTAINER: 1 << 25, Role.OUTPUT: 1 << 22, Role.GENERATOR: 1 << 21}
"""Draws should still be in cache when the loop reads them."""
_FEWEST_ROWS = 16
"""For an effect that most iterations skip. Shorter batches would cost more than it does in Python."""
_USES = {Role.CONTAINER: "adding to {}", Role.OUTPUT: "printing", Role.GENERATOR: "a random draw"}
_ONE = ir.Const(1, ir.INT)


def open_channel(b: Builder, role: Role, owner: HostValue, name: str) -> OpenChannel:
    if not (b.is_resumable and b.loops):
        raise Decline(f"{_USES[role].format(name)} compiles only in a loop that compiles whole")
    if id(owner.value) not in b.channels:
        count = b.env.seeded(owner, f"{name}_count", lambda: b.guards.constant(0))
        order = None if role is Role.GENERATOR else _tape(f"{name}_order", role, ir.INT, (), ())
        b.channels[id(owner.value)] = OpenChannel(role, name, owner, count, order)
    b.env.location(owner, None)  # Another name for it has to stay one.
    return b.channels[id(owner.value)]


def advanced(b: Builder, counter: Location, amount: ir.Expr = _ONE) -> ir.Var:
    """Add to a count, which no run is long enough to overflow."""
    variable = b.let(ir.Op("add", (count_of(b, counter), amount), ir.INT), str(counter.key))
    b.write(counter, CompiledScalar(variable, int, (0, INT_LIMIT // 2)))
    return variable


def count_of(b: Builder, counter: Location) -> ir.Expr:
    value = b.read(counter)
    assert value
    return scalars.expression(b, value, ir.INT)


def _tape(name: str, role: Role, dtype: np.dtype, shape: ir.Shape, strides: ir.Shape) -> ir.Buffer:
    size = max(math.prod(shape), 1)
    row_bytes = size * dtype.itemsize
    rows = _TAPE_BYTES[role] // row_bytes
    if role is Role.OUTPUT:  # Most prints are seldom, and so need rows enough to stay in the loop.
        rows = max(rows, min(_TAPE_BYTES[Role.CONTAINER] // row_bytes, _FEWEST_ROWS))
    rows = min(max(rows, 1), _MOST_ROWS)
    return ir.Buffer(name, dtype, (1 << rows.bit_length() - 1, *shape), (size, *strides), is_tape=True)


class NewEffect:
    """One effect, while its arguments are being captured."""

    def __init__(self, b: Builder, channel: OpenChannel, site: object) -> None:
        self._b, self._channel, self._site = b, channel, id(site)
        self._tapes: list[ir.Buffer] = []
        self._stores: list[tuple[ir.Buffer, Array | ir.Var]] = []
        self._stamps: dict[ir.Buffer, Hashable] = {}
        if refusal := b.env.facts.refused_effects.get(self._site):
            raise Decline(refusal)
        extents = [b.extents.get(head.counter) for head in b.loops[1:]]
        if None in extents:
            raise Decline(f"{_USES[channel.role].format(channel.name)} is in an inner loop of unknown length")
        self._repeats = math.prod(len(extent()) for extent in extents if extent)

    def tape(self, dtype: np.dtype, shape: ir.Shape = (), strides: ir.Shape = ()) -> ir.Buffer:
        self._tapes.append(_tape(f"{self._channel.name}_tape", self._channel.role, dtype, shape, strides))
        return self._tapes[-1]

    def record(self, value: Array | ir.Var) -> ir.Buffer:
        """A tape on which `finish` puts the value."""
        if known := next((tape for tape, other in self._stores if other is value), None):
            return known
        if isinstance(value, Array):
            self._stamps.setdefault(value.buffer, self._b.stamp(value.buffer))
            order = ufuncs.natural_order(self._b, value.shape, [value])
            strides = ir.dense_strides(value.shape, order) if value.origin else value.buffer.packed_strides
            self._stores.append((self.tape(value.dtype, value.shape, strides), value))
        else:
            self._stores.append((self.tape(value.dtype), value))
        return self._tapes[-1]

    def row(self, tape: ir.Buffer) -> Array:
        b, shape = self._b, tape.shape[1:]
        mask = b.scalar(scalars.size(b, tape.shape[0] - 1), ir.INT)
        row = b.let(ir.Op("bitwise_and", (count_of(b, self._channel.count), mask), ir.INT), "row")
        return Array(ir.Access(tape, (ir.Index.of(row), *ir.identity(len(shape)))), shape)

    def finish(self, action: Applied) -> None:
        b, channel = self._b, self._channel
        if any(b.stamp(buffer) != stamp for buffer, stamp in self._stamps.items()):
            raise Decline("an argument changes an array that an earlier one shows")
        for tape, value in self._stores:
            b.assign(self.row(tape), b.access(value) if isinstance(value, Array) else value)
        if channel.order:
            b.assign(self.row(channel.order), ir.Const(len(channel.effects), ir.INT))
        channel.effects.append(
            Effect(advanced(b, channel.count), action, self._tapes, self._repeats, self._site)
        )


def settle(b: Builder, at_head: Mapping[Location, Value | Tagged]) -> list[Channel]:
    """The channels that the loop uses. Those with only one effect lose the tape of their order."""
    if not b.channels:
        return []
    places = dict(_places(tuple(b.path.block), ()))
    if b.env.sharded or b.env.on_device:
        every = [(channel, effect) for channel in b.channels.values() for effect in channel.effects]
        kept = [(channel, effect) for channel, effect in every if effect.count in places]
        sites = {e.site for _, e in kept} - {e.site for c, e in kept if not _suits_all_ranks(c, e, places)}
        refused = [effect for _, effect in every if b.env.on_device or effect.site not in sites]
        _refuse(b, refused, "this append, print or draw compiles only beside NumPy's own arrays")
    channels, needless = [], set()
    for each in b.channels.values():
        effects = {number: effect for number, effect in enumerate(each.effects) if effect.count in places}
        needless |= {each.order} if len(effects) < 2 else set()
        if effects:
            counts = [value[each.count] for value in (b.path.bindings, at_head)]
            variables = [count.variable for count in counts if isinstance(count, CompiledScalar)]
            order = None if each.order in needless else each.order
            channels.append(Channel(each.role, each.owner.entry, effects, order, *variables))
            _require_workable(b, each.name, channels[-1], places)

    def without_needless(block: ir.Block) -> ir.Block:
        return tuple(s for s in block if not (isinstance(s, ir.Assign) and s.target.buffer in needless))

    b.path.block[:] = walk.map_blocks(tuple(b.path.block), without_needless)
    return channels


_Place = tuple[tuple[int, bool], ...]
"""The blocks around a statement: the identity of each, and whether it is a side of a branch."""


def _places(block: ir.Block, place: _Place) -> Iterator[tuple[ir.Var, _Place]]:
    for statement in block:
        if isinstance(statement, ir.Let):
            yield statement.variable, place
        for inner in walk.blocks(statement):
            yield from _places(inner, (*place, (id(inner), isinstance(statement, ir.If))))


def _suits_all_ranks(channel: OpenChannel, effect: Effect, places: Mapping[ir.Var, _Place]) -> bool:
    """Ranks have to run one program. A branch may ask for the rank, and each may have its own seed."""
    is_always_taken = not any(is_a_branch for _, is_a_branch in places[effect.count])
    has_arrays = any(tape.shape[1:] for tape in effect.tapes)
    return is_always_taken and not has_arrays and channel.role is not Role.GENERATOR


def _require_workable(b: Builder, name: str, channel: Channel, places: Mapping[ir.Var, _Place]) -> None:
    effects, use = list(channel.effects.values()), _USES[channel.role].format(name)
    if channel.role is Role.GENERATOR:
        outermost = min((places[effect.count] for effect in effects), key=len)
        out_of_turn = [effect for effect in effects if places[effect.count] != outermost]
        _refuse(b, out_of_turn, "the order of the random draws depends on the path taken")
    rows = min((tape.shape[0] for tape in channel.tapes), default=_MOST_ROWS)
    if channel.most_in_an_iteration > rows:
        # An effect's own tapes need only one row, unless it repeats. The tape of their order is shared.
        is_crowded = channel.order and channel.most_in_an_iteration > channel.order.shape[0]
        _refuse(b, [e for e in effects if e.repeats > 1 or is_crowded], f"{use} comes too often in a step")
    if channel.role is not Role.GENERATOR:
        large = (e for e in effects if any(tape.shape[0] < _FEWEST_ROWS for tape in e.tapes))
        seldom = [e for e in large if any(is_a_branch for _, is_a_branch in places[e.count])]
        _refuse(b, seldom, f"{use} takes a large array")


def _refuse(b: Builder, effects: list[Effect], reason: str) -> None:
    """Start again and decline these, so that Python runs only the iterations that come to them."""
    if effects:
        b.env.facts.refused_effects |= {effect.site: reason for effect in effects}
        raise Restart
