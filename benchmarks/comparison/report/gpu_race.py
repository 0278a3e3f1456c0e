"""The race of `benchmarks/compare --gpu`, on the cluster's GPUs."""

import contextlib
import secrets
from collections.abc import Mapping
from pathlib import Path

from ..gpu import options as gpu_options
from ..gpu.cells import COLLD, NCCL, Cell, Placement, calls_for
from ..gpu.jobs import Launch, Machine
from ..gpu.measuring import Race
from ..gpu.race import format_version
from ..process import CompareError, Talk
from .bench_race import plan_cells
from .cluster import Cluster
from .findings import Contest
from .nccl import Nccl
from .nodes import Node
from .progress import Progress

WAYS = {"graph": "GPU memory, from a graph", "stream": "GPU memory, on a stream"}
METHOD = (
    "One program calls NCCL's API in either library, on float32 data, with a small kernel before "
    "each call. It checks a plain call and the last timed call of every turn."
)
STAND_IN = "colld's own library as NCCL"
NO_LIMIT = 10**9


class ClusterMachine(Machine):
    """Nodes with a GPU for each rank."""

    def __init__(
        self, options: gpu_options.Options, cluster: Cluster, ranks: Mapping[Node, int]
    ) -> None:
        super().__init__(options, cluster.options.bin)
        self.cluster, self.ranks = cluster, ranks

    def launch(self, library: str, placement: Placement, ranks: int) -> Launch:
        return Launch(library, ranks, self.libraries[library], own_gpus=True)

    def start(self, launch: Launch, mps_folder: str | None, stack: contextlib.ExitStack) -> Talk:
        first = next(iter(self.ranks))
        port = first.facts["ports"][launch.name == NCCL]
        words = self.rank_command(launch, self.cluster.host(first), port, "local")
        token = {"RACE_TOKEN": secrets.token_hex(16)}
        talk, self.commands[launch.name] = self.cluster.start_ranks(self.ranks, words, token)
        return talk


class WatchedRace(Race):
    def __init__(self, machine: Machine, cells: list[Cell], owner: "GpuRace") -> None:
        super().__init__(machine, cells)
        self.owner = owner

    def take_turn(self, cell: Cell, library: str) -> None:
        self.owner.turn_begins(cell)
        super().take_turn(cell, library)

    def abandon(self, library: str) -> None:
        super().abandon(library)
        self.owner.cluster.stop_daemons()


class GpuRace:
    progress: Progress

    def __init__(self, cluster: Cluster, ranks: Mapping[Node, int], nccl: Nccl | None) -> None:
        self.cluster, self.stands_in = cluster, bool(nccl and nccl.is_ours)
        total = sum(ranks.values())
        options = self.race_options(total, nccl.path if nccl else None)
        if any(count > len(node.gpus) for node, count in ranks.items()):
            self.machine = Machine(options, cluster.options.bin, cluster.settings)
        else:
            self.machine = ClusterMachine(options, cluster, ranks)
        if not self.machine.program.exists():
            raise CompareError(f"there is no {self.machine.program}")
        peer = (NCCL, STAND_IN if self.stands_in else NCCL) if nccl else ("", "")
        self.contests = [
            Contest(title, METHOD, {COLLD: ""}, list(plan_cells(cluster, way, total)), *peer)
            for way, title in list(WAYS.items())[: 1 if cluster.options.quick else None]
        ]
        self.cells = [cell for contest in self.contests for cell in contest.cells]
        for cell in self.cells:
            cell.calls = calls_for(cell.size)
        self.turns = len(self.cells) * len(self.machine.libraries) * options.repeats
        self.steps = sum(len(each.collectives) for each in self.contests) * options.repeats

    def race_options(self, ranks: int, nccl: str | None) -> gpu_options.Options:
        ours = self.cluster.options
        options = gpu_options.parse(["--cublas", "none", "--groups", "1", "-n", str(ranks)])
        options.sizes, options.repeats, options.timeout = ours.sizes, ours.repeats, ours.timeout
        options.nccl, options.limit = Path(nccl) if nccl else None, NO_LIMIT
        return options

    def turn_begins(self, cell: Cell) -> None:
        self.progress.show(f"{WAYS[cell.way]}: timing {cell.collective}", self.steps / self.turns)

    def run(self, progress: Progress) -> None:
        self.progress = progress
        progress.show("starting the ranks on the GPUs")
        race = WatchedRace(self.machine, self.cells, self)
        try:
            race.run()
        finally:
            for contest in self.contests:
                if NCCL in race.versions and not self.stands_in:
                    contest.peer_name = f"NCCL {format_version(race.versions[NCCL])}"
                for library, command in self.machine.commands.items():
                    contest.commands[f"{contest.names[library]}: the ranks"] = command
                orders = "\n".join(cell.order for cell in contest.cells)
                contest.commands["The lines that rank 0 reads"] = orders
