"""Carry a view of an array that the iteration has made, by value.

    for n:                              loop n:
        u = ifft(...).real     ->           z = ifft(...); next_u[:] = real(z)
                                            u_2 is u at first, then next_u

A `Carry` moves whole buffers, and a view is none. So the next iteration gets a copy. After the last, the name
is bound to the true view.

Right because the next iteration has no other way to the viewed memory, and so cannot tell that its array is a
copy. If the copy has other strides than the view, it is also never written, and no name keeps it.
"""

from collections.abc import Iterable, Iterator

from stencil_nb.compile.capture.state import aliasing
from stencil_nb.compile.capture.state.builder import Builder, whole
from stencil_nb.compile.capture.state.values import Array, Masked, Value, parts_of
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def copy_for(b: Builder, head: Array, view: Array, others: Iterable[Value]) -> Array | None:
    """What `head` is in the next iteration, if `view` can be carried. `others` are carried too."""
    body, memory, buffer = tuple(b.path.block), _memory(b, view.buffer), head.buffer
    if (
        b.env.on_device
        or b.env.sharded
        or (view.dtype, view.shape, view.writeable) != (head.dtype, head.shape, head.writeable)
        or min(buffer.strides, default=0) <= 0
        or memory not in walk.allocated(body) - walk.moved_symbols(body)
        or any(
            _memory(b, each) is memory for other in others if other is not view for each in _buffers(other)
        )
    ):
        return None
    strides = _true_strides(b, view)
    if strides is None or _moving(strides, view.shape) != _moving(buffer.strides, view.shape):
        order = aliasing.like_order(view.access, view.shape)
        if order != aliasing.like_order(head.access, head.shape) or not _is_only_read(b, buffer, body):
            return None
    copy = whole(ir.Buffer(f"next_{buffer.name}", *buffer.layout, stands_for=buffer.users_name))
    b.emit(ir.Allocate(copy.buffer))
    b.assign(copy, b.access(view))
    return copy


def _memory(b: Builder, buffer: ir.Buffer) -> ir.Buffer:
    return b.view_copies[buffer][0] if buffer in b.view_copies else buffer


def _buffers(value: Value) -> Iterator[ir.Buffer]:
    if isinstance(value, Array | Masked):
        yield value.buffer if isinstance(value, Array) else value.full.buffer
    for part in parts_of(value):
        yield from _buffers(part)


def _true_strides(b: Builder, view: Array) -> ir.Shape | None:
    """In elements. Those of a view copy are its own, and not the view's."""
    ndim = len(view.shape)
    if view.buffer not in b.view_copies:
        return aliasing.view_strides(view.access, ndim)
    if view.buffer not in b.components:
        return None
    _, source = b.components[view.buffer]
    return tuple(2 * stride for stride in aliasing.view_strides(source.substitute(view.access.indices), ndim))


def _moving(strides: ir.Shape, shape: ir.Shape) -> list[int]:
    return [stride for stride, length in zip(strides, shape, strict=True) if length > 1]


def _is_only_read(b: Builder, buffer: ir.Buffer, body: ir.Block) -> bool:
    names = {buffer, *walk.flows_to(body).get(buffer, ())}
    stored = (target.buffer for target in map(walk.target_of, walk.statements(body)) if target)
    kept = (*b.path.bindings.values(), *(value for each in b.tagged.values() for value in each.options))
    return names.isdisjoint(stored) and names.isdisjoint(each for value in kept for each in _buffers(value))
