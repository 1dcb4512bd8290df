"""Items of tuples, lists, ranges and dicts."""

import collections
import types
from typing import Any, cast

import numpy as np

from stencil_nb.compile.capture.objects import basic_indexing, scalars, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.environment import Location
from stencil_nb.compile.capture.state.guards import HostValue, itself
from stencil_nb.compile.capture.state.values import Array, Items, Value, describe, is_a, is_none, is_within
from stencil_nb.compile.errors import Decline, WouldRaise

MAX_UNROLL = 32
_KEYS = (str, int, np.int64)


def _list_position(sequence: list[Any], position: Any) -> int:
    return range(len(sequence))[position]


def _item_location(b: Builder, container: Value, key: Value) -> Location:
    if isinstance(container, HostValue):
        if type(container.value) in (dict, collections.defaultdict):
            return b.env.location(container, key_of(b, key))
        if type(container.value) is list and isinstance(key, HostValue) and scalars.is_integer(key):
            return b.env.location(container, b.guards.assume(_list_position, container, key))
    raise Decline(f"indexing {describe(container)} with {describe(key)} has no compiled form")


def get_item(b: Builder, container: Value, key: Value) -> Value:
    if is_a(container, tuple, list) and isinstance(key, Items) and key.kind is slice:
        bounds = [None if is_none(part) else scalars.fixed_integer(b, part) for part in key.parts]
        if bounds[2] == 0:
            raise WouldRaise("ValueError")
        if is_a(container, tuple) and bounds == [None] * 3:
            return container
        return Items(tuple if is_a(container, tuple) else list, tuple(elements(b, container)[slice(*bounds)]))
    if isinstance(container, Items) and container.kind is dict:
        value = dict(pairs(b, container)).get(key_of(b, key))
    elif is_a(container, tuple) or (isinstance(container, Items) and container.kind in (list, range)):
        parts, position = taken_at_once(b, container), scalars.fixed_integer(b, key)
        value = parts[position] if -len(parts) <= position < len(parts) else None
    else:
        value = b.read(_item_location(b, container, key))
    if value is None:
        raise WouldRaise("LookupError")
    return value


def set_item(b: Builder, container: Value, key: Value, value: Value) -> None:
    if isinstance(container, Items) and container.kind in (list, dict):
        return _set_own_item(b, container, key, value)
    location = _item_location(b, container, key)
    if b.read(location) is None:
        raise Decline("adding a key to a dict has no compiled form")
    b.write(location, value)


def _set_own_item(b: Builder, own: Items, key: Value, value: Value) -> None:
    if own.kind is dict:
        items, name = dict(pairs(b, own)), key_of(b, key)
        if items.get(name) is not value:
            replace_own(b, own, make_dict(b, items | {name: value}))
        return
    parts, position = list(own.parts), scalars.fixed_integer(b, key)
    if not -len(parts) <= position < len(parts):
        raise WouldRaise("IndexError")
    if parts[position] is not value:
        parts[position] = value
        replace_own(b, own, Items(list, tuple(parts)))


def replace_own(b: Builder, own: Items, changed: Items) -> None:
    """A list or dict that the region has made is a value. To change it, its one variable gets another."""
    held = holders(b, own)
    if len(held) != 1 or held[0] is not own or own in b.gone_through or is_within(own, changed):
        raise Decline(f"changing a {own.kind.__name__} that is in use elsewhere has no compiled form")
    b.write(next(location for location, old in b.path.bindings.items() if old is own), changed)


def holders(b: Builder, value: Value) -> list[Value]:
    """The variables' values that are this one, or are made from it."""
    return [held for held in b.path.bindings.values() if is_within(value, held)]


def key_of(b: Builder, key: Value) -> Any:
    if is_a(key, tuple):
        return tuple(key_of(b, part) for part in elements(b, key))
    if not isinstance(key, HostValue) or type(key.value) not in _KEYS:
        raise Decline(f"{describe(key)} as a key has no compiled form")
    return b.guards.assume(itself, key)


def make_dict(b: Builder, items: dict[Any, Value]) -> Items:
    return Items(dict, tuple(Items(tuple, (b.guards.constant(key), value)) for key, value in items.items()))


def _short_keys(mapping: dict[Any, Any]) -> tuple[Any, ...] | None:
    is_short = len(mapping) <= MAX_UNROLL and all(map(_is_plain_key, mapping))
    return tuple(mapping) if is_short else None


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in (str, int)


def pairs(b: Builder, mapping: Value) -> list[tuple[Any, Value]]:
    if isinstance(mapping, Items) and mapping.kind is dict:
        return [(key_of(b, key), value) for key, value in (elements(b, pair) for pair in mapping.parts)]
    keys = (
        b.guards.assume(_short_keys, mapping)
        if isinstance(mapping, HostValue) and is_a(mapping, dict)
        else None
    )
    if keys is None:
        raise Decline(f"going through {describe(mapping)} has no compiled form")
    b.listed.add(id(cast(HostValue, mapping).value))
    return [(key, get_item(b, mapping, b.guards.constant(key))) for key in keys]


def range_by_parts(b: Builder, numbers: HostValue) -> Items:
    return Items(range, tuple(b.env.attribute(numbers, name, name) for name in ("start", "stop", "step")))


def _short_length(sequence: Any) -> int:
    return min(len(sequence), MAX_UNROLL + 1)


def taken_at_once(b: Builder, value: Value) -> list[Value]:
    """As `elements`, for a caller that runs none of the user's code before it is done with them."""
    return list(value.parts) if isinstance(value, Items) and value.kind is list else elements(b, value)


def elements(b: Builder, value: Value) -> list[Value]:
    """What iterating over a short sequence gives."""
    match value:
        case Items(kind, parts) if kind in (tuple, list, types.MappingProxyType):
            b.gone_through.add(value)
            return list(parts)
        case Items(kind, parts) if kind is range:
            numbers = range(*(scalars.fixed_integer(b, part) for part in parts))
            literal = all(isinstance(part, HostValue) and part.literal for part in parts)
            require_short(len(numbers[: MAX_UNROLL + 1]))
            return [b.guards.constant(number, literal) for number in numbers]
        case HostValue() if isinstance(value.value, range):
            return elements(b, range_by_parts(b, value))
        case Array(shape=(length, *_)):
            rows = [
                basic_indexing.select(b, value, b.guards.constant(k)) for k in range(require_short(length))
            ]
            return [ufuncs.read(b, row) if is_element else row for row, is_element in rows]
        case _ if is_a(value, dict):
            b.gone_through.add(value)
            return [b.guards.constant(key) for key, _ in pairs(b, value)]
        case HostValue() if isinstance(value.value, tuple) and type(value.value).__iter__ is tuple.__iter__:
            return [b.env.item(value, k) for k in range(require_short(b.guards.assume(_short_length, value)))]
        case HostValue() if type(value.value) is list:
            length = require_short(b.guards.assume(_short_length, value))
            b.listed.add(id(value.value))
            return [get_item(b, value, b.guards.constant(k)) for k in range(length)]
    raise Decline(f"iterating over {describe(value)} has no compiled form")


def require_short(length: int) -> int:
    if length > MAX_UNROLL:
        raise Decline(f"a sequence of more than {MAX_UNROLL} items is too long to compile")
    return length
