"""NumPy's temporary elision, as far as it shows: in the memory order of a result.

In `a.T * 2 + b`, nothing else holds the product, so NumPy adds `b` to it in place if it is large. The result
then has the product's order, where a new array would have been laid out by both operands. With a scalar, or
with no second operand, the two orders are the same. It also shows in the rounding of a complex product, whose
temporary becomes the first factor.
"""

import ast
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.values import Array, Masked, Value, parts_of
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_LEAST_BYTES = 256 << 10
_EITHER_SIDE = (ast.Add, ast.Mult, ast.BitAnd, ast.BitOr, ast.BitXor)
_LEFT_SIDE = (ast.Sub, ast.Div, ast.FloorDiv, ast.LShift, ast.RShift)
UNKNOWN = "the memory order of this result depends on whether NumPy reuses an operand"


@functools.cache
def _numpy_elides() -> bool:
    """It needs a backtrace, which Windows and some C libraries lack."""
    square = np.ones((256, 256))
    return bool((square.T * 2 + square).flags.f_contiguous)


def may_show(*operands: object) -> bool:
    """Whether the order of an operator's result hangs on which of these arrays are temporaries."""
    arrays = [operand for operand in operands if type(operand) is np.ndarray]
    if len(arrays) != 2 or arrays[0].shape != arrays[1].shape or arrays[0].ndim < 2:
        return False
    one, other = (np.argsort(np.abs(array.strides), stable=True).tolist() for array in arrays)
    return one != other and any(
        array.flags.owndata and not array.flags.c_contiguous and array.nbytes >= _LEAST_BYTES
        for array in arrays
    )


def reused(b: Builder, op: ast.AST, operands: Sequence[Value], made: Sequence[ir.Statement]) -> Array | None:
    """The operand whose order the result takes. `made` are the statements that computed the operands."""
    if not isinstance(op, _EITHER_SIDE + _LEFT_SIDE) or b.env.on_device or b.env.sharded or b.has_no_host:
        return None
    left, right = operands
    if isinstance(left, Masked) and isinstance(right, Masked):
        is_large = max(left.full.buffer.nbytes, right.full.buffer.nbytes) >= _LEAST_BYTES
        are_new = not left.is_view or (isinstance(op, _EITHER_SIDE) and not right.is_view)
        if is_large and are_new and len(left.order) == len(right.order) and left.order != right.order:
            raise Decline(UNKNOWN)
    if not (isinstance(left, Array) and isinstance(right, Array)) or left.shape != right.shape:
        return None
    is_complex_product = isinstance(op, ast.Mult) and left.dtype.kind == right.dtype.kind == "c"
    if _is_in_c_order(left) and _is_in_c_order(right) and not is_complex_product:  # So is the result.
        return None
    for one, other in ((left, right), (right, left))[: 1 + isinstance(op, _EITHER_SIDE)]:
        if (
            one.origin is None
            and one.buffer.nbytes >= _LEAST_BYTES
            and one.buffer not in b.borrowing
            and np.can_cast(other.dtype, one.dtype)
            and (one.dtype.kind in "fc" or not isinstance(op, ast.Div))
            and (is_complex_product or _steps(one) != _steps(other))
            and _is_temporary(b, one, other, tuple(made))
            and _numpy_elides()
        ):
            return one
    return None


def _steps(array: Array) -> list[int]:
    return [array.access.stride(axis) for axis, length in enumerate(array.shape) if length > 1]


def _is_in_c_order(array: Array) -> bool:
    steps = list(map(abs, _steps(array)))
    return steps == sorted(steps, reverse=True)


def _is_temporary(b: Builder, array: Array, other: Array, made: ir.Block) -> bool:
    holders = (part for value in (other, *b.path.bindings.values()) for part in _held(value))
    if any(part is array for part in holders):
        return False
    if ir.Allocate(array.buffer) in made:
        return True
    # Where paths meet, it is a temporary if it is one on each of them.
    sources = [source for source, later in walk.flows_to(made).items() if array.buffer in later]
    is_new = {source in walk.written(made) for source in sources}
    if len(is_new) > 1 or (True in is_new and _is_still_held(b, sources)):
        raise Decline(UNKNOWN)
    return True in is_new


def _is_still_held(b: Builder, buffers: Sequence[ir.Symbol]) -> bool:
    values = (*b.path.bindings.values(), *(value for each in b.tagged.values() for value in each.options))
    flows_to = walk.flows_to(tuple(b.path.block))
    names = {*buffers, *(later for buffer in buffers for later in flows_to.get(buffer, ()))}
    return any(part.buffer in names for value in values for part in _held(value))


def _held(value: Value) -> Iterator[Array]:
    """The arrays that a value keeps alive."""
    if isinstance(value, Array):
        yield value
    for part in parts_of(value):
        yield from _held(part)
