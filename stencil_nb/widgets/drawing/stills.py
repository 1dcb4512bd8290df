"""Plots as pictures, for a saved notebook and for a GIF. They need no browser."""

import io
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import PIL.Image

from stencil_nb.runtime.comparing.comparison import Comparison
from stencil_nb.widgets.drawing.chart import MARGINS, Chart, Span, notice
from stencil_nb.widgets.drawing.colours import CURVE, LEVELS, MISSING, Painted, palette, target_colour
from stencil_nb.widgets.sampling.fields import Curve
from stencil_nb.widgets.sampling.throughput import ThroughputHistory

_WIDTH, _HEIGHT = 1000, 340
"""Of a whole picture, and at most of a plot in it."""
_CURVE_ASPECT = 2.2
_FRAME_MILLISECONDS = 80


def _coloured(shares: np.ndarray, colour_map: str) -> PIL.Image.Image:
    levels = np.where(np.isnan(shares), LEVELS, np.clip(shares * LEVELS, 0, LEVELS - 1)).astype(np.uint8)
    picture = PIL.Image.fromarray(levels[::-1])
    picture.putpalette(bytes.fromhex("".join(each[1:] for each in (*palette(colour_map), MISSING))))
    return picture.convert("RGB")


def _field(painted: Painted, step: int, width: int) -> PIL.Image.Image:
    """At most so wide."""
    sample, placement, scale = painted.plot.sample, painted.plot.placement, painted.scale
    title, across, up = f"{painted.caption} · step {step:,}", placement.across, placement.up
    room, is_in_indices = width - MARGINS, across.axis is None
    if isinstance(sample, Curve):
        size = min(room, round(_HEIGHT * _CURVE_ASPECT)), min(_HEIGHT, round(room / 1.4))
        chart = Chart(
            title, size, Span(across.label, *across.points, is_in_indices), Span("", *painted.value_range)
        )
        chart.line(across.at(sample.indices), sample.values, CURVE)
        return chart.picture()
    assert up is not None
    height = min(_HEIGHT, room / placement.aspect)
    spans = (Span(ruler.label, *ruler.edges, is_in_indices) for ruler in (across, up))
    chart = Chart(title, (round(height * placement.aspect), round(height)), *spans)
    shares = (placement.upright(sample.true_values()) - scale.low) / (scale.high - scale.low)
    chart.image(_coloured(shares, painted.colour_map))
    if painted.plot.arrows:
        chart.arrows(painted.plot.arrows.outlines(placement, painted.fastest))
    chart.colour_bar(_coloured(np.linspace(0, 1, LEVELS)[:, None], painted.colour_map), scale.low, scale.high)
    return chart.picture()


def _fields(plots: Sequence[Painted | str], step: int) -> list[PIL.Image.Image]:
    drawn = [plot for plot in plots if not isinstance(plot, str)]
    return [_field(plot, step, _WIDTH // min(len(drawn), 2)) for plot in drawn]


def _throughput(history: ThroughputHistory, taken: int) -> PIL.Image.Image:
    """Beside fields of this width if they leave it room, and else a strip under them."""
    (steps, rates, targets), (last_step, top) = history.points(), history.limits()
    size = (_WIDTH - taken - MARGINS, _HEIGHT - 20) if _WIDTH - taken >= 360 else (taken - MARGINS, 110)
    title = f"T_eff, mean {history.mean():.3g} GB/s"
    chart = Chart(title, size, Span("step", 0, last_step, True), Span("GB/s", 0, top))
    for target, group in itertools.groupby(range(len(targets)), targets.__getitem__):
        points = list(group)
        chart.line(steps[points], rates[points], target_colour(target), has_dots=True)
    for target, peak in history.peaks.items():
        if peak:
            chart.dashes(peak, target_colour(target))
    chart.keys([(text, target_colour(target)) for target, text in history.keys().items()])
    return chart.picture()


def _rows(tiles: Sequence[PIL.Image.Image]) -> list[list[PIL.Image.Image]]:
    rows: list[list[PIL.Image.Image]] = []
    for tile in tiles:
        if not rows or sum(each.width for each in rows[-1]) + tile.width > _WIDTH:
            rows.append([])
        rows[-1].append(tile)
    return rows


def _sheet(tiles: Sequence[PIL.Image.Image]) -> PIL.Image.Image:
    rows, top = _rows(tiles), 0
    width = max(sum(tile.width for tile in row) for row in rows)
    sheet = PIL.Image.new("RGB", (width, sum(max(tile.height for tile in row) for row in rows)), "white")
    for row in rows:
        for tile, right in zip(row, itertools.accumulate(tile.width for tile in row), strict=True):
            sheet.paste(tile, (right - tile.width, top))
        top += max(tile.height for tile in row)
    return sheet


def _png(picture: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "png", compress_level=2)
    return file.getvalue()


def last_frame(
    plots: Sequence[Painted | str], step: int, throughput: ThroughputHistory, warnings: Sequence[str]
) -> bytes:
    """A PNG of the warnings, the fields and the throughput. It is empty if there are none."""
    tiles = _fields(plots, step)
    if throughput.peaks:
        taken = sum(tile.width for tile in _rows(tiles)[-1]) if tiles else 0
        tiles.append(_throughput(throughput, taken))
    if warnings:
        tiles.insert(0, notice(warnings, _WIDTH))
    return _png(_sheet(tiles)) if tiles else b""


def sweep(comparison: Comparison) -> bytes:
    """A PNG of each target's T_eff over the swept values, which are spaced evenly. Empty if none has one."""
    points = [(row.target, str(row.size), row.throughput) for row in comparison.rows if row.throughput]
    if not points:
        return b""
    sizes = list(dict.fromkeys(str(row.size) for row in comparison.rows))
    across = Span(comparison.swept, -0.3, len(sizes) - 0.7, names=sizes)
    up = Span("GB/s", 0, 1.1 * max(rate for _, _, rate in points))
    chart = Chart("T_eff", (min(max(70 * len(sizes), 560), 1100), 240), across, up)
    targets = list(dict.fromkeys(target for target, _, _ in points))
    for target in targets:
        line = np.array([(sizes.index(size), rate) for name, size, rate in points if name == target])
        chart.line(line[:, 0], line[:, 1], target_colour(target), has_dots=True)
    chart.keys([(target, target_colour(target)) for target in targets])
    return _png(chart.picture())


def movie(frames: Iterable[tuple[Sequence[Painted | str], int]]) -> bytes:
    """A GIF of the fields at these steps. It is empty if there are none."""
    pictures = [_sheet(tiles) for tiles in itertools.starmap(_fields, frames) if tiles]
    if not pictures:
        return b""
    size, file = (max(each.width for each in pictures), max(each.height for each in pictures)), io.BytesIO()
    first, *later = (
        _padded(picture, size).quantize(method=PIL.Image.Quantize.FASTOCTREE) for picture in pictures
    )
    first.save(file, "gif", save_all=True, append_images=later, duration=_FRAME_MILLISECONDS, loop=0)
    return file.getvalue()


def _padded(picture: PIL.Image.Image, size: tuple[int, int]) -> PIL.Image.Image:
    padded = PIL.Image.new("RGB", size, "white")
    padded.paste(picture)
    return padded
