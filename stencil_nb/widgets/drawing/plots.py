"""The Bokeh figures, and the frames that bring each up to date.

A figure is built once and sent as a document. After that only frames travel: a frame sets
attributes of the figure's models, which it finds by name.
"""

import functools
import itertools
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from bokeh.embed import json_item
from bokeh.models import (
    BasicTicker,
    ColorBar,
    ColumnDataSource,
    LinearColorMapper,
    NumeralTickFormatter,
    Range1d,
)
from bokeh.plotting import figure

from stencil_nb.runtime.comparing.charts import colour
from stencil_nb.runtime.session.targets import target_named
from stencil_nb.widgets.drawing.colours import MISSING, PALETTES, Scale
from stencil_nb.widgets.sampling.fields import Curve, Image
from stencil_nb.widgets.sampling.throughput import ThroughputHistory

_HEIGHT = 200
_GREY = "#858585"
_BLUE = "#2f8be6"
_FONT_SIZE = "13px"
_PIXELS_BETWEEN_LABELS = 60


@dataclass(frozen=True)
class Frame:
    """What one tile of the board shows. With no figure it is only its caption."""

    caption: str
    figure: str | None = None
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    readout: dict[str, Any] | None = None
    """What the browser needs to name the element under the pointer, and to give its value."""


def frame_size(shape: tuple[int, int]) -> tuple[int, int]:
    """In pixels, with square cells, unless a side would all but vanish."""
    rows, columns = shape
    pixels = min(2 * _HEIGHT / columns, _HEIGHT / rows)
    return max(round(columns * pixels), 16), max(round(rows * pixels), 16)


def field_frame(sample: Curve | Image | str, scale: Scale | None) -> Frame:
    if isinstance(sample, str) or scale is None:
        return Frame(str(sample))
    if isinstance(sample, Curve):
        margin = 0.05 * (scale.high - scale.low)
        models: dict[str, dict[str, Any]] = {
            "source": {"data": {"x": sample.indices, "y": sample.values}},
            "x": {"start": 0, "end": max(sample.length - 1, 1)},
            "y": {"start": scale.low - margin, "end": scale.high + margin},
        }
        is_reduced = len(sample.indices) < sample.length
        return Frame(sample.caption, "curve", models, {"label": sample.label, "is_reduced": is_reduced})
    (rows, columns), (width, height) = sample.shape, frame_size(sample.shape)
    palette = PALETTES[scale.is_signed]
    low, high = ((end - sample.low) / (sample.high - sample.low) for end in (scale.low, scale.high))
    models = {
        "source": {"data": {"image": [sample.values], "width": [columns], "height": [rows]}},
        "x": {"start": -0.5, "end": columns - 0.5},
        "y": {"start": -0.5, "end": rows - 0.5},
        "x_axis": {"axis_label": f"axis {sample.axes[1]}"},
        "y_axis": {"axis_label": f"axis {sample.axes[0]}"},
        "x_ticks": {"desired_num_ticks": max(width // _PIXELS_BETWEEN_LABELS, 1)},
        "y_ticks": {"desired_num_ticks": max(height // _PIXELS_BETWEEN_LABELS, 1)},
        "colours": {"low": max(low, -1e30), "high": min(high, 1e30), "palette": list(palette)},
        "colour_bar": {"low": scale.low, "high": scale.high, "palette": list(palette)},
        "bar": {"height": max(height, _HEIGHT // 2)},
        "figure": {
            "frame_width": width,
            "frame_height": height,
            "min_border_bottom": _HEIGHT // 2 + 12 - height if height < _HEIGHT // 4 else 5,
        },
    }
    readout = {"label": sample.label, "low": sample.low, "high": sample.high}
    return Frame(sample.caption, "image", models, readout)


def _key(target: str, peak: float | None) -> str:
    if peak:
        return f"- - {target}: copy {peak:.3g} GB/s"
    return f"{target}: not a GPU's speed" if target_named(target).is_emulated else target


def throughput_frame(history: ThroughputHistory) -> Frame:
    steps, rates, targets = history.points()
    peaks = {target: peak for target, peak in history.peaks.items() if peak}
    is_joined = np.array([False, *(a == b for a, b in itertools.pairwise(targets))][: len(steps)], bool)
    x0, y0 = (np.where(is_joined, np.roll(axis, 1), axis) for axis in (steps, rates))
    right = 1.02 * float(steps.max(initial=1))
    top = float(rates.max(initial=max(peaks.values(), default=1e-3)))
    top *= 1.1 + 0.1 * len(history.peaks)
    keys = [_key(target, peak) for target, peak in history.peaks.items()]
    models: dict[str, dict[str, Any]] = {
        "source": {
            "data": {"x": steps, "y": rates, "x0": x0, "y0": y0, "colour": list(map(colour, targets))}
        },
        "x": {"start": 0, "end": right},
        "y": {"start": 0, "end": top},
        "peaks": {"data": {"y": list(peaks.values()), "colour": list(map(colour, peaks))}},
        "keys": {
            "data": {
                "y": [top * (1 - 0.085 * number) for number in range(len(keys))],
                "text": keys,
                "colour": list(map(colour, history.peaks)),
            }
        },
    }
    return Frame(f"T_eff, now {rates[-1]:.3g} GB/s" if len(rates) else "T_eff", "throughput", models)


@functools.cache
def documents() -> dict[str, str]:
    """Each figure as JSON text. As a dict it would not survive in saved widget state."""
    figures = {"curve": _curve_figure(), "image": _image_figure(), "throughput": _throughput_figure()}
    return {name: json.dumps(json_item(plot)) for name, plot in figures.items()}


def _curve_figure() -> figure:
    plot = _figure("index", "value", sizing_mode="stretch_width")
    plot.line("x", "y", source=_source("x", "y"), color=_BLUE, line_width=2, line_join="round")
    return plot


def _image_figure() -> figure:
    plot = _figure("", "", frame_width=_HEIGHT)
    plot.grid.visible = False
    plot.xaxis.ticker, plot.yaxis.ticker = _index_ticker("x_ticks"), _index_ticker("y_ticks")
    palette = PALETTES[False]
    # Pixels arrive as shares of their own range, so only the colour bar knows the field's values.
    by_level = LinearColorMapper(palette=palette, low=0, high=1, nan_color=MISSING, name="colours")
    source = _source("image", "width", "height")
    plot.image("image", x=-0.5, y=-0.5, dw="width", dh="height", source=source, color_mapper=by_level)
    colour_bar = ColorBar(
        color_mapper=LinearColorMapper(palette=palette, low=0, high=1, name="colour_bar"),
        ticker=BasicTicker(desired_num_ticks=5),
        name="bar",
        location="top_left",
        width=12,
        padding=4,
        background_fill_color=None,
        major_label_text_color=_GREY,  # CSS does not reach a colour bar, and grey suits both themes.
        major_label_text_font_size=_FONT_SIZE,
    )
    plot.add_layout(colour_bar, "right")
    plot.min_border_right = 95  # Room for the longest label, so that the plots beside it keep still.
    return plot


def _throughput_figure() -> figure:
    plot = _figure("step", "GB/s", sizing_mode="stretch_width")
    source = _source("x", "y", "x0", "y0", "colour")
    plot.segment("x0", "y0", "x", "y", source=source, color="colour", line_width=2)
    plot.scatter("x", "y", source=source, color="colour", size=4)
    peaks = _source("y", "colour", name="peaks")
    plot.hspan("y", source=peaks, line_color="colour", line_dash="dashed", line_width=2)
    keys = _source("y", "text", "colour", name="keys")
    style: dict[str, Any] = {"text_baseline": "top", "text_font_size": _FONT_SIZE}
    plot.text(0, "y", "text", source=keys, x_offset=8, color="colour", **style)
    return plot


def _figure(x_label: str, y_label: str, **size: Any) -> figure:
    plot = figure(
        name="figure",
        x_range=Range1d(0, 1, name="x"),
        y_range=Range1d(0, 1, name="y"),
        frame_height=_HEIGHT,
        tools="",
        toolbar_location=None,
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
        min_border_top=8,
        min_border_right=20,
        **size,
    )
    plot.xaxis[0].update(name="x_axis", axis_label=x_label, ticker=_index_ticker())
    plot.xaxis.formatter = NumeralTickFormatter(format="0,0")
    plot.yaxis[0].update(name="y_axis", axis_label=y_label)
    for axis in plot.axis:
        axis.update(
            axis_line_color=_GREY,
            major_tick_line_color=_GREY,
            major_tick_in=0,
            minor_tick_line_color=None,
            major_label_text_font_size=_FONT_SIZE,
            axis_label_text_font_size=_FONT_SIZE,
            axis_label_text_font_style="normal",
        )
    plot.grid.grid_line_color = _GREY
    plot.grid.grid_line_alpha = 0.2
    return plot


def _index_ticker(name: str | None = None) -> BasicTicker:
    return BasicTicker(min_interval=1, desired_num_ticks=4, name=name)


def _source(*columns: str, name: str = "source") -> ColumnDataSource:
    return ColumnDataSource({column: [] for column in columns}, name=name)
