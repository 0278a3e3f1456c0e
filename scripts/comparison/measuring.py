"""Runs contenders in interleaved repeats, and keeps the times of those whose results are right."""

import json
import shlex
import tempfile
from dataclasses import dataclass, field
from typing import Any

from .process import CompareError, note, run
from .results import Series, Times, format_size, is_time

# For every contender: keep freed memory, so that temporary buffers do not fault on each call, and
# send on loopback.
COMMON_ENVIRONMENT = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
}
STATISTICS = ("median_us", "p99_us", "mean_us")

# In a command, this stands for a folder that is new for each run.
FOLDER = "FOLDER"


@dataclass
class Contender:
    """A command that prints colld-bench's JSON, and the series that its times go to."""

    series: Series
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    document: dict[str, Any] = field(default_factory=dict)  # the last that it printed


def run_once(contender: Contender, timeout: float) -> list[dict[str, Any]]:
    environment = COMMON_ENVIRONMENT | contender.environment
    settings = [f"{name}={value}" for name, value in environment.items()]
    contender.series.command = shlex.join(settings + contender.command)
    with tempfile.TemporaryDirectory(prefix="colld-compare.") as folder:
        command = [folder if word == FOLDER else word for word in contender.command]
        output = run(command, timeout, environment)
    # UCX and oneCCL write their warnings to the standard output.
    lines = output.splitlines()
    try:
        first = next(i for i, line in enumerate(lines) if line.startswith("{"))
        contender.document, _ = json.JSONDecoder().raw_decode("\n".join(lines[first:]))
        rows = [
            {key: row[key] for key in ("bytes", "wrong", *STATISTICS)}
            for row in contender.document["results"]
        ]
    except (StopIteration, ValueError, LookupError, TypeError):
        rows = []
    if not rows or not all(is_time(row[key]) for row in rows for key in STATISTICS):
        raise CompareError(f"it printed no times\n{output[-2000:]}")
    return rows


def record(series: Series, rows: list[dict[str, Any]], reference: Series) -> None:
    sizes = [row["bytes"] for row in rows]
    if reference.results and sizes != [times.bytes for times in reference.results]:
        raise CompareError("it measured other sizes than colld")
    for row in rows:
        if row["wrong"]:
            raise CompareError(f"{row['wrong']} wrong values at {format_size(row['bytes'])}")
    series.results = series.results or [Times(size) for size in sizes]
    for times, row in zip(series.results, rows, strict=True):
        for key in STATISTICS:
            getattr(times, key).append(row[key])


def measure(ours: list[Contender], peers: list[Contender], repeats: int, timeout: float) -> None:
    """Changes who goes first in each repeat, so that the machine's drift favours nobody."""
    everyone = ours + peers
    for repeat in range(repeats):
        first = repeat * len(everyone) // repeats
        for contender in everyone[first:] + everyone[:first]:
            series = contender.series
            if series.left_out:
                continue
            name = f"colld, {series.name}, {series.lane} lane" if series.lane else series.name
            note(f"repeat {repeat + 1} of {repeats}: {name}")
            try:
                record(series, run_once(contender, timeout), ours[0].series)
            except CompareError as error:
                if contender in ours:
                    raise CompareError(f"{name} failed: {error}") from None
                note(f"leaving out {name}: {error}")
                series.left_out = f"failed: {str(error).splitlines()[0]}"
                series.results = []
