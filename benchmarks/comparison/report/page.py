"""The findings as one HTML file, which has no scripts and refers to no other file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape

from .. import plot
from ..gpu.cells import Cell, Outcome
from ..results import Spread, Times, format_size
from ..tables import format_spread, format_time
from .findings import FAULTS, NOT_RUN, Check, Contest, Findings, format_ratio

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: white;
       max-width: 920px; margin: 2em auto; padding: 0 1em }
h2 { border-bottom: 1px solid #ccc; margin-top: 1.8em }
table { border-collapse: collapse; margin: .8em 0; font-size: 13px;
        display: block; overflow-x: auto }
th, td { border: 1px solid #ddd; padding: 3px 9px; text-align: left; vertical-align: top }
td { white-space: pre-wrap; font-variant-numeric: tabular-nums }
th { background: #f4f4f4 }
pre { background: #f6f6f6; padding: .6em; font-size: 12px; white-space: pre-wrap;
      overflow-wrap: anywhere; margin: .2em 0 .8em }
li, p { white-space: pre-line }
svg { max-width: 100%; height: auto }
summary { cursor: pointer; margin: .4em 0 }
.verdict { padding: .6em 1em; margin: .4em 0; font-size: 16px }
.passed { background: #e6f4ea }
.loss { background: #fbe9e7; color: #a52714; font-weight: bold }
.fault { background: #b3261e; color: white; font-weight: bold }
.absent { background: #f4f4f4; color: #666 }
"""
LEGEND = (
    "A ratio is the peer's time over colld's: above 1, colld is faster. Times are µs a call on the "
    "slowest rank: the median of the turns, and their range. A size is a rank's larger buffer, "
    f"rounded to whole blocks. {plot.CAPTION}"
)


class Markup(str):
    """Is HTML already. Every other string is text, and tag() escapes it."""

    __slots__ = ()


def tag(name: str, *content: str, kind: str = "") -> Markup:
    inner = "".join(each if isinstance(each, Markup) else escape(each) for each in content)
    attributes = f' class="{kind}"' if kind else ""
    return Markup(f"<{name}{attributes}>{inner}</{name}>" + "\n" * (name not in ("td", "th")))


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> Markup:
    """A cell is text, or a whole td."""
    lines = [tag("tr", *(tag("th", each) for each in header))]
    lines += [tag("tr", *(c if isinstance(c, Markup) else tag("td", c) for c in r)) for r in rows]
    return tag("table", *lines)


def folded(title: str, *content: str) -> Markup:
    return tag("details", tag("summary", title), *content)


def listing(commands: Iterable[tuple[str, str]]) -> Iterator[Markup]:
    for purpose, command in commands:
        if command:
            yield from (tag("div", purpose), tag("pre", command))


def verdict_cell(verdict: str, more: str = "") -> Markup:
    kind = "fault" if verdict in FAULTS else "passed" if verdict == "passed" else "absent"
    return tag("td", verdict, more, kind=kind)


# --- Races ---


def time_cell(cell: Cell, outcome: Outcome) -> str:
    if not outcome.time:
        return verdict_cell(outcome.fault or NOT_RUN)
    return format_spread(Times(cell.size, outcome.times))


def ratio_cell(contest: Contest, cell: Cell, key: str) -> Markup:
    ours, theirs = cell.outcomes[key], cell.outcomes[contest.peer]
    if not ours.time:
        return verdict_cell(ours.fault or NOT_RUN)
    if not theirs.time:
        return verdict_cell(theirs.fault or NOT_RUN, " (peer)")
    ratio = theirs.time / ours.time
    return tag("td", format_ratio(ratio), kind="loss" if ratio < 1 else "")


def overview(contest: Contest, key: str) -> Markup:
    sizes = sorted({cell.size for cell in contest.cells})

    def row(collective: str) -> Iterator[str]:
        yield collective
        cells = {cell.size: cell for cell in contest.of(collective)}
        for cell in map(cells.get, sizes):
            if cell and contest.peer:
                yield ratio_cell(contest, cell, key)
            else:
                yield time_cell(cell, cell.outcomes[key]) if cell else ""

    title = f"{contest.names[key]}: {'ratio' if contest.peer else 'µs'}"
    return table([title, *map(format_size, sizes)], map(row, contest.collectives))


def times_table(contest: Contest, collective: str) -> Markup:
    def row(cell: Cell) -> Iterator[str]:
        yield format_size(cell.size)
        for key in contest.names:
            outcome = cell.outcomes[key]
            yield time_cell(cell, outcome)
            yield f"{cell.size / outcome.time / 1000:.3g}" if outcome.time else ""

    header = [each for name in contest.names.values() for each in (f"{name}, µs", "GB/s")]
    return table([collective, *header], map(row, contest.of(collective)))


def plots(contest: Contest) -> Iterator[Markup]:
    for comparison in map(contest.comparison, contest.collectives):
        title = f"{comparison.collective}, {comparison.ranks} ranks"
        views = (True, False) if comparison.rivals else (True,)
        panels = [plot.make_panel(comparison, title, comparison.ours, times) for times in views]
        if any(panel.curves for panel in panels):
            yield Markup(plot.figure(panels))


def contest_title(contest: Contest) -> str:
    against = f"against {contest.peer_name}" if contest.peer else "colld alone"
    return f"{contest.title}, {contest.cells[0].ranks} ranks, {against}"


def contest_section(contest: Contest) -> Iterator[Markup]:
    yield tag("h2", contest_title(contest))
    yield tag("p", contest.method)
    skipped = Counter(each.cause for _, each in contest.outcomes() if each.fault == "skipped")
    yield from (tag("p", f"{count} skipped: {cause}") for cause, count in skipped.items())
    yield from plots(contest)
    tables = (times_table(contest, each) for each in contest.collectives)
    yield folded("All times, and each size over its time", *tables)
    yield folded("Commands", *listing(contest.commands.items()))


def losses_section(findings: Findings) -> Iterator[Markup]:
    def row(contest: Contest, cell: Cell, key: str) -> list[str]:
        theirs, ours = (Times(cell.size, cell.outcomes[k].times) for k in (contest.peer, key))
        spread = Spread.of_ratio(theirs, ours)
        return [
            ", ".join(filter(None, [contest.title, contest.ours[key]])),
            *(cell.collective, format_size(cell.size), contest.peer_name),
            *(format_time(theirs.typical), format_time(ours.typical)),
            ratio_cell(contest, cell, key),
            f"{spread.least:.2f}-{spread.most:.2f}" if spread.least < spread.most else "",
        ]

    if losses := [row(*each[1:]) for each in findings.ratios() if each[0] < 1]:
        yield tag("h2", "Where colld is slower")
        header = ["Race", "Collective", "Size", "Peer", "Its µs", "colld's µs", "Ratio", "In turns"]
        yield table(header, losses)


# --- Checks and machines ---


def checks_table(title: str, checks: list[Check]) -> Markup:
    if title == "Links":
        rows = ([each.row, verdict_cell(each.verdict), each.detail] for each in checks)
        return table([title, "Verdict", "colld-ctl ping"], rows)
    cells = {(each.row, each.column): verdict_cell(each.verdict) for each in checks}
    names, columns = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    rows = ([name, *(cells.get((name, column), "") for column in columns)] for name in names)
    return table([title, *columns], rows)


def checks_section(findings: Findings) -> Iterator[Markup]:
    yield tag("h2", "Checks")
    for title in dict.fromkeys(check.table for check in findings.checks):
        yield checks_table(title, [check for check in findings.checks if check.table == title])
    skipped = Counter(check.detail for check in findings.checks if check.verdict == "skipped")
    yield from (tag("p", f"{count} skipped: {cause}") for cause, count in skipped.items())
    commands = {
        check.command: check.table if check.table.startswith("Selftest") else check.subject
        for check in findings.checks
    }
    yield folded("Commands", *listing((name, command) for command, name in commands.items()))


def machines_section(findings: Findings) -> Iterator[Markup]:
    rows = []
    for node in findings.nodes:
        facts, gpus = node.facts, Counter(gpu["name"] for gpu in node.gpus)
        name = node.name + (f" ({facts['hostname']})" if facts["hostname"] != node.name else "")
        shown = ", ".join(f"{count} x {model}" for model, count in gpus.items()) or "none"
        rows.append([name, facts["cpu"], shown, facts["system"], f"{facts['load']:.1f}"])
    yield table(["Node", "Processors", "GPUs", "System", "Load before"], rows)


def setup_section(findings: Findings) -> Iterator[Markup]:
    yield tag("h2", "Machines and setup")
    yield from (folded(node.name, tag("pre", node.topology)) for node in findings.nodes)
    yield from listing(findings.setup.items())


def body(findings: Findings, title: str) -> Iterator[Markup]:
    faults = findings.faults()
    kind = "fault" if faults else "absent" if findings.ending else "passed"
    yield tag("h1", title)
    yield tag("p", f"colld {findings.version}, on {findings.date}, in {findings.seconds:.0f} s.")
    yield tag("pre", findings.command)
    *checks, races = findings.summary()
    yield tag("p", "\n".join(checks), kind=f"verdict {kind}")
    ratios = findings.ratios()
    kind = "absent" if not ratios else "loss" if ratios[0][0] < 1 else "passed"
    yield tag("p", races, kind=f"verdict {kind}")
    yield tag("ul", *(tag("li", each) for each in findings.notes))
    yield from machines_section(findings)
    if faults:
        yield tag("h2", "Faults")
        yield table(["What", "Verdict", "Cause"], ([s, verdict_cell(v), c] for s, v, c in faults))
    if findings.contests:
        yield from (tag("h2", "Races at a glance"), tag("p", LEGEND))
    for contest in findings.contests:
        yield tag("h3", contest_title(contest))
        yield from (overview(contest, key) for key in contest.ours)
    yield from losses_section(findings)
    yield from checks_section(findings)
    for contest in findings.contests:
        yield from contest_section(contest)
    yield from setup_section(findings)


def render(findings: Findings) -> str:
    title = ": ".join(filter(None, ["colld report", findings.label]))
    meta = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head = tag("head", Markup(meta), tag("title", title), tag("style", Markup(STYLE)))
    return f'<!DOCTYPE html>\n<html lang="en">{head}{tag("body", *body(findings, title))}</html>\n'
