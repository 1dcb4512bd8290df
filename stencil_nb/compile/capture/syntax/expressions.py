"""The interpreter's cases for expressions, and for the targets of assignments."""

from __future__ import annotations

import ast
import contextlib
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import numpy as np

from stencil_nb.compile.capture.effects import lists
from stencil_nb.compile.capture.library import operators
from stencil_nb.compile.capture.objects import attributes, containers, scalars, subscripts
from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.environment import Location
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.scopes import RESULT, Scope
from stencil_nb.compile.capture.state.values import Array, Closure, CompiledScalar, Items, Value
from stencil_nb.compile.capture.syntax import iterators, joins
from stencil_nb.compile.errors import Decline, Span, WouldRaise
from stencil_nb.compile.ir.nodes import UNNAMED

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp


def span_of(filename: str, node: ast.expr | ast.stmt) -> Span:
    return Span(filename, node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)


def statement_span(filename: str, node: ast.stmt) -> Span:
    """Of a compound statement, the header alone."""
    if isinstance(node, ast.If | ast.While | ast.For):
        return span_of(filename, node.iter if isinstance(node, ast.For) else node.test)
    return span_of(filename, node)


class Expressions(ABC):
    def __init__(self, b: Builder, scope: Scope) -> None:
        self.b = b
        self.scope = scope

    @abstractmethod
    def call(self, node: ast.Call) -> Value: ...

    @abstractmethod
    def invoke(self, node: ast.AST, callee: Value, *args: Value) -> Value: ...

    def attribute(self, node: ast.Attribute, owner: Value) -> Value:
        getter = attributes.accessor(self.b, owner, node.attr, "fget")
        return self.invoke(node, getter) if getter else attributes.get_attribute(self.b, owner, node.attr)

    def set_attribute(self, node: ast.Attribute, owner: Value, value: Value) -> None:
        if setter := attributes.accessor(self.b, owner, node.attr, "fset"):
            self.invoke(node, setter, value)
        elif node.attr in ("real", "imag") and isinstance(owner, Array) and owner.dtype.kind == "c":
            subscripts.store(self.b, self.attribute(node, owner), self.b.guards.constant(...), value)
        else:
            attributes.set_attribute(self.b, owner, node.attr, value)

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Closure:
        if self.scope.inner or getattr(node, "decorator_list", None) or source.obstacle(node, None):
            raise Decline("defining this function has no compiled form")
        formal, self.scope.has_closures = node.args, True
        positional = formal.posonlyargs + formal.args
        named = list(zip(positional[len(positional) - len(formal.defaults) :], formal.defaults, strict=True))
        named += [
            (arg, value) for arg, value in zip(formal.kwonlyargs, formal.kw_defaults, strict=True) if value
        ]
        return Closure(node, self.scope, {name.arg: self.evaluate(default) for name, default in named})

    def join(self, node: ast.AST, *detail: Hashable) -> Hashable:
        """A name for a meeting of paths that is the same on every attempt."""
        return self.scope.calls, id(node), *detail

    @contextlib.contextmanager
    def blame(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        try:
            yield
        except Decline as decline:
            decline.span = decline.span or span_of(self.scope.filename, node)
            raise

    def evaluate(self, node: ast.expr) -> Value:
        try:  # As `blame` does, which costs as much as most nodes.
            return self._evaluate(node)
        except Decline as decline:
            decline.span = decline.span or span_of(self.scope.filename, node)
            raise

    def peek(self, node: ast.expr) -> Value | None:
        """The value of a name, attribute or item, if looking at it takes no work and changes nothing."""
        b, bindings = self.b, self.b.path.bindings
        with contextlib.suppress(Decline):
            if isinstance(node, ast.Name):
                return self.scope.load(b, node.id)
            if isinstance(node, ast.Attribute | ast.Subscript):
                with b.on(b.path.fork()) as fork:
                    value = self.evaluate(node)
                return None if fork.block or fork.bindings != bindings else value
        return None

    def _evaluate(self, node: ast.expr) -> Value:
        b = self.b
        match node:
            case ast.Name(name):
                return self.scope.load(b, name)
            case ast.Constant(value):
                return b.coefficient(id(node), value) if type(value) is float else b.guards.constant(value)
            case ast.BinOp(left, ast.Div() | ast.Pow() as op, ast.Constant(value)):
                return self._labelled(
                    node, operators.operate(b, op, self.evaluate(left), b.guards.constant(value))
                )
            case ast.Attribute(owner):
                return self.attribute(node, self.evaluate(owner))
            case ast.Subscript(container, key):
                indexed = self.evaluate(container)
                load = lists.item if lists.is_growing(b, indexed) else subscripts.load
                return load(b, indexed, self.evaluate(key))
            case ast.Slice(lower, upper, step):
                none = b.guards.constant(None)
                return Items(slice, tuple([self.evaluate(p) if p else none for p in (lower, upper, step)]))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(whole))):
                return b.guards.constant(-whole)
            case ast.Tuple(items) | ast.List(items):
                return Items(tuple if isinstance(node, ast.Tuple) else list, tuple(self.unpacked(items)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                start = len(b.path.block)
                operands = self.evaluate(left), self.evaluate(right)
                return self._labelled(node, operators.on_temporaries(b, op, operands, b.path.block[start:]))
            case ast.UnaryOp(op, operand):
                return self._labelled(node, operators.operate(b, op, self.evaluate(operand)))
            case ast.Compare(left):
                return self._chain(node, self.evaluate(left), 0)
            case ast.BoolOp():
                return self._short_circuit(node, 0, self.evaluate)
            case ast.IfExp(test, body, orelse):
                return self.choose(
                    node, self.condition(test), lambda: self.evaluate(body), lambda: self.evaluate(orelse)
                )
            case ast.Call():
                return self._labelled(node, self.call(node))
            case ast.ListComp():
                return Items(list, tuple(self.comprehension(node)))
            case ast.DictComp():
                rows = (containers.elements(b, row) for row in self.comprehension(node))
                return containers.make_dict(b, {containers.key_of(b, key): value for key, value in rows})
            case ast.Dict():
                return self._dict(node)
            case ast.Lambda():
                return self.closure(node)
        raise Decline(f"`{textwrap.shorten(ast.unparse(node), 40, placeholder=' ...')}` has no compiled form")

    def _dict(self, node: ast.Dict) -> Value:
        items: dict[object, Value] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                items.update(containers.pairs(self.b, self.evaluate(value)))
            else:
                items |= {containers.key_of(self.b, self.evaluate(key)): self.evaluate(value)}
        return containers.make_dict(self.b, items)

    def _labelled(self, node: ast.expr, value: Value) -> Value:
        """Name a host value after the variables that it is made of, for the generated code."""
        if isinstance(value, HostValue) and not value.literal and value.entry not in self.b.env.labels:
            names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
            self.b.env.labels[value.entry] = "_".join(["of", *list(dict.fromkeys(names))[:3]])
        return value

    def condition(self, node: ast.expr) -> Value:
        """The truth of an expression, as a Python `bool`."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, 0, self.condition)
        with self.blame(node):
            value = self.evaluate(node)
            value = lists.length(self.b, value) if lists.is_growing(self.b, value) else value
            truth = scalars.truth(self.b, value)
        return scalars.as_bool(self.b, truth)

    def _short_circuit(self, node: ast.BoolOp, position: int, evaluate: Callable[[ast.expr], Value]) -> Value:
        value = evaluate(node.values[position])
        if position == len(node.values) - 1:
            return value
        sides = [lambda: self._short_circuit(node, position + 1, evaluate), lambda: value]
        return self.choose(
            node.values[position], value, *(sides if isinstance(node.op, ast.And) else sides[::-1])
        )

    def _chain(self, node: ast.Compare, left: Value, position: int) -> Value:
        right = self.evaluate(node.comparators[position])
        value = operators.operate(self.b, node.ops[position], left, right)
        if position == len(node.ops) - 1:
            return value
        return self.choose(
            node.comparators[position], value, lambda: self._chain(node, right, position + 1), lambda: value
        )

    def choose(
        self, node: ast.AST, test: Value, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        b, join = self.b, self.join(node, "choice")
        location = Location(join, RESULT)
        truth = scalars.truth(b, test)
        joins.branch(
            b, join, truth, lambda: b.write(location, then()), lambda: b.write(location, otherwise())
        )
        value = b.read(location)
        assert value is not None
        del b.path.bindings[location]
        return value

    def unpacked(self, nodes: list[ast.expr]) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            values += self.iterate(node.value) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return values

    def iterator(self, node: ast.expr) -> iterators.IteratorCall | None:
        return iterators.recognised(self.b, self.scope, node)

    def iterate(self, node: ast.expr) -> list[Value]:
        """The items of a short sequence. Iterators are understood only where they are used at once."""
        if not (call := self.iterator(node)):
            return containers.elements(self.b, self.evaluate(node))
        arguments: list[Value] = []
        for argument in call.arguments:
            is_nested = call.kind is not np.ndindex and self.iterator(argument)
            arguments += (
                [Items(list, tuple(self.iterate(argument)))] if is_nested else self.unpacked([argument])
            )
        return iterators.items(
            self.b, call.kind, arguments, self.evaluate(call.option) if call.option else None
        )

    def comprehension(self, node: Comprehension) -> list[Value]:
        outer = self.scope
        first = self.iterate(node.generators[0].iter)
        names = {
            n.id for clause in node.generators for n in ast.walk(clause.target) if isinstance(n, ast.Name)
        }
        self.scope = replace(outer, mapping=None, inner=outer.inner | dict.fromkeys(names, self.join(node)))
        try:
            with self.b.going_through_items(), self.b.unrolling():
                return list(self._clauses(node, 0, first))
        finally:
            for name in names:
                self.b.path.bindings.pop(self.scope.location(self.b, name), None)
            self.scope = outer

    def _clauses(self, node: Comprehension, depth: int, items: list[Value]) -> Iterator[Value]:
        clause = node.generators[depth]
        for item in items:
            self.bind(clause.target, item)
            if all(scalars.fixed_integer(self.b, self.condition(test)) for test in clause.ifs):
                if depth + 1 < len(node.generators):
                    yield from self._clauses(node, depth + 1, self.iterate(node.generators[depth + 1].iter))
                elif isinstance(node, ast.DictComp):
                    yield Items(tuple, (self.evaluate(node.key), self.evaluate(node.value)))
                else:
                    yield self.evaluate(node.elt)

    def bind(self, target: ast.expr, value: Value) -> None:
        b = self.b
        match target:
            case ast.Name(name):
                self._name_after(value, name)
                b.write(self.scope.location(b, name), value)
            case ast.Attribute(owner, name):
                self._name_after(value, name)
                self.set_attribute(target, self.evaluate(owner), value)
            case ast.Subscript(container, key):
                subscripts.store(b, self.evaluate(container), self.evaluate(key), value)
            case ast.Starred(inner):
                self.bind(inner, value)
            case ast.Tuple(targets) | ast.List(targets):
                parts = containers.elements(b, value)
                for first, star in enumerate(targets):
                    if (
                        isinstance(star, ast.Starred)
                        and (last := first + len(parts) - len(targets) + 1) >= first
                    ):
                        parts[first:last] = [Items(list, tuple(parts[first:last]))]
                if len(parts) != len(targets):
                    raise WouldRaise("ValueError")
                for inner, part in zip(targets, parts, strict=True):
                    self.bind(inner, part)
            case _:
                raise Decline("this kind of assignment has no compiled form")

    def _name_after(self, value: Value, name: str) -> None:
        """Generated code calls a value by the first name that it is bound to."""
        match value:
            case Array(buffer=symbol) | CompiledScalar(variable=symbol) if symbol.name == UNNAMED:
                symbol.name = name
            case HostValue(entry=entry) if self.b.env.labels.get(entry, "").startswith("of_"):
                self.b.env.labels[entry] = name
