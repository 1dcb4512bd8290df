"""Copy arrays, and carry changes from one to another, without storing to any element that has not changed."""

import operator

import numpy as np

from stencil_nb.compile.bits import bits_differ, words
from stencil_nb.runtime.snapshots.pages import parts_in_use

_is_not = np.frompyfunc(operator.is_not, 2, 1)


def write_changes(target: np.ndarray, new: np.ndarray, old: np.ndarray) -> None:
    """Store `new` in `target` wherever it differs from `old`."""
    for name in new.dtype.names or ():
        write_changes(target[name], new[name], old[name])
    if new.dtype.names is None:
        for part in parts_in_use(new, old):
            if (changed := _differs(new[part], old[part])).any():
                np.copyto(target[part], new[part], where=changed)


def copy_into_zeros(target: np.ndarray, array: np.ndarray) -> None:
    """The target's pages stay untouched where the array is zero."""
    for part in parts_in_use(array):
        if words(array[part]).any():
            target[part] = array[part]


def sparse_copy(array: np.ndarray) -> np.ndarray:
    """As `array.copy("K")`."""
    if array.dtype.hasobject or not array.nbytes:
        return array.copy("K")
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    made = np.zeros([array.shape[axis] for axis in axes], array.dtype)
    if axes != sorted(axes):
        made = made.transpose(np.argsort(axes))
    copy_into_zeros(made, array)
    return made


def _differs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By bits, or for objects by identity."""
    if one.dtype.hasobject or not one.itemsize:
        return np.asarray(_is_not(one, other) if one.dtype == object else one != other, bool)
    return bits_differ(one, other)
