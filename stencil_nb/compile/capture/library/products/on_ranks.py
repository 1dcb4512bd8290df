"""A sum of products of two arrays, as a call that ranks make together. Its meaning is a `Contraction`.

A factor is passed as a window on its buffer, however it is sliced or transposed, since a copy in another
order would itself need messages. Only a factor with other indices, such as a roll, is copied first.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from stencil_nb.compile.capture.library.host_calls.emit import emit_call
from stencil_nb.compile.capture.library.products.einsum_notation import Label, Labels
from stencil_nb.compile.capture.library.products.factors import Factor
from stencil_nb.compile.capture.state.builder import Builder, whole
from stencil_nb.compile.capture.state.values import Array
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.contraction import Contraction, Window
from stencil_nb.compile.ir.routines import Routine

_WORK_PER_TERM, _WORK_WITHOUT_BLAS, _WORK_PER_ELEMENT = {"f": 1, "c": 4}, 20, 10


def product(
    b: Builder,
    factors: Sequence[Factor],
    lengths: Mapping[Label, int],
    output: Labels,
    order: Sequence[int],
    dtype: np.dtype,
) -> Array:
    """`order` is the result's in memory. A label that is not in `output` is in both factors."""
    labels, shape = list(lengths), tuple(lengths[label] for label in output)
    axes = tuple(axis for axis in order if shape[axis] > 1)
    result = Window(tuple(map(range, shape)), axes, tuple(labels.index(output[axis]) for axis in axes))
    if output[axes[-1]] not in factors[1].moving:  # BLAS fills rows fastest.
        factors = factors[::-1]
    (left, of_left), (right, of_right) = (_passed(b, factor, lengths) for factor in factors)
    work = math.prod(lengths[label] for label in {*factors[0].moving, *factors[1].moving})
    work *= _WORK_PER_TERM.get(dtype.kind, _WORK_WITHOUT_BLAS)
    work += _WORK_PER_ELEMENT * (math.prod(shape) + factors[0].size + factors[1].size)
    meaning = Contraction(result, of_left, of_right)
    routine = Routine("np.matmul", np.matmul, work, meaning=meaning)
    sample = np.empty((2,) * len(shape), dtype).transpose(np.argsort(order)).copy("K")
    return emit_call(b, routine, [whole(left), whole(right)], shape, sample, may_fail=False)


def _passed(b: Builder, factor: Factor, lengths: Mapping[Label, int]) -> tuple[ir.Buffer, Window]:
    element, own = factor.element(b.access(factor.array), list(lengths)), factor.moving
    window = _window(element, list(lengths.values()))
    is_plain = element.buffer.is_packed and element.buffer not in b.env.shared
    if is_plain and window and len(window.labels) == len(own):
        return element.buffer, window
    copy = b.allocate(tuple(lengths[label] for label in own), element.dtype)
    b.assign(copy, factor.element(b.access(factor.array), own))
    return _passed(b, Factor(copy, tuple(own)), lengths)


def _window(element: ir.Access, lengths: Sequence[int]) -> Window | None:
    """None unless each index is a constant, or follows a label of its own."""
    planes, labels = [], dict[int, int]()
    for axis, index in enumerate(element.indices):
        match index.terms:
            case []:
                planes.append(range(index.offset, index.offset + 1))
            case [(ir.Axis(label), step)] if label not in labels.values():
                planes.append(range(index.offset, index.offset + lengths[label] * step, step))
                labels[axis] = label
            case _:
                return None
    axes = tuple(axis for axis in ir.memory_order(element.buffer) if axis in labels)
    return Window(tuple(planes), axes, tuple(labels[axis] for axis in axes))
