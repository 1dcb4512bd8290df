"""Storage reuse: let a call's temporary take the memory of an earlier one that is no longer needed.

    a = 2 * u; b = fft(a); c = b * k; d = fft(c)      ->      a = 2 * u; b = fft(a); a = b * k; b = fft(a)

What goes into or comes out of a call is stored whole. A step of twenty transforms would otherwise go through
forty arrays, where NumPy's allocator keeps handing back the same few, which are still in cache.

Needs: an optimised program.
Right because the two buffers have one layout and no other name, the user sees neither, and all uses of the
first come before the second is first written.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def private_buffers(program: ir.Program) -> set[ir.Buffer]:
    """The temporaries that have one name, are no indices, and that the user never sees."""
    body = program.body
    return walk.allocated(body) - walk.moved_symbols(body) - walk.in_indices(body) - set(program.outputs)


def reuse_call_buffers(program: ir.Program) -> ir.Program:
    whole = {buffer for call in walk.calls(program.body) for buffer in call.buffers}
    if not whole:
        return program
    messages = (s for s in walk.statements(program.body) if isinstance(s, ir.Communicate))
    private = (whole & private_buffers(program)).difference(*(message.buffers for message in messages))
    return replace(
        program,
        body=walk.map_blocks(program.body, functools.partial(_reuse, private, walk.mentions(program.body))),
    )


def _reuse(private: set[ir.Buffer], everywhere: Mapping[ir.Symbol, int], block: ir.Block) -> ir.Block:
    uses: dict[ir.Symbol, list[int]] = {}
    for position, statement in enumerate(block):
        if not walk.blocks(statement):
            for symbol in {*walk.reads(statement), *walk.writes(statement)}:
                uses.setdefault(symbol, []).append(position)
    made = [s.buffer for s in block if isinstance(s, ir.Allocate) and s.buffer in private]
    plain = [buffer for buffer in made if len(uses[buffer]) == everywhere[buffer]]
    last_uses: dict[ir.Buffer, int] = {}
    names: dict[ir.Buffer, ir.Buffer] = {}
    for buffer in sorted(plain, key=lambda buffer: uses[buffer][1]):
        # Within one kernel, a shared memory would only tie its stages together.
        start = max((k for k in range(uses[buffer][1] + 1) if isinstance(block[k], ir.Call)), default=-1)
        end = start if start == uses[buffer][1] else start + 1
        free = [each for each, last in last_uses.items() if last < end and each.layout == buffer.layout]
        if free:
            names[buffer] = max(free, key=last_uses.__getitem__)
        last_uses[names.get(buffer, buffer)] = uses[buffer][-1]
    return tuple(
        with_buffers(s, names) for s in block if not (isinstance(s, ir.Allocate) and s.buffer in names)
    )


def with_buffers(statement: ir.Statement, names: Mapping[ir.Buffer, ir.Buffer]) -> ir.Statement:
    """For private buffers. Inner blocks are left as they are."""
    if names.keys().isdisjoint((*walk.reads(statement), *walk.writes(statement))):
        return statement
    if isinstance(statement, ir.Allocate):
        return ir.Allocate(names[statement.buffer])
    if isinstance(statement, ir.Call):
        arguments = tuple(names.get(a, a) if isinstance(a, ir.Buffer) else a for a in statement.arguments)
        return replace(statement, result=names.get(statement.result, statement.result), arguments=arguments)
    return walk.map_accesses(statement, lambda a: ir.Access(names.get(a.buffer, a.buffer), a.indices))
