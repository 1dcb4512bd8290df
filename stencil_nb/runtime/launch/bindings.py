"""Turn what compiled code leaves into the user's variables.

Capture describes each variable's final value symbolically. Each description is turned once into a *maker*, a
function that builds the object from a launch.
"""

import ast
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.backends import Launch
from stencil_nb.compile.backends.mirrors import Mirrors
from stencil_nb.compile.capture.state.environment import MISSING, Location, store
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.scopes import FLAGS, RESULT, RETURNED
from stencil_nb.compile.capture.state.values import (
    Array,
    Closure,
    CompiledScalar,
    Items,
    Masked,
    Method,
    Tagged,
    Value,
    parts_of,
    tagged_type,
)
from stencil_nb.compile.ir.nodes import Var
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.launch.replay import Ending
from stencil_nb.runtime.rewrite.functions import compile_quietly

Maker = Callable[[Launch, list[Any], Mirrors, dict[object, Any]], Any]
"""Of the launch, the guards' values, the mirrors, and the objects made so far that several names share."""
_UNCHANGED = object()
_GOES_ON, _HAS_ENDED = Ending(None, True), Ending(None, False)


class _Binding(NamedTuple):
    holder: int
    key: Any
    make: Maker
    set_at: Var | None


class Bindings:
    def __init__(self, lowered: Lowered) -> None:
        capture, self._cupys = lowered.capture, lowered.from_cupy_arrays
        self._uses: Counter[int] = Counter()
        self._makers: dict[int, Maker] = {}
        for value in (*capture.bindings.values(), *capture.flow.values(), *capture.carried.values()):
            self._count_uses(value)
        self._usual = self._listed(capture.bindings, capture.set_at)
        self._if_abandoned = self._listed(capture.carried, capture.set_at)
        self._is_timed = bool(capture.set_at)
        self._jumps = [
            (flag, self._maker(capture.flow[flag])) for flag in FLAGS if _may_be_set(capture.flow[flag])
        ]
        self._result = self._maker(capture.flow[RESULT]) if RESULT in capture.flow else None

    def bind(
        self,
        launch: Launch,
        values: list[Any],
        mirrors: Mirrors,
        spared: Container[tuple[int, Any]] = (),
        bound: dict[tuple[int, Any], Any] | None = None,
    ) -> Ending:
        """`spared` and `bound` go by a holder's identity and a key. `bound` gets all that is stored."""
        made: dict[object, Any] = {}
        shortage, bindings = None, self._if_abandoned if launch.abandoned else self._usual
        if self._is_timed:  # A dict shows the order in which the run first set its keys.
            bindings = _in_order_of_time(bindings, launch)
        for entry, key, make, _ in bindings:
            holder = values[entry]
            if spared and (id(holder), key) in spared:
                continue
            try:
                if (value := make(launch, values, mirrors, made)) is _UNCHANGED:
                    continue
                if bound is not None:
                    bound[id(holder), key] = value
                if type(holder) is dict and value is not MISSING:
                    holder[key] = value
                else:
                    store(holder, key, value)
            except MemoryError as error:  # The other names still have to match the arrays.
                shortage = error
        if shortage:
            raise shortage
        if self._jumps and not launch.abandoned:
            for flag, is_set in self._jumps:
                if is_set(launch, values, mirrors, made):
                    result = self._result if flag == RETURNED else None
                    return Ending(flag, not launch.ended, result and result(launch, values, mirrors, made))
        return _HAS_ENDED if launch.ended else _GOES_ON

    def _listed(
        self, finals: Mapping[Location, Value | Tagged], set_at: Mapping[Location, Var]
    ) -> list[_Binding]:
        return [
            _Binding(place.holder.entry, place.key, self._maker(value), set_at.get(place))
            for place, value in finals.items()
            if place.holder
        ]

    def _count_uses(self, value: Value | Tagged) -> None:
        self._uses[id(value)] += 1
        if self._uses[id(value)] == 1:
            for part in value.options if isinstance(value, Tagged) else parts_of(value):
                self._count_uses(part)

    def _maker(self, value: Value | Tagged) -> Maker:
        match value:
            case HostValue(entry=entry) | Array(origin=HostValue(entry=entry)):
                return lambda launch, values, mirrors, made: values[entry]
        if id(value) not in self._makers:
            make = self._new_maker(value)
            self._makers[id(value)] = _shared(make) if self._uses[id(value)] > 1 else make
        return self._makers[id(value)]

    def _new_maker(self, value: Value | Tagged) -> Maker:
        match value:
            case CompiledScalar(variable, kind) if not value.type_tag and variable not in self._cupys:
                return lambda launch, values, mirrors, made: kind(launch.scalar(variable))
            case CompiledScalar():
                is_cupys = value.variable in self._cupys
                return lambda launch, *_: _unusual_scalar(value, launch, is_cupys)
            case Array(origin=(view, *arguments)):
                return self._applying(lambda objects, _: view(*objects), arguments)
            case Masked(origin=(select, *arguments)):
                return self._applying(lambda objects, mirrors: _masked(select, objects, mirrors), arguments)
            case Array(buffer=buffer):
                return lambda launch, values, mirrors, made: launch.array(buffer)
            case Items(kind, parts) if kind in (tuple, list, dict):
                return self._applying(lambda items, _: kind(items), parts)
            case Items(kind, parts):
                return self._applying(lambda items, _: kind(*items), parts)
            case Method(owner, str(name)):
                return self._applying(lambda owners, _: getattr(owners[0], name), [owner])
            case Method(owner, HostValue() as function):
                return self._applying(lambda pair, _: types.MethodType(*pair), [function, owner])
            case Closure(definition, scope, defaults):
                make = _function_maker(definition, scope.filename, list(defaults))
                return self._applying(lambda objects, _: make(*objects), [scope.globals, *defaults.values()])
            case Tagged(tag, options):
                cases: list[Maker] = [lambda *_: _UNCHANGED, *map(self._maker, options)]
                return lambda launch, *rest: cases[launch.scalar(tag)](launch, *rest)
        return _unexpected

    def _applying(self, function: Callable[[list[Any], Mirrors], Any], parts: Iterable[Value]) -> Maker:
        makers = list(map(self._maker, parts))
        return lambda launch, values, mirrors, made: function(
            [make(launch, values, mirrors, made) for make in makers], mirrors
        )


_known: weakref.WeakKeyDictionary[Lowered, Bindings] = weakref.WeakKeyDictionary()


def bindings_of(lowered: Lowered) -> Bindings:
    return _known.get(lowered) or _known.setdefault(lowered, Bindings(lowered))


def _function_maker(
    definition: ast.FunctionDef | ast.Lambda, filename: str, names: list[str]
) -> Callable[..., types.FunctionType]:
    """It takes the globals, and the defaults of the parameters with these names."""
    statement = (
        ast.copy_location(ast.Expr(definition), definition)
        if isinstance(definition, ast.Lambda)
        else definition
    )
    *_, code = (
        c for c in compile_quietly([statement], filename, 0).co_consts if isinstance(c, types.CodeType)
    )
    positional = len(definition.args.defaults)

    def make(namespace: dict[str, Any], *defaults: Any) -> types.FunctionType:
        function = types.FunctionType(code, namespace, None, defaults[:positional] or None)
        function.__kwdefaults__ = dict(zip(names[positional:], defaults[positional:], strict=True)) or None
        return function

    return make


def _may_be_set(flag: Value) -> bool:
    return not isinstance(flag, HostValue) or bool(flag.guards.constants.get(flag.entry, True))


def _in_order_of_time(bindings: list[_Binding], launch: Launch) -> list[_Binding]:
    return sorted(bindings, key=lambda binding: launch.scalar(binding.set_at) if binding.set_at else 0)


def _shared(make: Maker) -> Maker:
    """Names that held one value get one object."""

    def once(launch: Launch, values: list[Any], mirrors: Mirrors, made: dict[object, Any]) -> Any:
        if make not in made:
            made[make] = make(launch, values, mirrors, made)
        return made[make]

    return once


def _unusual_scalar(value: CompiledScalar, launch: Launch, is_cupys: bool) -> Any:
    kind = tagged_type(value, launch.scalar(value.type_tag)) if value.type_tag else value.type
    number = kind(launch.scalar(value.variable))
    return sys.modules["cupy"].asarray(number) if is_cupys and isinstance(number, np.generic) else number


def _masked(function: Callable[..., Any], objects: list[Any], mirrors: Mirrors) -> Any:
    """A mask is read to make it."""
    flat = (item for part in objects for item in (part if type(part) is tuple else (part,)))
    mirrors.download(*(item for item in flat if isinstance(item, np.ndarray)))
    return function(*objects)


def _unexpected(*_: object) -> Any:
    raise AssertionError("capture has left a value that the host cannot make")
