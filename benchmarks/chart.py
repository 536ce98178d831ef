"""The benchmark's ratios as an SVG bar chart, on a logarithmic scale."""

import math
from collections.abc import Sequence
from html import escape

LEFT, PER_DOUBLING, ROW, TOP, WIDTH = 170, 60, 24, 52, 860
TICKS = 0.5, 1, 2, 5, 10, 25, 50
#: Where a bar stops. A greater ratio comes from a figure that is too small to measure.
LONGEST = 100
AHEAD, BEHIND, INK, GRID = "#2a6fb0", "#c2561a", "#1f2328", "#d0d7de"


def _x(ratio: float) -> int:
    return round(LEFT + PER_DOUBLING * math.log2(min(max(ratio, TICKS[0]), LONGEST) / TICKS[0]))


def _text(x: int, y: int, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(bars: Sequence[tuple[str, float, str]]) -> str:
    """Each bar is a workload, how many times better we do, and the rival."""
    bottom = TOP + ROW * len(bars)
    parts = [_text(12, 22, "Times faster than the best peer, or for memory times smaller, measured side by side")]
    for tick in TICKS:
        parts.append(f'<path d="M{_x(tick)} {TOP - 6}V{bottom}" stroke="{INK if tick == 1 else GRID}"/>')
        parts.append(_text(_x(tick), bottom + 16, f"{tick:g}x", "middle"))
    for index, (name, ratio, rival) in enumerate(sorted(bars, key=lambda bar: -bar[1])):
        y, (start, end) = TOP + ROW * index, sorted((_x(1), _x(ratio)))
        figure = f"over {LONGEST}" if ratio > LONGEST else f"{ratio:.1f}"
        colour, label = AHEAD if ratio >= 1 else BEHIND, f"{figure}x {rival}"
        parts.append(f'<rect x="{start}" y="{y}" width="{end - start}" height="16" fill="{colour}"/>')
        parts.append(f'<rect x="{end + 3}" y="{y}" width="{7 * len(label)}" height="16" fill="white"/>')
        parts += _text(LEFT - 10, y + 13, name, "end"), _text(end + 6, y + 13, label)
    size = f'viewBox="0 0 {WIDTH} {bottom + 28}" width="{WIDTH}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
