"""Emit a `Call`. A handler says what to call, and shows on miniatures what the result is like."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.objects import ufuncs
from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder, whole
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.contraction import Contraction
from stencil_nb.compile.ir.routines import Routine, SparseProduct, call_strictly


class Invocation(NamedTuple):
    """A call as the user wrote it."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Value]
    """By the names of the function's parameters."""
    positional: int
    """How many of them came by position."""


def miniature(array: Array, shape: Sequence[int]) -> np.ndarray:
    """Zeros of another shape, with the array's type and memory order."""
    order = aliasing.like_order(array.access, array.shape)
    return np.zeros([shape[axis] for axis in order], array.dtype).transpose(np.argsort(order)).copy("K")


def sample_of(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """What the library gives for miniatures."""
    try:
        return call_strictly(function, *args, **keywords)
    except Warning as warning:
        raise Decline(f"this call gives a {type(warning).__name__}") from None
    except Exception as error:
        raise WouldRaise(error) from None


def emit_call(
    b: Builder,
    routine: Routine,
    arguments: Sequence[Array | HostValue],
    shape: ir.Shape,
    sample: np.ndarray,
    may_fail: bool,
) -> Array:
    """The result has `shape`, and the type and memory order of `sample`.

    A host value among the arguments is any object that no compiled code changes. If the data can make the
    function raise or warn, it `may_fail`, and the loop then keeps checkpoints.
    """
    if b.env.on_device:
        raise Decline(f"{routine.name} of CuPy's arrays has no compiled form")
    if aliasing.Sharded.is_in_use and not isinstance(routine.meaning, SparseProduct | Contraction):
        raise Decline(f"{routine.name} has no compiled form beside distributed arrays")
    if b.has_no_host and not routine.meaning:
        raise Decline(f"{routine.name} has no form in JAX")
    if 0 in shape or any(isinstance(argument, Array) and 0 in argument.shape for argument in arguments):
        raise Decline(f"{routine.name} of an empty array has no compiled form")
    symbols = tuple(_packed(b, a) if isinstance(a, Array) else _identity(b, a) for a in arguments)
    result = b.allocate(shape, sample.dtype, shapes.order_of(sample))
    succeeded = ir.Var("succeeded", ir.BOOL) if may_fail else None
    b.emit(ir.Call(result.buffer, routine, symbols, succeeded, (b.span,)))
    if succeeded:
        b.check(succeeded, f"{routine.name} raises or warns")
    if sample.base is not None:
        b.borrowing.add(result.buffer)
    if sample.dtype.kind in "fc":  # Another target's library may round otherwise.
        b.sums.add(sample.dtype)
    return result


def _packed(b: Builder, array: Array) -> ir.Buffer:
    """A buffer that holds the array's elements and no others."""
    access = b.access(array)
    buffer = access.buffer
    is_whole = (access, array.shape) == (whole(buffer).access, buffer.shape)
    if is_whole and buffer.is_packed and buffer not in b.env.shared:
        return buffer
    return ufuncs.copy(b, array, aliasing.like_order(array.access, array.shape)).buffer


def _id_of(thing: object) -> np.int64:
    return np.int64(id(thing))


def _identity(b: Builder, thing: HostValue) -> ir.Var:
    return b.parameter(b.guards.apply(_id_of, thing), ir.INT, b.env.labels.get(thing.entry, "object"))
