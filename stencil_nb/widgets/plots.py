"""The Bokeh figures, and the frames that bring each up to date.

A figure is built once and sent as a document. After that only frames travel: a frame sets
attributes of the figure's models, which it finds by name.
"""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from bokeh.embed import json_item
from bokeh.models import (
    BasicTicker,
    ColorBar,
    ColumnDataSource,
    Label,
    LinearColorMapper,
    NumeralTickFormatter,
    Range1d,
    Span,
)
from bokeh.palettes import inferno
from bokeh.plotting import figure

from stencil_nb.widgets.fields import LEVELS, Curve, Image
from stencil_nb.widgets.throughput import ThroughputHistory

_HEIGHT = 200
_GREY = "#858585"
_BLUE = "#2f8be6"
_ORANGE = "#e0700f"
_FONT_SIZE = "13px"


@dataclass(frozen=True)
class Frame:
    """What one tile of the board shows. With no figure it is only its caption."""

    caption: str
    figure: str | None = None
    models: dict[str, dict[str, Any]] = field(default_factory=dict)


def field_frame(sample: Curve | Image) -> Frame:
    if isinstance(sample, Curve):
        margin = 0.05 * (sample.high - sample.low)
        models: dict[str, dict[str, Any]] = {
            "source": {"data": {"x": sample.indices, "y": sample.values}},
            "x": {"start": 0, "end": max(sample.length - 1, 1)},
            "y": {"start": sample.low - margin, "end": sample.high + margin},
        }
        return Frame(sample.caption, "curve", models)
    rows, columns = sample.shape
    models = {
        "source": {"data": {"image": [sample.levels], "width": [columns], "height": [rows]}},
        "x": {"start": -0.5, "end": columns - 0.5},
        "y": {"start": -0.5, "end": rows - 0.5},
        "x_axis": {"axis_label": f"axis {sample.axes[1]}"},
        "y_axis": {"axis_label": f"axis {sample.axes[0]}"},
        "colour_bar": {"low": sample.low, "high": sample.high},
        "figure": {"frame_width": round(_HEIGHT * min(max(columns / rows, 0.5), 2))},
    }
    return Frame(sample.caption, "image", models)


def throughput_frame(
    history: ThroughputHistory, average: float, bandwidth: float, is_emulated: bool = False
) -> Frame:
    steps, rates = history.points()
    models: dict[str, dict[str, Any]] = {
        "source": {"data": {"x": steps, "y": rates}},
        "x": {"start": 0, "end": 1.02 * float(steps.max(initial=1))},
        "y": {"start": 0, "end": 1.15 * float(rates.max(initial=bandwidth))},
        "bandwidth": {"location": bandwidth},
        "bandwidth_label": {"text": f"- - - copy bandwidth, {bandwidth:.3g} GB/s"},
    }
    title = "T_eff of the emulator, not of a GPU" if is_emulated else "T_eff"
    return Frame(f"{title}, {average:.3g} GB/s on average" if average else title, "throughput", models)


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
    plot.yaxis.ticker = _index_ticker()
    palette = inferno(LEVELS)
    # Pixels arrive as levels, so only the colour bar knows the field's range.
    by_level = LinearColorMapper(palette=palette, low=-0.5, high=LEVELS - 0.5, high_color=_GREY)
    source = _source("image", "width", "height")
    plot.image("image", x=-0.5, y=-0.5, dw="width", dh="height", source=source, color_mapper=by_level)
    colour_bar = ColorBar(
        color_mapper=LinearColorMapper(palette=palette, low=0, high=1, name="colour_bar"),
        ticker=BasicTicker(desired_num_ticks=5),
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
    source = _source("x", "y")
    plot.line("x", "y", source=source, color=_BLUE, line_width=2, line_join="round")
    plot.scatter("x", "y", source=source, color=_BLUE, size=4)
    plot.add_layout(
        Span(dimension="width", line_color=_ORANGE, line_dash="dashed", line_width=2, name="bandwidth")
    )
    plot.add_layout(
        Label(
            x=8,
            x_units="screen",
            y=_HEIGHT - 20,
            y_units="screen",
            text_color=_ORANGE,
            text_font_size=_FONT_SIZE,
            name="bandwidth_label",
        )
    )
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


def _index_ticker() -> BasicTicker:
    return BasicTicker(min_interval=1, desired_num_ticks=4)


def _source(*columns: str) -> ColumnDataSource:
    return ColumnDataSource({column: np.empty(0) for column in columns}, name="source")
