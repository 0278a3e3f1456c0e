"""colld's side: colld-bench, once for each lane and kind of memory."""

import os
import subprocess
import sys
from pathlib import Path

from .measuring import Contender
from .options import Options
from .process import ROOT, CompareError
from .results import Series

# For each of --memory's words: colld-bench's word, and the name in tables.
HOST_MEMORY = {"malloc": ("malloc", "malloc"), "shared": ("shared", "coll_mem_alloc")}
GPU_MEMORY = {"malloc": ("gpu", "driver's memory"), "shared": ("gpu-shared", "coll_mem_alloc")}


def find_programs(options: Options) -> Path:
    if options.bin:
        if not (options.bin / "colld-bench").exists():
            raise CompareError(f"there is no colld-bench in {options.bin}")
        return options.bin.resolve()
    if subprocess.run([ROOT / "scripts/build"], stdout=sys.stderr, check=False).returncode:
        raise CompareError("the build failed")
    return ROOT / (os.environ.get("COLLD_BUILD_DIR") or "build") / "bin"


def contenders(options: Options, programs: Path, collective: str) -> list[Contender]:
    command = [str(programs / "colld-bench"), collective, "--json", "-n", str(options.ranks)]
    command += ["--time", str(options.time), "--sizes", ",".join(map(str, options.sizes))]
    command += ["--fresh"] if options.fresh else []
    # The peers have no other form, and would have to add a copy at the root.
    command += ["--in-place"] if collective == "broadcast" else []
    environment = {}
    if options.gpu:
        command += ["--kernel-between"]
        environment["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    else:
        command += ["--nodes", str(options.ranks if options.tcp else 1)]
    kinds = GPU_MEMORY if options.gpu else HOST_MEMORY
    return [
        Contender(
            Series("colld", kinds[memory][1], lane),
            [*command, "--memory", kinds[memory][0]],
            environment | ({} if lane == "default" else {"COLL_LANE": lane}),
        )
        for lane in options.lane
        for memory in options.memory
    ]
