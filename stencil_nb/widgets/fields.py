"""Reduce a user's array to something small enough to draw. The array is only read.

It may be CuPy's or JAX's. It is then cut and reduced on its device, and only the sample is fetched.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_IMAGE_SIDE = 384
MAX_CURVE_POINTS = 2048
LEVELS = 255
"""Colours of an image. The one byte value left over marks NaN and infinity."""

_LARGEST = 1e300  # Keeps the width of a range finite.


class Unplottable(Exception):
    """The message tells the user why."""


@dataclass(frozen=True)
class Sample:
    caption: str
    low: float
    high: float
    """The range to draw, which is finite and never empty."""


@dataclass(frozen=True)
class Curve(Sample):
    length: int
    indices: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Image(Sample):
    shape: tuple[int, int]
    axes: tuple[int, int]
    """The array's axes that run up and across."""
    levels: np.ndarray


def sample(name: str, field: Any) -> Curve | Image:
    """A curve for one axis, an image for two, the middle slice for more. Axes of length 1 do not count."""
    is_on_a_device = type(field).__module__.startswith(("cupy", "jax")) and hasattr(field, "shape")
    if not (isinstance(field, np.ndarray) or is_on_a_device):
        raise Unplottable(f"{name} is of type {type(field).__name__}, not a NumPy array.")
    if field.dtype.kind not in "biufc":
        raise Unplottable(f"{name} has dtype {field.dtype}, which is not a number.")
    if field.ndim == 0 or field.size == 0:
        raise Unplottable(f"{name} has shape {field.shape}, so there is nothing to draw.")

    axes = [axis for axis, length in enumerate(field.shape) if length > 1][-2:] or [field.ndim - 1]
    index = tuple(slice(None) if axis in axes else length // 2 for axis, length in enumerate(field.shape))
    if len(axes) < field.ndim:
        name += f"[{', '.join(':' if isinstance(part, slice) else str(part) for part in index)}]"
    if field.dtype.kind == "c":
        name = f"|{name}|"
    plane = (np.asarray(field) if isinstance(field, np.matrix) else field)[index]
    with np.errstate(all="ignore"):
        return _curve(name, plane) if len(axes) == 1 else _image(name, plane, (axes[0], axes[1]))


def _curve(name: str, line: np.ndarray) -> Curve:
    if len(line) <= MAX_CURVE_POINTS:
        indices, values = np.arange(len(line)), _as_floats(line)
    else:
        # Each bucket's least and greatest, so that no spike, fast wave or NaN is lost.
        width = -(-len(line) // (MAX_CURVE_POINTS // 2))
        starts, whole = np.arange(0, len(line), width), len(line) // width * width
        real = (
            _as_floats(line) if np.ma.isMaskedArray(line) else abs(line) if line.dtype.kind == "c" else line
        )
        buckets = [real[:whole].reshape(-1, width), *[real[whole:].reshape(1, -1)] * (whole < len(line))]
        extremes = [np.column_stack([_as_floats(b.min(axis=1)), _as_floats(b.max(axis=1))]) for b in buckets]
        indices, values = np.repeat(starts, 2), np.concatenate(extremes).ravel()
    return Curve(_caption(name, values), *_value_range(values), len(line), indices.astype(float), values)


def _image(name: str, plane: np.ndarray, axes: tuple[int, int]) -> Image:
    picks = (np.linspace(0, n - 1, min(n, MAX_IMAGE_SIDE)).round().astype(np.intp) for n in plane.shape)
    values = _as_floats(plane[np.ix_(*picks)])
    low, high = _value_range(values)
    levels = np.minimum((values - low) / (high - low) * LEVELS, LEVELS - 1)
    levels = np.where(np.isnan(values), LEVELS, levels).astype(np.uint8)
    return Image(_caption(name, values), low, high, (plane.shape[0], plane.shape[1]), axes, levels)


def _as_floats(array: Any) -> np.ndarray:
    """A float64 copy, with NaN for what is masked or infinite."""
    array = array.get() if hasattr(array, "get") else np.asanyarray(array)
    values = np.ma.filled((np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64), np.nan)
    values[np.isinf(values)] = np.nan
    return np.clip(values, -_LARGEST, _LARGEST, out=values)


def _value_range(values: np.ndarray) -> tuple[float, float]:
    if np.isnan(values).all():
        return 0.0, 1.0
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    size = max(abs(low), abs(high))
    if high - low > max(1e-13 * size, 1 / _LARGEST):
        return low, high
    margin = 0.1 * size if size > 1 / _LARGEST else 1.0
    return low - margin, high + margin


def _caption(name: str, values: np.ndarray) -> str:
    return f"{name} · some values are not finite" if np.isnan(values).any() else name
