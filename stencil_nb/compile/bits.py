"""Compare arrays by their bits, so that NaN equals itself and -0.0 is not 0.0."""

import numpy as np


def words(array: np.ndarray) -> np.ndarray:
    """The bits of each element, along a new last axis."""
    size = next(size for size in (8, 4, 2, 1) if array.itemsize % size == 0)
    return array[..., None].view(f"u{size}")


def bits_differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    ours, theirs = words(one), words(other)
    changed = np.zeros_like(one, bool)
    for k in range(ours.shape[-1]):
        changed |= ours[..., k] != theirs[..., k]
    return changed
