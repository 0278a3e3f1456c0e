"""benchmarks/compare --gpu on the simulated driver, with colld's library on both sides."""

import contextlib
import io
import math
import os
import shutil
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from comparison.gpu import jobs, measuring
from comparison.gpu.cells import COLLD, MIB, NCCL, Cell, Outcome, Placement
from comparison.gpu.options import parse
from comparison.gpu.tables import Tables
from comparison.main import main
from comparison.options import COLLECTIVES

BUILD = Path(os.environ["COLLD_BUILD_DIR"]).resolve()
OURS, STAND_IN = BUILD / "lib/colld/libnccl.so.2", BUILD / "lib/libtest-race-stand-in.so"
RACED = r"^[\d.,]+ / [\d.,]+ = \**[\d.,]+\**$"


def read_cells(output: str) -> dict[tuple[str, str, str], str]:
    """By collective, ranks and heading. A later table's cell replaces an earlier one's."""
    cells: dict[tuple[str, str, str], str] = {}
    header: list[str] = []
    for row in (line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("|")):
        if row[0] == "Collective":
            header = row
        elif row[0] != "---":
            pairs = zip(header[2:], row[2:], strict=True)
            cells |= {(row[0], row[1], heading): text for heading, text in pairs}
    return cells


class RaceTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.mps_log, self.mps = folder / "log", folder / "mps"
        self.mps.write_text(f'#!/bin/sh\necho "$*$(cat)" >>{self.mps_log}\n')
        self.mps.chmod(0o755)
        self.enterContext(mock.patch.object(jobs, "MPS_CONTROL", str(self.mps)))
        self.enterContext(mock.patch.dict(os.environ, SIMULATED_MPS="1"))
        # Otherwise a slow machine gets fewer turns.
        self.enterContext(mock.patch.object(measuring, "CELL_US", math.inf))
        self.errors = ""

    def race(self, arguments: str, status: int = 0) -> str:
        defaults = f"--gpu --bin {BUILD}/bin --nccl {OURS} --cublas {STAND_IN} --timeout 60"
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            try:
                found: object = main(f"{defaults} -n 2 --repeats 1 {arguments}".split())
            except SystemExit as ending:
                found = ending.code
        self.errors = errors.getvalue()
        self.assertEqual(found, status, self.errors + output.getvalue())
        return output.getvalue()

    def test_every_case_with_a_gpu_for_each_rank(self) -> None:
        os.environ.update(SIMULATED_GPUS="2", SIMULATED_MPS="0")
        cases = "graph,registered,stream,pause,groups,communicator,replacement,product"
        output = self.race(f"--cases {cases} --sizes 1K,68K --groups 3")
        cells = read_cells(output)
        headings = "1 KiB;68 KiB;68 KiB, registered;Back to back;After 10 ms;Group of 3"
        for collective in COLLECTIVES:
            for heading in headings.split(";"):
                self.assertRegex(cells[collective, "2", heading], RACED)
            self.assertRegex(cells[collective, "2", "Of the copy"], r"^\d+% / \d+%$")
        self.assertRegex(cells["allreduce", "2", "Second communicator, ms"], RACED)
        self.assertRegex(cells["allreduce", "2", "Its MiB a rank"], r"^[1-9]\d* / [1-9]\d*$")
        self.assertRegex(cells["allreduce", "2", "A product's time over alone"], r"^[\d.]+ / \d")
        self.assertRegex(cells["allreduce", "2", "68 KiB beside"], RACED)
        self.assertRegex(cells["allreduce", "2", "Shrink and grow, ms"], RACED)
        self.assertGreater(float(cells["allreduce", "2", "colld's repair, ms"].replace(",", "")), 0)
        self.assertNotIn("imitated", output)
        self.assertFalse(self.mps_log.exists())

    def test_ranks_on_one_gpu_take_turns_under_one_mps_server(self) -> None:
        with mock.patch.object(jobs.Job, "ask", autospec=True, side_effect=jobs.Job.ask) as ask:
            output = self.race(
                "-n 3 --cases graph,shared --collective alltoall --sizes 1K --repeats 2"
            )
        self.assertIn("For 3 ranks, a GPU for each is imitated", output)
        for table in output.split("###")[1:]:
            self.assertRegex(read_cells(table)["alltoall", "3", "1 KiB"], RACED)
        turns = [call.args[0] for call in ask.call_args_list]
        theirs, imitated, sharing = turns[0], turns[1], turns[5]
        self.assertEqual(turns[:6], [theirs, imitated, imitated, theirs, theirs, sharing])
        self.assertEqual(imitated.launch.environment, {"CUDA_VISIBLE_DEVICES": ""})
        self.assertEqual(sharing.launch.environment, {"CUDA_VISIBLE_DEVICES": "0"})
        self.assertEqual(self.mps_log.read_text().split(), ["-d", "quit"])

    def test_only_nccl_gets_its_settings_and_the_user_s_come_first(self) -> None:
        machine = jobs.Machine(parse(["--nccl", str(OURS)]), BUILD / "bin")

        def most_blocks(library: str, ranks: int) -> str | None:
            launch = machine.launch(library, Placement.OWN, ranks)
            return launch.rank_environment.get("NCCL_MAX_CTAS")

        self.assertEqual([most_blocks(NCCL, n) for n in (1, 2, 4, 8)], [None, "32", "32", "16"])
        self.assertIsNone(most_blocks(COLLD, 8))
        os.environ["NCCL_MAX_CTAS"] = "4"
        self.assertIsNone(most_blocks(NCCL, 8))

    def test_faults_stay_in_their_cells(self) -> None:
        which = "allreduce,reduce-scatter,allgather,broadcast,sendrecv"
        work = f"--cases graph --collective {which} --sizes 1K,36K,40K"
        output = self.race(f"--nccl {STAND_IN} {work} --timeout 5", status=1)
        cells = read_cells(output)
        for collective, faults in {
            "allreduce": ["", "wrong", "wrong"],
            "reduce-scatter": ["wrong", "wrong", "wrong"],
            "allgather": ["", "hung", "skipped"],
            "broadcast": ["failed", "skipped", "skipped"],
            "sendrecv": ["", "", ""],
        }.items():
            for size, fault in zip((1, 36, 40), faults, strict=True):
                expected = rf"^{fault} / [\d.,]+$" if fault else RACED
                self.assertRegex(cells[collective, "2", f"{size} KiB"], expected)
        self.assertIn("- NCCL hung in 1 cell: no answer in 5 s", output)
        self.assertIn("- NCCL failed in 1 cell: ncclBroadcast: ", output)
        self.assertEqual(self.mps_log.read_text().split(), ["-d", "quit"] * 3)

    def test_what_the_machine_lacks_is_named(self) -> None:
        os.environ["SIMULATED_MPS"] = "0"
        work = "--collective allreduce --sizes 1K"
        self.assertIn("says that MPS is off", self.race(f"{work} --cases graph", status=1))
        self.mps.unlink()
        output = self.race(f"{work} --cases shared,shared-no-mps")
        self.assertIn("| allreduce | 2 | skipped / skipped |", output)
        self.assertIn("- colld skipped in 1 cell: cannot start MPS", output)
        self.assertRegex(read_cells(output)["allreduce", "2", "1 KiB"], RACED)
        output = self.race(f"{work} -n 1 --cases product --cublas {self.mps}")
        self.assertIn("- colld skipped in 1 cell: no cuBLAS: ", output)

    def test_colld_is_timed_when_the_other_library_does_not_load(self) -> None:
        shutil.copy(self.mps, other := self.mps.with_name("libnccl.so"))
        output = self.race(f"--nccl {other} --cases pause --collective sendrecv", status=1)
        self.assertRegex(read_cells(output)["sendrecv", "2", "After 10 ms"], r"^failed / \d")
        self.assertIn(f"the ranks did not start: {other}: ", output)

    def test_the_figures(self) -> None:
        def cell(case: str, collective: str, theirs: list[float], ours: list[float]) -> Cell:
            outcomes = {NCCL: Outcome(theirs), COLLD: Outcome(ours)}
            return Cell(case, 4, case, collective, MIB, outcomes=outcomes)

        cells = [
            cell("copy", "allreduce", [2], [1]),
            cell("registered", "allreduce", [8, 99, 7], [5, 4, 6]),
            cell("registered", "allgather", [5], [10]),
        ]
        one, four = ("\n".join(Tables(cells, [NCCL, COLLD], gpus).parts()) for gpus in (1, 4))
        self.assertIn("reads and writes 2,097 GB/s", one)
        self.assertIn("| allreduce | 4 | 8.00 / 5.00 = 1.60 | 50% / 80% |", one)
        self.assertIn("| allgather | 4 | 5.00 / 10.0 = **0.50** | 50% / 25% |", one)
        self.assertIn("| allreduce | 4 | 8.00 / 5.00 = 1.60 | 12% / 20% |", four)

    def test_bad_options_are_refused(self) -> None:
        for bad in ["--nccl nowhere", "-n 2,0", "--cases none", "--cases x", "--tcp"]:
            self.race(bad, status=2)
        self.race(f"--bin {self.mps.parent}", status=1)
        self.assertIn("there is no gpu-race in", self.errors)


if __name__ == "__main__":
    unittest.main()
