"""All that the report says. Checks and contests are entered before they run, as "not run"."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..gpu.cells import Cell, Outcome
from ..results import Comparison, Series, Times, format_size
from .nodes import Node

FAULTS = ("wrong", "failed", "hung")
NOT_RUN = "not run"


def format_ratio(ratio: float) -> str:
    """Rounding hides neither a loss nor its size."""
    return f"{ratio:.2f}" if ratio >= 1 else f"{min(ratio, 0.99):#.2g}"


@dataclass
class Check:
    table: str
    row: str
    column: str
    verdict: str = NOT_RUN  # passed, skipped, or one of FAULTS
    detail: str = ""
    command: str = ""

    @property
    def subject(self) -> str:
        return f"{self.row}, {self.column}"


@dataclass
class Contest:
    """A race, or colld's times alone. Its cells' outcomes go by the keys of `ours` and `peer`."""

    title: str
    method: str
    ours: dict[str, str]  # the name of each kind of memory, if there are several
    cells: list[Cell]
    peer: str = ""
    peer_name: str = ""
    commands: dict[str, str] = field(default_factory=dict)  # by what they are for

    @property
    def collectives(self) -> list[str]:
        return list(dict.fromkeys(cell.collective for cell in self.cells))

    @property
    def names(self) -> dict[str, str]:
        ours = {key: ", ".join(filter(None, ["colld", name])) for key, name in self.ours.items()}
        return ({self.peer: self.peer_name} if self.peer else {}) | ours

    def of(self, collective: str) -> list[Cell]:
        return [cell for cell in self.cells if cell.collective == collective]

    def series(self, collective: str, key: str, name: str) -> Series:
        outcomes = ((cell.size, cell.outcomes[key]) for cell in self.of(collective))
        return Series(key, name, results=[Times(size, o.times) for size, o in outcomes if o.time])

    def comparison(self, collective: str) -> Comparison:
        ours = [self.series(collective, *each) for each in self.ours.items()]
        peer = self.series(collective, self.peer, self.peer_name) if self.peer else None
        peers = [peer] if peer and peer.results else []
        return Comparison(collective, self.cells[0].ranks, self.title, "", ours, peers)

    def outcomes(self) -> Iterator[tuple[str, Outcome]]:
        for cell in self.cells:
            for key, name in self.names.items():
                where = f"{self.title}: {cell.collective}, {format_size(cell.size)}"
                yield f"{where}, {name}", cell.outcomes[key]


@dataclass
class Findings:
    label: str
    command: str
    date: str
    version: str
    seconds: float = 0
    ending: str = ""  # why the run ended early
    notes: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    setup: dict[str, str] = field(default_factory=dict)  # commands, by what they are for
    checks: list[Check] = field(default_factory=list)
    contests: list[Contest] = field(default_factory=list)

    def faults(self) -> list[tuple[str, str, str]]:
        """The subject, verdict and cause of each."""
        found = [(check.subject, check.verdict, check.detail) for check in self.checks]
        for contest in self.contests:
            found += [(subject, each.fault, each.cause) for subject, each in contest.outcomes()]
        return [each for each in found if each[1] in FAULTS]

    def ratios(self) -> list[tuple[float, Contest, Cell, str]]:
        """The peer's time over colld's, wherever both have one. The worst comes first."""
        found = [
            (theirs / ours, contest, cell, key)
            for contest in self.contests
            for cell in contest.cells
            for key in contest.ours
            if contest.peer
            and (theirs := cell.outcomes[contest.peer].time)
            and (ours := cell.outcomes[key].time)
        ]
        return sorted(found, key=lambda each: each[0])

    def summary(self) -> list[str]:
        faults, ratios = self.faults(), self.ratios()
        counts = {name: sum(fault[1] == name for fault in faults) for name in FAULTS}
        passed = sum(check.verdict == "passed" for check in self.checks)
        skipped = sum(check.verdict == "skipped" for check in self.checks)
        lines = [f"The run ended early: {self.ending}"] if self.ending else []
        if faults:
            lines.append(f"Faults: {', '.join(f'{n} {name}' for name, n in counts.items() if n)}.")
        also = f", and {skipped} skipped" if skipped else ""
        checks = f"Checks: {passed} of {len(self.checks)} passed{also}."
        lines.append(checks if self.checks else "Nothing was checked.")
        if not ratios:
            return [*lines, "No peer was raced."]
        losses = sum(ratio[0] < 1 for ratio in ratios)
        span = f"{format_ratio(ratios[0][0])} to {format_ratio(ratios[-1][0])}"
        races = f"Races: colld is slower in {losses} of {len(ratios)} cells."
        return [*lines, f"{races} The peer's time over colld's is {span}."]
