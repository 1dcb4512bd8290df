"""Attributes of arrays, modules and the user's objects."""

import sys
import types
from dataclasses import replace
from typing import Any

import numpy as np

from stencil_nb.compile.capture.objects import changing_slices, masked, ufuncs
from stencil_nb.compile.capture.state.builder import Builder, whole
from stencil_nb.compile.capture.state.environment import MISSING, Location, is_generator
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    NUMPY_SCALARS,
    Array,
    Items,
    Masked,
    Method,
    Value,
    as_array,
    describe,
    is_a,
    is_union,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, UnsupportedAttribute
from stencil_nb.compile.ir.nodes import BOOL, Buffer
from stencil_nb.system.progress_bars import is_progress_bar

_OF_A_NUMBER = ("shape", "size", "ndim", "dtype")
_ORDINARY = (object, types.SimpleNamespace, types.ModuleType)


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


def _attribute_location(b: Builder, owner: Value, name: str, hook: str) -> Location:
    if isinstance(owner, HostValue) and not is_progress_bar(owner.value):  # A bar lags behind the loop.
        if owner.entry in b.made_ahead and (hook == "__setattr__" or name in vars(owner.value)):
            raise UnsupportedAttribute(name, "a matrix that the loop makes")
        live = b.guards.constant(name, literal=False)
        if b.guards.assume(_is_ordinary, owner, live, b.guards.constant(hook)):
            return b.env.location(b.guards.apply(vars, owner), name)
    raise UnsupportedAttribute(name, describe(owner))


def is_factorisation(thing: object) -> bool:
    """Whether it is what SciPy's `splu` or `spilu` returns."""
    return type(thing) is getattr(sys.modules.get("scipy.sparse.linalg"), "SuperLU", None)


def get_attribute(b: Builder, owner: Value, name: str) -> Value:
    if name in ("real", "imag") and (isinstance(owner, Array) or scalar_type(owner)):
        if ufuncs.common_type(owner).kind == "c":
            return ufuncs.component(b, name, owner)
        if name == "real" and scalar_type(owner) is not bool:
            return owner
    if isinstance(owner, Array) or changing_slices.is_sliced(owner):
        return _array_attribute(b, owner, name)
    if isinstance(owner, Masked) and name in _OF_A_NUMBER:
        return _selections_attribute(b, owner, name)
    if isinstance(owner, Masked) and callable(getattr(np.ndarray, name, None)):
        return Method(owner, name)
    if name in _OF_A_NUMBER and scalar_type(owner) in NUMPY_SCALARS and not is_union(owner):
        return _array_attribute(b, whole(Buffer(name, ufuncs.common_type(owner), (), ())), name)
    if is_a(owner, np.ufunc) and name in ("at", "outer", "accumulate", "reduce"):
        return Method(owner, name)
    if is_a(owner, dict) and name in ("items", "keys", "values", "get"):
        return Method(owner, name)
    match owner:
        case HostValue(value=thing) if is_generator(thing) and callable(getattr(thing, name, None)):
            return Method(owner, name)
        case HostValue(value=thing) if is_factorisation(thing) and name == "solve":
            return b.env.attribute(owner, name, b.env.labels.get(owner.entry, name))
        case HostValue(value=thing) if isinstance(thing, np.dtype) and name in ("kind", "itemsize", "type"):
            return b.env.attribute(owner, name, name)
        case HostValue(value=tuple() as thing) if name in (fields := getattr(thing, "_fields", ())):
            item = b.guards.apply(tuple.__getitem__, owner, b.guards.constant(fields.index(name)))
            return b.env.admit(item, name)
    if isinstance(owner, HostValue) and type(owner.value) is types.ModuleType:
        value = b.read(b.env.location(b.guards.apply(vars, owner), name))
        if value is None:
            raise Decline(f"{owner.value.__name__}.{name} has no compiled form")
        return value
    value = b.read(_attribute_location(b, owner, name, "__getattribute__"))
    if value is not None:
        return value
    assert isinstance(owner, HostValue)
    inherited = b.guards.apply(_class_attribute, owner, b.guards.constant(name))
    value = b.env.admit(inherited, name)
    if type(inherited.value) is types.FunctionType:
        return Method(owner, inherited)
    if type(inherited.value) is staticmethod:
        return b.env.attribute(inherited, "__func__", name)
    if inherited.value is MISSING or hasattr(type(inherited.value), "__get__"):
        raise UnsupportedAttribute(name, describe(owner))
    return value


def _array_attribute(b: Builder, array: Array | Masked, name: str) -> Value:
    full = masked.full_of(array)
    match name:
        case "shape":
            return Items(tuple, tuple(changing_slices.shape_of(b, array)))
        case "size":
            return changing_slices.size_of(b, array, range(len(full.shape)))
        case "ndim":
            return b.guards.constant(len(full.shape))
        case "dtype":
            return b.guards.constant(full.dtype)
        case "T":
            return changing_slices.rearranged(array, range(len(full.shape))[::-1], (np.transpose, array))
    if callable(getattr(np.ndarray, name, None)):
        return Method(array, name)
    raise UnsupportedAttribute(name, "an array")


def _selections_attribute(b: Builder, selection: Masked, name: str) -> Value:
    """The axes under a mask are one in what it selects."""
    full, first, last = selection.full, selection.axes[0], selection.axes[-1]
    shape = (*full.shape[: first + 1], *full.shape[last + 1 :])
    like = replace(
        selection, full=replace(full, shape=shape), axes=(first,), counts=(masked.count(b, selection),)
    )
    return _array_attribute(b, like, name)


def set_attribute(b: Builder, owner: Value, name: str, value: Value) -> None:
    b.write(_attribute_location(b, owner, name, "__setattr__"), value)


def accessor(b: Builder, owner: Value, name: str, which: str) -> Method | None:
    """A property's getter or setter, if the attribute is one."""
    if not isinstance(owner, HostValue) or type(_class_attribute(owner.value, name)) is not property:
        return None
    hook = "__getattribute__" if which == "fget" else "__setattr__"
    found = b.guards.apply(_class_attribute, owner, b.guards.constant(name))
    function = b.env.attribute(found, which, name)
    if _class_attribute(owner.value, hook) is not getattr(object, hook) or not isinstance(
        function, HostValue
    ):
        return None
    return Method(owner, function)


def call_method(b: Builder, callee: Value) -> Value:
    """An instance's `__call__`, or else the callee itself."""
    if (
        isinstance(callee, HostValue)
        and type(_class_attribute(callee.value, "__call__")) is types.FunctionType
    ):
        function = b.guards.apply(_class_attribute, callee, b.guards.constant("__call__"))
        b.env.admit(function, "call")
        return Method(callee, function)
    return callee


def by_function(name: str, b: Builder, a: Value) -> Value:
    """`np.shape(a)` for `a.shape`, and the like."""
    if scalar_type(a) and name in _OF_A_NUMBER:
        return _array_attribute(b, whole(Buffer(name, BOOL, (), ())), name)
    return get_attribute(b, a if name in ("real", "imag") or isinstance(a, Masked) else as_array(a), name)
