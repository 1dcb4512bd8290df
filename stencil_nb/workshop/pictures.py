"""Still pictures, by Matplotlib. They draw whatever a wrong answer gives, NaN and infinity included.

They leave pyplot alone, so they neither depend on the student's figures and back end nor disturb them.
"""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from IPython.display import display
from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

_PIXELS_PER_INCH = 96
_SHARPNESS = 2  # Image pixels for each of the page's, for projectors and dense screens.
_MOST_DOTS = 40


def show(
    fields: Mapping[str, ArrayLike],
    same_scale: bool = False,
    x: tuple[str, ArrayLike] | None = None,
    y: tuple[str, ArrayLike] | None = None,
    side: int = 240,
) -> None:
    """Draw 2-D arrays side by side under their titles, with axis 0 upwards as in the panel.

    `x` and `y` each give an axis its name and its rising, evenly spaced values. `side` is in pixels.
    """
    arrays = {title: _drawable(field) for title, field in fields.items()}
    for title, field in arrays.items():
        if field.ndim != 2:
            raise ValueError(f"show draws 2-D arrays, and {title!r} has shape {field.shape}")
    height = max(side * len(field) / max(field.shape) for field in arrays.values())
    figure = _figure(len(arrays) * (side + (140 if y else 90)), max(height, 80) + (80 if x else 40))
    for place, (title, field) in enumerate(arrays.items(), 1):
        axes = figure.add_subplot(1, len(arrays), place)
        low, high = _limits(list(arrays.values()) if same_scale else [field])
        colours = "inferno"
        if min(-low, high) > 0.05 * (reach := max(-low, high)):
            low, high, colours = -reach, reach, "RdBu_r"
        image = axes.imshow(
            field,
            matplotlib.colormaps[colours].with_extremes(bad="grey"),
            vmin=low,
            vmax=high,
            origin="lower",
            extent=(*_label(axes.xaxis, x, field.shape[1]), *_label(axes.yaxis, y, field.shape[0])),
            aspect="auto",
        )
        axes.set_box_aspect(field.shape[0] / field.shape[1])
        axes.set_title(title, fontsize="medium", parse_math=False)
        figure.colorbar(image, axes.inset_axes((1.03, 0, 0.05, 1)))
    _display(figure, f"Pictures of {', '.join(fields)}")


def plot(
    curves: Mapping[str, ArrayLike | tuple[ArrayLike, ArrayLike]],
    x: str = "",
    y: str = "",
    log: str = "",
    styles: Mapping[str, str] | None = None,
) -> None:
    """Draw named curves, each `values` or a tuple `(places, values)`, on axes labelled `x` and `y`.

    `log` is "x", "y" or "xy". A short curve has a dot at each point, unless `styles` has a format for its
    name, such as "k--".
    """
    figure = _figure(600 + 8 * max(map(len, curves)), 300)
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    is_anything_drawn = False
    for name, curve in curves.items():
        pair = curve if isinstance(curve, tuple) else (np.arange(np.size(curve)), curve)
        places, values = (_drawable(each, axis in log) for axis, each in zip("xy", pair, strict=True))
        is_anything_drawn |= bool(np.isfinite(places + values).any())
        if styles and name in styles:
            axes.plot(places, values, styles[name], label=name, linewidth=1.2, zorder=3)
        else:
            axes.plot(places, values, "o-" if len(places) <= _MOST_DOTS else "-", label=name, linewidth=2)
    if not is_anything_drawn:
        axes.text(0.5, 0.5, "No value can be drawn.", horizontalalignment="center", transform=axes.transAxes)
    for letter, axis in zip("xy", (axes.xaxis, axes.yaxis), strict=True):
        if letter in log and is_anything_drawn:
            axes.set(**{f"{letter}scale": "log"})
            _label_plainly(axis)
        elif is_anything_drawn:
            axes.ticklabel_format(axis=letter, useOffset=False)  # type: ignore[arg-type]
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    _display(figure, f"A plot of {', '.join(curves)}")


def _drawable(values: ArrayLike, is_logarithmic: bool = False) -> np.ndarray:
    """A run that has blown up can hold values whose range would overflow. They count as missing."""
    values = np.asarray(values, float)
    return np.where(
        (np.abs(values) < 1e100) & (values > (1e-100 if is_logarithmic else -np.inf)), values, np.nan
    )


def _limits(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    """A range that holds the finite values, and is never empty."""
    values = np.concatenate([array[np.isfinite(array)] for array in arrays])
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    return (low, high) if high - low > max(1e-12 * abs(high), 1e-100) else (low, low + max(abs(low), 1))


def _label(axis: Axis, meaning: tuple[str, ArrayLike] | None, cells: int) -> tuple[float, float]:
    """Name an image's axis, or leave it bare. Return the places of its two ends."""
    if meaning is None:
        axis.set_ticks([])
        return 0, cells
    name, values = meaning
    axis.set_label_text(name)
    return _limits([_drawable(values).ravel()])


def _label_plainly(axis: Axis) -> None:
    """Give a short logarithmic axis ticks such as 10, 20 and 50, in place of powers of ten."""
    low, high = axis.get_data_interval()
    if 3 * low < high < 300 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())


def _figure(width: float, height: float) -> Figure:
    return Figure((width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH), layout="constrained")


def _display(figure: Figure, description: str) -> None:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_SHARPNESS * _PIXELS_PER_INCH)
    bundle = {"image/png": base64.b64encode(file.getvalue()).decode(), "text/plain": description}
    width = round(figure.get_figwidth() * _PIXELS_PER_INCH)
    display(bundle, raw=True, metadata={"image/png": {"width": width, "alt": description}})
