"""One plot with its axes, drawn with Pillow."""

import functools
import importlib.util
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 82, 40, 52
MARGINS = _LEFT + _RIGHT
_INK, _RULE, _GRID, _WARNING = "#1c1c1c", "#858585", "#e6e6e6", "#a84300"
_TEXT, _TITLE = 14, 15
_FINER = 2
"""Pillow's lines have jagged edges, so they are drawn this much larger, and reduced."""
_KEY_HEIGHT = 20


@dataclass(frozen=True)
class Span:
    label: str
    low: float
    high: float
    is_whole: bool = False
    names: Sequence[str] = ()
    """For the ticks at 0, 1, 2 and so on, in place of numbers."""

    def share(self, values: np.ndarray | float) -> np.ndarray:
        return (np.asarray(values, float) - self.low) / (self.high - self.low)

    def ticks(self, most: float) -> Iterator[tuple[float, str]]:
        """Round values: each one's share of the way along, and its text."""
        if self.names:
            yield from ((float(self.share(place)), name) for place, name in enumerate(self.names))
            return
        least = max((self.high - self.low) / max(most, 2), self.is_whole)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        size = max(abs(self.low), abs(self.high))
        digits = max(math.floor(math.log10(size)) - math.floor(math.log10(step)), 0)
        for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1):
            value = count * step
            if self.is_whole or 1e-3 <= size < 1e6 or not count:
                text = f"{value:,.0f}" if self.is_whole else f"{value:.13g}"
            else:
                text = re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}e}")
            yield float(self.share(value)), text


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's, which has Greek, superscripts and the signs of units. Importing Matplotlib is slow."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def notice(texts: Sequence[str], width: int) -> PIL.Image.Image:
    """Warnings, wrapped to this width."""
    font, lines = _font(_TEXT), []
    for text in texts:
        lines.append("")
        for word in text.split():
            if lines[-1] and font.getlength(lines[-1] + word) > width - 24:
                lines.append("")
            lines[-1] += f"{word} "
    picture = PIL.Image.new("RGB", (width, _KEY_HEIGHT * len(lines) + 12), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(picture).text((12, 6 + _KEY_HEIGHT * number), line, _WARNING, font)
    return picture


class Chart:
    def __init__(self, title: str, size: tuple[int, int], across: Span, up: Span) -> None:
        """`size` is that of the area inside the axes."""
        self._title, self._size, self._across, self._up = title, size, across, up
        self._area = PIL.Image.new("RGB", (_FINER * size[0], _FINER * size[1]), "white")
        self._pen = ImageDraw.Draw(self._area)
        self._bar: tuple[PIL.Image.Image, Span] | None = None
        self._keys: Sequence[tuple[str, str]] = ()
        for share, _ in up.ticks(size[1] / 45):
            self._pen.line(self._pixels([0, 1], [share, share]), _GRID, _FINER)

    def _pixels(self, across: Sequence[float] | np.ndarray, up: Sequence[float] | np.ndarray) -> list[float]:
        """From shares of the area, as Pillow's flat list of x and y."""
        width, height = self._area.size
        return (
            np.column_stack([np.clip(across, -1, 2) * width, (1 - np.clip(up, -1, 2)) * height])
            .ravel()
            .tolist()
        )

    def line(self, x: np.ndarray, y: np.ndarray, colour: str, has_dots: bool = False) -> None:
        """It has a gap at each NaN."""
        shares = np.column_stack([self._across.share(x), self._up.share(y)])
        for piece in np.split(shares, np.flatnonzero(np.isnan(y))):
            pixels, radius = self._pixels(*piece[~np.isnan(piece[:, 1])].T), 3 * _FINER
            self._pen.line(pixels, colour, 2 * _FINER)
            for across, up in zip(pixels[::2], pixels[1::2], strict=True) if has_dots else ():
                self._pen.ellipse((across - radius, up - radius, across + radius, up + radius), colour)

    def dashes(self, y: float, colour: str) -> None:
        share, dash = float(self._up.share(y)), 7 / self._size[0]
        for start in np.arange(0, 1, 2 * dash):
            self._pen.line(self._pixels([start, start + dash], [share, share]), colour, 2 * _FINER)

    def image(self, picture: PIL.Image.Image) -> None:
        self._area.paste(picture.resize(self._area.size, PIL.Image.Resampling.NEAREST))

    def arrows(self, outlines: np.ndarray) -> None:
        """White with a dark edge, which shows on any colour."""
        paths = [self._pixels(path.real, path.imag) for path in outlines[:, [0, 1, 2, 1, 3]]]
        for colour, width in ((_INK, 3 * _FINER), ("white", 3 * _FINER // 2)):
            for path in paths:
                self._pen.line(path, colour, width)

    def colour_bar(self, colours: PIL.Image.Image, low: float, high: float) -> None:
        self._bar = colours, Span("", low, high)

    def keys(self, keys: Sequence[tuple[str, str]]) -> None:
        """Texts with their colours, under the title."""
        self._keys = keys

    def picture(self) -> PIL.Image.Image:
        (width, height), font = self._size, _font(_TEXT)
        up = list(self._up.ticks(height / 45))
        bar = list(self._bar[1].ticks(max(height / 45, 5))) if self._bar else []
        left = max([_LEFT, *(round(font.getlength(text)) + 36 for _, text in up)])
        right = max([_RIGHT, *(round(font.getlength(text)) + 34 for _, text in bar)])
        top, title_width = _TOP + _KEY_HEIGHT * len(self._keys), round(_font(_TITLE).getlength(self._title))
        bottom, size = top + height, (max(left + width + right, title_width + 24), top + height + _BOTTOM)
        picture = PIL.Image.new("RGB", size, "white")
        picture.paste(self._area.reduce(_FINER), (left, top))
        pen = ImageDraw.Draw(picture)
        pen.text((min(left, size[0] - title_width - 12), 10), self._title, _INK, _font(_TITLE))
        for number, (text, colour) in enumerate(self._keys):
            pen.text((left, _TOP - 5 + _KEY_HEIGHT * number), text, colour, font)
        pen.line([left - 1, top, left - 1, bottom, left + width, bottom], _RULE)
        for share, text in self._across.ticks(width / 75):
            x = left + share * width
            pen.line([x, bottom, x, bottom + 5], _RULE)
            pen.text((x, bottom + 7), text, _INK, font, anchor="ma")
        for share, text in up:
            y = bottom - share * height
            pen.line([left - 6, y, left - 1, y], _RULE)
            pen.text((left - 9, y), text, _INK, font, anchor="rm")
        pen.text((left + width / 2, bottom + 28), self._across.label, _INK, font, anchor="ma")
        label = PIL.Image.new("RGB", (size[1], 22), "white")
        middle = size[1] - top - height / 2
        ImageDraw.Draw(label).text((middle, 11), self._up.label, _INK, font, anchor="mm")
        picture.paste(label.rotate(90, expand=True).crop((0, 30, 22, size[1])), (4, 30))
        if self._bar:
            picture.paste(self._bar[0].resize((14, height)), (left + width + 8, top))
        for share, text in bar:
            pen.text((left + width + 28, bottom - share * height), text, _INK, font, anchor="lm")
        return picture
