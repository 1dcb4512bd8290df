"""Temporal blocking of sparse sources and receivers, whose places are given by index arrays.

A gather or a scatter has no affine schedule, and would keep its loop from being blocked. Here each point gets
the position that its index gives it. The stage then covers the whole grid, and at each step of the wavefront
it goes through all the points, and does those that the wavefront has reached:

    values = u[i]       ->      for k in range(len(i)):
                                    if start <= i[k] < stop: values[k] = u[i[k]]

Needs: index arrays that the program never changes, and few points, since every step looks at them all.

Right because a point is then skewed like any other access to its plane. Points on one element keep their
order, since they have the same position.
"""

from collections.abc import Container
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.stages import DIRECTIONS, AffineMap, CpuStage, grid_axes

_MOST_POINTS = 512


def steady_buffers(program: ir.Program) -> set[ir.Symbol]:
    """The inputs that keep their memory and their contents."""
    return set(program.inputs) - walk.written(program.body) - walk.moved_symbols(program.body)


def at_points(stage: CpuStage, ndim: int, steady: Container[ir.Symbol], before: CpuStage | None) -> CpuStage:
    """The stage placed by its index arrays, or by those of the stage `before` if it reads that result."""
    statement = stage.statement
    if not isinstance(statement, ir.Assign) or len(statement.shape) != 1 or statement.shape[0] > _MOST_POINTS:
        return stage
    found = (
        _lookup_maps(a, steady)
        for a in stage.accesses
        if a.buffer not in steady and len(grid_axes(a.buffer)) >= ndim
    )
    maps = next(filter(None, found), None)
    if not maps and before and before.is_at_points and before.statement.shape == statement.shape:
        is_plain = not any(access.is_indirect for access in stage.accesses)
        maps = before.maps if is_plain and before.target in stage.accesses else None
    if not maps:
        return stage
    sources = [affine.lookup.source for affine in maps if affine.lookup]
    return CpuStage(statement, maps, tuple(dict.fromkeys([*stage.accesses, *sources])))


def _lookup_maps(access: ir.Access, steady: Container[ir.Symbol]) -> tuple[AffineMap, AffineMap] | None:
    maps = [AffineMap(), AffineMap()]
    for direction, axis in zip(DIRECTIONS, grid_axes(access.buffer), strict=False):
        match access.indices[axis]:
            case ir.Index(offset, ()):
                maps[direction] = AffineMap(origin=offset)
            case ir.Index(offset, ((ir.Lookup(source, period) as lookup, 1),)):
                if not all(symbol in steady for symbol in walk.symbols(source)):
                    return None
                maps[direction] = AffineMap(origin=offset, count=period, lookup=lookup)
            case _:
                return None
    streaming, tiled = maps
    return (streaming, tiled) if streaming.lookup or tiled.lookup else None


def check_indices_once(program: ir.Program) -> ir.Program:
    """Check index arrays in a loop's first iteration only, since a reduction stops temporal blocking.

        for n: ok = all(i < len(u)); check ok      ->      for n: if n == start: (ok = ...; check ok)

    Right because the reduction reads only inputs that never change, and only the check reads its result.
    """
    steady = steady_buffers(program)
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
