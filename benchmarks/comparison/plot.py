"""Comparisons as SVG, with a panel for each table. The same times give the same bytes."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

from .results import Comparison, Series, Spread, format_size

WIDTH, HEIGHT = 440, 210  # of a panel, without its heading and its legend
LEFT, RIGHT, BELOW, LINE = 62, 14, 24, 15
MOST_COLUMNS, MOST_SIZE_LABELS, MOST_TICKS, HEADING_LETTERS = 2, 9, 7, 62
CAPTION = "Lines are medians, and bands the range of the repeats."

# Colours that colour-blind readers can tell apart, and markers for print.
PLAIN = ("#0072b2", "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0")
SHARED = ("#d55e00", "m-3-3h6v6h-6z")
PEER = ("#555555", "m0-4l4 7h-8z")
LOSS_COLOUR, GRID_COLOUR = "#fbe9e7", "#e4e4e4"

Line = dict[int, Spread]


@dataclass
class Curve:
    label: str
    style: tuple[str, str]
    line: Line


@dataclass
class Panel:
    heading: list[str]
    curves: list[Curve]
    rival: str  # to which the curves are ratios; empty if they are times


def time_line(series: Series) -> Line:
    return {times.bytes: Spread.of_times(times) for times in series.results}


def best_peer_line(comparison: Comparison) -> Line:
    best = {size: comparison.best_peer(size) for size in comparison.sizes}
    return {size: Spread.of_times(entry[1]) for size, entry in best.items() if entry}


def ratio_line(comparison: Comparison, series: Series) -> Line:
    return {
        times.bytes: Spread.of_ratio(best[1], times)
        for times in series.results
        if (best := comparison.best_peer(times.bytes))
    }


def make_panel(comparison: Comparison, title: str, ours: list[Series], times: bool) -> Panel:
    rivals = comparison.rivals
    peer = rivals[0].name if len(rivals) == 1 else "best peer"
    ratios = bool(rivals) and not times
    curves = [
        Curve(
            ", ".join(filter(None, ["colld", series.name])),
            SHARED if series.name == "coll_mem_alloc" else PLAIN,
            ratio_line(comparison, series) if ratios else time_line(series),
        )
        for series in ours
    ]
    if rivals and not ratios:
        curves.append(Curve(peer, PEER, best_peer_line(comparison)))
    texts = (title, comparison.machine)
    heading = [line for text in texts for line in textwrap.wrap(text, HEADING_LETTERS)]
    return Panel(heading, [curve for curve in curves if curve.line], peer if ratios else "")


# --- Drawing ---


def round_numbers(*steps: int) -> list[float]:
    return [step * 10.0**power for power in range(-8, 12) for step in steps]


class Axis:
    """A logarithmic one, from the pixel `start` to `end`, with a margin round the values."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        margin = max(1.1, (max(values) / min(values)) ** 0.05)
        self.low, self.high = min(values) / margin, max(values) * margin
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        if self.high < 5 * self.low:
            even = (n for n in round_numbers(1, 2, 5) if (self.high - self.low) / n < MOST_TICKS)
            step = next(even)
            counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
            return [count * step for count in counts]
        numbers = round_numbers(1, 2, 5) if self.high < 300 * self.low else round_numbers(1)
        return [number for number in numbers if self.low <= number <= self.high]


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def stroke(path: str, colour: str, more: str = "") -> str:
    return f'<path d="{path}" fill="none" stroke="{colour}"{more}/>'


def marker(x: float, y: float, style: tuple[str, str]) -> str:
    return f'<path d="M{x:g} {y:g}{style[1]}" fill="{style[0]}"/>'


def draw_curve(curve: Curve, x: Axis, y: Axis) -> Iterator[str]:
    colour, points = curve.style[0], sorted(curve.line.items())
    edge = [f"{x(size)} {y(each.most)}" for size, each in points]
    edge += [f"{x(size)} {y(each.least)}" for size, each in reversed(points)]
    yield f'<path d="M{"L".join(edge)}z" fill="{colour}" opacity="0.18"/>'
    middle = "L".join(f"{x(size)} {y(each.middle)}" for size, each in points)
    yield stroke(f"M{middle}", colour, ' stroke-width="1.6"')
    yield from (marker(x(size), y(each.middle), curve.style) for size, each in points)


def draw_axes(panel: Panel, sizes: list[int], x: Axis, y: Axis) -> Iterator[str]:
    if panel.rival:
        yield f'<path d="M{x.start} {y(1)}H{x.end}V{y.start}H{x.start}z" fill="{LOSS_COLOUR}"/>'
    for tick in y.ticks():
        yield stroke(f"M{x.start} {y(tick)}H{x.end}", GRID_COLOUR)
        yield text(x.start - 5, y(tick) + 4, f"{tick:,.8g}", "end")
    labelled = -math.inf
    for size in sizes:
        yield stroke(f"M{x(size)} {y.start}v4", PEER[0])
        if x(size) - labelled >= (x.end - x.start) / MOST_SIZE_LABELS:
            labelled = x(size)
            yield text(x(size), y.start + 16, format_size(size), more=' font-size="10"')
    yield stroke(f"M{x.start} {y.end}V{y.start}H{x.end}", PEER[0])
    unit = "peer's time over colld's" if panel.rival else "µs per call"
    yield text(-(y.start + y.end) / 2, 12, unit, more=' transform="rotate(-90)"')
    if panel.rival:
        yield stroke(f"M{x.start} {y(1)}H{x.end}", PEER[0], ' stroke-dasharray="5 3"')


def draw_legend(panel: Panel, top: float) -> Iterator[str]:
    for row, curve in enumerate(panel.curves):
        yield marker(LEFT + 8, top + LINE * row, curve.style)
        yield text(LEFT + 22, top + LINE * row + 4, curve.label, "start")
    if panel.rival:
        level = top + LINE * len(panel.curves)
        yield stroke(f"M{LEFT} {level}h16", PEER[0], ' stroke-dasharray="5 3"')
        yield text(LEFT + 22, level + 4, f"{panel.rival}; below it, colld is slower", "start")


def draw_panel(panel: Panel, top: int) -> Iterator[str]:
    for row, words in enumerate(panel.heading, 1):
        yield text((LEFT + WIDTH - RIGHT) / 2, LINE * row, words, more=' font-weight="bold"')
    if not panel.curves:
        yield text(WIDTH / 2, top + HEIGHT / 2, "no times")
        return
    sizes = sorted({size for curve in panel.curves for size in curve.line})
    spreads = [each for curve in panel.curves for each in curve.line.values()]
    values = [end for each in spreads for end in (each.least, each.most)]
    x = Axis(list(sizes), LEFT, WIDTH - RIGHT)
    y = Axis([*values, 1] if panel.rival else values, top + HEIGHT - BELOW, top)
    yield from draw_axes(panel, sizes, x, y)
    for curve in panel.curves:
        yield from draw_curve(curve, x, y)
    yield from draw_legend(panel, top + HEIGHT + 8)


def figure(panels: list[Panel], caption: str = "") -> str:
    columns = min(len(panels), MOST_COLUMNS)
    top = LINE * max(len(panel.heading) for panel in panels) + 8
    each = top + HEIGHT + LINE * max(len(p.curves) + bool(p.rival) for p in panels) + 10
    width, height = WIDTH * columns, each * math.ceil(len(panels) / columns) + LINE * bool(caption)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="11" fill="#222"><rect width="{width}" height="{height}" fill="white"/>'
    ]
    for index, panel in enumerate(panels):
        place = f"translate({WIDTH * (index % columns)} {each * (index // columns)})"
        parts += [f'<g transform="{place}">', *draw_panel(panel, top), "</g>"]
    parts += [text(width / 2, height - 5, caption)] if caption else []
    return "\n".join([*parts, "</svg>\n"])


def draw(path: Path, comparisons: list[Comparison], times: bool) -> None:
    panels = [make_panel(each, *view, times) for each in comparisons for view in each.views()]
    path.write_text(figure(panels, CAPTION), encoding="utf-8")
