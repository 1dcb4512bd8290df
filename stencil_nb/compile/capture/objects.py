"""Attributes of objects, and items of tuples, lists and dicts."""

import math
import operator
import types
from typing import Any, cast

import numpy as np

from stencil_nb.compile.capture import elementwise, indexing, scalars
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import (
    Array,
    Items,
    Method,
    Native,
    Ragged,
    Value,
    describe,
    is_a,
    is_none,
    scalar_type,
)
from stencil_nb.compile.capture.world import MISSING, Place
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir.nodes import Axis, Index

MAX_UNROLL = 32
_ORDINARY = (object, types.SimpleNamespace, types.ModuleType)


def size(b: Builder, number: int) -> Known:
    known = b.tape.constant(number, literal=False)
    b.world.labels[known.entry] = "size"
    return known


def transposed(array: Array) -> Array:
    rank = len(array.shape)
    access = array.access.substitute(tuple(Index.of(Axis(rank - 1 - k)) for k in range(rank)))
    return Array(access, array.shape[::-1], array.writeable, (np.transpose, array))


def _class_attribute(instance: object, name: str) -> Any:
    return next((vars(kind)[name] for kind in type(instance).__mro__ if name in vars(kind)), MISSING)


def _is_ordinary(instance: object, name: str, hook: str) -> bool:
    """Whether getting or setting the attribute goes straight to the instance's dict."""
    if not any(_class_attribute(instance, hook) is getattr(kind, hook) for kind in _ORDINARY):
        return False
    kind = type(_class_attribute(instance, name))
    return (
        type(instance).__dictoffset__ != 0
        and not hasattr(kind, "__set__")
        and not hasattr(kind, "__delete__")
    )


def _attribute_place(b: Builder, owner: Value, name: str, hook: str) -> Place:
    if isinstance(owner, Known):
        live = b.tape.constant(name, literal=False)
        if b.tape.assume(_is_ordinary, owner, live, b.tape.constant(hook)):
            return b.world.place(b.tape.apply(vars, owner), name)
    raise Decline(f".{name} of {describe(owner)} has no compiled form")


def get_attribute(b: Builder, owner: Value, name: str) -> Value:
    if name in ("real", "imag") and (isinstance(owner, Array) or scalar_type(owner)):
        if elementwise.common_type(owner).kind == "c":
            return elementwise.component(b, name, owner)
        if name == "real" and scalar_type(owner) is not bool:
            return owner
    if isinstance(owner, Array):
        return _array_attribute(b, owner, name)
    if isinstance(owner, Ragged) and callable(getattr(np.ndarray, name, None)):
        return Method(owner, name)
    if (
        isinstance(owner, Known)
        and isinstance(owner.value, np.dtype)
        and name in ("kind", "itemsize", "type")
    ):
        return b.world.attribute(owner, name, name)
    if is_a(owner, np.ufunc) and name == "at":
        return Method(owner, name)
    if is_a(owner, dict) and name in ("items", "keys", "values", "get"):
        return Method(owner, name)
    if (
        isinstance(owner, Known)
        and isinstance(owner.value, tuple)
        and name in (fields := getattr(owner.value, "_fields", ()))
    ):
        return b.world.admit(
            b.tape.apply(tuple.__getitem__, owner, b.tape.constant(fields.index(name))), name
        )
    if isinstance(owner, Known) and type(owner.value) is types.ModuleType:
        value = b.read(b.world.place(b.tape.apply(vars, owner), name))
        if value is None:
            raise Decline(f"{owner.value.__name__}.{name} has no compiled form")
        return value
    value = b.read(_attribute_place(b, owner, name, "__getattribute__"))
    if value is not None:
        return value
    assert isinstance(owner, Known)
    inherited = b.tape.apply(_class_attribute, owner, b.tape.constant(name))
    value = b.world.admit(inherited, name)
    if type(inherited.value) is types.FunctionType:
        return Method(owner, inherited)
    if type(inherited.value) is staticmethod:
        return b.world.attribute(inherited, "__func__", name)
    if inherited.value is MISSING or hasattr(type(inherited.value), "__get__"):
        raise Decline(f".{name} of {describe(owner)} has no compiled form")
    return value


def _array_attribute(b: Builder, array: Array, name: str) -> Value:
    match name:
        case "shape":
            return Items(tuple, tuple(size(b, length) for length in array.shape))
        case "size":
            return size(b, math.prod(array.shape))
        case "ndim":
            return b.tape.constant(len(array.shape))
        case "dtype":
            return b.tape.constant(array.dtype)
        case "T":
            return transposed(array)
    if callable(getattr(np.ndarray, name, None)):
        return Method(array, name)
    raise Decline(f".{name} of an array has no compiled form")


def accessor(b: Builder, owner: Value, name: str, which: str) -> Method | None:
    """A property's getter or setter, if the attribute is one."""
    if not isinstance(owner, Known) or type(_class_attribute(owner.value, name)) is not property:
        return None
    hook = "__getattribute__" if which == "fget" else "__setattr__"
    found = b.tape.apply(_class_attribute, owner, b.tape.constant(name))
    function = b.world.attribute(found, which, name)
    if _class_attribute(owner.value, hook) is not getattr(object, hook) or not isinstance(function, Known):
        return None
    return Method(owner, function)


def call_method(b: Builder, callee: Value) -> Value:
    """An instance's `__call__`, or else the callee itself."""
    if isinstance(callee, Known) and type(_class_attribute(callee.value, "__call__")) is types.FunctionType:
        function = b.tape.apply(_class_attribute, callee, b.tape.constant("__call__"))
        b.world.admit(function, "call")
        return Method(callee, function)
    return callee


def set_attribute(b: Builder, owner: Value, name: str, value: Value) -> None:
    b.write(_attribute_place(b, owner, name, "__setattr__"), value)


def itself(value: Any) -> Any:
    return value


def _list_position(sequence: list[Any], position: Any) -> int:
    return range(len(sequence))[position]


def _item_place(b: Builder, container: Value, key: Value) -> Place:
    if isinstance(container, Known) and isinstance(key, Known):
        if type(container.value) is dict:
            return b.world.place(container, key_of(b, key))
        if type(container.value) is list and scalars.is_integer(key):
            return b.world.place(container, b.tape.assume(_list_position, container, key))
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
    elif is_a(container, tuple) or isinstance(container, Items):
        parts, position = elements(b, container), scalars.fixed_integer(b, key)
        value = parts[position] if -len(parts) <= position < len(parts) else None
    else:
        value = b.read(_item_place(b, container, key))
    if value is None:
        raise WouldRaise("LookupError")
    return value


def key_of(b: Builder, key: Value) -> Any:
    if not isinstance(key, Known) or type(key.value) not in (str, int):
        raise Decline(f"{describe(key)} as a key has no compiled form")
    return b.tape.assume(itself, key)


def make_dict(b: Builder, items: dict[Any, Value]) -> Items:
    return Items(dict, tuple(Items(tuple, (b.tape.constant(key), value)) for key, value in items.items()))


def _short_keys(mapping: dict[Any, Any]) -> tuple[Any, ...] | None:
    return (
        tuple(mapping)
        if len(mapping) <= MAX_UNROLL and all(type(key) in (str, int) for key in mapping)
        else None
    )


def pairs(b: Builder, mapping: Value) -> list[tuple[Any, Value]]:
    if isinstance(mapping, Items) and mapping.kind is dict:
        return [(key_of(b, key), value) for key, value in (elements(b, pair) for pair in mapping.parts)]
    keys = b.tape.assume(_short_keys, mapping) if isinstance(mapping, Known) and is_a(mapping, dict) else None
    if keys is None:
        raise Decline(f"going through {describe(mapping)} has no compiled form")
    b.listed.add(id(cast(Known, mapping).value))
    return [(key, get_item(b, mapping, b.tape.constant(key))) for key in keys]


def set_item(b: Builder, container: Value, key: Value, value: Value) -> None:
    place = _item_place(b, container, key)
    if b.read(place) is None:
        raise Decline("adding a key to a dict has no compiled form")
    b.write(place, value)


def _short_length(sequence: Any) -> int:
    return min(len(sequence), MAX_UNROLL + 1)


def elements(b: Builder, value: Value) -> list[Value]:
    """What iterating over a short sequence gives."""
    match value:
        case Items(kind, parts) if kind in (tuple, list, types.MappingProxyType):
            return list(parts)
        case Items(kind, parts) if kind is range:
            numbers = range(*(scalars.fixed_integer(b, part) for part in parts))
            literal = all(isinstance(part, Known) and part.literal for part in parts)
            _require_short(len(numbers[: MAX_UNROLL + 1]))
            return [b.tape.constant(number, literal) for number in numbers]
        case Known() if isinstance(value.value, range):
            return elements(
                b,
                Items(
                    range, tuple(b.world.attribute(value, name, name) for name in ("start", "stop", "step"))
                ),
            )
        case Array(shape=(length, *_)):
            rows = [indexing.select(b, value, b.tape.constant(k)) for k in range(_require_short(length))]
            return [elementwise.native(b, b.access(row)) if is_element else row for row, is_element in rows]
        case _ if is_a(value, dict):
            return [b.tape.constant(key) for key, _ in pairs(b, value)]
        case Known() if isinstance(value.value, tuple) and type(value.value).__iter__ is tuple.__iter__:
            return [
                b.world.item(value, k) for k in range(_require_short(b.tape.assume(_short_length, value)))
            ]
        case Known() if type(value.value) is list:
            length = _require_short(b.tape.assume(_short_length, value))
            b.listed.add(id(value.value))
            return [get_item(b, value, b.tape.constant(k)) for k in range(length)]
    raise Decline(f"iterating over {describe(value)} has no compiled form")


def _require_short(length: int) -> int:
    if length > MAX_UNROLL:
        raise Decline(f"a sequence of more than {MAX_UNROLL} items is not unrolled")
    return length


def _pack(*parts: object) -> tuple[object, ...]:
    return parts


def plain(b: Builder, value: Value) -> Known | None:
    """The value on the host, if it is made of numbers, strings and types, whose operators have no effects."""
    if isinstance(value, Known) and (scalar_type(value) or isinstance(value.value, str | np.dtype | None)):
        return value
    if isinstance(value, Known) and type(value.value) is type:
        return value
    if (isinstance(value, Items) and value.kind is tuple) or (
        isinstance(value, Known) and type(value.value) is tuple
    ):
        parts = [plain(b, part) for part in elements(b, value)]
        if None not in parts:
            return b.tape.apply(_pack, *(part for part in parts if part is not None))
    return None


def identical(b: Builder, left: Value, right: Value) -> bool:
    """`left is right`."""
    if isinstance(left, Known) and isinstance(right, Known):
        return bool(b.tape.assume(operator.is_, left, right))
    for one, other in ((left, right), (right, left)):
        if (
            isinstance(one, Known)
            and one.value is None
            and isinstance(other, Native | Array | Items | Method)
        ):
            return False
    raise Decline("`is` between run-time values has no compiled form")


def several(b: Builder, value: Value) -> list[Value]:
    """An argument that may be one number or a sequence."""
    return [value] if scalar_type(value) else elements(b, value)


def axis_number(b: Builder, axis: Value, rank: int) -> int:
    number = scalars.fixed_integer(b, axis)
    if not -rank <= number < rank:
        raise WouldRaise("AxisError")
    return number % rank


def on_host(b: Builder, value: Value) -> Known | None:
    """As `plain`, and lists too, which come out as tuples. The result is never a literal."""
    if not is_a(value, tuple, list):
        return plain(b, value)
    parts = [on_host(b, part) for part in elements(b, value)]
    if None in parts:
        return None
    packed = b.tape.apply(_pack, *(part for part in parts if part))
    return b.tape.constant(packed.value, literal=False) if packed.literal else packed
