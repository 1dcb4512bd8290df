"""What the lessons share: their sizes and target, the checks of exercises, and still pictures."""

import base64
import contextlib
import html
import io
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import PIL.Image
from bokeh.palettes import RdBu11, inferno, interp_palette
from IPython import get_ipython
from IPython.display import display
from numpy.typing import ArrayLike
from PIL import ImageColor

import stencil_nb

_Size = TypeVar("_Size")


# Setting up


def size(full: _Size, small: _Size) -> _Size:
    """`full`, or `small` where the environment has WORKSHOP_SMALL=1: for tests, and for slow machines."""
    return small if os.environ.get("WORKSHOP_SMALL", "0") not in ("", "0") else full


def available(target: str) -> bool:
    return any(each.name == target and each.available for each in stencil_nb.targets())


def choose_target() -> str:
    """Make a GPU the notebook's default target if there is one, or else Numba. WORKSHOP_TARGET overrides."""
    target = os.environ.get("WORKSHOP_TARGET") or next(filter(available, ["cupy", "jax:gpu"]), "numba")
    get_ipython().run_line_magic("config", f"StencilMagics.target = {target!r}")
    print(f"%%stencil cells without -t will run on {target}.")
    return target


def need_jax() -> None:
    if not available("jax"):
        raise ModuleNotFoundError(
            "This lesson needs JAX. Run `%pip install jax` in a new cell, then restart the kernel."
        )


# Checks


class _NotYet(Exception):
    """The message is a hint."""


@contextlib.contextmanager
def check(name: str, praise: str = "") -> Iterator[None]:
    """Display whether every `expect` in the block holds. An error is a verdict too, and stops nothing."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _NotYet as hint:
        _verdict(name, False, str(hint))
    except NameError as error:
        _verdict(name, False, f"Python says: {error}. Have you run the cells above, and kept their names?")
    except Exception as error:
        _verdict(name, False, f"Trying your answer raised {type(error).__name__}: {error}")
    else:
        _verdict(name, True, praise)


def expect(condition: Any, hint: str) -> None:
    """Inside `check`: end it with this hint unless the condition holds."""
    if not condition:
        raise _NotYet(hint)


def expect_close(got: Any, wanted: ArrayLike, hint: str, tolerance: float = 1e-10) -> None:
    """As `expect`, for a number or an array. The tolerance is a share of the largest wanted value."""
    expect(got is not None and got is not ..., f"There is no answer yet. {hint}")
    got, wanted = np.asarray(got), np.asarray(wanted)
    expect(got.shape == wanted.shape, f"The shape is {got.shape}, and should be {wanted.shape}. {hint}")
    expect(np.isfinite(got).all(), f"The answer holds NaN or infinity. {hint}")
    is_wrong = np.abs(got - 1.0 * wanted) > tolerance * np.abs(wanted).max()
    if is_wrong.any() and got.ndim:
        first = np.argwhere(is_wrong)[0].tolist()
        raise _NotYet(f"{is_wrong.sum():,} of {got.size:,} values are wrong, the first at {first}. {hint}")
    expect(not is_wrong.any(), f"You have {got}. {hint}")


def _verdict(name: str, passed: bool, text: str) -> None:
    headline, colour = (f"✓ {name} is right.", "#2e9e5b") if passed else (f"✗ {name}: not yet.", "#e08a1e")
    parts = html.escape(text).split("`")
    marked = "".join(f"<code>{part}</code>" if k % 2 else part for k, part in enumerate(parts))
    style = f"border-left: 4px solid {colour}; background: {colour}22; padding: 0.5em 0.8em"
    bundle = {
        "text/plain": f"{headline} {text}".strip(),
        "text/html": f'<div style="{style}"><b>{html.escape(headline)}</b> {marked}</div>',
    }
    display(bundle, raw=True, metadata={"workshop": {"passed": passed}})


# Still pictures

_LINE_COLOURS = ["#2f8be6", "#e08a1e", "#2e9e5b", "#d6457a", "#8e6bd8", "#858585"]
_WIDTH, _HEIGHT = 440, 240


def show(
    fields: Mapping[str, ArrayLike],
    same_scale: bool = False,
    x: tuple[str, ArrayLike] | None = None,
    y: tuple[str, ArrayLike] | None = None,
    side: int = 220,
) -> None:
    """Draw 2-D arrays side by side under their titles, with axis 0 upwards as in the panel.

    `x` and `y` each give an axis its name and its rising, evenly spaced values. `side` is in pixels.
    """
    arrays = {title: _drawable(field) for title, field in fields.items()}
    tiles = []
    for title, field in arrays.items():
        if field.ndim != 2:
            raise ValueError(f"show draws 2-D arrays, and {title!r} has shape {field.shape}")
        low, high = _limits(list(arrays.values()) if same_scale else [field])
        palette = inferno(255)
        if min(-low, high) > 0.05 * (reach := max(-low, high)):
            low, high, palette = -reach, reach, interp_palette(RdBu11, 255)
        width, height = (length * side / max(field.shape) for length in field.shape[::-1])
        bar = max(height, 60)
        body = [
            _text(0, 14, title, "start"),
            _image((field - low) / (high - low), palette, 0, width, height),
            _image(np.linspace(0, 1, 255)[:, None], palette, width + 6, 12, bar),
            _text(width + 22, 34, f"{high:.3g}", "start"),
            _text(width + 22, 22 + bar, f"{low:.3g}", "start"),
        ]
        if x:
            body += [_text(at, height + 39, label) for at, label in _marks(x[1], width)]
            body.append(_text(width / 2, height + 58, x[0]))
        if y:
            body += [_text(-5, height + 26 - at, label, "end") for at, label in _marks(y[1], height)]
            body.append(f'<g transform="rotate(-90)">{_text(-22 - height / 2, -52, y[0])}</g>')
        left = 65 if y else 20 if x else 0
        body = [f'<g transform="translate({left})">', *body, "</g>"]
        tiles.append(_svg(left + max(width + 90, 7 * len(title)), bar + (65 if x else 30), body))
    _display(tiles, f"Pictures of {', '.join(fields)}")


def plot(
    curves: Mapping[str, ArrayLike | tuple[ArrayLike, ArrayLike]], x: str = "", y: str = "", log: str = ""
) -> None:
    """Draw named curves, each `values` or a tuple `(places, values)`, on axes labelled `x` and `y`.

    `log` is "x", "y" or "xy". A curve of up to 40 points has a dot at each.
    """
    lines = {}
    for name, curve in curves.items():
        pair = curve if isinstance(curve, tuple) else (np.arange(np.size(curve)), curve)
        with np.errstate(all="ignore"):
            lines[name] = [
                (np.log10 if axis in log else np.asarray)(_drawable(values))
                for axis, values in zip("xy", pair, strict=True)
            ]
    (left, right), (low, high) = (_limits([line[k] for line in lines.values()]) for k in (0, 1))
    if "y" not in log and 0 < low < 0.6 * high:
        low = 0.0
    low, high = low - 0.05 * (high - low), high + 0.05 * (high - low)

    def across(value: Any) -> Any:
        return 75 + _WIDTH * (value - left) / (right - left)

    def up(value: Any) -> Any:
        return 10 + _HEIGHT * (high - value) / (high - low)

    grid = '<path stroke="#858585" stroke-opacity="0.3" fill="none" d="M{:.1f} {:.1f} {}"/>'
    body = [grid.format(75, 10, f"h{_WIDTH} v{_HEIGHT} h-{_WIDTH} z")]
    for value, label in _ticks(left, right, "x" in log):
        body += [grid.format(across(value), 10, f"v{_HEIGHT}"), _text(across(value), _HEIGHT + 27, label)]
    for value, label in _ticks(low, high, "y" in log):
        body += [grid.format(75, up(value), f"h{_WIDTH}"), _text(69, up(value) + 4, label, "end")]
    body.append(_text(75 + _WIDTH / 2, _HEIGHT + 47, x))
    body.append(f'<g transform="rotate(-90)">{_text(-10 - _HEIGHT / 2, 13, y)}</g>')
    for number, (name, (places, values)) in enumerate(lines.items()):
        colour = _LINE_COLOURS[number % len(_LINE_COLOURS)]
        keep = np.isfinite(places) & np.isfinite(values)
        points = np.column_stack([across(places[keep]), up(values[keep])]).round(1).tolist()
        path = " ".join(f"{a},{b}" for a, b in points)
        # Later curves are thinner, so that one that lies on another hides neither.
        pen = f'fill="none" stroke="{colour}" stroke-width="{max(3 - number, 1.5)}" stroke-linejoin="round"'
        body.append(f'<polyline {pen} points="{path}"/>')
        if len(places) <= 40:
            body += [f'<circle cx="{a}" cy="{b}" r="3.5" fill="{colour}"/>' for a, b in points]
        body.append(f'<path {pen} d="M{_WIDTH + 90} {20 + 20 * number} h18"/>')
        body.append(_text(_WIDTH + 114, 24 + 20 * number, name, "start"))
    width = _WIDTH + 125 + 7.5 * max(map(len, lines))
    _display([_svg(width, _HEIGHT + 55, body)], f"A plot of {', '.join(curves)}")


def _drawable(values: ArrayLike) -> np.ndarray:
    """A run that has blown up can hold values whose range would overflow. They count as infinite."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) < 1e250, values, np.nan)


def _limits(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    """A range that holds the finite values, and is never empty."""
    values = np.concatenate([array[np.isfinite(array)] for array in arrays])
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    margin = 0.0 if high - low > 1e-12 * max(-low, high) else 0.1 * abs(high) or 1.0
    return low - margin, high + margin


def _ticks(low: float, high: float, is_log: bool) -> list[tuple[float, str]]:
    """Round values in a range, with their labels. A logarithmic range is given as exponents."""
    if is_log and high - low < 2.5:
        powers = range(math.floor(low), math.ceil(high) + 1)
        values = [digit * 10.0**power for power, digit in itertools.product(powers, (1, 2, 5))]
        return [(math.log10(value), f"{value:g}") for value in values if low <= math.log10(value) <= high]
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = max(next(unit * k for k in (1, 2, 5, 10) if (high - low) / (unit * k) <= 7), is_log)
    values = [k * step for k in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    return [(value, f"{10.0**value if is_log else value:g}") for value in values]


def _marks(values: ArrayLike, pixels: float) -> list[tuple[float, str]]:
    low, high = _limits([np.ravel(values)])
    return [(pixels * (value - low) / (high - low), label) for value, label in _ticks(low, high, False)]


def _image(shares: np.ndarray, palette: Sequence[str], left: float, width: float, height: float) -> str:
    colours = np.array([ImageColor.getrgb(colour)[:3] for colour in (*palette, "#858585")], np.uint8)
    levels = np.where(np.isfinite(shares), (shares.clip(0, 1) * 254).round(), 255).astype(int)
    picture, file = PIL.Image.fromarray(colours[levels[::-1]]), io.BytesIO()
    pixels = max(round(2 * width), 1), max(round(2 * height), 1)
    picture.resize(pixels, PIL.Image.Resampling.NEAREST).save(file, "png")
    link = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<image x="{left}" y="22" width="{width}" height="{height}" href="{link}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{html.escape(text)}</text>'


def _svg(width: float, height: float, body: Sequence[str]) -> str:
    box = f'width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}" style="max-width: 100%"'
    return f'<svg {box} font-family="sans-serif" font-size="13" fill="currentColor">{"".join(body)}</svg>'


def _display(pictures: Sequence[str], description: str) -> None:
    row = f'<div style="display: flex; flex-wrap: wrap; align-items: start">{"".join(pictures)}</div>'
    display({"text/html": row, "text/plain": description}, raw=True)
