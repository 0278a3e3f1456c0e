"""Two nodes without a cluster key: python3 test_unclustered.py, with colld in PATH."""

import contextlib
import os
import subprocess
import sys
import tempfile

RANK = """
import sys, torch.distributed as dist
dist.init_process_group("colld", f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2)
"""

with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes:
    ranks = []
    for number in "01":
        socket = f"{folder}/{number}.sock"
        command = ["colld", "--socket", socket, "--set", "key_file=none"]
        daemon = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        processes.enter_context(daemon)
        processes.callback(daemon.terminate)
        assert daemon.stderr and "is ready" in daemon.stderr.readline()
        command = [sys.executable, "-c", RANK, folder, number]
        environment = os.environ | {"COLLD_SOCKET": socket}
        ranks.append(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
        processes.callback(ranks[-1].kill)
    for rank in ranks:
        said = rank.communicate(timeout=120)[1]
        assert rank.returncode == 1 and "do not form a cluster" in said, said
print("Both ranks said that their nodes form no cluster.")
