"""The Bokeh figures, and the frames that bring each up to date.

A figure is built once and sent as a document. After that only frames travel: a frame sets
attributes of the figure's models, which it finds by name. The browser chooses sizes and the colour of text.
"""

import functools
import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from bokeh.embed import json_item
from bokeh.models import (
    BasicTicker,
    ColorBar,
    ColumnDataSource,
    CustomJSTickFormatter,
    LinearColorMapper,
    Range1d,
)
from bokeh.plotting import figure

from stencil_nb.widgets.drawing.colours import CURVE, MISSING, Painted, palette, target_colour
from stencil_nb.widgets.sampling.fields import Curve
from stencil_nb.widgets.sampling.placement import Ruler
from stencil_nb.widgets.sampling.throughput import ThroughputHistory

_GREY = "#858585"
# Bokeh's own labels are padded with zeros, as in 1.000e-5.
_SHORTEST_TEXT = """
const size = Math.max(...ticks.map(Math.abs));
const value = Math.abs(tick) < 1e-13 * size ? 0 : +tick.toPrecision(14);
const text = value && (size < 1e-3 || size >= 1e7) ? value.toExponential().replace("+", "")
    : value.toLocaleString("en", { maximumSignificantDigits: 14 });
return text.replaceAll("-", "\\u2212");
"""


@dataclass(frozen=True)
class Frame:
    """What one tile of the board shows. With no figure it is only its caption."""

    caption: str
    figure: str | None = None
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    readout: dict[str, Any] | None = None
    """What the browser needs to name the element under the pointer, and to give its value."""
    aspect: float | None = None
    """The width over the height, where that matters."""
    keys: list[list[str]] = field(default_factory=list)
    """Texts beside the caption, each with its colour."""


def _not_tex(text: str) -> str:
    """Bokeh looks for TeX's delimiters in a label. A space of no width breaks them up."""
    return re.sub(r"[$\\]", "\\g<0>\N{ZERO WIDTH SPACE}", text)


def _axis(side: str, ruler: Ruler, ends: tuple[float, float]) -> dict[str, dict[str, Any]]:
    return {
        side: {"start": ends[0], "end": ends[1]},
        f"{side}_axis": {"axis_label": _not_tex(ruler.label)},
        f"{side}_ticks": {"min_interval": 0 if ruler.axis else 1},
    }


def field_frame(painted: Painted | str) -> Frame:
    if isinstance(painted, str):
        return Frame(painted)
    sample, placement, scale = painted.plot.sample, painted.plot.placement, painted.scale
    across, up = placement.across, placement.up
    if isinstance(sample, Curve):
        models = _axis("x", across, across.points)
        models |= {
            "source": {"data": {"x": across.at(sample.indices), "y": sample.values, "index": sample.indices}},
            "y": dict(zip(("start", "end"), painted.value_range, strict=True)),
        }
        readout = {"label": sample.label, "is_reduced": len(sample.indices) < sample.length}
        return Frame(painted.caption, "curve", models, readout)
    assert up is not None
    colours, corner = palette(painted.colour_map), {"x": [across.edges[0]], "y": [up.edges[0]]}
    low, high = ((end - sample.low) / (sample.high - sample.low) for end in (scale.low, scale.high))
    image = {"image": [placement.upright(sample.values)], "width": [across.extent], "height": [up.extent]}
    models = _axis("x", across, across.edges) | _axis("y", up, up.edges)
    models |= {
        "source": {"data": image | corner},
        "arrows": {"data": _arrows(painted)},
        "colours": {"low": max(low, -1e30), "high": min(high, 1e30), "palette": colours},
        "colour_bar": {"low": scale.low, "high": scale.high, "palette": colours},
    }
    readout = {"label": sample.label, "low": sample.low, "high": sample.high}
    readout |= {"is_transposed": placement.is_transposed, "lengths": [across.length, up.length]}
    readout |= {"are_reversed": [across.spacing < 0, up.spacing < 0]}
    return Frame(painted.caption, "image", models, readout, placement.aspect)


def _arrows(painted: Painted) -> dict[str, np.ndarray]:
    """One line through them all, which NaN breaks."""
    arrows, placement = painted.plot.arrows, painted.plot.placement
    assert placement.up is not None
    outlines = arrows.outlines(placement, painted.fastest) if arrows else np.empty((0, 4), complex)
    path = np.column_stack([outlines[:, [0, 1, 2, 1, 3]], np.full(len(outlines), np.nan)]).ravel()
    sides = ("x", placement.across, path.real), ("y", placement.up, path.imag)
    return {side: ruler.edges[0] + ruler.extent * shares for side, ruler, shares in sides}


def throughput_frame(history: ThroughputHistory) -> Frame:
    (steps, rates, targets), (last_step, top) = history.points(), history.limits()
    peaks = {target: peak for target, peak in history.peaks.items() if peak}
    is_joined = np.array([False, *(a == b for a, b in itertools.pairwise(targets))][: len(steps)], bool)
    x0, y0 = (np.where(is_joined, np.roll(axis, 1), axis) for axis in (steps, rates))
    colours = list(map(target_colour, targets))
    models: dict[str, dict[str, Any]] = {
        "source": {"data": {"x": steps, "y": rates, "x0": x0, "y0": y0, "colour": colours}},
        "x": {"start": 0, "end": last_step},
        "y": {"start": 0, "end": top},
        "peaks": {"data": {"y": list(peaks.values()), "colour": list(map(target_colour, peaks))}},
    }
    keys = [[text, target_colour(target)] for target, text in history.keys().items()]
    caption = f"T_eff, now {rates[-1]:.3g} GB/s" if len(rates) else "T_eff"
    return Frame(caption, "throughput", models, keys=keys)


@functools.cache
def documents() -> dict[str, str]:
    """Each figure as JSON text. As a dict it would not survive in saved widget state."""
    figures = {"curve": _curve_figure(), "image": _image_figure(), "throughput": _throughput_figure()}
    return {name: json.dumps(json_item(plot)) for name, plot in figures.items()}


def _curve_figure() -> figure:
    plot = _figure("index", "")
    plot.line("x", "y", source=_source("x", "y"), color=CURVE, line_width=3, line_join="round")
    return plot


def _image_figure() -> figure:
    plot = _figure("", "")
    plot.grid.visible = False
    colours = palette("inferno")
    # Pixels arrive as shares of their own range, so only the colour bar knows the field's values.
    by_level = LinearColorMapper(palette=colours, low=0, high=1, nan_color=MISSING, name="colours")
    source = _source("image", "x", "y", "width", "height")
    plot.image("image", x="x", y="y", dw="width", dh="height", source=source, color_mapper=by_level)
    arrows = _source("x", "y", name="arrows")
    # White with a dark edge, which shows on any colour.
    for name, colour, alpha in ("arrow_edge", "black", 0.65), ("arrow", "white", 1):
        style: dict[str, Any] = {"line_cap": "round", "line_join": "round", "color": colour, "alpha": alpha}
        plot.line("x", "y", source=arrows, **style).glyph.name = name
    colour_bar = ColorBar(
        color_mapper=LinearColorMapper(palette=colours, low=0, high=1, name="colour_bar"),
        ticker=BasicTicker(name="bar_ticks"),
        formatter=CustomJSTickFormatter(code=_SHORTEST_TEXT),
        name="bar",
        width=16,
        location=(10, 0),
        padding=0,
        margin=0,
        background_fill_color=None,
        major_tick_line_color=None,
    )
    plot.add_layout(colour_bar, "right")
    return plot


def _throughput_figure() -> figure:
    plot = _figure("step", "GB/s")
    source = _source("x", "y", "x0", "y0", "colour")
    plot.segment("x0", "y0", "x", "y", source=source, color="colour", line_width=2)
    plot.scatter("x", "y", source=source, color="colour", size=5)
    peaks = _source("y", "colour", name="peaks")
    plot.hspan("y", source=peaks, line_color="colour", line_dash="dashed", line_width=2)
    return plot


def _figure(x_label: str, y_label: str) -> figure:
    plot = figure(
        name="figure",
        x_range=Range1d(0, 1, name="x"),
        y_range=Range1d(0, 1, name="y"),
        frame_width=200,
        frame_height=200,
        tools="",
        toolbar_location=None,
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
    )
    for side, axis, label in ("x", plot.xaxis[0], x_label), ("y", plot.yaxis[0], y_label):
        axis.update(
            name=f"{side}_axis",
            axis_label=label,
            ticker=BasicTicker(min_interval=int(side == "x"), name=f"{side}_ticks"),
            formatter=CustomJSTickFormatter(code=_SHORTEST_TEXT),
            axis_line_color=_GREY,
            major_tick_line_color=_GREY,
            major_tick_in=0,
            minor_tick_line_color=None,
            axis_label_text_font_style="normal",
            axis_label_standoff=4,
        )
    plot.grid.grid_line_color = _GREY
    plot.grid.grid_line_alpha = 0.2
    return plot


def _source(*columns: str, name: str = "source") -> ColumnDataSource:
    return ColumnDataSource({column: [] for column in columns}, name=name)
