"""Branches, and *joins*: the points where two paths meet, and a variable may hold either side's value.

A location that is read later gets one new symbol, which both sides set. That is a phi node of SSA form:

    if c: x = a                 if c: x_1 = a
    else: x = b        ->       else: x_1 = b
    u *= x                      u *= x_1

For an array, each side sets the symbol by an `Alias`. The arrays that went in are then *retired*: their
memory may have two names, so using one declines. Numbers of different types join as a union-typed scalar.

Any other location matters only to the user, after the region. It becomes `Unknown`, and each side records in
a `Tagged` which value it left there. The sides may then differ in type, and the code is the same whether or
not the variable existed before. If an `Unknown` is read after all, capture restarts and gives it a symbol.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

from stencil_nb.compile.capture.objects import masked, scalars, shrinking, union_scalars
from stencil_nb.compile.capture.state.builder import Builder, Path, whole
from stencil_nb.compile.capture.state.environment import Location
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.scopes import FLAGS, RESULT
from stencil_nb.compile.capture.state.values import (
    INT_LIMIT,
    SCALARS,
    Array,
    Closure,
    CompiledScalar,
    Items,
    Masked,
    Method,
    Tagged,
    Unknown,
    Value,
    is_union,
    scalar_type,
    symbols_of,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import BOOL, INT, Alias, Buffer, Const, Expr, If, Let, Op, Var


def same(one: Value | None, other: Value | None) -> bool:
    if isinstance(one, HostValue) and isinstance(other, HostValue):
        return one.entry == other.entry
    return one == other


def name_of(location: Location) -> str:
    return str(location.key).strip("<>")


def movable(b: Builder, array: Array) -> bool:
    """Whether the array is the one object on its buffer, so that the buffer's address identifies it."""
    is_view = isinstance(array.origin, tuple)
    special = b.view_copies.keys() | b.env.shared | b.env.self_overlapping | b.path.retired
    return not is_view and array.buffer not in special and array.buffer.size > 0


def alike(one: Array, other: Array) -> bool:
    return one.buffer.layout == other.buffer.layout and one.writeable == other.writeable


def new_buffer(like: Array, name: str) -> Buffer:
    return Buffer(name, *like.buffer.layout)


def nothing() -> None:
    """An empty side of a branch."""


def branch(
    b: Builder,
    join: Hashable,
    condition: bool | Expr,
    then: Callable[[], object],
    otherwise: Callable[[], object],
    may_leave: bool = False,
) -> None:
    """Capture both sides. With `may_leave`, iterations that take a side which declines are left to Python."""
    if isinstance(condition, bool):
        if may_leave and b.is_resumable and b.mode.compiles_both_sides:
            with b.on(b.path.fork()):
                (otherwise if condition else then)()
        (then if condition else otherwise)()
        return
    span = b.span
    sides: dict[bool, Path] = {}
    for taken, side in ((True, then), (False, otherwise)):
        try:
            with b.on(b.path.fork()) as path:
                side()
            sides[taken] = path
        except Decline as decline:
            can_leave = b.is_resumable or (b.has_no_host and isinstance(decline, WouldRaise))
            if not (may_leave and can_leave and (taken or sides)):
                raise
            b.span = decline.span or span
            b.check(Op("logical_not", (condition,), BOOL) if taken else condition, decline.reason)
    b.span = span
    if len(sides) == 1:
        b.follow(*sides.values())
        return
    _Join(b, join, sides[True], sides[False]).settle()
    b.emit(If(condition, tuple(sides[True].block), tuple(sides[False].block), span))


class _Join:
    def __init__(self, b: Builder, join: Hashable, *paths: Path) -> None:
        self._b = b
        self._join = join
        self._paths = paths
        self._arrays: dict[tuple[Value, ...], Array] = {}
        self._counts: dict[tuple[Var, ...], Var] = {}

    def settle(self) -> None:
        b = self._b
        one, other = (path.bindings for path in self._paths)
        bindings = one | other
        # Few locations differ, and to look each one up would make many branches take quadratic time.
        unset = dict.fromkeys(bindings)
        for location, *values in zip(unset, (unset | one).values(), (unset | other).values(), strict=True):
            if values[0] is values[1]:
                continue
            present = [value for value in values if value is not None]
            if same(*values) or (location.key == RESULT and len(present) == 1):
                bindings[location] = present[0]
            else:
                bindings[location] = self._merged(location) or self._unknown(location)
        retired = set().union(*(path.retired for path in self._paths))
        for sources, merged in self._arrays.items():
            retired |= {source.buffer for source in sources if isinstance(source, Array)}
            for others, array in self._arrays.items():
                if array is not merged and any(x is y for x, y in zip(sources, others, strict=True)):
                    retired.add(merged.buffer)
        b.path.bindings, b.path.retired = bindings, retired

    def _merged(self, location: Location) -> Value | None:
        b = self._b
        carried = any(location in head.read for head in b.loops)
        # Numbers that both paths have just set are cheap to join, and then let an index loop be distributed.
        both_set = all((value := path.bindings.get(location)) and scalar_type(value) for path in self._paths)
        is_read = carried or location.key in (*FLAGS, RESULT) or (location, self._join) in b.env.facts.wanted
        if not (is_read or both_set):
            return None
        values = []
        for path in self._paths:
            with b.on(path):
                values.append(b.read(location))
        return self._merge(name_of(location), *values)

    def _merge(self, name: str, one: Value | None, other: Value | None) -> Value | None:
        b = self._b
        if one is None or other is None or same(one, other):
            return other and one
        kind = scalar_type(one)
        is_uniform = kind is scalar_type(other) and not (is_union(one) or is_union(other))
        if not is_uniform and (tag_range := union_scalars.tag_range(one, other)):
            union = union_scalars.new(name, tag_range)
            for path, value in zip(self._paths, (one, other), strict=True):
                with b.on(path):
                    path.block += map(Let, symbols_of(union), union_scalars.parts(b, value))
            return union
        if kind is not None and is_uniform:
            variable = Var(name, SCALARS[kind])
            limits: list[int] = []
            for path, value in zip(self._paths, (one, other), strict=True):
                with b.on(path):
                    limits += scalars.bounds(b, value) if kind is int else (-INT_LIMIT, INT_LIMIT)
                    b.emit(Let(variable, scalars.expression(b, value, variable.dtype)))
            return CompiledScalar(variable, kind, (min(limits), max(limits)))
        if isinstance(one, Array) and isinstance(other, Array):
            return self._merge_arrays(name, one, other)
        if isinstance(one, Array | Masked) and isinstance(other, Array | Masked):
            return self._merge_shrinking(name, one, other)
        if not (isinstance(one, Items) and isinstance(other, Items)):
            return None
        if one.kind is other.kind is tuple and len(one.parts) == len(other.parts):
            merged = [self._merge(name, *pair) for pair in zip(one.parts, other.parts, strict=True)]
            return None if None in merged else Items(tuple, tuple(part for part in merged if part))
        return None

    def _merge_arrays(self, name: str, *sources: Array) -> Array | None:
        b = self._b
        if sources not in self._arrays:
            for path, source in zip(self._paths, sources, strict=True):
                with b.on(path):
                    if not movable(b, source) or not alike(*sources):
                        return None
            merged = self._arrays[sources] = whole(new_buffer(sources[0], name), sources[0].writeable)
            for path, source in zip(self._paths, sources, strict=True):
                path.block.append(Alias(merged.buffer, source.buffer))
        return self._arrays[sources]

    def _merge_shrinking(self, name: str, *sources: Array | Masked) -> Masked | None:
        """The host packs each such array anew, so no second name may hold one."""
        b, room = self._b, max(map(masked.full_of, sources), key=lambda full: full.shape)
        fulls, counts = [], []
        for path, source in zip(self._paths, sources, strict=True):
            holders = [value for value in path.bindings.values() if shrinking.is_held(source, [value])]
            if holders != [source] or not (shrinking.is_possible(b) and shrinking.can_hold(room, source)):
                return None
            with b.on(path):
                full, count = shrinking.in_room(b, room, source, ())
            fulls.append(full)
            counts.append(count)
        if (key := tuple(counts)) not in self._counts:
            self._counts[key] = Var(f"{name}_count", INT)
            for path, count in zip(self._paths, counts, strict=True):
                path.block.append(Let(self._counts[key], count))
        merged = self._merge_arrays(name, *fulls)
        return shrinking.with_count(merged, self._counts[key]) if merged else None

    def _unknown(self, location: Location) -> Unknown:
        for path in self._paths:
            with self._b.on(path):
                record_for_host(self._b, location)
            if (value := path.bindings.get(location)) and not isinstance(value, Unknown):
                self._b.guesses[location, self._join] = value
        return Unknown(self._join)


def record_for_host(b: Builder, location: Location) -> None:
    """Record at run time that the location now holds its current value."""
    value = b.path.bindings.get(location)
    if location.holder is None or value is None or isinstance(value, Unknown):
        return
    others = (part for key, other in b.path.bindings.items() if key != location for part in _objects(other))
    if (objects := set(_objects(value))) and not objects.isdisjoint(others):
        raise Decline(
            f"whether {location.key} is the same object as another variable depends on the path taken"
        )
    tagged = b.tagged.setdefault(location, Tagged(Var(f"{name_of(location)}_case", INT)))
    tagged.options.append(_in_own_symbols(b, value, f"last_{name_of(location)}"))
    b.emit(Let(tagged.tag, Const(len(tagged.options), INT)))


def _objects(value: Value) -> list[Value]:
    """The views, lists and functions in a value. The host makes those anew, which loses their identity."""
    if isinstance(value, Items):
        inside = [inner for part in value.parts for inner in _objects(part)]
        return [value, *inside] if value.kind in (list, dict) else inside
    if isinstance(value, Closure):
        return [value, *(inner for part in value.defaults.values() for inner in _objects(part))]
    return [value] if isinstance(value, Array | Masked) and isinstance(value.origin, tuple) else []


def _in_own_symbols(b: Builder, value: Value, name: str) -> Value:
    """The same value in symbols of its own, which later iterations leave alone."""
    match value:
        case CompiledScalar(variable):
            number, tag = b.let(variable, name), value.type_tag and b.let(value.type_tag, "type_tag")
            return replace(value, variable=number, linear=None, type_tag=tag)
        case Array(origin=(function, *arguments)) | Masked(origin=(function, *arguments)):
            return replace(value, origin=(function, *(_in_own_symbols(b, part, name) for part in arguments)))
        case Array(origin=None):
            copy = whole(new_buffer(value, name), value.writeable)
            b.emit(Alias(copy.buffer, value.buffer))
            return copy
        case Items(kind, parts):
            return Items(kind, tuple(_in_own_symbols(b, part, name) for part in parts))
        case Closure(defaults=defaults):
            return replace(
                value, defaults={key: _in_own_symbols(b, part, name) for key, part in defaults.items()}
            )
        case Method(owner, function):
            return Method(_in_own_symbols(b, owner, name), function)
    return value
