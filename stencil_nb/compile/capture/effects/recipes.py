"""Turn the arguments of an effect into recipes, from which the host makes them when the effect's turn comes.

Compiled code computes the numbers and arrays. Text, and what else only Python can make, waits for the host:

    print(f"{n}: {u.max():.3e}")      ->      print(join(format(TAPE, ""), ": ", format(TAPE, ".3e")))

No recipe may raise, since the loop has gone on by then. So each is first tried on awkward values.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, assert_never

import numpy as np

from stencil_nb.compile.capture.effects.tapes import NewEffect
from stencil_nb.compile.capture.objects import containers, static_arguments
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.channels import Applied, Known, Recipe, Taped
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    CompiledScalar,
    Items,
    Value,
    describe,
    is_a,
    scalar_type,
    tagged_type,
)
from stencil_nb.compile.errors import Decline, Reason
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}
_DESCRIBING = (str, repr, format, round, np.round, np.around)
_DESCRIBING_METHODS = ("format", "tolist", "item", "ljust", "rjust", "center")
_AWKWARD = {"b": (False, True), "i": (-1, 1 << 21), "u": (0, 1 << 21), "f": (math.nan, math.inf)}


class Evaluator(Protocol):
    b: Builder

    def evaluate(self, node: ast.expr) -> Value: ...

    def condition(self, node: ast.expr) -> Value: ...

    def peek(self, node: ast.expr) -> Value | None: ...


def _joined(*texts: str) -> str:
    return "".join(texts)


def _chosen(condition: bool, then: str, otherwise: str) -> str:
    return then if condition else otherwise


def _container(kind: type, *parts: Any) -> Any:
    return kind(parts)


def _method(name: str, owner: Any, /, *args: Any, **keywords: Any) -> Any:
    return getattr(owner, name)(*args, **keywords)


def _with_keywords(function: Callable[..., Any], names: Sequence[str], *args: Any) -> Any:
    return function(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))


def _of_tagged_type(value: CompiledScalar, number: Any, tag: int) -> Any:
    return tagged_type(value, tag)(number)


def method(name: str) -> Callable[..., Any]:
    """It takes the owner first."""
    return partial(_method, name)


def called(function: Callable[..., Any], args: Sequence[Recipe], keywords: dict[str, Recipe]) -> Applied:
    spelt = partial(_with_keywords, function, tuple(keywords)) if keywords else function
    return Applied(spelt, (*args, *keywords.values()))


class Recipes:
    """Of one effect's arguments.

    A value is *kept* if the user can get at it afterwards, as in a list. It then has to be the very object
    that Python would have passed. Any other is only read, and so a copy serves.
    """

    def __init__(self, code: Evaluator, effect: NewEffect, start: int) -> None:
        """`start` is where the effect's own statements begin in the current block."""
        self._code, self._b, self._effect, self._start = code, code.b, effect, start
        self._taken: set[Value] = set()
        self._results: dict[Recipe, Array | CompiledScalar] = {}
        """What some recipes are known to make."""
        self._varying: set[int] = set()
        """The entries of the numbers that another launch may find changed."""

    def of_call(self, function: Callable[..., Any], node: ast.Call, *first: Recipe) -> Applied:
        """`function` of the call's arguments, which it only reads."""
        args = [*first, *(self.of(argument, is_kept=False) for argument in node.args)]
        if not all(keyword.arg for keyword in node.keywords):
            raise Decline("** in this call has no compiled form")
        named = {str(keyword.arg): self.of(keyword.value, is_kept=False) for keyword in node.keywords}
        return called(function, args, named)

    def of(self, node: ast.expr, is_kept: bool) -> Recipe:
        match node:
            case ast.JoinedStr(parts):
                return Applied(_joined, tuple(self.of(part, False) for part in parts))
            case ast.FormattedValue(value, conversion, spec):
                shown = self.of(value, False)
                shown = Applied(_CONVERSIONS[conversion], (shown,)) if conversion in _CONVERSIONS else shown
                return Applied(format, (shown, self.of(spec, False)) if spec else (shown,))
            case ast.BinOp(left, ast.Mod() | ast.Add() as op, right) if self._is_text(left):
                function = operator.mod if isinstance(op, ast.Mod) else operator.add
                return Applied(function, (self.of(left, False), self.of(right, False)))
            case ast.BinOp(ast.Constant(str()) as text, ast.Mult(), ast.Constant(int()) as times):
                return Applied(operator.mul, (self.of(text, False), self.of(times, False)))
            case ast.IfExp(test, ast.Constant(str()) as then, ast.Constant(str()) as otherwise):
                texts = self.of(then, False), self.of(otherwise, False)
                return Applied(_chosen, (self.of_value(self._code.condition(test), False), *texts))
            case ast.Call(ast.Attribute(owner, name)) if (
                name in _DESCRIBING_METHODS and not self._is_an_object(owner)
            ):
                return self.of_call(method(name), node, self.of(owner, False))
            case ast.Call() if describing := self._describing(node):
                return self.of_call(describing, node)
            case ast.Tuple(parts) | ast.List(parts) if not any(isinstance(p, ast.Starred) for p in parts):
                kind = tuple if isinstance(node, ast.Tuple) else list
                return Applied(partial(_container, kind), tuple(self.of(part, is_kept) for part in parts))
        return self.of_computed(node, is_kept)

    def of_computed(self, node: ast.expr, is_kept: bool) -> Recipe:
        return self.of_value(self._code.evaluate(node), is_kept)

    def _describing(self, node: ast.Call) -> Callable[..., Any] | None:
        """A function that is left to the host, as people use it only for the reader's sake."""
        callee = self._code.peek(node.func)
        found = next((f for f in _DESCRIBING if isinstance(callee, HostValue) and callee.value is f), None)
        return None if found is round and len(node.args) + len(node.keywords) < 2 else found

    def _is_an_object(self, node: ast.expr) -> bool:
        value = self._code.peek(node)
        return isinstance(value, HostValue) and not static_arguments.plain(self._b, value)

    def _is_text(self, node: ast.expr) -> bool:
        match node:
            case ast.JoinedStr() | ast.Constant(str()) | ast.Call(ast.Attribute(_, "format")):
                return True
            case ast.BinOp(left, ast.Mod() | ast.Add() | ast.Mult()):
                return self._is_text(left)
            case ast.Call():
                return self._describing(node) in (str, repr, format)
        value = self._code.peek(node)
        return isinstance(value, HostValue) and type(value.value) is str

    def of_value(self, value: Value, is_kept: bool) -> Recipe:
        b = self._b
        match value:
            case HostValue(entry=entry) if entry in b.made_ahead:
                raise Decline("each step has to keep a sparse matrix of its own")
            case HostValue() if is_a(value, tuple) and not is_kept:
                return self.of_value(Items(tuple, tuple(containers.elements(b, value))), is_kept)
            case HostValue() if is_kept or value.value is ... or static_arguments.plain(b, value):
                self._varying |= {value.entry} if scalar_type(value) and not value.literal else set()
                return Known(value.entry)
            case CompiledScalar(variable, type_tag=ir.Var() as tag):
                number = Taped(self._effect.record(variable), variable.dtype.type)
                recipe = Applied(
                    partial(_of_tagged_type, value), (number, Taped(self._effect.record(tag), int))
                )
                self._results[recipe] = value
                return recipe
            case CompiledScalar(variable, kind):
                return Taped(self._effect.record(variable), kind)
            case Array(origin=HostValue(entry=entry)) if is_kept:
                return Known(entry)
            case Array() if not is_kept or self._is_new(value):
                return Taped(self._effect.record(value), np.ndarray)
            case Array(origin=(view, Array() as whole, *key)) if self._is_free(value, is_kept):
                return Applied(view, (self.of_value(whole, is_kept), *(self.of_value(k, False) for k in key)))
            case Array():
                raise Decline(Reason("an array is kept that the loop goes on using", "Keep its `.copy()`."))
            case Items(kind, parts) if kind is slice:
                return Applied(slice, tuple(self.of_value(part, is_kept) for part in parts))
            case Items(kind, parts) if kind is tuple or (
                kind in (list, dict) and self._is_free(value, is_kept)
            ):
                return Applied(partial(_container, kind), tuple(self.of_value(p, is_kept) for p in parts))
        raise Decline(f"keeping or showing {describe(value)} has no compiled form")

    def _is_new(self, array: Array) -> bool:
        made = walk.allocated(tuple(self._b.path.block[self._start :])) - self._b.view_copies.keys()
        return array.origin is None and array.buffer in made and self._is_free(array, True)

    def _is_free(self, value: Value, is_kept: bool) -> bool:
        """Whether a new object may stand in for it."""
        is_taken = is_kept and (value in self._taken or containers.holders(self._b, value))
        self._taken.add(value)
        return not is_taken

    def tried(self, recipe: Recipe) -> list[Any]:
        """What it makes of awkward numbers."""
        try:
            with np.errstate(all="ignore"):
                return [self._sample(recipe, case) for case in range(2)]
        except Exception as error:
            raise Decline(f"making this text may raise {type(error).__name__}") from None

    def _sample(self, recipe: Recipe, case: int) -> Any:
        match self._results.get(recipe):
            case Array(shape=shape) as array:
                return np.broadcast_to(_awkward(array.dtype.type, case), shape)
            case CompiledScalar() as number:
                return _awkward(
                    tagged_type(number, number.bounds[case]) if number.type_tag else number.type, case
                )
        match recipe:
            case Known(entry):
                value = self._b.guards.values[entry]
                return _awkward(type(value), case) if entry in self._varying else value
            case Taped(tape, np.ndarray):
                return np.broadcast_to(_awkward(tape.dtype.type, case), tape.shape[1:])
            case Taped(_, kind):
                return _awkward(kind, case)
            case Applied(function, args):
                return function(*(self._sample(argument, case) for argument in args))
            case _:
                assert_never(recipe)


def _awkward(kind: type, case: int) -> Any:
    dtype = SCALARS[kind]
    number = _AWKWARD.get(dtype.kind, _AWKWARD["f"])[case]
    return kind(min(number, np.iinfo(dtype).max) if dtype.kind in "iu" else number)
