"""Has colld-bench check every collective, in each kind of memory."""

import functools
from collections.abc import Iterator, Mapping

from ..process import note
from ..results import format_size
from .cluster import Cluster
from .findings import FAULTS, Check
from .nodes import Node
from .options import Options
from .progress import Progress
from .sweep import MOST_HANGS, Sweep, sweep

# They are not round, so that every path has a remainder.
SIZES, QUICK_SIZES = "12,1028,70004,1300004,17000004", "12,70004,1300004"
TOKENS = ["--tokens", "1,67", "--hidden", "1024"]

NARROW = "--type bfloat16"
# Each column's heading and options. A quick run has only the first.
COLUMNS = {
    "host": {
        "malloc": "--memory malloc",
        "coll_mem_alloc, bfloat16": f"--memory shared {NARROW}",
    },
    "gpu": {
        "GPU": "--memory gpu",
        "GPU, coll_mem_alloc, bfloat16, graph": f"--memory gpu-shared {NARROW} --graph",
    },
}


def bench_arguments(options: Options, check: Check, flags: str) -> list[str]:
    sizes = ["--sizes", QUICK_SIZES if options.quick else SIZES]
    work = TOKENS if check.row == "experts" else sizes
    return [check.row, *flags.split(), *work, "--time", "2", "--json-lines"]


def judge(check: Check, result: Sweep) -> None:
    check.command = result.command
    wrong = [f"{r['wrong']} at {format_size(r['bytes'])}" for r in result.rows if r["wrong"]]
    if wrong:
        check.verdict, check.detail = "wrong", f"wrong values: {', '.join(wrong)}"
    elif result.fault:
        last = f"after {format_size(result.rows[-1]['bytes'])}, " if result.rows else ""
        check.verdict, check.detail = result.fault, last + result.cause
    else:
        check.verdict = "passed"


class Checks:
    """Those of the ranks on the host, or of those on GPUs."""

    def __init__(self, cluster: Cluster, memory: str, ranks: Mapping[Node, int]) -> None:
        self.cluster, self.ranks, self.options = cluster, ranks, cluster.options
        self.columns = dict(list(COLUMNS[memory].items())[: 1 if self.options.quick else None])
        self.checks = list(self.plan())
        self.steps = len(self.checks)

    def plan(self) -> Iterator[Check]:
        for column in self.columns:
            yield from (Check("Collectives", row, column) for row in self.options.collective)

    def run_check(self, check: Check) -> None:
        arguments = bench_arguments(self.options, check, self.columns[check.column])
        command = [self.cluster.program("colld-bench"), *arguments]
        start = functools.partial(self.cluster.start_ranks, self.ranks, command)
        judge(check, sweep(start, self.options.timeout))
        if check.verdict in FAULTS:
            note(f"{check.subject}: {check.verdict}: {check.detail}")
            self.cluster.stop_daemons()

    def run(self, progress: Progress) -> None:
        for check in self.checks:
            progress.show(f"checking {check.subject}", 1)
            if sum(each.verdict == "hung" for each in self.checks) < MOST_HANGS:
                self.run_check(check)
            else:
                check.verdict, check.detail = "skipped", f"{MOST_HANGS} like checks hung"
