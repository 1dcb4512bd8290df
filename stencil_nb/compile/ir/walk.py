"""Visit and rebuild expressions and statements."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar, assert_never, cast, get_args

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.nodes import Access, Block, Expr, Index, Op, Position, Statement, Symbol, Var
from stencil_nb.system.pacing import give_way

_Renamed = TypeVar("_Renamed", Access, Expr)
_Mapped = TypeVar("_Mapped", bound=Statement)
_Node = TypeVar("_Node", bound=Statement | Op)
_Fact = TypeVar("_Fact")
_WithSpans = ir.ArrayStatement | ir.Let | ir.Call | ir.AllReduce | ir.Communicate
_Indexed = Access | Position
_Reduction = ir.Reduce | ir.PartialReduce
_COMPOUND = frozenset(get_args(ir.If | ir.AnyLoop))
_MOVING = frozenset(get_args(ir.Alias | ir.Refresh | ir.Swap | ir.AnyLoop))
"""Looking a type up in a set is far quicker than an `isinstance` that fails, and most statements would."""
_BELOW = "walk.below"
"""Under this key, an operation that has been the root of a walk keeps what was found below it."""


def remembered(analysis: Callable[[_Node], _Fact]) -> Callable[[_Node], _Fact]:
    """Keep an analysis's result on the node, which never changes. Most nodes live through many passes.

    All callers get the same object, so none may change it.
    """
    key = f"{analysis.__module__}.{analysis.__name__}"

    @functools.wraps(analysis)
    def recall(node: _Node) -> _Fact:
        facts: dict[str, _Fact] = node.__dict__
        if key not in facts:
            facts[key] = analysis(node)
        return facts[key]

    return recall


def subexpressions(*roots: Expr) -> list[Expr]:
    """Each distinct subexpression once, arguments first."""
    for root in roots:
        if isinstance(root, Op) and _BELOW not in root.__dict__:
            root.__dict__[_BELOW] = _gather(root.args, {})
    if len(roots) == 1 and isinstance(root := roots[0], Op):
        return [*root.__dict__[_BELOW], root]
    return list(_gather(roots, {}))


def _gather(roots: Iterable[Expr], found: dict[Expr, None]) -> dict[Expr, None]:
    for expr in roots:
        if isinstance(expr, Op):
            if _BELOW in expr.__dict__:
                found.update(expr.__dict__[_BELOW])
            elif expr not in found:
                _gather(expr.args, found)
        elif isinstance(expr, _Indexed) and (inside := index_operands(expr)):
            _gather(inside, found)
        found[expr] = None
    return found


def loads(*roots: Expr) -> list[Access]:
    return [expr for expr in subexpressions(*roots) if type(expr) is Access]


def index_operands(expr: Access | Position) -> tuple[Var | Access, ...]:
    """The variables and array elements that its indices are made of."""
    return _operands_in(expr.indices if isinstance(expr, Access) else (expr.index,))


@functools.lru_cache(maxsize=4096)
def _operands_in(indices: tuple[Index, ...]) -> tuple[Var | Access, ...]:
    found = [atom for index in indices for atom in index.atoms() if isinstance(atom, (Var, ir.Lookup))]
    return tuple([atom.source if isinstance(atom, ir.Lookup) else atom for atom in found])


def target_of(statement: Statement) -> Access | None:
    """The elements that it stores to."""
    if isinstance(statement, ir.Store):
        return statement.target
    if isinstance(statement, _Reduction) and isinstance(statement.result, Access):
        return statement.result
    return None


def shape_of(statement: Statement) -> ir.Shape:
    """The box that it ranges over. A scalar statement's has no axes."""
    return statement.shape if isinstance(statement, ir.ArrayStatement) else ()


def spans_of(statement: Statement) -> tuple[Span, ...]:
    """The source of the values that it computes or sends. Control flow has a `span` of its own instead."""
    return statement.spans if isinstance(statement, _WithSpans) else ()


def symbols(*roots: Expr) -> list[Symbol]:
    """The variables and buffers that these expressions read, in order of appearance."""
    found: dict[Symbol, None] = {}
    for expr in subexpressions(*roots):
        if type(expr) is Access:
            found[expr.buffer] = None
        elif type(expr) is Var:
            found[expr] = None
    return list(found)


def rewrite(root: Expr, leaf: Callable[[Expr], Expr]) -> Expr:
    """Replace each leaf. What stands inside an index is left as it is."""
    new: dict[Expr, Expr] = {}
    for expr in subexpressions(root):
        if isinstance(expr, Op):
            args = tuple([new[argument] for argument in expr.args])
            is_unchanged = all(map(operator.is_, args, expr.args))
            new[expr] = expr if is_unchanged else Op(expr.name, args, expr.dtype)
        else:
            new[expr] = leaf(expr)
    return new[root]


def reindex(root: Expr, axes: tuple[Index, ...]) -> Expr:
    return rewrite(root, lambda leaf: leaf.substitute(axes) if isinstance(leaf, _Indexed) else leaf)


def _map_parts(root: _Renamed, change: Callable[[Any], Any]) -> _Renamed:
    """Apply `change` to every access and variable, also inside indices, and to those inside first."""

    def index(old: Index) -> Index:
        return Index(old.offset, tuple((part(atom), coefficient) for atom, coefficient in old.terms))

    def part(old: Any) -> Any:
        if isinstance(old, Access):
            return change(Access(old.buffer, tuple(map(index, old.indices))) if index_operands(old) else old)
        if isinstance(old, Position):
            return Position(index(old.index))
        if isinstance(old, ir.Wrap):
            return ir.Wrap(index(old.index), old.period)
        if isinstance(old, ir.Lookup):
            return replace(old, source=part(old.source))
        return change(old) if isinstance(old, Var) else old

    return cast(_Renamed, rewrite(root, part))


def rename(root: _Renamed, names: Mapping[Symbol, Symbol]) -> _Renamed:
    """Put other symbols in, also inside indices."""

    def renamed(old: Any) -> Any:
        if isinstance(old, Access) and old.buffer in names:
            return Access(renamed(old.buffer), old.indices)
        return names.get(old, old)

    return _map_parts(root, renamed)


def map_loads(statement: _Mapped, change: Callable[[Access], Access]) -> _Mapped:
    """Replace each element that a statement reads itself, leaving out its blocks."""

    def mapped(root: Any) -> Any:
        return root and _map_parts(root, lambda part: change(part) if isinstance(part, Access) else part)

    fields = {name: mapped(getattr(statement, name)) for name in _operand_fields(statement)}
    if target := target_of(statement):
        indices = tuple(mapped(Position(index)).index for index in target.indices)
        fields[_target_field(statement)] = Access(target.buffer, indices)
    return replace(statement, **fields)


def map_accesses(statement: _Mapped, change: Callable[[Access], Access]) -> _Mapped:
    """Replace its target too."""
    statement = map_loads(statement, change)
    fields: dict[str, Any] = (
        {_target_field(statement): change(target)} if (target := target_of(statement)) else {}
    )
    return replace(statement, **fields)


def _target_field(statement: Statement) -> str:
    return "target" if isinstance(statement, ir.Store) else "result"


def _operand_fields(statement: Statement) -> tuple[str, ...]:
    match statement:
        case ir.Assign() | ir.Let() | ir.Reduce() | ir.PartialReduce() | ir.AtomicMax() | ir.Fetch():
            return ("value",)
        case ir.Check() | ir.If():
            return ("condition",)
        case ir.Loop() | ir.UnrolledLoop():
            return "start", "stop", "proceed"
        case ir.AssignIf():
            return "condition", "value"
        case ir.Allocate() | ir.Call() | ir.Alias() | ir.Swap() | ir.Refresh():
            return ()
        case ir.AllReduce() | ir.Communicate():
            return ()
        case _:
            assert_never(statement)


def blocks(statement: Statement) -> tuple[Block, ...]:
    if type(statement) not in _COMPOUND:
        return ()
    if isinstance(statement, ir.If):
        return statement.then, statement.otherwise
    if isinstance(statement, ir.UnrolledLoop) and (ahead := statement.ahead):
        return ahead.save, statement.body, ahead.review, ahead.restore
    return (statement.body,) if isinstance(statement, ir.AnyLoop) else ()


def statements(block: Block) -> Sequence[Statement]:
    """Every statement, at any depth, in the order of the text."""
    if _COMPOUND.isdisjoint(map(type, block)):
        return block
    found: list[Statement] = []
    for statement in block:
        found.append(statement)
        for inner in blocks(statement):
            found += statements(inner)
    return found


def map_inner(statement: _Mapped, transform: Callable[[Block], Block]) -> _Mapped:
    """Apply `transform` to the blocks that a statement holds directly."""
    if type(statement) not in _COMPOUND:
        return statement
    if isinstance(statement, ir.If):
        return replace(statement, then=transform(statement.then), otherwise=transform(statement.otherwise))
    return (
        replace(statement, body=transform(statement.body)) if isinstance(statement, ir.AnyLoop) else statement
    )


def map_blocks(block: Block, transform: Callable[[Block], Block]) -> Block:
    """Apply `transform` to every block, the innermost first."""

    def visit(inner: Block) -> Block:
        give_way()
        return transform(tuple([map_inner(s, visit) for s in inner]))

    return visit(block)


def expand(program: ir.Program, replacement: Callable[[Statement], Iterable[Statement]]) -> ir.Program:
    """Put any number of statements in the place of each, the innermost first."""

    def expanded(block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            give_way()
            result += replacement(statement)
        return tuple(result)

    return replace(program, body=map_blocks(program.body, expanded))


@remembered
def operands(statement: Statement) -> tuple[Expr, ...]:
    """The expressions that a statement evaluates itself, leaving out its blocks."""
    if isinstance(statement, ir.Assign):  # By far the most frequent.
        return statement.value, *index_operands(statement.target), *statement.only
    found = [value for name in _operand_fields(statement) if (value := getattr(statement, name)) is not None]
    found += index_operands(target) if (target := target_of(statement)) else ()
    return *found, *(statement.only if isinstance(statement, ir.Reduce) else ())


def moves(statement: Statement) -> list[tuple[Symbol, Symbol]]:
    """The (destination, source) pairs by which a statement passes a symbol on whole."""
    if type(statement) not in _MOVING:
        return []
    if isinstance(statement, ir.Alias | ir.Refresh):
        return [(statement.buffer, statement.source)]
    if isinstance(statement, ir.Swap):
        return [(statement.buffer, statement.back), (statement.back, statement.buffer)]
    carries = statement.carries if isinstance(statement, ir.AnyLoop) else ()
    return [(carry.symbol, source) for carry in carries for source in (carry.initial, carry.following)]


@remembered
def reads(statement: Statement) -> Sequence[Symbol]:
    """What a statement reads itself, leaving out its blocks."""
    if isinstance(statement, ir.Allocate):
        return ()
    if isinstance(statement, ir.Assign):
        return symbols(*operands(statement))
    if isinstance(statement, ir.Call):
        return statement.arguments
    message = statement.refresh if isinstance(statement, ir.AnyLoop) else statement
    sent = writes(message) if isinstance(message, ir.Communicate | ir.AllReduce) else ()
    return [*symbols(*operands(statement)), *(source for _, source in moves(statement)), *sent]


@remembered
def writes(statement: Statement) -> Sequence[Symbol]:
    """What a statement writes or binds itself, leaving out its blocks."""
    match statement:
        case ir.Assign(target) | ir.AtomicMax(target) | ir.AssignIf(target) | ir.Fetch(target):
            return [target.buffer]
        case ir.Let(variable):
            return [variable]
        case ir.Allocate(buffer) | ir.Alias(buffer) | ir.Refresh(buffer):
            return [buffer]
        case ir.Reduce(result) | ir.PartialReduce(result):
            return [result.buffer if isinstance(result, Access) else result]
        case ir.Call(filled, succeeded=succeeded):
            return [filled, succeeded] if succeeded else [filled]
        case ir.Check() | ir.If():
            return []
        case ir.UnrolledLoop(counter, carries=carries, ahead=ir.RunAhead(storage=storage)):
            return [counter, *(carry.symbol for carry in carries), *storage]
        case ir.Loop(counter, carries=carries) | ir.UnrolledLoop(counter, carries=carries):
            return [counter, *(carry.symbol for carry in carries)]
        case ir.Swap(buffer, back):
            return [buffer, back]
        case ir.AllReduce(buffers) | ir.Communicate(buffers):
            return list(buffers)
        case _:
            assert_never(statement)


def moved_symbols(block: Block) -> set[Symbol]:
    """The symbols that flow into another, and so are also read and written under that name."""
    return {source for statement in statements(block) for _, source in moves(statement)}


def flows_to(block: Block) -> dict[Symbol, list[Symbol]]:
    """For each symbol that is passed on, the others that may come to hold its value or its memory."""
    flows: dict[Symbol, list[Symbol]] = {}
    for statement in statements(block):
        for destination, source in moves(statement):
            flows.setdefault(source, []).append(destination)
    found = {}
    for source in flows:
        holders, seen = [source], {source}
        for symbol in holders:
            holders += (new := [later for later in dict.fromkeys(flows.get(symbol, ())) if later not in seen])
            seen.update(new)
        found[source] = holders[1:]
    return found


def alias_classes(block: Block) -> dict[Symbol, Symbol]:
    """One name for all the symbols that may come to hold the same value or memory."""
    classes: dict[Symbol, list[Symbol]] = {}
    for move in chain.from_iterable(map(moves, statements(block))):
        smaller, larger = sorted((classes.setdefault(symbol, [symbol]) for symbol in move), key=len)
        if smaller is not larger:
            larger += smaller
            classes |= dict.fromkeys(smaller, larger)
    return {symbol: members[0] for symbol, members in classes.items()}


def communicates(block: Block) -> bool:
    return any(
        isinstance(s, ir.Communicate | ir.AllReduce) or (isinstance(s, ir.AnyLoop) and s.refresh)
        for s in statements(block)
    )


def calls(block: Block) -> list[ir.Call]:
    return [statement for statement in statements(block) if isinstance(statement, ir.Call)]


def does_array_work(block: Block) -> bool:
    return any(isinstance(statement, ir.ArrayStatement | ir.Call) for statement in statements(block))


def has_checks(block: Block) -> bool:
    return any(isinstance(statement, ir.Check) for statement in statements(block))


def written(block: Block) -> set[Symbol]:
    return set(chain.from_iterable(map(writes, statements(block))))


def allocated(block: Block) -> set[ir.Buffer]:
    return {statement.buffer for statement in statements(block) if isinstance(statement, ir.Allocate)}


def readers(block: Block) -> Counter[Symbol]:
    """How many statements read each symbol."""
    return Counter(chain.from_iterable(map(set, map(reads, statements(block)))))


def mentions(block: Block) -> Counter[Symbol]:
    """How many statements read or write each symbol."""
    return Counter(symbol for each in statements(block) for symbol in {*reads(each), *writes(each)})


def in_indices(block: Block) -> set[Symbol]:
    """The symbols that the indices of its elements and positions are made of."""
    found: set[Symbol] = set()
    for statement in statements(block):
        give_way()
        for part in (*accesses(statement), *subexpressions(*operands(statement))):
            if isinstance(part, _Indexed) and (inside := index_operands(part)):
                found.update(symbols(*inside))
    return found


@remembered
def accesses(statement: Statement) -> Sequence[Access]:
    """Each element that a statement touches itself, its target first."""
    target = target_of(statement)
    return list(dict.fromkeys([*([target] if target else []), *loads(*operands(statement))]))


def map_loops(block: Block, transform: Callable[[ir.Loop], ir.Loop]) -> Block:
    return map_blocks(
        block, lambda inner: tuple(transform(s) if isinstance(s, ir.Loop) else s for s in inner)
    )
