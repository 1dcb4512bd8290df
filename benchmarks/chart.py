"""Throughputs as bars, a panel for each workload. The background is clear, and the colours suit any page."""

import math
import statistics

import matplotlib
from matplotlib.figure import Figure

INK, OUR_COLOURS, PEER_COLOUR = "#768390", ("#2f81f7", "#8ab8fa"), "#aab2bb"
STYLE = {"font.size": 9, "text.color": INK, "ytick.labelcolor": INK, "svg.hashsalt": "chart"}
INCHES_FOR_A_BAR, INCHES_FOR_A_COLUMN = 0.21, 4.4


def draw(panels, highlighted, path):
    """`panels` holds each contender's GB/s in each round, by workload."""
    columns = min(2, len(panels))
    counts = [len(bars) for bars in panels.values()]
    heights = [max(counts[first : first + columns]) for first in range(0, len(counts), columns)]
    with matplotlib.rc_context(STYLE):
        size = INCHES_FOR_A_COLUMN * columns, INCHES_FOR_A_BAR * (sum(heights) + 2.3 * len(heights) + 2)
        figure = Figure(figsize=size, layout="constrained")
        figure.get_layout_engine().set(w_pad=0.08, h_pad=0.07)
        grid = figure.add_gridspec(math.ceil(len(panels) / columns), columns, height_ratios=heights)
        for number, (name, bars) in enumerate(panels.items()):
            axes = figure.add_subplot(grid[divmod(number, columns)])
            draw_panel(axes, bars, dict(zip(highlighted, OUR_COLOURS, strict=True)))
            axes.set_title(name, loc="left", fontweight="bold", fontsize=10)
            axes.set_ylim(heights[number // columns] - 0.5, -0.5)
        figure.supxlabel("T_eff in GB/s: median and range. Each panel has its own scale.", fontsize=9)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def draw_panel(axes, bars, colours):
    longest = max(map(max, bars.values()))
    for place, (title, values) in enumerate(bars.items()):
        median = statistics.median(values)
        axes.barh(place, median, height=0.7, color=colours.get(title, PEER_COLOUR))
        axes.hlines(place, min(values), max(values), color=INK, linewidth=1)
        axes.text(max(values) + 0.02 * longest, place, f"{median:.3g}", va="center")
    axes.set_yticks(range(len(bars)), bars)
    axes.set(xticks=[], xlim=(0, 1.2 * longest), frame_on=False)
    axes.tick_params(length=0)
