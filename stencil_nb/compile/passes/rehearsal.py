"""Split a loop's checks off into a program that runs ahead of it.

Compiled code can only be left between trips, so the host has to know beforehand on which trip a check
fails. The rehearsal is the loop without anything that depends on an array's contents. Where such data
picks a branch or ends an inner loop, it takes every branch and every trip, which can only add failures.
It also tells when a `while` on counters will end, so that the final trip can be marked.
"""

from dataclasses import replace

from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import (
    Allocate,
    Block,
    Check,
    Expr,
    If,
    Let,
    Loop,
    Program,
    Statement,
    Symbol,
    Var,
)
from stencil_nb.compile.passes.inline_scalars import inline_scalars
from stencil_nb.compile.passes.prune import prune


def split_rehearsal(program: Program) -> tuple[Program, Program | None]:
    """The program without its checks, and its rehearsal if it needs one. Raises `Decline` if a check depends on data."""
    loop = program.loop
    if loop is None:
        return program, None
    ahead = _loop(loop, set())
    foreseen = ahead.proceed is loop.proceed
    everything = list(walk.statements(program.body))
    checks = any(isinstance(statement, Check) for statement in everything)
    shows_temporaries = any(isinstance(s, Allocate) and s.buffer in program.outputs for s in everything)
    rehearsal = None
    if checks or (ahead.proceed and shows_temporaries):
        rehearsal = inline_scalars(prune(Program(program.inputs, (ahead,), ())))
    body = walk.map_blocks(program.body, lambda block: tuple(s for s in block if not isinstance(s, Check)))
    return replace(program, body=body, has_final_trip=foreseen and shows_temporaries), rehearsal


def _depends(value: Expr | None, data: set[Symbol]) -> bool:
    return value is not None and any(not isinstance(s, Var) or s in data for s in walk.symbols(value))


def _written(block: Block) -> set[Symbol]:
    return {symbol for statement in walk.statements(block) for symbol in walk.writes(statement)}


def _block(block: Block, data: set[Symbol]) -> Block:
    """The statements that need no data. Adds to `data` the symbols that do."""
    kept: list[Statement] = []
    for statement in block:
        match statement:
            case Check(condition, reason, span) if _depends(condition, data):
                raise Decline(reason, span)
            case Check(value) | Let(_, value) if not _depends(value, data):
                kept.append(statement)
            case If(condition, then, otherwise) if _depends(condition, data):
                kept += _block(then, data) + _block(otherwise, data)
                data |= _written((statement,))
            case If(_, then, otherwise):
                kept.append(replace(statement, then=_block(then, data), otherwise=_block(otherwise, data)))
            case Loop():
                kept += _inner_loop(statement, data)
            case _:
                data.update(walk.writes(statement))
    return tuple(kept)


def _inner_loop(loop: Loop, data: set[Symbol]) -> Block:
    if _depends(loop.start, data) or _depends(loop.stop, data):
        return _any_one_trip(loop, data)
    before = set(data)
    ahead = _loop(loop, data)
    if ahead.proceed is loop.proceed:
        return (ahead,)
    if loop.stop is None:
        data.intersection_update(before)
        return _any_one_trip(loop, data)
    data |= _written((loop,))
    return (ahead,) if any(isinstance(statement, Check) for statement in walk.statements(ahead.body)) else ()


def _any_one_trip(loop: Loop, data: set[Symbol]) -> Block:
    """Of a loop whose length is data, only what is the same on every trip can be rehearsed."""
    data.update(walk.writes(loop))
    body = _block(loop.body, data)
    data |= _written(loop.body)
    return body


def _loop(loop: Loop, data: set[Symbol]) -> Loop:
    carried_data = {c.symbol for c in loop.carries if not isinstance(c.symbol, Var) or c.initial in data}
    while True:
        found = data | carried_data
        body = _block(loop.body, found)
        more = {carry.symbol for carry in loop.carries if carry.following in found} - carried_data
        if not more:
            break
        carried_data |= more
    data |= found
    carries = tuple(carry for carry in loop.carries if carry.symbol not in data)
    return replace(loop, carries=carries, body=body, proceed=None if loop.proceed in data else loop.proceed)
