"""Remove statements whose results nobody reads. Checks stay, and so do loops that may never end."""

from dataclasses import replace

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Assign, Block, Check, If, Loop, Program, Statement, Symbol


def eliminate_dead_code(program: Program) -> Program:
    private = walk.allocated(program.body) - walk.moved_symbols(program.body)
    needed: set[Symbol] = set(program.outputs)

    outermost = program.loop and program.loop.counter

    def sweep(block: Block) -> Block:
        kept = []
        for statement in map(trimmed, reversed(block)):
            if is_needed(statement):
                needed.update(
                    walk.reads(statement), walk.writes(statement) if walk.target_of(statement) else ()
                )
                kept.append(statement)
        return tuple(reversed(kept))

    def trimmed(statement: Statement) -> Statement:
        match statement:
            case If(then=then, otherwise=otherwise):
                return replace(statement, then=sweep(then), otherwise=sweep(otherwise))
            case Loop(carries=carries, body=body):
                return replace(
                    statement, body=sweep(body), carries=tuple(c for c in carries if c.symbol in needed)
                )
        return statement

    def is_needed(statement: Statement) -> bool:
        match statement:
            case Check():
                return True
            case Loop(counter, stop=stop, body=body) if body or stop is None or counter is outermost:
                return True
            case If(then=then, otherwise=otherwise):
                return bool(then or otherwise)
            case Assign(target=target) if target.buffer not in private:
                return True
        return not needed.isdisjoint(walk.writes(statement))

    while True:
        known = len(needed)
        body = sweep(program.body)
        if len(needed) == known:
            return replace(program, inputs=tuple(s for s in program.inputs if s in needed), body=body)
