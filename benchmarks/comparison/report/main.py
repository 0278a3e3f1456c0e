"""Surveys the nodes, plans the checks and the races, runs them, and writes the report."""

import contextlib
import datetime
import os
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from ..gpu.race import format_version
from ..options import COLLECTIVES
from ..process import CompareError, assignments, note, run
from . import agent, launchers, page, survey
from .bench_race import BenchRace
from .checks import Checks
from .cluster import Cluster, format_commands, forwarded_environment
from .findings import Findings
from .gpu_race import GpuRace
from .mpi import Mpi
from .nccl import SHARES_GPUS_FROM, Nccl
from .nodes import Node
from .options import Options, parse
from .progress import Progress

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SHOWN_VARIABLES = ("OMPI_MCA_", "MPIR_CVAR_", "I_MPI_", "CUDA_VISIBLE_DEVICES")


class Task(Protocol):
    steps: int  # of the progress bar

    def run(self, progress: Progress) -> None: ...


class Plan:
    """Enters in the findings all that will be run, and why the rest will not."""

    def __init__(self, cluster: Cluster, findings: Findings) -> None:
        self.cluster, self.findings, self.options = cluster, findings, cluster.options
        self.checks: list[Task] = []
        self.races: list[Task] = []
        self.has_races = bool(set(COLLECTIVES) & set(self.options.collective))
        on_host, on_gpus = survey.place_ranks(cluster)
        if busy := [node.name for node in on_host if node.facts["load"] > node.facts["cores"] / 2]:
            self.remark(f"Other work may disturb the times on {', '.join(busy)}.")
        wanted = self.options.memory or ["host", "gpu"]
        if "gpu" in wanted and on_gpus:
            self.add_gpus(on_gpus)
        elif self.options.memory and "gpu" in wanted:
            raise CompareError("--memory names gpu, but no node has a GPU that colld can use")
        elif "gpu" in wanted:
            self.remark("No node has a GPU that colld can use, so only host memory is tried.")
        if "host" in wanted:
            self.add_host(on_host)

    def remark(self, text: str) -> None:
        self.findings.notes.append(text)
        note(text)

    def add_checks(self, memory: str, ranks: Mapping[Node, int]) -> None:
        self.checks.append(checks := Checks(self.cluster, memory, ranks))
        self.findings.checks += checks.checks

    def add_bench_race(self, memory: str, ranks: Mapping[Node, int], mpi: Mpi | None) -> None:
        self.races.append(race := BenchRace(self.cluster, memory, ranks, mpi))
        self.findings.contests.append(race.contest)

    def find_mpi(self, ranks_each: int) -> Mpi | None:
        try:
            if self.options.mpicc != "none":
                return Mpi(self.cluster, ranks_each)
            self.remark("MPI was left out, so colld is timed alone in host memory.")
        except CompareError as error:
            if self.options.mpicc or self.options.mpirun:
                raise CompareError(f"cannot use that MPI: {error}") from None
            self.remark(f"No MPI can be raced, so colld is timed alone in host memory: {error}")
        return None

    def add_host(self, ranks: Mapping[Node, int]) -> None:
        self.add_checks("host", ranks)
        each, machines = max(ranks.values()), Counter(node.facts["boot"] for node in ranks)
        if any(each * machines[node.facts["boot"]] > node.facts["cores"] for node in ranks):
            self.remark("There are more ranks than cores, which slows some libraries very much.")
        if self.has_races:
            self.add_bench_race("host", ranks, mpi := self.find_mpi(each))
            if mpi and len(machines) < len(ranks):
                self.remark("Nodes share a machine: MPI may use its memory where colld uses TCP.")

    def find_nccl(self, node: Node, shares_gpu: bool) -> Nccl | None:
        given, nccl = self.options.nccl, Nccl(*node.facts["nccl"]) if node.facts["nccl"] else None
        if not nccl and given and given != "none":
            raise CompareError(f"--nccl: {node.name} cannot read {given}")
        if not nccl:
            reason = "NCCL was left out" if given else "No NCCL was found"
        elif shares_gpu and 0 < nccl.version < SHARES_GPUS_FROM:
            reason = f"NCCL {format_version(nccl.version)} needs a GPU for each rank"
        else:
            if nccl.is_ours:
                self.remark(f"{nccl.path} is colld's own library: that race says nothing of NCCL.")
            return nccl
        self.remark(f"{reason}, so colld is timed alone on the GPUs; see --nccl.")
        return None

    def add_gpus(self, ranks: Mapping[Node, int]) -> None:
        self.add_checks("gpu", ranks)
        if not self.has_races:
            return
        if any(gpu["vendor"] != "cuda" for node in ranks for gpu in node.gpus):
            self.remark("The race needs NVIDIA GPUs, so colld is timed alone on these.")
            self.add_bench_race("gpu", ranks, None)
            return
        if shares_gpu := any(count > len(node.gpus) for node, count in ranks.items()):
            self.remark(
                "There are more ranks than GPUs. The race imitates a GPU for each: the ranks share "
                "the first under MPS. It says nothing of NVLink."
            )
        nccl = self.find_nccl(next(iter(ranks)), shares_gpu)
        self.races.append(race := GpuRace(self.cluster, ranks, nccl))
        self.findings.contests += race.contests


def describe_setup(cluster: Cluster, findings: Findings) -> None:
    shown = {name: value for name, value in os.environ.items() if name.startswith(SHOWN_VARIABLES)}
    if variables := sorted(assignments(forwarded_environment() | shown)):
        findings.setup["Environment"] = "\n".join(map(shlex.quote, variables))
    if cluster.nodes[-1].shell != ["sh"]:
        findings.setup["Reaching a node"] = shlex.join(cluster.nodes[-1].shell)
    if len(cluster.nodes) > 1:
        commands = {node: cluster.daemon_command(node) for node in cluster.nodes}
        findings.setup["The daemons"] = format_commands(commands)
        if not any(each.startswith("trusted") for each in cluster.options.set):
            findings.notes.append(
                "Data between nodes was not encrypted, as the peers' is not. By default colld "
                "encrypts it; --set trusted_interfaces=none measures that."
            )


def examine(cluster: Cluster, findings: Findings, progress: Progress) -> None:
    progress.show("looking at the nodes")
    cluster.open()
    findings.nodes = cluster.nodes
    describe_setup(cluster, findings)
    survey.check_links(cluster, findings)
    survey.describe_nodes(cluster)
    plan = Plan(cluster, findings)
    tasks = plan.checks + plan.races
    progress.total = sum(task.steps for task in tasks)
    if not cluster.options.quick:
        progress.show("colld-ctl selftest")
        survey.selftest(cluster, findings)
    for task in tasks:
        done = progress.done
        task.run(progress)
        progress.done = done + task.steps


def ignore_endings() -> None:
    for ending in ENDINGS:
        signal.signal(ending, signal.SIG_IGN)


def interrupt(*_: object) -> None:
    """Only once, so that a second Ctrl-C does not cost the report."""
    ignore_endings()
    raise KeyboardInterrupt


def report(options: Options, findings: Findings) -> int:
    cluster, progress, status = Cluster(options), Progress(sys.stderr), 1
    try:
        with contextlib.redirect_stderr(progress):
            examine(cluster, findings, progress)
        status = 0
    except KeyboardInterrupt:
        findings.ending, status = "it was interrupted.", 130
    except Exception as error:
        findings.ending = str(error) or repr(error)
        if not isinstance(error, CompareError | OSError):
            raise
    finally:
        ignore_endings()
        progress.close()
        findings.seconds = progress.elapsed
        try:
            options.output.write_text(page.render(findings), "utf-8", "replace")
        finally:
            cluster.close()
    print(*findings.summary(), f"The report is {options.output}", sep="\n")
    return 1 if findings.faults() else status


def main(arguments: list[str]) -> int:
    for ending in ENDINGS:
        if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:  # as by nohup
            signal.signal(ending, interrupt)
    if arguments == ["--agent"]:
        return agent.main()
    try:
        if launchers.is_spare_copy():
            return 0
        options = parse(arguments)
        version = run([options.bin / "colld-run", "--version"], 60).split()[-1]
        if options.version:
            print("colld-report", version)
            return 0
        command = shlex.join([sys.argv[0], *arguments])
        date = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
        return report(options, Findings(options.label, command, date, version))
    except (CompareError, OSError) as error:
        note(str(error))
        return 1
