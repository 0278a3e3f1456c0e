"""The nodes as one: their agents, their private daemons, and ranks on all of them."""

import base64
import os
import re
import secrets
import shlex
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from ..process import CompareError, assignments, run
from . import launchers
from .nodes import GRACE_SECONDS, STOP_SECONDS, Node, Step, run_on_each
from .options import Options

FORWARDED = re.compile(
    r"(NCCL|FI|UCX)_|COLL_(LANE|ORDER|HIP_LIBRARY|\w*TIMEOUT_MS)|LD_LIBRARY_PATH"
)
SHOWN_NODES = 2
# It keeps colld-run's daemon alive until its input ends.
HOLD_DAEMON = 'echo "socket $COLLD_SOCKET"; "$0" status --json; exec cat'
# Nodes may share the folder, so each writes under a name of its own first.
WRITE_FILE = 'umask 77; base64 -d >"$0.$1" && chmod $2 "$0.$1" && mv "$0.$1" "$0"'
NUMBER_RANKS = 'exec env COLL_RANK=$((COLL_RANK + $0)) "$@"'


def forwarded_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if FORWARDED.match(name)}


def format_commands(commands: Mapping[Node, list[str]]) -> str:
    if len(commands) == 1:
        return shlex.join(*commands.values())
    lines = [f"{node.name}$ {shlex.join(words)}" for node, words in commands.items()]
    more = ["# and likewise on the other nodes"] if len(lines) > SHOWN_NODES else []
    return "\n".join(lines[:SHOWN_NODES] + more)


class Cluster:
    """One node gets a new daemon for each job. Several keep theirs until a job fails."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.nodes: list[Node] = []
        self.folder = Path(tempfile.gettempdir(), f"colld-report.{secrets.token_hex(6)}")
        self.daemons: dict[Node, Step] = {}
        self.sockets: dict[Node, str] = {}
        self.addresses: dict[Node, str] = {}
        self.settings = ["trusted_interfaces=*", *options.set]

    def program(self, name: str) -> str:
        return str(self.options.bin / name)

    @property
    def is_on_loopback(self) -> bool:
        return all(launchers.is_loopback(node.name) for node in self.nodes)

    @property
    def is_this_machine(self) -> bool:
        return all(launchers.is_here(node.name) for node in self.nodes)

    def host(self, node: Node) -> str:
        """As the other nodes call it."""
        return "127.0.0.1" if self.is_on_loopback or len(self.nodes) == 1 else node.name

    def open(self) -> None:
        hosts = launchers.list_hosts(self.options)
        for host, shell in zip(hosts, launchers.shells(self.options, hosts), strict=True):
            self.nodes.append(Node(host, shell, 2 * self.options.timeout))
        deadline = time.monotonic() + 2 * self.options.timeout
        nccl = self.options.nccl if "gpu" in (self.options.memory or ["gpu"]) else "none"
        if nccl and nccl != "none":
            nccl = str(Path(nccl).absolute())
        for node in self.nodes:
            node.read_greeting(deadline)
            node.tell(environment=forwarded_environment(), folder=str(self.folder), nccl=nccl)
        for node in self.nodes:
            node.facts = node.read_greeting(deadline)
        if len(self.nodes) > 1:
            with tempfile.TemporaryDirectory(prefix="colld-report.") as folder:
                run([self.program("colld-ctl"), "keygen", key := Path(folder, "key")], 60)
                self.copy(key)

    def close(self) -> None:
        for node in self.nodes:
            node.agent.dismiss()
        deadline = time.monotonic() + STOP_SECONDS
        for node in self.nodes:
            node.agent.stop(max(0, deadline - time.monotonic()))

    def copy(self, source: Path) -> Path:
        """Gives every node the file, which only this user can read, and returns its path there."""
        target, data = self.folder / source.name, base64.b64encode(source.read_bytes()).decode()
        mode = f"{source.stat().st_mode & 0o700:o}"
        commands = {
            node: ["sh", "-c", WRITE_FILE, str(target), str(index), mode]
            for index, node in enumerate(self.nodes)
        }
        for node, (status, output) in run_on_each(commands, self.options.timeout, data).items():
            if status != 0:
                raise CompareError(f"cannot write {target} on {node.name}: {output}")
        return target

    # --- Daemons ---

    def private_daemon(self, ranks: int, *settings: str) -> list[str]:
        words = [self.program("colld-run"), "-n", str(ranks), "--private"]
        return [*words, *(f"--set={each}" for each in (*settings, *self.settings)), "--"]

    def daemon_command(self, node: Node) -> list[str]:
        listen = f"listen={'127.0.0.1' if self.is_on_loopback else '*'}:0"
        settings = (f"key_file={self.folder}/key", "peer_ports=1024-65535")
        colld_run = self.private_daemon(1, listen, f"node_name={node.name[:64]}", *settings)
        return [*colld_run, "sh", "-c", HOLD_DAEMON, self.program("colld-ctl")]

    def await_daemon(self, node: Node, deadline: float) -> None:
        lines = [""]
        try:
            while not (found := re.search(r'"listen": ".*:(\d+)"', lines[-1])):
                lines.append(self.daemons[node].read_line(deadline))
                if lines[-1].startswith("socket "):
                    self.sockets[node] = lines[-1].removeprefix("socket ")
        except (TimeoutError, EOFError):
            self.stop_daemons()
            cause = "\n".join(lines[:8])
            raise CompareError(f"the daemon of {node.name} did not start:{cause}") from None
        self.addresses[node] = f"{self.host(node)}:{found[1]}"

    def start_daemons(self) -> None:
        if len(self.nodes) > 1 and not self.daemons:
            self.daemons = {n: Step({n: self.daemon_command(n)}, {}) for n in self.nodes}
            deadline = time.monotonic() + self.options.timeout
            for node in self.nodes:
                self.await_daemon(node, deadline)

    def stop_daemons(self) -> None:
        daemons, self.daemons = self.daemons.values(), {}
        for daemon in daemons:
            daemon.dismiss()
        for daemon in daemons:
            daemon.stop(GRACE_SECONDS)

    # --- Ranks ---

    def beside_daemon(self, node: Node, ranks: int = 1) -> list[str]:
        """The start of a command, whose rest then finds the node's daemon."""
        self.start_daemons()
        if len(self.nodes) == 1:
            return self.private_daemon(ranks)
        return [self.program("colld-run"), "-n", str(ranks), "--socket", self.sockets[node], "--"]

    def start_ranks(
        self, ranks: Mapping[Node, int], words: list[str], hidden: Mapping[str, str] | None = None
    ) -> tuple[Step, str]:
        """Also gives the commands, for people. `hidden` is an environment that they do not show."""
        commands, first, name = {}, 0, f"report-{secrets.token_hex(4)}"
        for node, count in ranks.items():
            commands[node] = self.beside_daemon(node, count)
            if len(self.nodes) > 1:
                job = f"{name}@{self.addresses[self.nodes[0]]}"
                variables = assignments({"COLL_SIZE": str(sum(ranks.values())), "COLL_JOB": job})
                commands[node] += ["sh", "-c", NUMBER_RANKS, str(first), *variables]
            commands[node] += words
            first += count
        return Step(commands, hidden or {}), format_commands(commands)
