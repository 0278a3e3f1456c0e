"""Runs contenders in interleaved repeats, and keeps the times of those whose results are right."""

import contextlib
import json
import re
import shlex
import tempfile
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .process import CompareError, OverdueError, assignments, note, run
from .results import Series, Times, format_size, is_time

# For every contender: keep freed memory, so that temporary buffers do not fault on each call, and
# send on loopback.
KEEP_MEMORY = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000"}
COMMON_ENVIRONMENT = KEEP_MEMORY | {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
STATISTICS = ("median_us", "p99_us", "mean_us")

# In a command, this stands for a folder that is new for each run.
FOLDER = "FOLDER"

Anyone = TypeVar("Anyone")


@dataclass(eq=False)
class Contender:
    """A command that prints colld-bench's JSON, and the series that its times go to."""

    series: Series
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)  # a peer's last arguments


def parse_rows(output: str) -> list[dict[str, Any]]:
    """Skips what is not JSON, since UCX and oneCCL write their warnings to the standard output."""
    rows = []
    for start in re.finditer(r"^\{", output, re.MULTILINE):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            document, _ = json.JSONDecoder().raw_decode(output, start.start())
            keys = ("bytes", "wrong", *STATISTICS)
            rows += [{key: row[key] for key in keys} for row in document["results"]]
    return rows


def run_once(contender: Contender, timeout: float) -> list[dict[str, Any]]:
    """A peer that runs out of time keeps the sizes that it finished, and tries no others again."""
    environment = COMMON_ENVIRONMENT | contender.environment
    command = contender.command + [str(size) for size in contender.sizes]
    contender.series.command = shlex.join(assignments(environment) + command)
    with tempfile.TemporaryDirectory(prefix="colld-compare.") as folder:
        try:
            output = run([folder if w == FOLDER else w for w in command], timeout, environment)
        except OverdueError as error:
            output = error.output
            finished = len(parse_rows(output))
            if not 0 < finished < len(contender.sizes):
                raise
            size = format_size(contender.sizes[finished])
            contender.series.remark = f"has no times from {size} up, where its {timeout} s ran out"
            del contender.sizes[finished:], contender.series.results[finished:]
    rows = parse_rows(output)
    if not rows or not all(is_time(row[key]) for row in rows for key in STATISTICS):
        raise CompareError(f"it printed no times\n{output[-2000:]}")
    return rows


def record(contender: Contender, rows: list[dict[str, Any]]) -> None:
    series, sizes = contender.series, [row["bytes"] for row in rows]
    if sizes != (contender.sizes or [times.bytes for times in series.results] or sizes):
        raise CompareError("it measured other sizes than colld")
    for row in rows:
        if row["wrong"]:
            raise CompareError(f"{row['wrong']} wrong values at {format_size(row['bytes'])}")
    series.results = series.results or [Times(size) for size in sizes]
    for times, row in zip(series.results, rows, strict=True):
        for key in STATISTICS:
            getattr(times, key).append(row[key])


def in_turn(everyone: list[Anyone], repeat: int, repeats: int) -> list[Anyone]:
    """Changes who goes first in each repeat, so that the machine's drift favours nobody."""
    first = repeat * len(everyone) // repeats
    return everyone[first:] + everyone[:first]


def measure(ours: list[Contender], peers: list[Contender], repeats: int, timeout: float) -> None:
    for repeat in range(repeats):
        for contender in in_turn(ours + peers, repeat, repeats):
            series = contender.series
            if series.left_out:
                continue
            name = f"colld, {series.name}, {series.lane} lane" if series.lane else series.name
            note(f"repeat {repeat + 1} of {repeats}: {name}")
            if contender in peers and not contender.sizes:
                # colld ran first, and rounded them to whole blocks.
                contender.sizes = [times.bytes for times in ours[0].series.results]
            try:
                record(contender, run_once(contender, timeout))
            except CompareError as error:
                if contender in ours:
                    raise CompareError(f"{name} failed: {error}") from None
                note(f"leaving out {name}: {error}")
                series.left_out = f"failed: {str(error).splitlines()[0]}"
                series.results = []
