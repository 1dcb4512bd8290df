"""Arguments that the host has to know: axes, shapes, dtypes and tables of numbers."""

import types
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import containers, scalars
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Value, given, is_a, scalar_type
from stencil_nb.compile.errors import Decline, WouldRaise


def _pack(*parts: object) -> tuple[object, ...]:
    return parts


def plain(b: Builder, value: Value) -> HostValue | None:
    """The value on the host, if it is made of numbers, strings and types, whose operators have no effects."""
    if isinstance(value, HostValue) and (
        scalar_type(value) or isinstance(value.value, str | np.dtype | None)
    ):
        return value
    if isinstance(value, HostValue) and type(value.value) is type:
        return value
    if is_a(value, tuple):
        parts = [plain(b, part) for part in containers.elements(b, value)]
        if None not in parts:
            return b.guards.apply(_pack, *(part for part in parts if part is not None))
    return None


def plain_with_lists(b: Builder, value: Value) -> HostValue | None:
    """As `plain`, and lists too, which come out as tuples. The result is never a literal."""
    if not is_a(value, tuple, list):
        return plain(b, value)
    parts = [plain_with_lists(b, part) for part in containers.elements(b, value)]
    if None in parts:
        return None
    packed = b.guards.apply(_pack, *(part for part in parts if part))
    return b.guards.constant(packed.value, literal=False) if packed.literal else packed


def fixed(b: Builder, value: Value) -> Any:
    """The value itself, which is assumed from now on."""
    known = plain_with_lists(b, value)
    if known is None:
        raise Decline("a computed value decides a shape or an axis")
    return b.guards.assume(_frozen, known)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def several(b: Builder, value: Value) -> list[Value]:
    """An argument that may be one number or a sequence."""
    if is_a(value, dict, types.MappingProxyType):
        raise WouldRaise("TypeError")
    return [value] if scalar_type(value) else containers.elements(b, value)


def axis_number(b: Builder, axis: Value, ndim: int) -> int:
    if scalar_type(axis) is bool:
        raise Decline("most of NumPy's functions refuse a bool as an axis")
    number = scalars.fixed_integer(b, axis)
    if not -ndim <= number < ndim:
        raise WouldRaise("AxisError")
    return number % ndim


def axis_numbers(b: Builder, axes: Value | None, ndim: int) -> list[int]:
    """One axis, or several different ones. None stands for all."""
    if not given(axes):
        return list(range(ndim))
    numbers = [axis_number(b, each, ndim) for each in several(b, axes)]
    if len(set(numbers)) < len(numbers):
        raise WouldRaise("ValueError")
    return numbers
