"""colld-bench in turns with MPI, whose driver checks and times with the same code; or alone."""

from collections import Counter
from collections.abc import Iterator, Mapping

from ..colld import MEMORY_NAMES
from ..gpu.cells import Cell
from ..gpu.measuring import skip
from ..measuring import KEEP_MEMORY, in_turn
from ..options import COLLECTIVES
from ..process import Talk, assignments, note
from .cluster import Cluster
from .findings import Contest
from .mpi import Mpi
from .nodes import Node
from .progress import Progress
from .sweep import MOST_HANGS, Sweep, sweep

MPI = "mpi"
MILLISECONDS, QUICK_MILLISECONDS = 100, 20  # of timed calls for each size
IN_BLOCKS = ("allgather", "reduce-scatter", "alltoall")
METHOD = (
    "colld-bench's code makes the float32 data, checks it and times the calls, for every library. "
    "Inputs are reused, and a broadcast is in place."
)


def plan_cells(cluster: Cluster, case: str, ranks: int) -> Iterator[Cell]:
    """Leaves out a size that rounds to the same whole blocks as a larger one."""
    for collective in filter(COLLECTIVES.__contains__, cluster.options.collective):
        unit = 4 * (ranks if collective in IN_BLOCKS else 1)
        sizes = {max(1, size // unit): size for size in cluster.options.sizes}
        yield from (Cell(case, ranks, case, collective, size) for size in sizes.values())


def record(cells: list[Cell], key: str, result: Sweep) -> None:
    for cell, row in zip(cells, result.rows, strict=False):
        outcome = cell.outcomes[key]
        outcome.times.append(row["median_us"])
        if row["wrong"]:
            outcome.fault, outcome.cause = "wrong", f"{row['wrong']} wrong values"
    if result.fault or len(result.rows) < len(cells):
        index = min(len(result.rows), len(cells) - 1)
        outcome = cells[index].outcomes[key]
        outcome.fault, outcome.cause = outcome.fault or result.fault or "failed", result.cause
        skip(cells[index:], key, "it hung or failed at a smaller size")


class BenchRace:
    def __init__(
        self, cluster: Cluster, memory: str, ranks: Mapping[Node, int], mpi: Mpi | None = None
    ) -> None:
        self.cluster, self.options, self.ranks, self.mpi = cluster, cluster.options, ranks, mpi
        kinds = {"gpu": ""} if memory == "gpu" else MEMORY_NAMES
        ours = dict(list(kinds.items())[: 1 if self.options.quick else None])
        cells = list(plan_cells(cluster, memory, sum(ranks.values())))
        title = "GPU memory" if memory == "gpu" else "Host memory"
        self.contest = Contest(title, METHOD, ours, cells, *((MPI, mpi.name) if mpi else ("", "")))
        self.steps = len(self.contest.collectives) * len(self.contest.names) * self.options.repeats
        self.hangs: Counter[str] = Counter()

    def start(self, key: str, cells: list[Cell]) -> tuple[Talk, str]:
        collective, sizes = cells[0].collective, [str(cell.size) for cell in cells]
        time = str(QUICK_MILLISECONDS if self.options.quick else MILLISECONDS)
        env = ["env", *assignments(KEEP_MEMORY)]
        if self.mpi and key == MPI:
            return self.mpi.start(env, [collective, "reused", time, *sizes])
        command = [*env, self.cluster.program("colld-bench"), collective, "--memory", key]
        command += ["--in-place"] if collective == "broadcast" else []
        command += ["--sizes", ",".join(sizes), "--time", time, "--json-lines"]
        return self.cluster.start_ranks(self.ranks, command)

    def take_turn(self, key: str, collective: str) -> None:
        name = f"{collective}, {self.contest.names[key]}"
        cells = [cell for cell in self.contest.of(collective) if not cell.outcomes[key].fault]
        if self.hangs[key] >= MOST_HANGS:
            skip(cells, key, f"it hung in {MOST_HANGS} like cells")
        elif cells:
            result = sweep(lambda: self.start(key, cells), self.options.timeout)
            self.contest.commands.setdefault(name, result.command)
            self.hangs[key] += result.fault == "hung"
            record(cells, key, result)
            if bad := next(filter(lambda o: o.fault, (c.outcomes[key] for c in cells)), None):
                note(f"{name}: {bad.fault}: {bad.cause}")
                self.cluster.stop_daemons()

    def run(self, progress: Progress) -> None:
        repeats, names = self.options.repeats, self.contest.names
        for collective in self.contest.collectives:
            for repeat in range(repeats):
                for key in in_turn(list(names), repeat, repeats):
                    progress.show(f"{self.contest.title}: timing {collective}", 1)
                    self.take_turn(key, collective)
