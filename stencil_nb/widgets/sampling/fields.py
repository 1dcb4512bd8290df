"""Reduce a user's array to something small enough to draw. The array is only read.

It may be CuPy's or JAX's, or lie on ranks. It is then cut and reduced there, and only the sample is fetched.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.compile.backends.remote_field import RemoteField

MAX_IMAGE_SIDE = 384
MAX_CURVE_POINTS = 2048

_LARGEST = 1e300  # Keeps the width of a range finite.


class Unplottable(Exception):
    """The message tells the user why."""


@dataclass(frozen=True)
class Cut:
    """Which slice of a solid to draw: one of its last three axes, and a place along it or the middle."""

    axis: int = 0
    index: int | None = None


@dataclass(frozen=True)
class Sample:
    caption: str
    label: str
    """An element's name, with braces for the indices that are drawn."""
    low: float
    high: float
    """The range to draw, which is finite and never empty."""
    varies: bool
    is_finite: bool
    values: np.ndarray


@dataclass(frozen=True)
class Curve(Sample):
    length: int
    indices: np.ndarray

    def true_values(self) -> np.ndarray:
        return self.values


@dataclass(frozen=True)
class Image(Sample):
    """Its values are float32 shares of its range, which keeps the digits of a narrow one."""

    shape: tuple[int, int]
    axes: tuple[int, int]
    """The array's axes that run up and across."""

    def true_values(self) -> np.ndarray:
        return self.low + self.values.astype(np.float64) * (self.high - self.low)


def sample(name: str, field: Any, cut: Cut = Cut()) -> Curve | Image:
    """A curve for one axis, an image for two, a slice for more. Axes of length 1 do not count."""
    is_on_a_device = type(field).__module__.startswith(("cupy", "jax")) and hasattr(field, "shape")
    if not (isinstance(field, np.ndarray | RemoteField) or is_on_a_device):
        raise Unplottable(f"{name} is of type {type(field).__name__}, not a NumPy array.")
    if field.dtype.kind not in "biufc":
        raise Unplottable(f"{name} has dtype {field.dtype}, which is not a number.")
    if field.ndim == 0 or field.size == 0:
        raise Unplottable(f"{name} has shape {field.shape}, so there is nothing to draw.")

    axes = [axis for axis, length in enumerate(field.shape) if length > 1][-3:] or [field.ndim - 1]
    index: list[int | slice] = [length // 2 for length in field.shape]
    if len(axes) == 3:
        across = axes.pop(cut.axis)
        index[across] = index[across] if cut.index is None else min(cut.index, field.shape[across] - 1)
    index = [slice(None) if axis in axes else place for axis, place in enumerate(index)]
    places = f"[{', '.join('{}' if isinstance(place, slice) else str(place) for place in index)}]"
    caption, label = name + places.replace("{}", ":") * (len(axes) < field.ndim), name + places
    if field.dtype.kind == "c":
        caption, label = f"|{caption}|", f"|{label}|"
    plane = (np.asarray(field) if isinstance(field, np.matrix) else field)[tuple(index)]
    with np.errstate(all="ignore"):
        indices, values = _line(plane) if len(axes) == 1 else (np.empty(0), _grid(plane))
        is_finite, (low, high, varies) = not np.isnan(values).any(), _value_range(values)
        caption += "" if is_finite else " · some values are not finite"
        common = caption, label, low, high, varies, is_finite
        if len(axes) == 1:
            return Curve(*common, values, len(plane), indices.astype(float))
        shares = ((values - low) / (high - low)).astype(np.float32)
        return Image(*common, shares, (plane.shape[0], plane.shape[1]), (axes[0], axes[1]))


def _line(line: Any) -> tuple[np.ndarray, np.ndarray]:
    if len(line) <= MAX_CURVE_POINTS:
        return np.arange(len(line)), _as_floats(line)
    # Each bucket's least and greatest, so that no spike, fast wave or NaN is lost.
    width = -(-len(line) // (MAX_CURVE_POINTS // 2))
    starts = np.repeat(np.arange(0, len(line), width), 2)
    if isinstance(line, RemoteField):
        return (starts, _as_floats(line.extremes(width)).ravel()) if line.extremes else _line(line.get())
    whole = len(line) // width * width
    real = _as_floats(line) if np.ma.isMaskedArray(line) else abs(line) if line.dtype.kind == "c" else line
    buckets = [real[:whole].reshape(-1, width), *[real[whole:].reshape(1, -1)] * (whole < len(line))]
    extremes = [np.column_stack([_as_floats(b.min(axis=1)), _as_floats(b.max(axis=1))]) for b in buckets]
    return starts, np.concatenate(extremes).ravel()


def _grid(plane: Any) -> np.ndarray:
    """bokeh_widget.js knows these places too."""
    if max(plane.shape) <= MAX_IMAGE_SIDE:
        return _as_floats(plane)
    picks = [
        np.floor(np.linspace(0, n - 1, min(n, MAX_IMAGE_SIDE)) + 0.5).astype(np.intp) for n in plane.shape
    ]
    return _as_floats(plane.at(picks) if isinstance(plane, RemoteField) else plane[np.ix_(*picks)])


def _as_floats(array: Any) -> np.ndarray:
    """A float64 copy, with NaN for what is masked or infinite."""
    array = array.get() if hasattr(array, "get") else np.asanyarray(array)
    values = np.ma.filled((np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64), np.nan)
    values[np.isinf(values)] = np.nan
    return np.clip(values, -_LARGEST, _LARGEST, out=values)


def _value_range(values: np.ndarray) -> tuple[float, float, bool]:
    """And whether the values differ."""
    if np.isnan(values).all():
        return 0.0, 1.0, False
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    size = max(abs(low), abs(high))
    if high - low > max(1e-13 * size, 1 / _LARGEST):
        return low, high, True
    margin = 0.1 * size if size > 1 / _LARGEST else 1.0
    return low - margin, high + margin, False
