"""Double buffering: write an array's update to a back buffer, and then swap the two.

    for n:                              for n:
        u[1:-1] += u[2:]       ->           back[1:-1] = u[1:-1] + u[2:]; back[0] = u[0]; back[-1] = u[-1]
        v[:] = u                            v[:] = back
                                            swap u, back

In place, threads would race. A temporary that is copied back is right, but doubles the traffic. The swap
comes at the end of the block, or ahead of a branch, a loop, a call or a message, so that it splits no
kernel. In generated code, the back buffer of `u` is called `u_spare`.

Needs: `rejoin_updates`, so that an update is one statement. Only a resumable loop is changed.
Right because the array has no other name, its edges are copied too, and the statements up to the swap are
redirected to the back buffer.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial

from stencil_nb.compile import boxes
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import reads_what_it_overwrites
from stencil_nb.system.pacing import give_way


def double_buffer(
    program: ir.Program,
    among: Container[ir.Buffer] | None = None,
    with_edges: Container[ir.Buffer] | None = None,
) -> ir.Program:
    """`among` limits the arrays that get a back buffer, and `with_edges` those whose edges are copied."""
    everything = list(walk.statements(program.body))
    fixed = {symbol for statement in everything for move in walk.moves(statement) for symbol in move}
    fixed |= walk.in_indices(program.body)
    for buffer in {access.buffer for statement in everything for access in walk.accesses(statement)}:
        if among is not None and buffer not in among:
            fixed.add(buffer)
        if program.on_device and (buffer in program.shared or buffer.strides != buffer.packed_strides):
            fixed.add(buffer)
    backs: dict[ir.Buffer, ir.Buffer] = {}

    def alternate(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        in_back: dict[ir.Buffer, ir.Buffer] = {}
        for statement in block:
            give_way()
            if isinstance(statement, ir.If | ir.Loop | ir.Call | ir.Communicate):
                result += [ir.Swap(buffer, in_back.pop(buffer)) for buffer in list(in_back)]
            renamed = walk.map_accesses(statement, partial(_redirected, in_back)) if in_back else statement
            if (
                isinstance(statement, ir.Assign)
                and statement.target.buffer not in fixed
                and pays_to_swap(statement)
            ):
                assert isinstance(renamed, ir.Assign)
                buffer = statement.target.buffer
                back = backs.setdefault(buffer, _new_back_buffer(buffer))
                other = buffer if in_back.pop(buffer, None) else in_back.setdefault(buffer, back)
                result += [
                    replace(renamed, target=ir.Access(other, renamed.target.indices)),
                    *(edge_copies(renamed, other) if with_edges is None or buffer in with_edges else ()),
                ]
            else:
                result.append(renamed)
        return *result, *(ir.Swap(*pair) for pair in in_back.items())

    return replace(program, body=walk.map_blocks(program.body, alternate)) if program.loop else program


def back_buffers(program: ir.Program) -> dict[ir.Buffer, ir.Buffer]:
    """The back buffer of each array that has one."""
    written = (symbol for statement in walk.statements(program.body) for symbol in walk.writes(statement))
    return {back.front: back for back in written if isinstance(back, ir.Buffer) and back.front}


def _new_back_buffer(buffer: ir.Buffer) -> ir.Buffer:
    return ir.Buffer(f"{buffer.name}_spare", *buffer.layout, front=buffer, stands_for=buffer.users_name)


def _redirected(in_back: Mapping[ir.Buffer, ir.Buffer], access: ir.Access) -> ir.Access:
    return ir.Access(in_back.get(access.buffer, access.buffer), access.indices)


def plain_slices(statement: ir.Assign) -> list[range] | None:
    """The target as a range of each axis, or None if it is not a box of adjacent elements."""
    found = []
    for index in statement.target.indices:
        atom, coefficient = index.terms[0] if len(index.terms) == 1 else (None, 0)
        if isinstance(atom, ir.Axis) and coefficient == 1:
            found.append(range(index.offset, index.offset + statement.shape[atom.number]))
        elif not index.terms:
            found.append(range(index.offset, index.offset + 1))
        else:
            return None
    return found if math.prod(map(len, found)) == math.prod(statement.shape) else None


def pays_to_swap(statement: ir.Assign) -> bool:
    """Whether it is an update of most of its array, so that the edges are cheaper to copy than the rest."""
    return reads_what_it_overwrites(statement) and fills_most(statement)


def fills_most(statement: ir.Assign) -> bool:
    """Whether its target is a plain slice of more than half of an array."""
    is_most = 2 * math.prod(statement.shape) > statement.target.buffer.size
    return is_most and plain_slices(statement) is not None


def copied_buffer(statement: ir.Assign) -> ir.Buffer | None:
    """The array of which it makes a whole copy with the same layout, if it does."""
    source, target = statement.value, statement.target
    if isinstance(source, ir.Access) and statement.covers_target and source.indices == target.indices:
        return source.buffer if source.buffer.layout == target.buffer.layout else None
    return None


def edge_copies(statement: ir.Assign, other: ir.Buffer) -> list[ir.Assign]:
    """Statements that copy to `other` each element that the statement leaves alone, once."""
    buffer = statement.target.buffer
    everywhere = ir.identity(len(buffer.shape))
    copy = ir.Assign(
        ir.Access(other, everywhere), ir.Access(buffer, everywhere), buffer.shape, statement.spans
    )
    return edges_of(copy, statement)


def edges_of(whole: ir.Assign, store: ir.Assign) -> list[ir.Assign]:
    """The parts of a store to a whole array that lie outside the plain slice which `store` covers."""
    edges = []
    for box in boxes.outside(boxes.whole(whole.shape), tuple(plain_slices(store) or ())):
        indices = tuple(index + side.start for index, side in zip(ir.identity(len(box)), box, strict=True))
        target, value = ir.Access(whole.target.buffer, indices), walk.reindex(whole.value, indices)
        edges.append(ir.Assign(target, value, tuple(map(len, box)), whole.spans))
    return edges
