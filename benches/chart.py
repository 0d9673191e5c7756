"""Draws each speed-up that has a target as a bar, with the target as a tick across it."""

import math
from html import escape

from measure import Figure
from report import Results, number

WIDTH, LEFT, RIGHT, TOP = 820, 280, 115, 64
BAR, GAP, GROUP_GAP = 14, 3, 14
# Mid-tones on no background, which read on a light page and a dark one whatever the system's theme.
COLOURS = ["#2f81f7", "#d9822b", "#3f9f6b"]
STYLE = """<style>
text { font: 13px system-ui, sans-serif; fill: #768390; dominant-baseline: central }
.title { font-size: 15px; font-weight: 600 }
.grid { stroke: #768390; stroke-opacity: .25 }
.halo { stroke: #fff; stroke-width: 4.5 }
.target { stroke: #1f2328; stroke-width: 2 }
</style>"""


def _text(x: float, y: float, content: str, anchor: str = "start", style: str = "label") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{style}">{escape(content)}</text>'


def _upright(x: float, top: float, bottom: float, style: str) -> str:
    return f'<path d="M{x:.1f} {top:.1f}V{bottom:.1f}" class="{style}"/>'


def _target(x: float, y: float) -> str:
    """A dark tick in a light halo, one of which shows on any background."""
    return "".join(_upright(x, y - GAP / 2, y + BAR + GAP / 2, style) for style in ("halo", "target"))


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{max(width, 1):.1f}" height="{BAR}" rx="2" fill="{colour}"/>'


def draw(results: Results) -> str:
    groups: dict[str, list[tuple[Figure, float, str]]] = {}
    legend = []
    for index, (engine, figures) in enumerate(results.items()):
        colour, left = COLOURS[index], 16 + 210 * index
        legend += [_bar(left, 35, BAR, colour), _text(left + 20, 42, engine)]
        for figure in figures:
            if figure.kind == "speed-up" and figure.target:
                groups.setdefault(figure.measure, []).append((figure, figure.target, colour))
    left = 22 + 210 * len(results)
    legend += [_target(left, 35), _text(left + 10, 42, "Target")]
    largest = max((max(it.score, target) for group in groups.values() for it, target, _ in group), default=2)

    def x(ratio: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * math.log(max(ratio, 1), largest)

    bars, y = [], TOP + GAP
    for measure, group in groups.items():
        bars.append(_text(LEFT - 12, y + (len(group) * (BAR + GAP) - GAP) / 2, measure, "end"))
        for figure, target, colour in group:
            label = f"{number(figure.score)}×{'' if figure.met else ', missed'}"
            bars += [
                _bar(LEFT, y, x(figure.score) - LEFT, colour),
                _target(x(target), y),
                _text(x(max(figure.score, target)) + 8, y + BAR / 2, label),
            ]
            y += BAR + GAP
        y += GROUP_GAP

    grid = []
    for ratio in (step * 10**power for power in range(4) for step in (1, 2, 5)):
        if ratio <= largest:
            grid += [_upright(x(ratio), TOP, y - 8, "grid"), _text(x(ratio), y + 4, f"{ratio}×", "middle")]
    title = _text(16, 16, "Times as fast as the baseline (medians, logarithmic scale)", style="title")
    root = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 20}">'
    return "\n".join([root, STYLE, title, *legend, *grid, *bars, "</svg>\n"])
