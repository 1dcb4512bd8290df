"""`for` and `while` inside a region. Each is captured in the first of these ways that works:

1. As a loop of the IR, over a range or the rows of arrays. An IR loop runs at least once, so a branch tests
   whether to enter it.
2. Peeled: one or two iterations are captured ahead of the loop. That helps where the first iteration differs
   in kind, as when `previous` starts as None and then holds an array.
3. Unrolled, for a tuple, a list, or a short range whose counter decides the structure, as an axis does.

A short loop over components or coefficients is unrolled even if the first way works: see `unrolling.py`.
"""

from __future__ import annotations

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING

from stencil_nb.compile.capture.library import operators
from stencil_nb.compile.capture.objects import changing_slices, containers, scalars, subscripts
from stencil_nb.compile.capture.state.guards import HostValue, itself
from stencil_nb.compile.capture.state.scopes import BROKE, CONTINUED, RETURNED
from stencil_nb.compile.capture.state.values import Array, CompiledScalar, Items, Value
from stencil_nb.compile.capture.syntax import iterators, joins, loop_carries, unrolling
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir.nodes import BOOL, INT, Block, Const, Expr, Index, Op, Var
from stencil_nb.system.pacing import give_way

if TYPE_CHECKING:
    from stencil_nb.compile.capture.syntax.statements import Interpreter

_PEELS = 2
_SHORT_RANGE = 27
"""The directions of the largest lattice in common use."""

Node = ast.For | ast.While


def counter_of(node: Node, bounds: tuple[int, int]) -> CompiledScalar:
    name = node.target.id if isinstance(node, ast.For) and isinstance(node.target, ast.Name) else "iteration"
    variable = Var(name.strip("_") or "iteration", INT)
    return CompiledScalar(variable, int, bounds, Index.of(variable))


def iteration(code: Interpreter, node: Node, item: Value) -> bool | Expr:
    """Run the body once, and say whether the loop may go on."""
    b = code.b
    if isinstance(node, ast.For):
        code.bind(node.target, item)
    code.block(node.body)
    code.lower(CONTINUED)
    left = code.raised(BROKE, RETURNED)
    if isinstance(node, ast.For):
        return not left if isinstance(left, bool) else Op("logical_not", (left,), BOOL)
    test = scalars.as_bool(b, left)
    return scalars.truth(
        b, code.choose(node, test, lambda: b.guards.constant(False), lambda: code.condition(node.test))
    )


def run(code: Interpreter, node: Node) -> None:
    b = code.b
    if isinstance(node, ast.While):
        _require_enclosing_loop(code, node)
        again = partial(_Iteration(code, node).repeat, b.guards.constant(0), None, 1, _PEELS)
        joins.branch(
            b, code.join(node, "enter"), scalars.truth(b, code.condition(node.test)), again, joins.nothing
        )
        return
    sequence = _sequence(code, node.iter)
    if isinstance(sequence, list):
        _unroll(code, node, [partial(_in_turn, code, node, sequence[k:]) for k in range(len(sequence))])
        return
    numbers, item_at = sequence
    _require_enclosing_loop(code, node)
    start, stop = (_python_int(code, bound) for bound in numbers.parts[:2])
    known = [part for part in numbers.parts if isinstance(part, HostValue)]
    site, unrolls = code.join(node), b.env.facts.unrolls

    def is_short() -> bool:
        return b.takes_loops and len(known) == 3 and b.guards.assume(_is_short, *known)

    def unrolled() -> None:
        counts = containers.elements(b, numbers)
        _unroll(code, node, [partial(lambda k: iteration(code, node, item_at(k)), count) for count in counts])

    def can_be_unrolled() -> bool:
        unrolls[site] = False
        with contextlib.suppress(Decline), b.tentatively():
            unrolled()
            unrolls[site] = True
        return unrolls[site]

    if unrolls.get(site) and is_short() and can_be_unrolled():
        return
    try:
        with b.on(b.path.fork()) as looped:
            step = scalars.fixed_integer(b, numbers.parts[2])
            _Iteration(code, node, item_at).count(start, stop, step, _PEELS)
    except Decline as decline:
        # The counter may decide the structure, as an axis or the index of a tuple does.
        if not is_short():
            raise decline from None
        return unrolled()
    is_wanted = b.loops and site not in unrolls and _is_better_unrolled(known, tuple(looped.block))
    if not (is_wanted and is_short() and can_be_unrolled()):
        b.follow(looped)


def _is_better_unrolled(bounds: list[HostValue], block: Block) -> bool:
    numbers = [bound.value for bound in bounds if not bound.varying]
    return len(numbers) == 3 and _is_short(*numbers) and unrolling.pays(block, len(range(*numbers)))


def _is_short(start: int, stop: int, step: int) -> bool:
    return not range(start, stop, step)[_SHORT_RANGE:]


def _in_turn(code: Interpreter, node: ast.For, items: list[Value]) -> None:
    """The iteration for the first of the items."""
    with code.b.going_through_items(items[1:]):
        iteration(code, node, items[0])


def _unroll(code: Interpreter, node: ast.For, copies: list[Callable[[], object]]) -> None:
    with code.b.unrolling():
        code.in_turn(node, (BROKE, RETURNED), copies)


def _sequence(code: Interpreter, node: ast.expr) -> list[Value] | tuple[Items, Callable[[Value], Value]]:
    """The items to unroll, or else a range and the item for each number in it."""
    b = code.b
    kind, arguments, option_node = code.iterator(node) or (None, [node], None)
    is_nested = any(isinstance(argument, ast.Starred) or code.iterator(argument) for argument in arguments)
    if is_nested or kind not in (None, zip, enumerate, reversed):
        return _nested(code, node)
    values = [code.evaluate(argument) for argument in arguments]
    option = code.evaluate(option_node) if option_node else None
    match values:
        case [HostValue(value=range()) as known]:
            values = [containers.range_by_parts(b, known)]
    match values:
        case [Items(what) as numbers] if what is range and kind is None:
            return numbers, itself
        case [Items(what, (start, stop, step))] if (
            what is range and kind is reversed and scalars.fixed_integer(b, step) == 1
        ):
            ends = (
                operators.operate(b, ast.Sub(), _python_int(code, end), b.guards.constant(1))
                for end in (stop, start)
            )
            return Items(range, (*ends, b.guards.constant(-1))), itself
    arrays = [
        value
        for value in values
        if (isinstance(value, Array) and value.shape) or changing_slices.is_sliced(value)
    ]
    if len(arrays) < len(values) or kind is reversed:
        return iterators.items(b, kind, values, option)
    lengths = [changing_slices.shape_of(b, array)[0] for array in arrays]
    fixed = [length.value for length in lengths if isinstance(length, HostValue)]
    if iterators.is_strict(b, kind, option):
        if len(fixed) < len(lengths):
            raise Decline("a strict zip of arrays whose lengths change has no compiled form")
        iterators.check_lengths(fixed)

    def item_at(number: Value) -> Value:
        rows = tuple(subscripts.load(b, array, number) for array in arrays)
        if kind is enumerate and option:
            number = operators.operate(b, ast.Add(), number, b.guards.constant(first))
        return rows[0] if kind is None else Items(tuple, rows if kind is zip else (number, *rows))

    first = scalars.fixed_integer(b, option) if option else 0
    changing = [length for length in lengths if isinstance(length, CompiledScalar)]
    length = reduce(
        partial(scalars.extreme, b, "less"), changing + [scalars.size(b, n) for n in sorted(fixed)[:1]]
    )
    return Items(range, (b.guards.constant(0), length, b.guards.constant(1))), item_at


def _nested(code: Interpreter, node: ast.expr) -> list[Value] | tuple[Items, Callable[[Value], Value]]:
    """`enumerate(zip(...))` and the like."""
    outer = code.iterator(node)
    inside = outer and outer.kind is enumerate and not outer.option and code.iterator(outer.arguments[0])
    if outer and inside and inside.kind is zip:
        inner = _sequence(code, outer.arguments[0])
        if isinstance(inner, list):
            return iterators.items(code.b, enumerate, [Items(list, tuple(inner))], None)
        return inner[0], lambda number: Items(tuple, (number, inner[1](number)))
    return code.iterate(node)


def _python_int(code: Interpreter, value: Value) -> Value:
    if isinstance(value, CompiledScalar):
        return scalars.to_int(code.b, value)
    assert isinstance(value, HostValue)
    return value if type(value.value) is int else scalars.on_host(code.b, operator.index, value)


def _require_enclosing_loop(code: Interpreter, node: Node) -> None:
    """Leave an outermost loop to a region of its own, which can stop between iterations.

    The exception is a loop that stores by its counter, since that may become array statements.
    """
    if code.b.takes_loops:
        return
    targets = ast.walk(node.target) if isinstance(node, ast.For) else ()
    counters = {target.id for target in targets if isinstance(target, ast.Name)}
    keys = _keys_of_stores(node) if counters else ()
    if not any(isinstance(n, ast.Name) and n.id in counters for key in keys for n in ast.walk(key)):
        raise Decline("an outermost loop is compiled on its own")


def _keys_of_stores(node: ast.AST) -> Iterator[ast.expr]:
    give_way()
    for child in ast.iter_child_nodes(node):
        is_store = isinstance(getattr(child, "ctx", None), ast.Store)
        if is_store and isinstance(child, ast.Subscript):
            yield child.slice
        elif is_store or not isinstance(child, ast.expr):
            yield from _keys_of_stores(child)


class _Iteration:
    def __init__(self, code: Interpreter, node: Node, item_at: Callable[[Value], Value] = itself) -> None:
        self._code, self._b, self._node, self._item_at = code, code.b, node, item_at

    def _iteration(self, number: Value) -> bool | Expr:
        return iteration(self._code, self._node, self._item_at(number))

    def count(self, start: Value, stop: Value, step: int, peels: int) -> None:
        enters = scalars.truth(
            self._b, operators.operate(self._b, ast.Lt() if step > 0 else ast.Gt(), start, stop)
        )
        again = partial(self.repeat, start, stop, step, peels)
        joins.branch(self._b, self._code.join(self._node, "enter", peels), enters, again, joins.nothing)

    def repeat(self, start: Value, stop: Value | None, step: int, peels: int) -> None:
        """One iteration or more."""
        b, code, node = self._b, self._code, self._node
        try:
            with b.tentatively():
                counting = self._counting(start, stop, step)
                loop_carries.capture_loop(
                    b, code.join(node, peels), counting, partial(self._iteration, counting.counter)
                )
        except loop_carries.Unsettled:
            if not peels or not b.takes_loops:
                raise
            go_on = self._iteration(
                replace(start, varying=True, literal=False) if isinstance(start, HostValue) else start
            )

            def rest() -> None:
                code.lower(BROKE, RETURNED)
                if stop is None:
                    self.repeat(start, stop, step, peels - 1)
                else:
                    self.count(
                        operators.operate(b, ast.Add(), start, b.guards.constant(step)), stop, step, peels - 1
                    )

            joins.branch(b, code.join(node, "peel", peels), go_on, rest, joins.nothing)

    def _counting(self, start: Value, stop: Value | None, step: int) -> loop_carries.Counting:
        b = self._b
        if stop is None:
            return loop_carries.Counting(counter_of(self._node, (0, 0)), Const(0, INT), None, step)
        (low, high), (least, most) = scalars.bounds(b, start), scalars.bounds(b, stop)
        counter = counter_of(self._node, (low, most - 1) if step > 0 else (least + 1, high))
        if not b.takes_loops:
            b.outermost.append(counter.variable)
        if not (isinstance(start, HostValue) and isinstance(stop, HostValue)):
            return loop_carries.Counting(
                counter, scalars.expression(b, start, INT), scalars.expression(b, stop, INT), step
            )
        if not (start.varying or stop.varying):
            b.extents[counter.variable] = lambda: range(
                scalars.fixed_integer(b, start), scalars.fixed_integer(b, stop), step
            )
        # The number of iterations is passed even where it is a literal, so that editing it compiles nothing.
        end = b.parameter(b.guards.apply(INT.type, stop), INT, b.env.labels.get(stop.entry, "stop"))
        return loop_carries.Counting(
            counter, b.scalar(start, INT), end, step, len(range(start.value, stop.value, step))
        )
