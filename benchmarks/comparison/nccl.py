"""NCCL's recorded times, which stand beside colld's only for the same GPU and the same work."""

import json
import re
from pathlib import Path
from typing import Any

from .process import CompareError
from .results import Comparison, Series, Times


def add_recorded(comparison: Comparison, gpu: dict[str, Any]) -> None:
    """gpu is that object of colld-bench's JSON."""
    if "concurrent" not in gpu:
        raise CompareError("this colld-bench does not say whether MPS is on: build it again")
    comparison.machine = f"{gpu['name']} beside {comparison.machine}"
    comparison.setting += ", MPS" if gpu["concurrent"] else ", no MPS"
    record = json.loads(Path(__file__).with_suffix(".json").read_text())
    runs = {(run["ranks"], run["mps"]): run for run in record["runs"]}
    run = runs.get((comparison.ranks, gpu["concurrent"]))
    series = Series("nccl", f"{record['name']} (recorded)")
    comparison.peers.append(series)
    if not re.search(rf"\b{record['gpu']}\b", gpu["name"]):
        series.left_out = f"holds only for an {record['gpu']}, and this GPU is {gpu['name']}"
    elif not gpu["shared_by_all_ranks"]:
        series.left_out = "holds only for ranks that share one GPU"
    elif comparison.collective != record["collective"] or not run:
        series.left_out = f"has no times for {comparison.title}"
    elif not set(record["bytes"]) & set(comparison.sizes):
        series.left_out = "has no times for these sizes"
    else:
        series.command = run["flags"]
        pairs = zip(record["bytes"], run["mean_us"], strict=True)
        series.results = [Times(size, mean_us=[time]) for size, time in pairs]
        flags = f" It ran with {run['flags']}." if run["flags"] else ""
        comparison.notes.append(
            f"**NCCL's times are recorded, not measured in this run.** {record['method']}{flags}"
        )
