"""Scalar replacement of aggregates: treat each component of an array as an array of its own.

    f[..., 0] = roll(f[..., 0]); f[..., 1] = ...          f_0 = roll(f[..., 0]); f_1 = ...
    density = f[..., 0] + f[..., 1]                 ->    density = f_0 + f_1
    f *= density[..., None]                               f[..., 0] = f_0 * density; f[..., 1] = ...

Each statement that goes along a component axis is unrolled along it, and `component_versions.py` moves the
components to dense temporaries, where forward substitution and storage folding can get at them. So a step
touches the user's array only to read it once and to store it once, and all its loops run along the grid. The
copies of a statement differ only in offsets, and so share their machine code.

Needs: no statement reads what it overwrites. A rank's program was split before it was distributed.
Right because the elements of such a statement may be computed in any order.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.defer_stores import defer_stores
from stencil_nb.compile.passes.inline_temporaries import inline_temporaries
from stencil_nb.compile.passes.lowering.component_axes import MOST_COMPONENTS, Axes, component_axes
from stencil_nb.compile.passes.lowering.component_versions import Uses, with_versions_moved
from stencil_nb.compile.passes.self_overlap import separate_self_overlap
from stencil_nb.system.pacing import give_way

_MOST_STATEMENTS = 600
"""After unrolling. Each costs time to schedule."""


def split_components(program: ir.Program, has_other_writers: bool = False) -> ir.Program:
    """Other threads that write to the arrays would lose their writes where a component is copied back."""
    is_plain = not any(isinstance(s, ir.TargetSpecific) for s in walk.statements(program.body))
    is_a_ranks = program.owned or not is_plain or walk.communicates(program.body)
    if program.keeps_unused_work or has_other_writers or is_a_ranks:
        return program
    # A buffer that several arrays share may reach past the memory that exists.
    axes = {
        buffer: own for buffer, own in component_axes(program.body).items() if buffer not in program.shared
    }
    copies = (
        math.prod(_to_unroll(s, axes).values()) for s in walk.statements(program.body) if walk.shape_of(s)
    )
    if not axes or sum(copies) > _MOST_STATEMENTS:
        return program
    program = walk.expand(program, lambda statement: _unrolled(statement, axes))
    body = walk.map_blocks(program.body, partial(with_versions_moved, Uses.of(program, axes)))
    program = eliminate_dead_code(replace(program, body=body))
    program = eliminate_dead_code(inline_temporaries(program, _dear_temporaries(program.body)))
    return defer_stores(separate_self_overlap(program))


def _to_unroll(statement: ir.Statement, axes: Axes) -> dict[int, int]:
    """The axes of a statement's box that count components, with their lengths."""
    if not isinstance(statement, ir.Assign) or statement.only or statement.target.is_indirect:
        return {}
    indices = (a.indices[axis] for a in walk.accesses(statement) for axis in axes.get(a.buffer, ()))
    numbers = {atom.number for index in indices for atom, _ in index.terms if isinstance(atom, ir.Axis)}
    return {k: statement.shape[k] for k in sorted(numbers) if statement.shape[k] <= MOST_COMPONENTS}


def _unrolled(statement: ir.Statement, axes: Axes) -> Iterator[ir.Statement]:
    if not (isinstance(statement, ir.Assign) and (lengths := _to_unroll(statement, axes))):
        yield statement
        return
    rest = [axis for axis in range(len(statement.shape)) if axis not in lengths]
    shape, moving = (
        tuple(statement.shape[k] for k in rest),
        dict(zip(rest, ir.identity(len(rest)), strict=True)),
    )
    for point in product(*map(range, lengths.values())):
        give_way()
        by_axis = moving | dict(zip(lengths, map(ir.Index, point), strict=True))
        at = tuple(by_axis[axis] for axis in range(len(statement.shape)))
        value = walk.reindex(statement.value, at)
        yield replace(statement, target=statement.target.substitute(at), value=value, shape=shape)


def _dear_temporaries(block: ir.Block) -> set[ir.Buffer]:
    """Those that keep gathers and wraps out of the arithmetic, which then runs faster and shares its code."""
    statements = [
        s for s in walk.statements(block) if isinstance(s, ir.Assign) and s.shape and not s.final_only
    ]
    operands, rolled, dear = Counter[ir.Symbol](), set[ir.Symbol](), set[ir.Buffer]()
    for statement in reversed(statements):
        buffer, value = statement.target.buffer, statement.value
        if not isinstance(value, ir.Access):
            is_dear = buffer in rolled or (operands[buffer] > 1 and _gathers(statement))
            operands.update(walk.reads(statement))
        else:
            readers = operands[buffer] if statement.covers_target else 0
            is_dear = readers > 0 and (_wraps(statement) or _gathers(statement))
            operands[value.buffer] += 0 if is_dear else readers
            rolled.update([value.buffer] * (buffer in rolled or _wraps(statement)))
        dear.update([buffer] * is_dear)
    return dear


def _wraps(statement: ir.Assign) -> bool:
    return any(isinstance(atom, ir.Wrap) for load in walk.loads(statement.value) for atom in load.atoms())


def _gathers(statement: ir.Assign) -> bool:
    return any(abs(load.stride(len(statement.shape) - 1)) > 1 for load in walk.loads(statement.value))
