"""Appends to lists, and stores into lists and dicts by a key that only a run can tell.

These wait on tapes, so the container itself lags behind the loop, and no guard may look into it. The loop
keeps a list's length and last few items for itself, where it asks for them.
"""

import ast
import collections
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.effects import tapes
from stencil_nb.compile.capture.effects.recipes import Evaluator, Recipes
from stencil_nb.compile.capture.objects import containers, scalars
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.channels import Applied, Known, OpenChannel, Recipe, Role
from stencil_nb.compile.capture.state.environment import Location, Restart
from stencil_nb.compile.capture.state.guards import LAGS, HostValue, allows_for_lag
from stencil_nb.compile.capture.state.values import Array, CompiledScalar, Items, Value, is_a, scalar_type
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import nodes as ir

_APPENDABLE = (list, collections.deque)
_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict)
_LONGEST_TAIL = 8


def _channel(b: Builder, container: HostValue) -> OpenChannel:
    channel = tapes.open_channel(b, Role.CONTAINER, container, b.env.labels.get(container.entry, "log"))
    if id(container.value) not in b.env.facts.tails:
        b.env.facts.tails[id(container.value)] = 0
        if b.guards.has_looked_into(container.value):
            raise Restart
    return channel


def is_growing(b: Builder, value: Value) -> bool:
    return isinstance(value, HostValue) and type(value.value) is list and id(value.value) in b.env.facts.tails


@allows_for_lag
def _length_before(sequence: list[Any]) -> np.int64:
    """Not an `int`, whose change in the course of a launch would be taken for another thread's doing."""
    return np.int64(len(sequence))


def _length_location(b: Builder, sequence: HostValue) -> Location:
    def at_first() -> Value:
        return CompiledScalar(b.parameter(b.guards.apply(_length_before, sequence), ir.INT, "length"), int)

    return b.env.seeded(sequence, "length", at_first)


def length(b: Builder, sequence: Value) -> Value:
    assert isinstance(sequence, HostValue)
    value = b.read(_length_location(b, sequence))
    assert isinstance(value, CompiledScalar)
    return CompiledScalar(value.variable, int, (0, 1 << 48))


@allows_for_lag
def _item_before(sequence: list[Any], back: int) -> Any:
    return sequence[-back]


def _tail_location(b: Builder, sequence: HostValue, back: int) -> Location:
    def at_first() -> Value:
        item = b.guards.apply(_item_before, sequence, b.guards.constant(back))
        return _as_numbers(b, b.env.admit(item, "last"))

    return b.env.seeded(sequence, f"last_{back}", at_first)


def _as_numbers(b: Builder, item: Value) -> Value:
    if is_a(item, tuple):
        return Items(tuple, tuple(_as_numbers(b, part) for part in containers.elements(b, item)))
    if not scalar_type(item):
        raise Decline(LAGS)
    return item


def item(b: Builder, sequence: Value, key: Value) -> Value:
    assert isinstance(sequence, HostValue)
    back = -scalars.fixed_integer(b, key) if isinstance(key, HostValue) and scalars.is_integer(key) else 0
    if not 0 < back <= _LONGEST_TAIL:
        raise Decline(LAGS)
    if back > b.env.facts.tails[id(sequence.value)]:
        b.env.facts.tails[id(sequence.value)] = back
        raise Restart
    value = b.read(_tail_location(b, sequence, back))
    assert value
    return value


def grow(code: Evaluator, node: ast.stmt) -> bool:
    """Capture `append`, `extend` or `+= [...]`. False if it is no such statement."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(holder, "append" | "extend" as name), [argument], [])):
            owner = code.peek(holder)
        case ast.AugAssign(ast.Name() as holder, ast.Add(), ast.List() as argument) if code.b.loops:
            owner, name = code.peek(holder), "extend"
        case _:
            return False
    if isinstance(owner, Items) and owner.kind is list:
        _grow_own(code, argument, owner, name)
    elif isinstance(owner, HostValue) and type(owner.value) in _APPENDABLE:
        _grow_users(code, argument, owner, name)
    else:
        return False
    return True


def _grow_users(code: Evaluator, argument: ast.expr, owner: HostValue, name: str) -> None:
    b = code.b
    channel, start, tail = _channel(b, owner), len(b.path.block), b.env.facts.tails[id(owner.value)]

    def add(how: str, make: Callable[[Recipes], Recipe], items: int = 1) -> None:
        effect = tapes.NewEffect(b, channel, argument)
        recipes = Recipes(code, effect, start)
        recipes.tried(recipe := make(recipes))
        effect.finish(Applied(getattr(type(owner.value), how), (Known(owner.entry), recipe)))
        _lengthen(b, owner, items)

    if name == "append" and not tail:
        return add(name, partial(Recipes.of, node=argument, is_kept=True))
    value = code.evaluate(argument)
    if name == "extend" and isinstance(value, Array) and len(value.shape) == 1 and not tail:
        return add(name, partial(Recipes.of_value, value=value, is_kept=False), value.shape[0])
    items = [value] if name == "append" else containers.elements(b, value)
    for each in items:
        newest = _as_numbers(b, each) if tail or items[1:] else each
        add("append", partial(Recipes.of_value, value=each, is_kept=True))
        for back in range(tail, 0, -1):
            newer = b.read(_tail_location(b, owner, back - 1)) if back > 1 else newest
            assert newer
            b.write(_tail_location(b, owner, back), newer)


def _lengthen(b: Builder, sequence: HostValue, items: int) -> None:
    amount = ir.Const(1, ir.INT) if items == 1 else b.scalar(scalars.size(b, items), ir.INT)
    tapes.advanced(b, _length_location(b, sequence), amount)


def _grow_own(code: Evaluator, argument: ast.expr, own: Items, name: str) -> None:
    b, value = code.b, code.evaluate(argument)
    added = [value] if name == "append" else containers.elements(b, value)
    containers.replace_own(b, own, Items(list, (*own.parts, *added)))


def store(code: Evaluator, node: ast.Assign) -> bool:
    """`container[key] = value`, where only a run can tell the key. False if it is no such statement."""
    b = code.b
    match node.targets:
        case [ast.Subscript(holder, key)] if b.loops and not isinstance(key, ast.Slice | ast.Constant):
            container = code.peek(holder)
        case _:
            return False
    if not (isinstance(container, HostValue) and type(container.value) in (list, *_MAPPINGS)):
        return False
    if b.loops[1:] and _is_a_list_of_fields(container.value):
        return False  # The inner loop is unrolled instead, so that the step can read the list too.
    with b.on(b.path.fork()):
        try:
            if isinstance(code.evaluate(key), HostValue):
                return False
        except Decline:
            pass
    effect = tapes.NewEffect(b, _channel(b, container), node)
    recipes = Recipes(code, effect, len(b.path.block))
    value = recipes.of(node.value, is_kept=True)
    if code.evaluate(holder) != container or b.env.facts.tails[id(container.value)]:
        raise Decline(LAGS)
    if type(container.value) is list:
        place = recipes.of_value(_position(b, container, code.evaluate(key)), is_kept=False)
    else:
        place = recipes.of(key, is_kept=False)
    recipes.tried(Applied(partial(operator.setitem, {}), (place, value)))
    effect.finish(Applied(operator.setitem, (Known(container.entry), place, value)))
    return True


def _is_a_list_of_fields(container: object) -> bool:
    return (
        type(container) is list
        and 0 < len(container) <= containers.MAX_UNROLL
        and type(container[0]) is np.ndarray
    )


def _position(b: Builder, sequence: HostValue, key: Value) -> Value:
    if not scalars.is_integer(key):
        raise Decline("a list is indexed by something other than an integer")
    position, size = (scalars.expression(b, value, ir.INT) for value in (key, length(b, sequence)))
    for name, edge in (("less", size), ("greater_equal", ir.Op("negative", (size,), ir.INT))):
        b.check(ir.Op(name, (position, edge), ir.BOOL), "an index may be out of range")
    return key
