"""Loop-carried values: the variables that one iteration sets and the next one reads.

    for n in range(9):                  loop n:
        v[1:] = u[:-1]         ->           u_2 is u at first, then v_2
        u, v = v, u                         v_2 is v at first, then u_2
                                            v_2[1:] = u_2[:-1]

The body is captured again and again, until it changes no location that it took to be steady: a fixed point.
Those that the body reads before it writes them are *carried*. Each gets a symbol at the head of the loop, and
a `Carry`, which is a phi node of SSA form. The others are treated as at a join: see `joins.py`.

One body serves every iteration only if an iteration ends as it began, with the same types, layouts and
aliasing. If it does not, the loop is `Unsettled`, and `for_while.py` tries peeling an iteration off.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from stencil_nb.compile.capture.objects import containers, scalars, shrinking, union_scalars
from stencil_nb.compile.capture.state.builder import Builder, Head, Path, whole
from stencil_nb.compile.capture.state.environment import Location, Restart
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.scopes import FLAGS, RESULT
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    CompiledScalar,
    Items,
    Masked,
    Tagged,
    Unknown,
    Value,
    is_a,
    is_union,
    scalar_type,
    symbols_of,
)
from stencil_nb.compile.capture.syntax import carried_views, joins
from stencil_nb.compile.errors import Decline, Reason
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import UNNAMED
from stencil_nb.system.pacing import give_way


class Unsettled(Decline):
    """The first iteration differs in kind from the second."""


@dataclass(frozen=True)
class Counting:
    counter: CompiledScalar
    start: ir.Expr
    stop: ir.Expr | None
    step: int
    expected_iterations: int = 10


def capture_loop(
    b: Builder, join: Hashable, counting: Counting, iteration: Callable[[], bool | ir.Expr]
) -> dict[Location, Value | Tagged]:
    """Emit a loop of one iteration or more. `iteration` captures the body, and says whether to go on.

    Returns what the carried locations hold at the head of an iteration.
    """
    span = b.span
    changed, read = b.env.facts.loops.setdefault(join, ({}, set()))
    read |= {location for location, where in b.env.facts.wanted if where == join}
    while True:
        try:
            attempt = _Attempt(b, join, counting.counter.variable, list(changed), read)
            with b.on(attempt.body):
                b.loops.append(attempt.head)
                try:
                    go_on = iteration()
                    discovered = attempt.newly_changed()
                    if not any(map(attempt.relies_on, discovered)):
                        changed |= dict.fromkeys(discovered)
                        carries = attempt.close()
                        break
                finally:
                    b.loops.pop()
        except Decline as decline:
            raise (Unsettled(decline.reason, decline.span) if changed else decline) from None
        changed |= dict.fromkeys(discovered)

    with b.on(attempt.body):
        proceed = (
            None if go_on is True else b.let(ir.Const(False, ir.BOOL) if go_on is False else go_on, "go_on")
        )
    for location in changed:
        if isinstance(attempt.body.bindings[location], Unknown):
            joins.record_for_host(b, location)
    b.keep_views_past(attempt.head)
    body = tuple(attempt.body.block)
    attempt.body.block = []
    b.follow(attempt.body)
    counter = counting.counter.variable
    loop = ir.Loop(counter, counting.start, counting.stop, counting.step, carries, body, proceed, span)
    b.emit(replace(loop, expected_iterations=counting.expected_iterations, extent=b.pinned.get(counter)))
    return attempt.for_the_host()


class _Attempt:
    """One capture of the body, given the locations that earlier attempts saw change."""

    def __init__(
        self, b: Builder, join: Hashable, counter: ir.Var, changed: list[Location], read: set[Location]
    ) -> None:
        self._b = b
        self._join = join
        self._changed = set(changed)
        self._initial: dict[ir.Symbol, ir.Symbol] = {}
        self._slots: dict[Array, Array] = {}
        self._shrinking: dict[Array, Masked] = {}
        self._counts: dict[Hashable, ir.Var] = {}
        self._copies: dict[Array, Array] = {}
        self._rooms: dict[Value, tuple[Array, ir.Var]] = {}
        self._containers: list[tuple[Value, Items]] = []
        """Those that are carried as their items: each before the loop, and at its head."""
        self._has_begun: ir.Var | None = None
        self.carried = {
            location: self._generalise(location, b.read(location)) for location in changed if location in read
        }
        self.body: Path = b.path.fork()
        self.body.bindings |= dict.fromkeys(changed, Unknown(join)) | self.carried
        self.body.retired |= {array.buffer for array in self._slots}
        self.head = Head(counter, dict(self.body.bindings), read)

    def _generalise(self, location: Location, value: Value | None) -> Value:
        b, name = self._b, joins.name_of(location)
        kind = value and scalar_type(value)
        tag_range = b.env.facts.tag_ranges.get((location, self._join)) or (
            value and is_union(value) and union_scalars.tag_range(value)
        )
        if value and tag_range and union_scalars.tag_range(value):
            union = union_scalars.new(name, tag_range)
            firsts = _union_symbols(b, value, f"first_{name}")
            self._initial.update(zip(symbols_of(union), firsts, strict=True))
            return union
        if value and kind and not is_union(value):
            variable = ir.Var(name, SCALARS[kind])
            self._initial[variable] = _symbol(b, value, f"first_{name}")
            return CompiledScalar(variable, kind)
        if isinstance(value, Array) and joins.movable(b, value):
            if value not in self._slots:
                self._slots[value] = whole(joins.new_buffer(value, name), value.writeable)
                self._initial[self._slots[value].buffer] = value.buffer
            is_shrinking = (location, self._join) in b.env.facts.shrinking
            return self._with_count(self._slots[value]) if is_shrinking else self._slots[value]
        if value and is_a(value, tuple, list, dict):
            return self._by_parts(location, value)
        raise Decline(f"{name} changes between iterations, and is not a number or a whole array")

    def _by_parts(self, location: Location, container: Value) -> Items:
        """A container is carried as its items, so an iteration has to replace it, and not change it."""
        b = self._b
        if is_a(container, dict):
            pairs = containers.pairs(b, container)
            head = containers.make_dict(b, {key: self._generalise(location, item) for key, item in pairs})
        else:
            parts = tuple(self._generalise(location, part) for part in containers.taken_at_once(b, container))
            head = Items(list if is_a(container, list) else tuple, parts)
        if head.kind is not tuple or isinstance(container, HostValue):
            self._containers.append((container, head))
            b.gone_through.add(head)
        return head

    def _require_containers_left_alone(self) -> None:
        b, written = self._b, {location.owner for location in self._changed | set(self.newly_changed())}
        for first, head in self._containers:
            is_written = isinstance(first, HostValue) and id(first.value) in written
            if (
                is_written
                or containers.holders(b, head)
                or (isinstance(first, Items) and containers.holders(b, first))
            ):
                raise Decline(f"a {head.kind.__name__} that changes between iterations is in use elsewhere")

    def for_the_host(self) -> dict[Location, Value | Tagged]:
        """What the carried locations hold at the head of an iteration. The first keeps the containers."""
        if not self._has_begun:
            return dict(self.carried)
        return {
            location: Tagged(self._has_begun, [value]) if isinstance(value, Items) else value
            for location, value in self.carried.items()
        }

    def _with_count(self, slot: Array) -> Masked:
        """Arrays of one length are taken to shrink together. Their lengths then need no checks."""
        b = self._b
        key = slot if self._join in b.env.facts.shrinking_apart else slot.shape[0]
        if key not in self._counts:
            self._counts[key], b.has_masks = ir.Var(f"{slot.buffer.name}_count", ir.INT), True
            self._initial[self._counts[key]] = _symbol(b, scalars.size(b, slot.shape[0]), "size")
        return self._shrinking.setdefault(slot, shrinking.with_count(slot, self._counts[key]))

    def _note_shrinking(self) -> None:
        """Start again if an array is found to lose rows."""
        b, known = self._b, self._b.env.facts.shrinking
        found = {
            (location, self._join)
            for location, value in self.carried.items()
            if isinstance(value, Array)
            and shrinking.can_hold(value, end := b.path.bindings.get(location))
            and not (isinstance(end, Array) and end.shape == value.shape)
        }
        if found - known and shrinking.is_possible(b):
            known |= found
            raise Restart

    def newly_changed(self) -> list[Location]:
        found = []
        for location, value in self.body.bindings.items():
            give_way()
            is_new_local = location.owner in self._b.finished_calls and location not in self.head.bindings
            if location in self._changed or location.key in (*FLAGS, RESULT) or is_new_local:
                continue
            before = self.head.bindings.get(location)
            if before is None and location in self.head.read:
                before = self._b.env.read(location)
            if not joins.same(before, value):
                found.append(location)
        return found

    def relies_on(self, location: Location) -> bool:
        """Whether the attempt took the location to hold something at the head of an iteration."""
        return location in self.head.read or location in self.head.bindings

    def close(self) -> tuple[ir.Carry, ...]:
        """Match the end of an iteration with its head."""
        following: dict[ir.Symbol, ir.Symbol] = {}
        self._note_shrinking()
        for location, value in self.carried.items():
            end = self._b.read(location)
            tag_range = end and union_scalars.tag_range(value, end)
            if tag_range and tag_range != union_scalars.tag_range(value):
                self._b.env.facts.tag_ranges[location, self._join] = tag_range
                raise Restart
            if not self._match(value, end, following):
                raise Decline(
                    Reason(
                        f"the type, shape or memory of {location.key} changes between iterations",
                        f"Give {location.key} its final type and shape before the loop.",
                    )
                )
        self._require_containers_left_alone()
        if self._containers and len(self._b.loops) == 1:
            self._has_begun = ir.Var("has_begun", ir.INT)
            flags = (_symbol(self._b, self._b.guards.constant(flag), "flag") for flag in (0, 1))
            self._initial[self._has_begun], following[self._has_begun] = flags
        buffers = [symbol for symbol in following.values() if isinstance(symbol, ir.Buffer)]
        if len(set(buffers)) < len(buffers) or not self._are_own(buffers):
            raise Decline("which arrays share memory changes between iterations")
        return tuple(
            ir.Carry(symbol, initial, following[symbol]) for symbol, initial in self._initial.items()
        )

    def _match(self, head: Value, end: Value | None, following: dict[ir.Symbol, ir.Symbol]) -> bool:
        match head, end:
            case CompiledScalar(variable, type_tag=ir.Var()), CompiledScalar() | HostValue():
                if union_scalars.tag_range(head, end) == head.bounds:
                    ends = _union_symbols(self._b, end, f"next_{variable.name}")
                    following.update(zip(symbols_of(head), ends, strict=True))
                    return True
            case CompiledScalar(variable, kind), CompiledScalar() | HostValue() if scalar_type(
                end
            ) is kind and not is_union(end):
                following[variable] = _symbol(self._b, end, f"next_{variable.name}")
                return True
            case Array(), Array() if joins.movable(self._b, end) and joins.alike(head, end):
                return following.setdefault(head.buffer, end.buffer) is end.buffer
            case Array(), Array(origin=tuple()):
                others = [self._b.path.bindings[location] for location in self.carried]
                if end not in self._copies and (copy := carried_views.copy_for(self._b, head, end, others)):
                    self._copies[end] = copy
                return end in self._copies and self._match(head, self._copies[end], following)
            case Masked(room, counts=(count,)), Array() | Masked() if shrinking.can_hold(room, end):
                if end not in self._rooms:
                    others = [self._b.path.bindings[location] for location in self.carried]
                    if end in others:
                        others.remove(end)
                    self._rooms[end] = shrinking.in_room(self._b, room, end, others)
                full, length = self._rooms[end]
                apart = self._b.env.facts.shrinking_apart
                if following.setdefault(count.variable, length) is not length:
                    if self._join in apart:
                        return False
                    apart.add(self._join)
                    raise Restart
                return self._match(room, full, following)
            case HostValue(), HostValue():  # A dict's key.
                return end.literal and head.value == end.value
            case Items(kind, parts), Items(_, others) if is_a(end, kind) and len(parts) == len(others):
                return all(self._match(*pair, following) for pair in zip(parts, others, strict=True))
        return False

    def _are_own(self, buffers: list[ir.Buffer]) -> bool:
        """Whether their memory came in through a carry or was allocated in the body."""
        own = set(self._initial)
        sources: dict[ir.Symbol, list[ir.Symbol]] = {}
        for statement in walk.statements(tuple(self.body.block)):
            if not walk.target_of(statement):
                own.update(walk.writes(statement))
            for destination, source in walk.moves(statement):
                sources.setdefault(destination, []).append(source)
        reached: list[ir.Symbol] = list(buffers)
        for symbol in reached:
            reached += [source for source in sources.get(symbol, ()) if source not in reached]
        return own.issuperset(reached)


def _union_symbols(b: Builder, value: Value, name: str) -> tuple[ir.Var, ir.Var]:
    number, tag = union_scalars.parts(b, value)
    if not isinstance(value, HostValue):
        return b.let(number, name), b.let(tag, "type_tag")
    assert isinstance(tag, ir.Const)
    as_float = _symbol(b, b.guards.apply(float, value), name)
    return as_float, _symbol(b, b.guards.constant(tag.value), "type_tag")


def _symbol(b: Builder, value: Value, name: str) -> ir.Var:
    if isinstance(value, CompiledScalar):
        if value.variable.name == UNNAMED:
            value.variable.name = name
        return value.variable
    assert isinstance(value, HostValue)
    if type(value.value) is int:
        scalars.bounds(b, value)
    dtype = SCALARS[type(value.value)]
    return b.parameter(b.guards.apply(dtype.type, value), dtype, name)
