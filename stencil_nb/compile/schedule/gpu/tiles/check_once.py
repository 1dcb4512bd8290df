"""Check index arrays in a loop's first iteration only, since a reduction stops temporal blocking.

    for n: ok = all(i < len(u)); check ok      ->      for n: if n == start: (ok = ...; check ok)

Needs: nothing.
Right because the reduction reads only inputs that never change, and only the check reads its result.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def check_indices_once(program: ir.Program) -> ir.Program:
    steady = set(program.inputs) - walk.written(program.body) - walk.moved_symbols(program.body)
    readers = walk.readers(program.body)

    def hoist(loop: ir.Loop) -> ir.Loop:
        moved: list[ir.Statement] = []
        for reduction, check in zip(loop.body, loop.body[1:], strict=False):
            if isinstance(reduction, ir.Reduce) and isinstance(check, ir.Check):
                verdict = check.condition
                is_own = isinstance(verdict, ir.Var) and reduction.result is verdict and readers[verdict] == 1
                if is_own and steady.issuperset(walk.reads(reduction)):
                    moved += [reduction, check]
        if not moved:
            return loop
        once = ir.If(ir.Op("equal", (loop.counter, loop.start), ir.BOOL), tuple(moved), (), loop.span)
        return replace(loop, body=(once, *(s for s in loop.body if not any(s is other for other in moved))))

    return replace(program, body=walk.map_loops(program.body, hoist))
