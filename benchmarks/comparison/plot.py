"""Comparisons as one figure, with a panel for each table. The same times give the same bytes."""

import importlib
import math
import sys
import sysconfig
import textwrap
from pathlib import Path
from typing import Any

from . import packages
from .results import Comparison, Series, Spread, format_size

MATPLOTLIB = "3.11.2"
PANEL_INCHES = (4.6, 3.1)
MOST_COLUMNS, MOST_SIZE_LABELS = 2, 7

# Colours that colour-blind readers can tell apart, and markers for print.
PLAIN, SHARED, PEER = ("#0072b2", "o"), ("#d55e00", "s"), ("#555555", "^")
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "colld",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

Line = dict[int, Spread]
Axes = Any  # matplotlib's


def install(cache: Path) -> None:
    prefix = cache / f"matplotlib-{MATPLOTLIB}-{sys.implementation.cache_tag}"
    packages.from_pypi(prefix, [f"matplotlib=={MATPLOTLIB}"], dependencies=True)
    sys.path.insert(0, sysconfig.get_path("platlib", "venv", {"platbase": str(prefix)}))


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


def draw_line(axes: Axes, line: Line, label: str, style: tuple[str, str]) -> None:
    sizes, spreads, (colour, marker) = list(line), line.values(), style
    least, most = [each.least for each in spreads], [each.most for each in spreads]
    axes.fill_between(sizes, least, most, color=colour, alpha=0.18, linewidth=0)
    middles = [each.middle for each in spreads]
    axes.plot(sizes, middles, color=colour, marker=marker, markersize=3.5, label=label)


def mark_axes(axes: Axes, sizes: list[int]) -> None:
    axes.set_xscale("log", base=2)
    labelled = sizes[:: math.ceil(len(sizes) / MOST_SIZE_LABELS)]
    labels = [format_size(size).replace(" ", "\n") for size in labelled]
    axes.set_xticks(labelled, labels, fontsize=8)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 12 else (1, 2, 5) if high / low < 500 else (1,)
    ticks = [step * 10.0**power for power in range(-4, 9) for step in steps]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:,.8g}" for tick in ticks], fontsize=8)
    axes.minorticks_off()
    axes.grid(axis="y", color="#e4e4e4", linewidth=0.6)
    axes.set_axisbelow(True)


def draw_panel(axes: Axes, comparison: Comparison, ours: list[Series], times: bool) -> None:
    rivals = comparison.rivals
    peer = rivals[0].name if len(rivals) == 1 else "best peer"
    ratios = bool(rivals) and not times
    for series in ours:
        line = ratio_line(comparison, series) if ratios else time_line(series)
        style = SHARED if series.name == "coll_mem_alloc" else PLAIN
        draw_line(axes, line, f"colld, {series.name}", style)
    if ratios:
        axes.axhline(1, color=PEER[0], linestyle="--", linewidth=1, label=peer)
    elif rivals:
        draw_line(axes, best_peer_line(comparison), peer, PEER)
    axes.set_ylabel("peer's time over colld's" if ratios else "µs per call")
    mark_axes(axes, comparison.sizes)
    axes.legend(fontsize=8)


def draw(path: Path, comparisons: list[Comparison], times: bool) -> None:
    # Imported by name, since it is in the cache, where type checkers do not look.
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcdefaults()
    matplotlib.rcParams.update(STYLE)
    panels = [(each, title, ours) for each in comparisons for title, ours in each.views()]
    columns = min(len(panels), MOST_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows + 0.2), layout="constrained"
    )
    for index, (comparison, title, ours) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        heading = textwrap.fill(title, 56) + "\n" + textwrap.fill(comparison.machine, 56)
        axes.set_title(heading, parse_math=False)
        draw_panel(axes, comparison, ours, times)
    figure.supxlabel("Lines are medians, and bands the range of the repeats.", fontsize=8)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
