"""Print a rolled program as a NumPy function, whose text depends on the structure alone.

The graph has values and NumPy has memory, so this also decides who owns what. An array that the function
has made is updated in place, carried or returned as it is, once nothing else needs its value. Whatever
still reads it is first given memory of its own. Any other array is copied.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stencil_nb.lazy.computing.rolling import Block, Loop
from stencil_nb.lazy.graph import Kind, Node

FUNCTION = "graph"
_DEEPEST = 16
"""Of one expression. The compiler fuses across statements as well."""


@dataclass(frozen=True)
class Program:
    source: str
    arguments: list[Any]


@dataclass(frozen=True)
class _Value:
    """An expression that may not have been evaluated yet."""

    text: str
    reads: frozenset[str] = frozenset()
    """The variables of this block that it names."""
    is_own: bool = False
    """Whether it is a whole array that nothing outside this block holds."""
    is_pending: bool = False
    """Whether evaluating it is work."""
    in_order: bool = True
    """Whether its axes surely lie in memory in C order."""
    depth: int = 0


def print_program(steps: Sequence[Node | Loop], results: Sequence[Node]) -> Program:
    function = _Function()
    scope = _Scope(function, steps, results, {}, ())
    texts = scope.run()
    function.lines.append(f"    return [{', '.join(texts)}]")
    text = "\n".join([f"def {FUNCTION}({', '.join(function.arguments)}):", *function.lines])
    return Program(_tidied(text), list(function.arguments.values()))


@functools.lru_cache(maxsize=256)
def _tidied(text: str) -> str:
    return ast.unparse(ast.parse(text)) + "\n"


class _Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.arguments: dict[str, Any] = {}
        self._numbers: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._given: dict[Node, _Value] = {}

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers[stem])}"

    def argument(self, stem: str, value: Any) -> str:
        name = self.name(stem)
        self.arguments[name] = value
        return name

    def given(self, node: Node, counters: Sequence[str]) -> _Value:
        if node not in self._given:
            self._given[node] = _Value(self._given_text(node, counters), in_order=not node.operation.reorders)
        return self._given[node]

    def _given_text(self, node: Node, counters: Sequence[str]) -> str:
        value, weak, stem = node.value, node.type.weak, "x" if node.shape else "s"
        if not isinstance(value, np.ndarray) or value.ndim == node.ndim:
            return f"({value})" if weak is int else self.argument(stem, value)
        loops = value.shape[: value.ndim - node.ndim]
        varying = [counter for counter, length in zip(counters, loops, strict=False) if length > 1]
        table = value.reshape((*(length for length in loops if length > 1), *node.shape))
        if weak is int:
            if text := _affine(table, varying):
                return text
            table = table.astype(np.int64) if np.abs(table).max() < 2**62 else table
        if not varying:
            return self.argument(stem, weak(table) if weak else table[()])
        text = f"{self.argument(stem, table)}[{', '.join(varying)}]"
        return f"{weak.__name__}({text})" if weak else text


def _affine(table: np.ndarray, counters: Sequence[str]) -> str | None:
    """Integers as a sum of multiples of the counters, which the compiler can check ahead of the loop."""
    table = table.astype(object)
    first = table.flat[0]
    slopes = [table[tuple(unit)] - first for unit in np.eye(table.ndim, dtype=int)]
    grids = np.indices(table.shape).astype(object)
    if np.any(first + sum(slope * grid for slope, grid in zip(slopes, grids, strict=True)) != table):
        return None
    terms = [
        c if slope == 1 else f"{slope} * {c}" for slope, c in zip(slopes, counters, strict=True) if slope
    ]
    return f"({' + '.join([*terms, str(first)] if first or not terms else terms)})"


class _Scope:
    """Prints the function's body, or a loop's."""

    def __init__(
        self,
        function: _Function,
        steps: Sequence[Node | Loop],
        results: Sequence[Node],
        outside: dict[Node, _Value],
        counters: tuple[str, ...],
    ) -> None:
        self._function, self._results, self._counters = function, results, counters
        self._uses = Counter(results)
        self._steps: list[Node | Loop] = []
        for step in reversed(steps):
            if isinstance(step, Loop) or self._uses[step]:
                self._steps.append(step)
                self._uses.update(step.operands)
        self._live: dict[Node, _Value] = {}
        self._readers: dict[str, dict[Node, None]] = defaultdict(dict)
        self._arrays: dict[str, None] = {}
        """The variables that hold arrays, and have not been let go."""
        for node, value in outside.items():
            self._hold(node, value)

    def run(self) -> list[str]:
        """Print the steps. The expressions returned give each result in C order, in memory of its own."""
        for step in reversed(self._steps):
            if isinstance(step, Loop):
                self._loop(step)
            elif step.operation.kind is Kind.UPDATE:
                self._update(step)
            else:
                self._evaluate(step)
        return [_owned(result, self._use(result), not self._uses[result]) for result in self._results]

    def emit(self, line: str) -> None:
        self._function.lines.append("    " * (len(self._counters) + 1) + line)

    def let_go(self, keep: Iterable[str] = ()) -> None:
        """Free the arrays that nothing reads any more. The compiler then need not store them for later."""
        if dead := [name for name in self._arrays if not self._readers[name] and name not in keep]:
            self.emit(f"{' = '.join(dead)} = None")
            for name in dead:
                del self._arrays[name]

    def _hold(self, node: Node, value: _Value) -> None:
        self._drop(node)
        if self._uses[node]:
            self._live[node] = value
            for name in value.reads:
                self._readers[name][node] = None

    def _drop(self, node: Node) -> None:
        for name in self._live.pop(node).reads if node in self._live else ():
            del self._readers[name][node]

    def _use(self, node: Node) -> _Value:
        self._uses[node] -= 1
        if node.operation.kind is Kind.GIVEN:
            return self._function.given(node, self._counters)
        value = self._live[node]
        if not self._uses[node]:
            self._drop(node)
        return value

    def _assign(self, node: Node, text: str, in_order: bool = True) -> _Value:
        name = self._function.name("t")
        self.emit(f"{name} = {text}")
        if node.shape:
            self._arrays[name] = None
        return _Value(name, frozenset([name]), is_own=True, in_order=in_order)

    def _settle(self, node: Node) -> None:
        """Give a live value a variable, and memory, of its own."""
        value = self._live[node]
        is_view = bool(node.shape) and not value.is_own
        self._hold(node, self._assign(node, value.text + ".copy()" * is_view, value.in_order or is_view))

    def _settle_if_pending(self, node: Node) -> None:
        if node in self._live and self._live[node].is_pending:
            self._settle(node)

    def _evaluate(self, node: Node) -> None:
        operation = node.operation
        is_view = operation.kind is Kind.VIEW
        for operand in node.operands if is_view else ():
            self._settle_if_pending(operand)
        operands = [self._operand(node, position) for position in range(len(node.operands))]
        value = _Value(
            operation.template.format(*(operand.text for operand in operands)),
            frozenset().union(*(operand.reads for operand in operands)),
            is_own=not is_view,
            is_pending=not is_view,
            in_order=node.ndim < 2 or (not operation.reorders and all(o.in_order for o in operands)),
            depth=1 + max((operand.depth for operand in operands), default=0),
        )
        self._hold(node, value)
        if value.depth > _DEEPEST or (value.is_pending and self._uses[node] > 1):
            self._settle(node)
            self.let_go()

    def _operand(self, node: Node, position: int) -> _Value:
        """Arithmetic takes an integer as an argument, so that another value needs no other code."""
        operand, operation = node.operands[position], node.operation
        value = self._use(operand)
        if operation.kind is Kind.POINTWISE and operand.type.weak is int and np.size(operand.value) == 1:
            number = np.asarray(operand.value, object).item()
            if not (position == 1 and operation.folds and operation.folds(number)):
                return _Value(self._function.argument("s", number))
        return value

    def _claim(self, node: Node, others: Sequence[Node]) -> _Value:
        """A variable with the value of `node`, to be changed by a statement that first reads `others`."""
        if node in others:
            self._settle_if_pending(node)
        value = self._use(node)
        is_last = self._uses[node] == others.count(node)
        if not (node.shape and is_last and value.is_own and value.in_order) or value.is_pending:
            return self._assign(node, _owned(node, value, is_last=False))
        for reader in list(self._readers[value.text]):
            if self._uses[reader] > others.count(reader):
                self._settle(reader)
        return value

    def _update(self, node: Node) -> None:
        base, *others = node.operands
        target = self._claim(base, others)
        self.emit(node.operation.template.format(target.text, *(self._use(other).text for other in others)))
        self._hold(node, target)
        self.let_go()

    def _loop(self, loop: Loop) -> None:
        variables = [self._claim(carry.initial, ()) for carry in loop.carries]
        for node in loop.fixed:
            self._settle_if_pending(node)
        for carry, variable in zip(loop.carries, variables, strict=True):
            self._uses[carry.variable] += 1  # Until the loop ends.
            self._hold(carry.variable, variable)
        self.let_go()
        outside = {n: replace(self._use(n), reads=frozenset(), is_own=False) for n in loop.fixed}
        outside |= {carry.variable: variable for carry, variable in zip(loop.carries, variables, strict=True)}
        counter = self._function.name("i")
        self.emit(f"for {counter} in range({self._function.argument('n', loop.iterations)}):")
        _print_body(
            self._function, loop.body, outside, (*self._counters, counter), [v.text for v in variables]
        )
        for carry in loop.carries:
            self._hold(carry.final, self._use(carry.variable))
        self.let_go()


def _print_body(
    function: _Function, body: Block, outside: dict[Node, _Value], counters: tuple[str, ...], names: list[str]
) -> None:
    scope = _Scope(function, body.steps, body.results, outside, counters)
    changes = {name: text for name, text in zip(names, scope.run(), strict=True) if name != text}
    if changes:
        scope.emit(f"{', '.join(changes)} = {', '.join(changes.values())}")
    scope.let_go()


def _owned(node: Node, value: _Value, is_last: bool) -> str:
    """A value as an array in C order that nothing else holds."""
    if not node.shape:
        return value.text
    if value.is_own and (is_last or value.is_pending):
        return value.text if value.in_order else f"np.ascontiguousarray({value.text})"
    return f"{value.text}.copy()"
