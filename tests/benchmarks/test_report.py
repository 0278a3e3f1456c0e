"""colld-report with real daemons and ranks, and stand-ins for MPI and for calls that go wrong."""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from html import unescape
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

from comparison.process import ROOT, Dialogue
from comparison.report.progress import Progress
from comparison.report.sweep import sweep

BUILD = Path(os.environ["COLLD_BUILD_DIR"]).resolve()
LABEL = '<script>"&'


def result(microseconds: float, wrong: int = 0) -> str:
    times = dict.fromkeys(("median_us", "p99_us", "mean_us"), microseconds)
    return f"echo '{json.dumps({'results': [{'bytes': 1024, 'wrong': wrong, **times}]})}'"


def read_rows(page: str) -> list[list[str]]:
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    return [[unescape(c) for c in re.findall(r"<t[dh][^>]*>([^<]*)", row)] for row in rows]


class ReportTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name in ("bin", "tmp"):
            (self.folder / name).mkdir()
        (self.folder / "lib").symlink_to(BUILD / "lib")
        for name in ("colld-run", "colld-ctl", "gpu-race"):
            (self.folder / "bin" / name).symlink_to(BUILD / "bin" / name)

    def script(self, name: str, text: str) -> str:
        (path := self.folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return str(path)

    def report(self, arguments: str, status: int) -> str:
        command = ["sh", "-c", 'REPORT=$$ exec "$@"', "sh", sys.executable, "-B"]
        command += [f"{ROOT}/benchmarks/report", "--label", LABEL, *arguments.split()]
        command += f"--quick --bin {self.folder}/bin -o {self.folder}/report.html".split()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        environment |= {"CC": "true", "TMPDIR": f"{self.folder}/tmp"}
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        self.assertEqual(run.returncode, status, run.stdout + run.stderr)
        self.assertNotRegex(run.stderr, "\x1b|Traceback")
        self.assertEqual(list((self.folder / "tmp").iterdir()), [])
        return (self.folder / "report.html").read_text()

    def test_two_nodes_with_faults_losses_and_an_interruption(self) -> None:
        self.script(
            "colld-bench",
            f"""case "$* $COLL_RANK" in
            *"memory gpu"*0) {result(1)};;
            *"memory gpu"*) ;;
            reduce*0) {result(1, wrong=7)}; exit 1;;
            gather*1) echo '<b>no luck'; exit 3;;
            reduce*|gather*) ;;
            sendrecv*"sizes 1024,"*0) kill -INT $REPORT; exec sleep 600;;
            *) exec {BUILD}/bin/colld-bench "$@";;
            esac""",
        )
        self.script("mpirun", f'[ "$1" = --version ] || {{ {result(0.001)}; kill -9 $$; }}')
        mpicc = self.script("mpicc", 'for last; do :; done; echo driver >"$last"')
        shell = self.script("shell", 'echo Welcome; CUDA_VISIBLE_DEVICES=${1##*.} exec "$2"')
        page = self.report(
            f"--hosts 127.0.1.0,127.0.1.1 --launcher {shell} --mpicc {mpicc} --sizes 1K,2K,4K "
            f"--nccl {BUILD}/lib/colld --collective allreduce,reduce,gather,sendrecv",
            status=1,
        )
        rows = read_rows(page)
        for row in [
            ["allreduce", "passed", "passed"],
            ["reduce", "passed", "wrong"],
            ["gather", "passed", "failed"],
            ["sendrecv", "passed", "passed"],
            ["reduce, malloc", "wrong", "wrong values: 7 at 1 KiB"],
            ["sendrecv", "not run", "not run", "not run"],
        ]:
            self.assertIn(row, rows)
        text = "\n".join("|".join(row) for row in rows)
        for pattern in [
            r"^127.0.1.1 to 127.0.1.0\|passed\|.* provider tcp$",
            r"^gather, malloc\|failed\|it ended with status 3\n<b>no luck$",
            r"^allreduce(\|\d[\d.e-]+){3}\nsendrecv(\|\d[\d.e-]+){3}$",  # on the GPUs
            r"^allreduce\|\d[\d.e-]+\|failed \(peer\)\|skipped \(peer\)$",
            r"^Host memory, malloc\|allreduce\|1 KiB\|MPI\|",  # among the losses
        ]:
            self.assertRegex(text, re.compile(pattern, re.MULTILINE))
        for words in ["it was interrupted", "says nothing of NCCL", LABEL, "COLL_SIZE=2"]:
            self.assertIn(words, unescape(page))
        self.assertNotRegex(page, "<script|<b>|href|src=")
        figures = [ElementTree.fromstring(svg) for svg in re.findall(r"(?s)<svg.*?</svg>", page)]
        self.assertEqual([len(each.findall("{*}g")) for each in figures], [2, 2, 2])

    def test_with_no_peer_it_checks_and_times(self) -> None:
        (self.folder / "bin/colld-bench").symlink_to(BUILD / "bin/colld-bench")
        page = self.report("-n 2 --memory host --mpicc none --collective alltoall --sizes 1K", 0)
        for words in ["Checks: 1 of 1 passed.", "No peer was raced.", "timed alone", "<svg"]:
            self.assertIn(words, page)

    def test_a_hang_ends_the_program(self) -> None:
        talk = Dialogue(["sleep", "600"], {})
        self.assertEqual(sweep(lambda: (talk, ""), 0.01).fault, "hung")
        self.assertIsNotNone(talk.process.returncode)

    def test_a_terminal_gets_a_bar_with_messages_above_it(self) -> None:
        with (
            mock.patch.dict(os.environ, TERM="xterm"),
            mock.patch.object(stream := io.StringIO(), "isatty", return_value=True),
        ):
            progress = Progress(stream)
        progress.done, progress.total = 1, 2
        progress.show("working")
        print("news", file=progress)
        bar = r"\r\x1b\[K\[#{12}\.{12}\]  50% \d+:\d\d working"
        self.assertRegex(stream.getvalue(), rf"^{bar}\r\x1b\[Knews\n{bar}$")


if __name__ == "__main__":
    unittest.main()
