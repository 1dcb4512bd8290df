"""Fields as a PNG for a saved notebook, and as an animated GIF. Neither needs a browser."""

import io
from collections.abc import Iterable, Sequence

import numpy as np
import PIL.Image
from PIL import ImageColor, ImageDraw, ImageFont

from stencil_nb.widgets.drawing.colours import LEVELS, MISSING, PALETTES, Scale
from stencil_nb.widgets.drawing.plots import frame_size
from stencil_nb.widgets.sampling.fields import Curve, Image
from stencil_nb.widgets.sampling.history import Moment

_MARGIN, _CAPTION, _LABELS = 8, 28, 100
_FRAME_MILLISECONDS = 80
_COLOURS = {
    is_signed: np.array([ImageColor.getrgb(colour)[:3] for colour in (*palette, MISSING)], np.uint8)
    for is_signed, palette in PALETTES.items()
}


def _coloured(shares: np.ndarray, scale: Scale, size: tuple[int, int]) -> PIL.Image.Image:
    levels = np.where(np.isnan(shares), LEVELS, np.clip(shares * LEVELS, 0, LEVELS - 1)).astype(int)
    return PIL.Image.fromarray(_COLOURS[scale.is_signed][levels[::-1]]).resize(
        size, PIL.Image.Resampling.NEAREST
    )


def _tile(sample: Curve | Image, scale: Scale, step: int) -> PIL.Image.Image:
    width, height = frame_size(sample.shape) if isinstance(sample, Image) else (360, 220)
    tile = PIL.Image.new(
        "RGB", (max(width, 120) + _LABELS + 2 * _MARGIN, max(height, 60) + _CAPTION + _MARGIN), "white"
    )
    draw, font, right = ImageDraw.Draw(tile), ImageFont.load_default(14), _MARGIN + width
    draw.text((_MARGIN, 5), f"{sample.caption}, step {step:,}", "black", font)
    shares, side = (sample.true_values() - scale.low) / (scale.high - scale.low), max(height, 60)
    if isinstance(sample, Image):
        tile.paste(_coloured(shares, scale, (width, height)), (_MARGIN, _CAPTION))
        tile.paste(_coloured(np.linspace(0, 1, side)[:, None], scale, (12, side)), (right + 6, _CAPTION))
    else:
        draw.rectangle((_MARGIN, _CAPTION, right, _CAPTION + height), outline="#bbbbbb")
        x, y = (
            _MARGIN + width * sample.indices / max(sample.length - 1, 1),
            _CAPTION + height * (1 - shares.clip(0, 1)),
        )
        draw.line([point for point in zip(x, y, strict=True) if not np.isnan(point[1])], "#2f8be6", 2)
    for value, y_label, anchor in ((scale.high, _CAPTION, "lt"), (scale.low, _CAPTION + side, "lb")):
        draw.text((right + 24, y_label), f"{value:.3g}", "black", font, anchor=anchor)
    return tile


def _picture(moment: Moment, scales: Sequence[Scale | None]) -> PIL.Image.Image | None:
    pairs = zip(moment.samples, scales, strict=True)
    tiles = [
        _tile(sample, scale, moment.step) for sample, scale in pairs if scale and not isinstance(sample, str)
    ]
    if not tiles:
        return None
    picture, left = (
        PIL.Image.new("RGB", (sum(t.width for t in tiles), max(t.height for t in tiles)), "white"),
        0,
    )
    for tile in tiles:
        picture.paste(tile, (left, 0))
        left += tile.width
    return picture


def encoded(scenes: Iterable[tuple[Moment, Sequence[Scale | None]]], kind: str) -> bytes:
    """A "png" of one scene, or a "gif" of all. It is empty if none has a field."""
    pictures, file = list(filter(None, (_picture(*scene) for scene in scenes))), io.BytesIO()
    if pictures:
        first, *later = (picture.crop((0, 0, *pictures[-1].size)) for picture in pictures)
        movie = {"save_all": True, "append_images": later, "duration": _FRAME_MILLISECONDS, "loop": 0}
        first.save(file, kind, **(movie if kind == "gif" else {}))
    return file.getvalue()
