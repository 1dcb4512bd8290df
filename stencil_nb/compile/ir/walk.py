"""Visit and rebuild expressions and statements."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from stencil_nb.compile.ir.nodes import (
    Access,
    Alias,
    Allocate,
    Assign,
    Block,
    Buffer,
    Check,
    Communicate,
    Expr,
    If,
    Index,
    Let,
    Lookup,
    Loop,
    Op,
    Position,
    Reduce,
    Statement,
    Symbol,
    Var,
    Wrap,
)

_Renamed = TypeVar("_Renamed", Access, Expr)
_Mapped = TypeVar("_Mapped", bound=Statement)
_OPERANDS = ("value", "condition", "start", "stop")


def subexpressions(*roots: Expr) -> list[Expr]:
    """Each distinct subexpression once, arguments first."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            if isinstance(expr, Op):
                for argument in expr.args:
                    visit(argument)
            elif isinstance(expr, Access | Position):
                for operand in index_operands(expr):
                    visit(operand)
            found[expr] = None

    for root in roots:
        visit(root)
    return list(found)


def loads(*roots: Expr) -> list[Access]:
    return [expr for expr in subexpressions(*roots) if isinstance(expr, Access)]


def index_operands(expr: Access | Position) -> list[Var | Access]:
    """The variables and array elements that its indices are made of."""
    return [a.source if isinstance(a, Lookup) else a for a in expr.atoms() if isinstance(a, Var | Lookup)]


def target_of(statement: Statement) -> Access | None:
    match statement:
        case Assign(target=target) | Reduce(result=Access() as target):
            return target
    return None


def symbols(*roots: Expr) -> list[Symbol]:
    """The variables and buffers that these expressions read, in order of appearance."""
    found: list[Symbol] = []
    for expr in subexpressions(*roots):
        if isinstance(expr, Var):
            found.append(expr)
        elif isinstance(expr, Access):
            found.append(expr.buffer)
    return list(dict.fromkeys(found))


def rewrite(root: Expr, leaf: Callable[[Expr], Expr]) -> Expr:
    """Replace each leaf. What stands inside an index is left as it is."""
    new: dict[Expr, Expr] = {}
    for expr in subexpressions(root):
        if isinstance(expr, Op):
            new[expr] = Op(expr.name, tuple(new[argument] for argument in expr.args), expr.dtype)
        else:
            new[expr] = leaf(expr)
    return new[root]


def reindex(root: Expr, axes: tuple[Index, ...]) -> Expr:
    return rewrite(root, lambda leaf: leaf.substitute(axes) if isinstance(leaf, Access | Position) else leaf)


def _map_parts(root: _Renamed, change: Callable[[Any], Any]) -> _Renamed:
    """Apply `change` to every access and variable, also inside indices, and to those inside first."""

    def index(old: Index) -> Index:
        return Index(old.offset, tuple((part(atom), coefficient) for atom, coefficient in old.terms))

    def part(old: Any) -> Any:
        match old:
            case Access(buffer, indices):
                return change(Access(buffer, tuple(map(index, indices))))
            case Position() | Wrap():
                return replace(old, index=index(old.index))
            case Lookup():
                return replace(old, source=part(old.source))
        return change(old) if isinstance(old, Var) else old

    return cast(_Renamed, rewrite(root, part))


def rename(root: _Renamed, names: Mapping[Symbol, Symbol]) -> _Renamed:
    """Put other symbols in, also inside indices."""

    def renamed(old: Any) -> Any:
        return replace(old, buffer=renamed(old.buffer)) if isinstance(old, Access) else names.get(old, old)

    return _map_parts(root, renamed)


def map_loads(statement: _Mapped, change: Callable[[Access], Access]) -> _Mapped:
    """Replace each element that a statement reads itself, leaving out its blocks."""

    def mapped(root: Any) -> Any:
        return root and _map_parts(root, lambda part: change(part) if isinstance(part, Access) else part)

    fields = {name: mapped(getattr(statement, name)) for name in _OPERANDS if hasattr(statement, name)}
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
    return "target" if isinstance(statement, Assign) else "result"


def blocks(statement: Statement) -> tuple[Block, ...]:
    match statement:
        case If(then=then, otherwise=otherwise):
            return then, otherwise
        case Loop(body=body):
            return (body,)
    return ()


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, at any depth, in the order of the text."""
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from statements(inner)


def map_blocks(block: Block, transform: Callable[[Block], Block]) -> Block:
    """Apply `transform` to every block, the innermost first."""

    def descend(statement: Statement) -> Statement:
        match statement:
            case If(then=then, otherwise=otherwise):
                return replace(
                    statement, then=map_blocks(then, transform), otherwise=map_blocks(otherwise, transform)
                )
            case Loop(body=body):
                return replace(statement, body=map_blocks(body, transform))
        return statement

    return transform(tuple(descend(statement) for statement in block))


def operands(statement: Statement) -> tuple[Expr, ...]:
    """The expressions that a statement evaluates itself, leaving out its blocks."""
    match statement:
        case Assign(target=target, value=value, only=only):
            return value, *index_operands(target), *only
        case Reduce(value=value, only=only):
            return value, *only
        case Let(value=value) | Check(condition=value) | If(condition=value):
            return (value,)
        case Loop(start=start, stop=stop, proceed=proceed):
            return tuple(expr for expr in (start, stop, proceed) if expr is not None)
    return ()


def moves(statement: Statement) -> list[tuple[Symbol, Symbol]]:
    """The (destination, source) pairs by which a statement passes a symbol on whole."""
    match statement:
        case Alias(buffer, source):
            return [(buffer, source)]
        case Loop(carries=carries):
            return [
                (carry.symbol, source) for carry in carries for source in (carry.initial, carry.following)
            ]
    return []


def reads(statement: Statement) -> list[Symbol]:
    """What a statement reads itself, leaving out its blocks."""
    message = statement.refresh if isinstance(statement, Loop) else statement
    sent = message.buffers if isinstance(message, Communicate) else ()
    return [*symbols(*operands(statement)), *(source for _, source in moves(statement)), *sent]


def writes(statement: Statement) -> list[Symbol]:
    """What a statement writes or binds itself, leaving out its blocks."""
    match statement:
        case Assign(target=target) | Reduce(result=Access() as target):
            return [target.buffer]
        case (
            Reduce(result=Var() as symbol)
            | Let(variable=symbol)
            | Allocate(buffer=symbol)
            | Alias(buffer=symbol)
        ):
            return [symbol]
        case Loop(counter=counter, carries=carries):
            return [counter, *(carry.symbol for carry in carries)]
        case Communicate(buffers):
            return list(buffers)
    return []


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
        holders = [source]
        for symbol in holders:
            holders += [later for later in dict.fromkeys(flows.get(symbol, ())) if later not in holders]
        found[source] = holders[1:]
    return found


def alias_classes(block: Block) -> dict[Symbol, Symbol]:
    """One name for all the symbols that may come to hold the same value or memory."""
    names: dict[Symbol, Symbol] = {}
    for source, later in flows_to(block).items():
        joined = {names.get(symbol, symbol) for symbol in (source, *later)}
        names |= {symbol: source for symbol, name in names.items() if name in joined}
        names |= dict.fromkeys([source, *later], source)
    return names


def communicates(block: Block) -> bool:
    return any(isinstance(s, Communicate) or (isinstance(s, Loop) and s.refresh) for s in statements(block))


def does_array_work(block: Block) -> bool:
    return any(isinstance(statement, Assign | Reduce) for statement in statements(block))


def has_checks(block: Block) -> bool:
    return any(isinstance(statement, Check) for statement in statements(block))


def written(block: Block) -> set[Symbol]:
    return {symbol for statement in statements(block) for symbol in writes(statement)}


def allocated(block: Block) -> set[Buffer]:
    return {statement.buffer for statement in statements(block) if isinstance(statement, Allocate)}


def readers(block: Block) -> Counter[Symbol]:
    """How many statements read each symbol."""
    return Counter(symbol for statement in statements(block) for symbol in set(reads(statement)))


def mentions(block: Block) -> Counter[Symbol]:
    """How many statements read or write each symbol."""
    return Counter(symbol for each in statements(block) for symbol in {*reads(each), *writes(each)})


def in_indices(block: Block) -> set[Symbol]:
    """The symbols that the indices of its elements are made of."""
    found = (access for statement in statements(block) for access in accesses(statement))
    return {symbol for access in found for symbol in symbols(*index_operands(access))}


def accesses(statement: Statement) -> list[Access]:
    """Each element that a statement touches itself, its target first."""
    target = target_of(statement)
    return list(dict.fromkeys([*([target] if target else []), *loads(*operands(statement))]))


def map_loops(block: Block, transform: Callable[[Loop], Loop]) -> Block:
    return map_blocks(block, lambda inner: tuple(transform(s) if isinstance(s, Loop) else s for s in inner))
