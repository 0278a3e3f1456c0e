"""colld's side: colld-bench, once for each lane and kind of memory."""

import os
import subprocess
import sys
from pathlib import Path

from .measuring import Contender
from .options import Options
from .process import ROOT, CompareError
from .results import Series

# The name in tables of each of --memory's words, which are colld-bench's too.
MEMORY_NAMES = {"malloc": "malloc", "shared": "coll_mem_alloc"}


def find_programs(folder: Path | None, needed: str) -> Path:
    if folder:
        if not (folder / needed).exists():
            raise CompareError(f"there is no {needed} in {folder}")
        return folder.resolve()
    if subprocess.run([ROOT / "scripts/build"], stdout=sys.stderr, check=False).returncode:
        raise CompareError("the build failed")
    return ROOT / (os.environ.get("COLLD_BUILD_DIR") or "build") / "bin"


def contenders(options: Options, programs: Path, collective: str) -> list[Contender]:
    command = [str(programs / "colld-bench"), collective, "--json", "-n", str(options.ranks)]
    command += ["--time", str(options.time), "--sizes", ",".join(map(str, options.sizes))]
    command += ["--fresh"] if options.fresh else []
    # The peers have no other form, and would have to add a copy at the root.
    command += ["--in-place"] if collective == "broadcast" else []
    command += ["--nodes", str(options.ranks if options.tcp else 1)]
    # The peers do not encrypt either.
    command += ["--set", "trusted_interfaces=lo"] if options.tcp else []
    return [
        Contender(
            Series("colld", MEMORY_NAMES[memory], lane),
            [*command, "--memory", memory],
            {} if lane == "default" else {"COLL_LANE": lane},
        )
        for lane in options.lane
        for memory in options.memory
    ]
