"""Large arrays from `np.zeros` and `np.empty`, of which the code may use only a small part.

NumPy gets their memory as pages that cost nothing until they are touched. Compiled code would fill them all.
So where it is not sure to use much of them anyway, it clears a row at a time if the array is its own affair.
Otherwise capture starts again, and has NumPy make the array.
"""

from collections.abc import Callable, Collection, Iterator
from typing import cast

import numpy as np

from stencil_nb.compile.capture.objects.clear_on_demand import cleared_on_demand
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.environment import Restart
from stencil_nb.compile.capture.state.values import Array, as_array
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import growth, walk
from stencil_nb.compile.ir import nodes as ir

_LAZY_BYTES = 32 << 20
"""Below this, the C library may hand NumPy used memory, which has to be cleared at once."""

Maker = Callable[..., np.ndarray]


def _made(maker: Maker, shape: ir.Shape, dtype: np.dtype) -> np.ndarray:
    return maker(shape, dtype)


def new(b: Builder, maker: Maker, shape: ir.Shape, dtype: np.dtype, compiled: Callable[[], Array]) -> Array:
    """`maker(shape, dtype)`, by `compiled` unless an earlier attempt has found that little of it is used."""
    site = b.span, shape
    if site not in b.env.facts.left_to_numpy:
        array = compiled()
        if array.buffer.nbytes >= _LAZY_BYTES:
            b.oversized[array.buffer] = site, maker is np.zeros
        return array
    if b.loops:
        raise Decline(
            "NumPy makes a large array afresh on each iteration, so that its unused part costs nothing"
        )
    arguments = (b.guards.constant(argument, literal=False) for argument in (maker, shape, dtype))
    return as_array(b.env.admit(b.guards.apply(_made, *arguments), maker.__name__))


def settle(b: Builder, body: ir.Block, outputs: Collection[ir.Symbol]) -> ir.Block:
    """The body with no fill that is mostly wasted. Where it has to, this starts the capture again."""
    if not b.oversized or b.env.on_device or b.env.sharded or b.mode.estimating:
        return body
    flows_to, known = walk.flows_to(body), len(b.env.facts.left_to_numpy)
    for buffer, rest in list(_allocations(body)):
        if buffer not in b.oversized:
            continue
        site, is_filled = b.oversized[buffer]
        used = growth.least_use(rest[is_filled:], {buffer, *flows_to.get(buffer, ())})
        if buffer.size <= growth.SLACK * used:
            continue
        mended = None if buffer in outputs or buffer in flows_to else body
        if mended and is_filled:
            mended = cleared_on_demand(mended, cast(ir.Assign, rest[0]))
        if mended is None:
            b.env.facts.left_to_numpy.add(site)
        body = mended or body
    if len(b.env.facts.left_to_numpy) > known:
        b.env.facts.operations = 0
        raise Restart
    return body


def _allocations(block: ir.Block) -> Iterator[tuple[ir.Buffer, ir.Block]]:
    """Each with the rest of its block."""
    for position, statement in enumerate(block):
        if isinstance(statement, ir.Allocate):
            yield statement.buffer, block[position + 1 :]
        for inner in walk.blocks(statement):
            yield from _allocations(inner)
