"""benchmarks/compare, with stand-ins for the peers, and for colld where the times must be known."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from comparison import peers
from comparison.main import main
from comparison.options import COLLECTIVES
from comparison.peers import Configuration
from comparison.process import CompareError
from comparison.results import Spread, Times

BUILD = Path(os.environ["COLLD_BUILD_DIR"]).resolve()
KIB, MIB = 1 << 10, 1 << 20


def document(times: dict[int, float], wrong: int = 0) -> str:
    rows = [
        {"bytes": size, "median_us": time, "p99_us": 2 * time, "mean_us": time, "wrong": wrong}
        for size, time in times.items()
    ]
    return json.dumps({"results": rows})


class CompareTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.log = self.folder / "log"
        self.saved = self.folder / "saved.json"
        self.errors = ""
        self.program("colld-bench", document({KIB: 2, MIB: 100}))

    def program(self, name: str, *outputs: str) -> Configuration:
        """Prints the next output each time that it runs, and then keeps to the last."""
        cases = [f"{run}) echo {shlex.quote(text)};;" for run, text in enumerate(outputs, 1)]
        path = self.folder / name
        path.write_text(
            f"#!/bin/sh\necho {name} >>{self.log}\ncase $(grep -cx {name} {self.log}) in\n"
            f"{' '.join(cases)} *) echo {shlex.quote(outputs[-1])};; esac\n"
        )
        path.chmod(0o755)
        return Configuration(name, [str(path)])

    def compare(self, arguments: str, *configurations: Configuration, status: int = 0) -> str:
        """The configurations stand in for MPICH's, and no other peer can be installed."""
        absent = mock.Mock(side_effect=CompareError("no such package\nand details"))
        recipes = {library: (name, absent) for library, (name, _) in peers.RECIPES.items()}
        recipes["mpich"] = ("MPICH", mock.Mock(return_value=("Peer", list(configurations))))
        defaults = f"--bin {self.folder} --host-network --peers mpich --repeats 1"
        with (
            mock.patch.dict(peers.RECIPES, recipes),
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            try:
                found: object = main(f"{defaults} {arguments}".split())
            except SystemExit as ending:
                found = ending.code
        self.errors = errors.getvalue()
        self.assertEqual(found, status, self.errors)
        return output.getvalue()

    def test_the_ratio_is_to_the_best_median_at_each_size(self) -> None:
        steady = self.program("steady", document({KIB: 3, MIB: 400}))
        repeats = [document({KIB: a, MIB: b}) for a, b in [(1, 50), (9, 900), (5, 80)]]
        output = self.compare("--repeats 3", steady, self.program("uneven", *repeats))
        self.assertIn(
            "| 1 KiB | Peer, steady | 3.00 (3.00-3.00) | 6.00 | 2.00 (2.00-2.00) | 4.00 | 1.50 |\n"
            "| 1 MiB | Peer, uneven | 80.0 (50.0-900) | 160 | 100 (100-100) | 200 | 0.80 |\n",
            output,
        )
        self.assertIn("| Peer, uneven | 5.00 (1.00-9.00) | 80.0 (50.0-900) |", output)
        order = "colld-bench steady uneven steady uneven colld-bench uneven colld-bench steady"
        self.assertEqual(self.log.read_text().split(), order.split())

    def test_the_spread_of_a_ratio_pairs_the_repeats(self) -> None:
        ours = Times(KIB, [1, 2, 4])
        self.assertEqual(Spread.of_ratio(Times(KIB, [3, 4, 4]), ours), Spread(2, 1, 3))

    def test_bad_peers_are_left_out_and_named(self) -> None:
        fast = {KIB: 1.0, MIB: 1.0}
        good = self.program("good", "a warning {x}\n" + document({KIB: 4, MIB: 300}))
        bad = {
            "7 wrong values at 1 KiB": self.program("late", document(fast), document(fast, 7)),
            "it measured other sizes than colld": self.program("few", document({KIB: 1})),
            "it printed no times": self.program("zero", document({KIB: 0, MIB: 0})),
            "status 1 from false": Configuration("dead", ["false"]),
        }
        output = self.compare("--repeats 2 --peers mpich,gloo", good, *bad.values())
        for reason, each in bad.items():
            self.assertIn(f"**Left out:** Peer, {each.label} failed: {reason}.\n", output)
            self.assertNotIn(f"| Peer, {each.label} |", output)
        self.assertIn("**Left out:** Gloo failed: no such package.\n", output)
        self.assertRegex(output, r"1 KiB \| Peer, good .* 2.00 \|\n.*1 MiB \| Peer, good .* 3.00")

    def test_a_peer_that_hangs_keeps_the_sizes_that_it_finished(self) -> None:
        script = f"""echo '{document({KIB: 4})}'; case "$*" in *{MIB}) sleep 600 & wait; esac"""
        slow = Configuration("slow", ["sh", "-c", script])
        hung = Configuration("hung", ["sh", "-c", "sleep 600 & wait"])
        output = self.compare("--timeout 2 --repeats 2", slow, hung)
        self.assertIn("**Left out:** Peer, hung failed: no result after 2 s.", output)
        self.assertIn("Peer, slow has no times from 1 MiB up, where its 2 s ran out.", output)
        self.assertIn("| 1 KiB | Peer, slow | 4.00 (4.00-4.00) |", output)
        self.assertIn("| 1 MiB |  |  |  | 100 (100-100) | 200 |  |", output)

    def test_a_peer_is_left_out_of_a_collective_that_it_lacks(self) -> None:
        peer = self.program("some", document({KIB: 4, MIB: 300}))
        peer.collectives = ["allgather"]
        has, lacks = self.compare("--collective allgather,alltoall", peer).split("## alltoall")
        self.assertIn("| Peer, some |", has)
        self.assertNotIn("Left out", has)
        self.assertIn("**Left out:** Peer has no alltoall.", lacks)
        self.assertNotIn("Ratio", lacks)

    def test_wrong_values_from_colld_end_the_run(self) -> None:
        self.program("colld-bench", document({KIB: 2}, wrong=1))
        self.assertEqual(self.compare("", self.program("p", document({KIB: 4})), status=1), "")
        self.assertIn("colld, malloc, default lane failed: 1 wrong values", self.errors)

    def test_saved_times_give_the_same_tables(self) -> None:
        peer = self.program("p", document({KIB: 4, MIB: 300}), document({KIB: 5, MIB: 200}))
        work = "--repeats 2 --memory all --lane all --collective allreduce,broadcast"
        measured = self.compare(f"{work} --json {self.saved}", peer, Configuration("x", ["false"]))
        self.log.unlink()
        self.assertEqual(self.compare(f"--load {self.saved}"), measured)
        pick = "--collective broadcast --lane daemon --memory shared"
        picked = self.compare(f"--load {self.saved} {self.saved} {pick}")
        self.assertEqual(picked.count("| Its time | p99 | colld, coll_mem_alloc |"), 2)
        self.assertEqual(picked.count("| Size |"), 2)
        self.assertNotIn("Ratio", self.compare(f"--load {self.saved} --peers gloo"))
        self.assertFalse(self.log.exists())

    def test_bad_files_and_options_are_refused(self) -> None:
        for text in ["", "[]", '{"version": 2}', '{"version": 1, "comparisons": [{}]}']:
            self.saved.write_text(text)
            self.compare(f"--load {self.saved}", status=1)
            self.assertIn("is not a file that --json wrote", self.errors)
        for bad in ["--sizes 6", "--peers x", "--gpu --tcp", f"--json {self.folder}/no/file"]:
            self.compare(bad, status=2)
        self.assertFalse(self.log.exists())

    def test_the_busy_process_runs_only_while_it_is_wanted(self) -> None:
        count = f"grep -las 'getppid() == {os.getpid()}[:]' /proc/[0-9]*/cmdline | wc -l"
        report = f"{count} >>{self.saved}; echo '{document({KIB: 4, MIB: 300})}'"
        peer = Configuration("", ["sh", "-c", report])
        self.assertIn("beside a busy process", self.compare("--busy", peer))
        self.compare("", peer)
        self.assertEqual(self.saved.read_text().split(), ["1", "0"])

    def test_only_loopback_is_left(self) -> None:
        code = (
            "import socket, comparison.machine\n"
            "comparison.machine.keep_to_loopback()\n"
            "server = socket.create_server(('127.0.0.1', 0))\n"
            "socket.create_connection(server.getsockname(), 10)\n"
            "print(*{line.split()[-1] for line in open('/proc/net/fib_trie') if '|--' in line})"
        )
        result = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)
        if "cannot make a network namespace" in result.stderr:
            self.skipTest("this user cannot make a network namespace")
        self.assertEqual(result.stderr, "")
        self.assertEqual({address.split(".")[0] for address in result.stdout.split()}, {"127"})

    # --- With colld-bench and the peers' driver ---

    REAL = f"--bin {BUILD}/bin --sizes 8,1K --time 1"

    def lone_peer(self, defect: str) -> Configuration:
        return Configuration(defect, [str(BUILD / "bin/test-compare-peer")], {"DEFECT": defect})

    def test_the_driver_does_colld_bench_s_work(self) -> None:
        output = self.compare(f"{self.REAL} -n 1 --collective all --fresh", self.lone_peer("sound"))
        self.assertEqual(output.count("| Peer, sound |"), 2 * len(COLLECTIVES))

    def test_the_driver_finds_wrong_values(self) -> None:
        defects = ["short", "idle", "input"]
        output = self.compare(f"{self.REAL} -n 1", *map(self.lone_peer, defects), status=1)
        for defect in defects:
            self.assertRegex(output, rf"Peer, {defect} failed: \d+ wrong values at 8 B")

    def test_the_driver_refuses_to_run_without_the_other_ranks(self) -> None:
        peer = self.lone_peer("sound")
        peer.environment["PEER_RANKS"] = "2"
        self.compare(f"{self.REAL} -n 1", peer, status=1)
        self.assertIn("2 ranks were started, but this one is in a job of 1", self.errors)


if __name__ == "__main__":
    unittest.main()
