"""What was measured, and the file that keeps it. Within a "version", fields are only added."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from .process import CompareError

VERSION = 1
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def format_size(size: int) -> str:
    unit = max((unit for unit in UNITS if (size or 1) % UNITS[unit] == 0), key=UNITS.__getitem__)
    return f"{size // UNITS[unit]} {unit}{'iB' if unit else 'B'}"


@dataclass
class Times:
    """One size's statistics, from each repeat."""

    bytes: int
    median_us: list[float] = field(default_factory=list)
    p99_us: list[float] = field(default_factory=list)
    mean_us: list[float] = field(default_factory=list)

    @property
    def typical(self) -> float:
        return statistics.median(self.median_us)


@dataclass
class Series:
    """A library in one configuration. Of colld's, the name is that of the memory."""

    library: str
    name: str
    lane: str = ""
    command: str = ""
    left_out: str = ""  # why, as the rest of a sentence that starts with the name
    remark: str = ""  # in the same form, about times that still count
    results: list[Times] = field(default_factory=list)

    def at(self, size: int) -> Times | None:
        return next((times for times in self.results if times.bytes == size), None)


@dataclass
class Comparison:
    """All contenders' interleaved repeats of one piece of work."""

    collective: str
    ranks: int
    setting: str
    machine: str
    ours: list[Series]
    peers: list[Series]
    command: str = ""
    date: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.collective}, {self.ranks} rank{'s' * (self.ranks > 1)}, {self.setting}"

    @property
    def sizes(self) -> list[int]:
        return sorted({times.bytes for series in self.ours for times in series.results})

    @property
    def rivals(self) -> list[Series]:
        return [peer for peer in self.peers if not peer.left_out]

    def best_peer(self, size: int) -> tuple[Series, Times] | None:
        entries = [(peer, times) for peer in self.rivals if (times := peer.at(size))]
        return min(entries, key=lambda entry: entry[1].typical, default=None)

    def views(self) -> list[tuple[str, list[Series]]]:
        """The title and colld's series of each table, and so of each panel: one for a lane."""
        return [
            (
                self.title + ("" if lane == "default" else f", {lane} lane"),
                [series for series in self.ours if series.lane == lane],
            )
            for lane in dict.fromkeys(series.lane for series in self.ours)
        ]


@dataclass
class Spread:
    middle: float
    least: float
    most: float

    @staticmethod
    def of_times(times: Times) -> "Spread":
        return Spread(times.typical, min(times.median_us), max(times.median_us))

    @staticmethod
    def of_ratio(peer: Times, ours: Times) -> "Spread":
        """The range is over the repeats, each of which compares two runs close in time."""
        middle = peer.typical / ours.typical
        # A slow library may have had fewer turns.
        ratios = [middle, *(a / b for a, b in zip(peer.median_us, ours.median_us, strict=False))]
        return Spread(middle, min(ratios), max(ratios))


def is_time(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


# --- Files ---


def save(path: Path, comparisons: list[Comparison]) -> None:
    document = {"version": VERSION, "comparisons": [asdict(each) for each in comparisons]}
    path.write_text(json.dumps(document, indent=1) + "\n")


def known(kind: type, saved: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the fields that a later script added."""
    return {each.name: saved[each.name] for each in fields(kind) if each.name in saved}


def parse_series(saved: dict[str, Any]) -> Series:
    results = [Times(**known(Times, times)) for times in saved["results"]]
    for times in results:
        if not times.median_us or not all(
            map(is_time, [times.bytes, *times.median_us, *times.p99_us])
        ):
            raise ValueError("a size or a time is missing, or is not a positive number")
    return Series(**known(Series, saved | {"results": results}))


def parse_comparison(saved: dict[str, Any]) -> Comparison:
    sides = {side: [parse_series(series) for series in saved[side]] for side in ("ours", "peers")}
    comparison = Comparison(**known(Comparison, saved | sides))
    if not comparison.sizes or any(
        [times.bytes for times in series.results] != comparison.sizes for series in comparison.ours
    ):
        raise ValueError("colld's sizes are missing, or differ")
    return comparison


def load(path: Path) -> list[Comparison]:
    try:
        document = json.loads(path.read_text())
        if document["version"] != VERSION:
            raise ValueError(f"its version is {document['version']}, not {VERSION}")
        return [parse_comparison(saved) for saved in document["comparisons"]]
    except (ValueError, LookupError, TypeError) as error:
        raise CompareError(f"{path} is not a file that --json wrote: {error!r}") from None
