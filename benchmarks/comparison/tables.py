"""Comparisons as Markdown."""

import statistics
from collections.abc import Iterable

from .results import Comparison, Series, Spread, Times, format_size

LEGEND = (
    "Times are µs: the median of the interleaved repeats' medians, and their range. "
    "A ratio is the best peer's time over colld's. Elements are float32, and reductions are sums."
)


def format_time(time: float) -> str:
    return f"{time:,.{2 if time < 10 else 1 if time < 100 else 0}f}"


def format_spread(times: Times | None) -> str:
    if not times:
        return ""
    spread = Spread.of_times(times)
    if len(times.median_us) == 1:
        return format_time(spread.middle)
    return f"{format_time(spread.middle)} ({format_time(spread.least)}-{format_time(spread.most)})"


def format_p99(times: Times | None) -> str:
    return format_time(statistics.median(times.p99_us)) if times and times.p99_us else ""


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


def ratio_row(comparison: Comparison, ours: list[Series], size: int) -> list[str]:
    peer, theirs = comparison.best_peer(size) or (None, None)
    row = [format_size(size)]
    if comparison.rivals:
        row += [peer.name if peer else "", format_spread(theirs), format_p99(theirs)]
    for times in (series.at(size) for series in ours):
        row += [format_spread(times), format_p99(times)]
        if comparison.rivals:
            row.append(f"{theirs.typical / times.typical:.2f}" if theirs and times else "")
    return row


def ratio_table(comparison: Comparison, ours: list[Series]) -> str:
    header = ["Size", *(["Best peer", "Its time", "p99"] if comparison.rivals else [])]
    for series in ours:
        header += [f"colld, {series.name}", "p99", *(["Ratio"] if comparison.rivals else [])]
    return format_table(header, (ratio_row(comparison, ours, size) for size in comparison.sizes))


def peer_table(comparison: Comparison) -> str:
    sizes = comparison.sizes
    return format_table(
        ["Peer", *map(format_size, sizes)],
        ([peer.name, *(format_spread(peer.at(s)) for s in sizes)] for peer in comparison.rivals),
    )


def format_comparison(comparison: Comparison) -> str:
    repeats = len(comparison.ours[0].results[0].median_us)
    parts = [
        f"## {comparison.title}",
        f"{comparison.machine}; {repeats} repeat{'s' * (repeats > 1)}, on {comparison.date}.",
        f"    {comparison.command}",
        *comparison.notes,
        *(f"{peer.name} {peer.remark}." for peer in comparison.rivals if peer.remark),
        *(f"**Left out:** {p.name} {p.left_out}." for p in comparison.peers if p.left_out),
    ]
    for title, ours in comparison.views():
        parts += [f"### {title}"] if title != comparison.title else []
        parts.append(ratio_table(comparison, ours))
    if len(comparison.rivals) > 1:
        parts += ["### All peers", peer_table(comparison)]
    return "\n\n".join(parts)
