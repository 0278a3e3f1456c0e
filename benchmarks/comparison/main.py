"""Prepares the contenders, measures each collective or loads it, and reports."""

import datetime
import os
import shlex
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import colld, machine, peers, plot, results, tables
from .gpu import race
from .measuring import measure
from .options import PEERS, Options, parse
from .process import CompareError, note
from .results import Comparison


def describe_setting(options: Options, collective: str) -> str:
    words = ["TCP on loopback" if options.tcp else "shared memory"]
    words += ["in place"] if collective == "broadcast" else []
    words += ["fresh inputs"] if options.fresh else []
    words += ["beside a busy process"] if options.busy else []
    return ", ".join(words)


def measure_all(options: Options, command: str) -> Iterator[Comparison]:
    os.environ.pop("COLL_LANE", None)
    programs = colld.find_programs(options.bin, "colld-bench")
    with tempfile.TemporaryDirectory(prefix="colld-compare.") as work:
        prepared = peers.prepare(options, programs, Path(work))
        # Only now, since installing needs the network.
        if prepared and not options.host_network:
            machine.keep_to_loopback()
        for collective in options.collective:
            note(f"measuring {collective}")
            ours = colld.contenders(options, programs, collective)
            theirs = [each for peer in prepared for each in peer.contenders(options, collective)]
            with machine.busy_process(options.busy):
                measure(ours, theirs, options.repeats, options.timeout)
            yield Comparison(
                collective,
                options.ranks,
                describe_setting(options, collective),
                machine.describe(),
                [contender.series for contender in ours],
                [contender.series for contender in theirs],
                command,
                datetime.date.today().isoformat(),
            )


def load_all(options: Options) -> list[Comparison]:
    memories = {colld.MEMORY_NAMES[memory] for memory in options.memory}
    unwanted = set(PEERS) - set(options.peers)
    saved = [comparison for path in options.load for comparison in results.load(path)]
    for each in saved:
        each.ours = [s for s in each.ours if s.name in memories and s.lane in options.lane]
        if dropped := sorted({series.library for series in each.peers} & unwanted):
            each.peers = [series for series in each.peers if series.library not in dropped]
            each.notes.append(f"Measured, but not shown: {', '.join(dropped)}.")
    if picked := [each for each in saved if each.ours and each.collective in options.collective]:
        return picked
    raise CompareError("the files have no times for this --collective, --memory and --lane")


def compare(options: Options, command: str) -> None:
    comparisons: list[Comparison] = []
    # Each is printed and saved as it ends, so that a later failure loses nothing.
    for comparison in load_all(options) if options.load else measure_all(options, command):
        if not comparisons:
            print(tables.LEGEND)
        print(f"\n{tables.format_comparison(comparison)}", flush=True)
        comparisons.append(comparison)
        if options.json:
            results.save(options.json, comparisons)
    if options.plot:
        plot.draw(options.plot, comparisons, options.plot_times)
    for each in comparisons:
        if not each.rivals and any(peer.left_out.startswith("failed") for peer in each.peers):
            raise CompareError(f"no peer gave times for {each.title}")


def main(arguments: list[str]) -> int:
    command = shlex.join(["benchmarks/compare", *arguments])
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        if "--gpu" in arguments:
            race.run(arguments, command)
        else:
            compare(parse(arguments), command)
    except (CompareError, OSError) as error:
        note(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
