"""The processes of the race: each library's ranks, and the MPS server. They wait between orders."""

import contextlib
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..process import CompareError, note, run, started
from .cells import COLLD, KIB, MIB, NCCL, Placement
from .options import Options

MPS_CONTROL = "nvidia-cuda-mps-control"
# NCCL takes ranks with different host ids for different nodes, and talks by TCP between them.
ACROSS_NODES = (
    *("--nodes", "2", "--bind", "none", "--set", "trusted_interfaces=lo", "--"),
    *("sh", "-c", 'exec env "NCCL_HOSTID=node$COLL_NODE" "$@"', "sh"),
)
START_FACTOR = 6  # of --timeout, since the driver may have to compile the kernels


class HungError(CompareError):
    pass


@dataclass
class Launch:
    """How ranks are started. Those that run already serve for as long as this stays the same."""

    ranks: int
    library: Path
    own_gpus: bool = False
    mps: bool = False
    has_nodes: bool = False
    environment: dict[str, str] = field(default_factory=dict)  # of the daemon and the ranks
    rank_environment: dict[str, str] = field(default_factory=dict)


class Machine:
    def __init__(self, options: Options, programs: Path) -> None:
        self.options, self.programs = options, programs
        ours = sorted(programs.parent.glob("lib*/colld/libnccl.so.2"))
        ours += programs.parent.glob("lib/*/colld/libnccl.so.2")
        if not ours:
            raise CompareError(f"there is no lib/colld/libnccl.so.2 in {programs.parent}")
        self.libraries = ({NCCL: options.nccl} if options.nccl else {}) | {COLLD: ours[0]}
        found = run([programs / "gpu-race", "--gpus"], START_FACTOR * options.timeout)
        count, self.gpu_name = found.strip().split(" ", 1)
        self.gpus = int(count)

    def launch(self, library: str, placement: Placement, ranks: int) -> Launch:
        launch = Launch(ranks, self.libraries[library], has_nodes=placement.has_nodes)
        settings = {"NCCL_SOCKET_IFNAME": "lo"}
        if library == NCCL and placement is Placement.NODES_TUNED:
            settings["NCCL_SOCKET_NTHREADS"] = str(max(1, 8 // ranks))
            settings["NCCL_NSOCKS_PERTHREAD"] = "2"
        launch.own_gpus = placement.has_own_gpus and ranks <= self.gpus
        if not launch.own_gpus:
            launch.mps = placement is not Placement.SHARED_NO_MPS
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            hidden = library == NCCL or placement.has_own_gpus
            launch.environment["CUDA_VISIBLE_DEVICES"] = "" if hidden else first
            launch.rank_environment["CUDA_VISIBLE_DEVICES"] = first
            if library == NCCL:
                # All ranks' blocks must fit on the GPU at once, or they wait for each other.
                settings["NCCL_MAX_CTAS"] = str(max(1, min(32, 128 // ranks)))
                settings["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        launch.rank_environment |= {k: v for k, v in settings.items() if k not in os.environ}
        return launch

    def command(self, launch: Launch, folder: str) -> list[str]:
        options = self.options
        capacity = max(options.sizes[-1] + KIB, options.groups[-1] * KIB, MIB)
        capacity += -capacity % (2 * MIB)  # as caching allocators do, so that it has large pages
        words = [
            *(self.programs / "colld-run", "-n", launch.ranks, "--private"),
            *(ACROSS_NODES if launch.has_nodes else ("--", "env")),
            *(f"{name}={value}" for name, value in launch.rank_environment.items()),
            *(self.programs / "gpu-race", launch.library, options.cublas, f"{folder}/meeting"),
            *("own" if launch.own_gpus else "shared", capacity),
        ]
        return [str(word) for word in words]


@contextlib.contextmanager
def mps_server() -> Iterator[str]:
    """Starts a private one, and gives the folder by which clients find it."""
    with tempfile.TemporaryDirectory(prefix="colld-mps.", ignore_cleanup_errors=True) as folder:
        environment = os.environ.copy()
        environment["CUDA_MPS_PIPE_DIRECTORY"] = environment["CUDA_MPS_LOG_DIRECTORY"] = folder
        # Clients would number the GPUs among those that the server sees.
        environment.pop("CUDA_VISIBLE_DEVICES", None)

        def control(arguments: list[str], text: bytes) -> None:
            # No pipe for its output, which the daemon would keep open.
            subprocess.run(
                [MPS_CONTROL, *arguments],
                input=text,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                timeout=15,
                check=True,
            )

        try:
            control(["-d"], b"")
        except (OSError, subprocess.SubprocessError) as error:
            raise CompareError(f"cannot start MPS: {error}") from None
        try:
            yield folder
        finally:
            try:
                control([], b"quit\n")
            except (OSError, subprocess.SubprocessError) as error:
                note(f"the MPS server may still run: {error}")


class Job:
    """One library's ranks, from their start until stop()."""

    def __init__(self, machine: Machine, launch: Launch, mps_folder: str | None) -> None:
        self.launch = launch
        self.version = 0  # known once the ranks are ready
        self.orders = 0
        self.unread = b""
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="colld-compare."))
            environment = dict(launch.environment)
            if not launch.own_gpus:  # A folder with no server keeps the machine's own MPS out.
                environment["CUDA_MPS_PIPE_DIRECTORY"] = mps_folder or folder
            command = machine.command(launch, folder)
            self.process = stack.enter_context(started(command, environment, dialogue=True))
            self.stack = stack.pop_all()

    def read_line(self, deadline: float) -> str:
        assert self.process.stdout
        output = self.process.stdout.fileno()
        while b"\n" not in self.unread:
            left = deadline - time.monotonic()
            if left <= 0 or not select.select([output], [], [], left)[0]:
                raise TimeoutError
            if not (more := os.read(output, 1 << 16)):
                raise EOFError
            self.unread += more
        line, self.unread = self.unread.split(b"\n", 1)
        return line.decode(errors="replace").strip()

    def read_answer(self, timeout: float) -> str:
        """Other lines are the library's or colld-run's, and the last may explain a failure."""
        deadline, last = time.monotonic() + timeout, ""
        try:
            while not (line := self.read_line(deadline)).startswith("= "):
                if line.startswith("gpu-race: "):
                    raise CompareError(line.removeprefix("gpu-race: "))
                last = line or last
        except TimeoutError:
            raise HungError(f"no answer in {timeout} s{last and ', after: '}{last}") from None
        except EOFError:
            raise CompareError(last or "the ranks ended") from None
        return line.removeprefix("= ")

    def await_ready(self, timeout: float) -> None:
        _, version, concurrent = self.read_answer(timeout).split()
        if not self.launch.own_gpus and self.launch.mps != (concurrent == "1"):
            raise CompareError(f"the driver says that MPS is {'off' if self.launch.mps else 'on'}")
        self.version = int(version)

    def ask(self, order: str, timeout: float) -> str:
        assert self.process.stdin
        self.orders += 1
        with contextlib.suppress(BrokenPipeError):  # Their output says why they ended.
            os.write(self.process.stdin.fileno(), f"{order}\n".encode())
        return self.read_answer(timeout)

    def dismiss(self) -> None:
        """Ranks that wait for an order now end by themselves."""
        assert self.process.stdin
        self.process.stdin.close()

    def stop(self, patience: float) -> None:
        self.dismiss()
        with self.stack, contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
