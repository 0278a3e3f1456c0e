"""Plans the cells, races the libraries, and reports."""

import datetime

from ..colld import find_programs
from ..process import CompareError, note
from .cells import NCCL, plan
from .jobs import Machine
from .measuring import Race
from .options import parse
from .tables import Tables


def format_version(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def describe(race: Race) -> str:
    machine = race.machine
    text = f"{machine.gpus} x {machine.inventory[1]}"
    if code := race.versions.get(NCCL):
        text += f", NCCL {format_version(code)}"
    text += f", on {datetime.date.today().isoformat()}."
    own = {cell.ranks for cell in race.cells if cell.placement.has_own_gpus}
    if imitated := sorted(ranks for ranks in own if ranks > machine.gpus):
        text += (
            f" For {', '.join(map(str, imitated))} ranks, a GPU for each is imitated:"
            " they share one under MPS, and the daemon sees none."
        )
    return text


def run(arguments: list[str], command: str) -> None:
    options = parse(arguments)
    machine = Machine(options, find_programs(options.bin, "gpu-race"), options.set)
    gpus = machine.gpus  # Without one, it ends here.
    race = Race(machine, plan(options))
    try:
        race.run()
    finally:
        note(f"ended after {race.elapsed:.0f} s")
        tables = Tables(race.cells, list(machine.libraries), gpus)
        print(describe(race), f"    {command}", *tables.parts(), sep="\n\n", flush=True)
    faults = {outcome.fault for cell in race.cells for outcome in cell.outcomes.values()}
    if faults - {"", "skipped"}:
        raise CompareError("some cells are wrong, hung or failed")
