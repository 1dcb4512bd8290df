"""Charts as inline SVG, which needs no script and so survives in a saved or exported notebook."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from stencil_nb.runtime.session.targets import target_named

_COLOURS = {"numpy": "#8c8c8c", "numba": "#2f8be6", "jax": "#e0700f", "cupy": "#3fa34d", "mpi": "#a35fd6"}
_WIDTH, _LEFT, _RIGHT = 640, 110, 550


def colour(target: str) -> str:
    return _COLOURS.get(target_named(target).family, _COLOURS["numba"])


def _svg(height: int, parts: Iterable[str], label: str) -> str:
    size = f'viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" style="max-width: 100%; display: block"'
    style = 'font-size="14" fill="currentColor"'
    return f'<svg role="img" aria-label="{label}" {size} {style}>{"".join(parts)}</svg>'


def _text(x: float, y: float, words: object, anchor: str = "start", fill: str = "currentColor") -> str:
    place = f'x="{x:.1f}" y="{y + 5:.1f}"'
    return f'<text {place} text-anchor="{anchor}" fill="{fill}">{html.escape(str(words))}</text>'


def bars(speedups: Sequence[tuple[str, float]]) -> str:
    parts, most = [_text(_LEFT, 10, "Speed-up over NumPy")], max(speedup for _, speedup in speedups)
    for number, (target, speedup) in enumerate(speedups):
        y, length = 38 + 26 * number, max((_RIGHT - _LEFT) * speedup / most, 1)
        parts += [
            _text(_LEFT - 8, y, target, "end"),
            _text(_LEFT + length + 6, y, f"{speedup:.3g}\N{MULTIPLICATION SIGN}"),
            f'<rect x="{_LEFT}" y="{y - 10}" width="{length:.1f}" height="20" fill="{colour(target)}"/>',
        ]
    return _svg(34 + 26 * len(speedups), parts, "Speed-up over NumPy")


def lines(variable: str, points: Sequence[tuple[str, Any, float]]) -> str:
    """T_eff of each target over the values of a variable, which are spaced evenly."""
    if not points:
        return ""
    sizes, most = list(dict.fromkeys(str(size) for _, size, _ in points)), max(rate for _, _, rate in points)
    top, bottom, left = 30, 200, 60

    def place(size: Any, rate: float) -> tuple[float, float]:
        x = left + (_RIGHT - left - 30) * (sizes.index(str(size)) + 0.3) / max(len(sizes) - 0.7, 1)
        return x, bottom - (bottom - top) * rate / most

    parts = [_text(left, 10, "T_eff, GB/s"), _text((left + _RIGHT) / 2, bottom + 36, variable, "middle")]
    for rate in (0, most / 2, most):
        _, y = place(sizes[0], rate)
        parts += [
            _text(left - 8, y, f"{rate:.3g}", "end"),
            f'<path d="M{left} {y:.1f}H{_RIGHT - 20}" stroke="#8885"/>',
        ]
    parts += [_text(place(size, 0)[0], bottom + 16, size, "middle") for size in sizes]
    for number, target in enumerate(dict.fromkeys(target for target, _, _ in points)):
        places, ink = [place(size, rate) for name, size, rate in points if name == target], colour(target)
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts += [
            f'<polyline points="{path}" fill="none" stroke="{ink}" stroke-width="2"/>',
            _text(_RIGHT, top + 20 * number, target, fill=ink),
        ]
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{ink}"/>' for x, y in places]
    return _svg(bottom + 50, parts, "Throughput by size")
