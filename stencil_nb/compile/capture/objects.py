"""Attributes of objects, and items of tuples, lists and dicts."""

import math
import operator
import types
from typing import Any

import numpy as np

from stencil_nb.compile.capture import elementwise, indexing, scalars
from stencil_nb.compile.capture.builder import Builder
from stencil_nb.compile.capture.tape import Known
from stencil_nb.compile.capture.values import Array, Items, Method, Native, Value, describe, scalar_type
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
    if isinstance(owner, Array):
        return _array_attribute(b, owner, name)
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


def set_attribute(b: Builder, owner: Value, name: str, value: Value) -> None:
    b.write(_attribute_place(b, owner, name, "__setattr__"), value)


def _itself(value: Any) -> Any:
    return value


def _list_position(sequence: list[Any], position: Any) -> int:
    return range(len(sequence))[position]


def _item_place(b: Builder, container: Value, key: Value) -> Place:
    if isinstance(container, Known) and isinstance(key, Known):
        if type(container.value) is dict and type(key.value) in (str, int):
            return b.world.place(container, b.tape.assume(_itself, key))
        if type(container.value) is list and scalars.is_integer(key):
            return b.world.place(container, b.tape.assume(_list_position, container, key))
    raise Decline(f"indexing {describe(container)} with {describe(key)} has no compiled form")


def get_item(b: Builder, container: Value, key: Value) -> Value:
    if isinstance(container, Array):
        view, is_element = indexing.select(b, container, key)
        return elementwise.native(b, b.access(view)) if is_element else view
    kind = (
        container.kind
        if isinstance(container, Items)
        else type(container.value)
        if isinstance(container, Known)
        else None
    )
    if kind in (tuple, list) and isinstance(key, Items) and key.kind is slice:
        bounds = [
            None if isinstance(p, Known) and p.value is None else scalars.fixed_integer(b, p)
            for p in key.parts
        ]
        if bounds[2] == 0:
            raise WouldRaise("ValueError")
        if kind is tuple and bounds == [None] * 3:
            return container
        return Items(kind, tuple(elements(b, container)[slice(*bounds)]))
    if kind is tuple or (kind is list and isinstance(container, Items)):
        parts, position = elements(b, container), scalars.fixed_integer(b, key)
        if not -len(parts) <= position < len(parts):
            raise WouldRaise("IndexError")
        return parts[position]
    value = b.read(_item_place(b, container, key))
    if value is None:
        raise WouldRaise("KeyError")
    return value


def set_item(b: Builder, container: Value, key: Value, value: Value) -> None:
    if not isinstance(container, Array):
        place = _item_place(b, container, key)
        if b.read(place) is None:
            raise Decline("adding a key to a dict has no compiled form")
        b.write(place, value)
        return
    view, is_element = indexing.select(b, container, key)
    if is_element and isinstance(value, Array) and value.shape:
        raise Decline("storing an array in one element has no compiled form")
    elementwise.store(b, view, value)


def _short_length(sequence: Any) -> int:
    return min(len(sequence), MAX_UNROLL + 1)


def elements(b: Builder, value: Value) -> list[Value]:
    """What iterating over a short sequence gives."""
    match value:
        case Items(kind, parts) if kind in (tuple, list):
            return list(parts)
        case Items(kind, parts) if kind is range:
            numbers = range(*(scalars.fixed_integer(b, part) for part in parts))
            literal = all(isinstance(part, Known) and part.literal for part in parts)
            _require_short(len(numbers[: MAX_UNROLL + 1]))
            return [b.tape.constant(number, literal) for number in numbers]
        case Known() if type(value.value) is tuple:
            return [
                b.world.item(value, k) for k in range(_require_short(b.tape.assume(_short_length, value)))
            ]
        case Known() if type(value.value) is list:
            length = _require_short(b.tape.assume(_short_length, value))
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
