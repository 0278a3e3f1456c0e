"""Gives the libraries turns at the cells, and goes on after a fault."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable

from ..process import CompareError, note
from .cells import APART_FROM_GRAPHS, Cell, Placement
from .jobs import START_FACTOR, HungError, Job, Launch, Machine, mps_server

CELL_US = 200_000  # of timed calls, after which a library takes no further turn at a cell
MOST_FAULTS = 3  # of a library in a case


def skip(cells: Iterable[Cell], library: str, cause: str, fault: str = "skipped") -> None:
    """Leaves alone those that have an outcome."""
    for cell in cells:
        outcome = cell.outcomes[library]
        if not outcome.times and not outcome.fault:
            outcome.fault, outcome.cause = fault, cause


class Race:
    def __init__(self, machine: Machine, cells: list[Cell]) -> None:
        self.machine, self.options, self.cells = machine, machine.options, cells
        self.began = time.monotonic()
        self.jobs: dict[str, Job] = {}
        self.versions: dict[str, int] = {}
        self.faults: Counter[tuple[str, str]] = Counter()
        self.mps = contextlib.ExitStack()
        self.mps_folder: str | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def stop_jobs(self, libraries: list[str]) -> None:
        with contextlib.ExitStack() as stack:
            for job in map(self.jobs.pop, libraries):
                stack.callback(job.stop, patience=5)
                job.talk.dismiss()

    def stop_all(self) -> None:
        with self.mps:
            self.mps_folder = None
            self.stop_jobs(list(self.jobs))

    def abandon(self, library: str) -> None:
        """Killing a client whose kernel runs can harm the MPS server, and all its clients."""
        self.jobs.pop(library).stop(patience=0)
        self.stop_all()

    def start_job(self, library: str, launch: Launch) -> None:
        if launch.mps and not self.mps_folder:
            self.mps_folder = self.mps.enter_context(mps_server())
        self.jobs[library] = Job(self.machine, launch, self.mps_folder if launch.mps else None)

    def prepare(self, cells: list[Cell]) -> None:
        """Starts side by side the ranks that are missing for cells of one placement and size."""
        wanted = {
            library: self.machine.launch(library, cells[0].placement, cells[0].ranks)
            for library in self.machine.libraries
            if any(self.is_due(cell, library) for cell in cells)
        }
        self.stop_jobs([name for name, job in self.jobs.items() if job.launch != wanted.get(name)])
        for library, launch in wanted.items():
            try:
                if library not in self.jobs:
                    self.start_job(library, launch)
            except CompareError as error:
                skip(cells, library, str(error))
        for library, job in list(self.jobs.items()):
            try:
                if not job.version:
                    job.await_ready(START_FACTOR * self.options.timeout)
                    self.versions[library] = job.version
            except CompareError as error:
                skip(cells, library, f"the ranks did not start: {error}", "failed")
                if isinstance(error, HungError):  # More ranks would only cost that time again.
                    like = (cell for cell in self.cells if cell.placement is cells[0].placement)
                    skip(like, library, "fewer ranks hung at their start")
                self.jobs.pop(library).stop(patience=0)

    def is_due(self, cell: Cell, library: str) -> bool:
        outcome = cell.outcomes[library]
        timed = sum(outcome.times) * cell.calls * cell.samples
        in_time = timed < CELL_US and self.elapsed < self.options.limit
        return in_time and not outcome.fault and len(outcome.times) < self.options.repeats

    def take_turn(self, cell: Cell, library: str) -> None:
        job, outcome = self.jobs[library], cell.outcomes[library]
        loads_kernels = cell.way == "product" or not job.orders
        timeout = self.options.timeout * (START_FACTOR if loads_kernels else 1)
        word, _, rest = job.ask(cell.order, timeout).partition(" ")
        if word != "timed":
            outcome.fault, outcome.cause = word, rest
            return
        microseconds, extra = map(float, rest.split())
        outcome.times.append(microseconds)
        outcome.extras.append(extra)

    def record_fault(self, cell: Cell, library: str, error: CompareError) -> None:
        """The same fault in every cell would cost a time-out and new ranks each time."""
        outcome = cell.outcomes[library]
        outcome.fault = "hung" if isinstance(error, HungError) else "failed"
        outcome.cause = str(error)
        note(f"{library} {outcome.fault} in {cell.order!r}: {error}")
        self.faults[library, cell.case] += 1
        doomed = [each for each in self.cells if each.case == cell.case]
        if self.faults[library, cell.case] < MOST_FAULTS:
            doomed = [c for c in doomed if (c.ranks, c.collective) == (cell.ranks, cell.collective)]
        skip(doomed, library, "it hung or failed in a like cell")

    def measure(self, cells: list[Cell]) -> None:
        """Changes who goes first in each repeat, so that the machine's drift favours nobody."""
        libraries = list(self.machine.libraries)
        self.prepare(cells)
        for _ in range(self.options.repeats):
            for cell in cells:
                for library in libraries:
                    try:
                        if library in self.jobs and self.is_due(cell, library):
                            self.take_turn(cell, library)
                    except CompareError as error:
                        self.record_fault(cell, library, error)
                        self.abandon(library)
                        self.prepare(cells)
            libraries.reverse()

    def measure_apart(self, cells: list[Cell]) -> None:
        plain = [cell for cell in cells if cell.case in APART_FROM_GRAPHS]
        others = [cell for cell in cells if cell.case not in APART_FROM_GRAPHS]
        if plain:
            self.measure(plain)
        if plain and others:
            self.stop_jobs(list(self.jobs))
        if others:
            self.measure(others)

    def run(self) -> None:
        """Leaves every cell with an outcome, even if it is interrupted."""
        cause = "the run was interrupted"
        try:
            for ranks in self.options.ranks:
                for placement in Placement:
                    cells = [c for c in self.cells if (c.ranks, c.placement) == (ranks, placement)]
                    if cells:
                        note(f"at {self.elapsed:.0f} s: {ranks} ranks, {placement.value}")
                        self.measure_apart(cells)
            cause = f"the --limit of {self.options.limit} s ran out"
        finally:
            for library in self.machine.libraries:
                skip(self.cells, library, cause)
            self.stop_all()
