"""Each peer: its packages, its build, and the configurations in which it is fastest."""

import re
import shutil
import sysconfig
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from . import machine, packages
from .driver import CXX, Builder, library_flags
from .measuring import FOLDER, Contender
from .options import COLLECTIVES, Options
from .process import CompareError, note, run
from .results import Series

ALLREDUCE = ["allreduce"]
UCX_TCP = {"UCX_TLS": "tcp,self", "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}


def all_but(collective: str) -> list[str]:
    return [each for each in COLLECTIVES if each != collective]


@dataclass
class Configuration:
    label: str
    command: list[str]  # the launcher and the driver
    environment: dict[str, str] = field(default_factory=dict)
    collectives: Collection[str] = COLLECTIVES


@dataclass
class Peer:
    library: str
    name: str
    configurations: list[Configuration]
    failure: str = ""

    def contenders(self, options: Options, collective: str) -> list[Contender]:
        work = [FOLDER, collective, "fresh" if options.fresh else "reused", str(options.time)]
        # Outside a namespace of our own, loopback's counters tell nothing about the peer.
        checks = {"PEER_TCP": "1"} if options.tcp and not options.host_network else {}
        contenders = [
            Contender(
                Series(self.library, ", ".join(filter(None, [self.name, each.label]))),
                [*each.command, *work],
                each.environment | checks,
            )
            for each in self.configurations
            if collective in each.collectives
        ]
        reason = f"failed: {self.failure}" if self.failure else f"has no {collective}"
        return contenders or [Contender(Series(self.library, self.name, left_out=reason))]


# --- Placement ---


def crowded(options: Options) -> bool:
    return options.ranks > len(machine.list_cpus())


def bound(options: Options) -> dict[str, str]:
    """Has the driver bind each rank to one CPU."""
    cpus = machine.list_cpus()
    return {"PEER_CPUS": ",".join(str(cpus[rank % len(cpus)]) for rank in range(options.ranks))}


# --- Open MPI and UCC ---


def find_open_mpi(options: Options) -> tuple[str, str]:
    if options.mpicc and options.mpirun:
        return options.mpicc, options.mpirun
    try:
        prefix = packages.from_conda(options.cache / "openmpi-5", "openmpi=5")
    except CompareError as error:
        if not (shutil.which("mpicc") and shutil.which("mpirun")):
            raise
        note(f"using the Open MPI on PATH, which may be older and slower: {error}")
        return "mpicc", "mpirun"
    return str(prefix / "bin/mpicc"), str(prefix / "bin/mpirun")


class OpenMpi:
    PML_UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"

    def __init__(self, options: Options, builder: Builder) -> None:
        self.options = options
        mpicc, self.mpirun = find_open_mpi(options)
        version = run([self.mpirun, "--version"], 60)
        found = re.search(r"\((?:Open MPI|OpenRTE)\) ((\d+)\S*)", version)
        if not found:
            raise CompareError(f"{self.mpirun} is not Open MPI's")
        self.name, self.before_5 = f"Open MPI {found[1]}", int(found[2]) < 5
        self.program = builder.build("openmpi", mpicc, "mpi.c", [])
        self.ucx = UCX_TCP if options.tcp else {"UCX_TLS": "sm,self"}

    def has(self, component: str) -> bool:
        info = Path(shutil.which(self.mpirun) or self.mpirun).with_name("ompi_info")
        return info.exists() and f"mca:{component}:" in run([info, "--parsable"], 120)

    def command(self, flags: str) -> list[str]:
        """The driver binds, since mpirun would leave the CPUs that taskset chose."""
        launch = f"-n {self.options.ranks} --allow-run-as-root --oversubscribe --bind-to none"
        waiting = f"--mca mpi_yield_when_idle {int(crowded(self.options))}"
        return [self.mpirun, *f"{launch} {waiting} {flags}".split(), self.program]


def open_mpi(options: Options, builder: Builder) -> tuple[str, list[Configuration]]:
    mpi, cpus = OpenMpi(options, builder), bound(options)
    shared = "vader" if mpi.before_5 else "sm"
    transport = "tcp --mca btl_tcp_if_include lo" if options.tcp else shared
    ob1 = f"--mca pml ob1 --mca btl self,{transport}"
    no_cma = "--mca btl_vader_single_copy_mechanism none" if mpi.before_5 else "--mca smsc ^cma"
    ring = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 5"
    label = "algorithm 5" if options.tcp else "algorithm 5, no CMA"
    configurations = [
        Configuration("", mpi.command(ob1), cpus),
        Configuration(label, mpi.command(f"{ob1} {ring} {no_cma}"), cpus, ALLREDUCE),
    ]
    if not options.tcp:
        command = mpi.command(f"{ob1} {no_cma}")
        configurations.append(Configuration("no CMA", command, cpus, all_but("allreduce")))
    if "sendrecv" in options.collective and mpi.has("pml:ucx"):
        command = mpi.command(mpi.PML_UCX)
        configurations.append(Configuration("UCX", command, cpus | mpi.ucx, ["sendrecv"]))
    if options.busy:
        configurations.append(Configuration("unbound", mpi.command(ob1)))
    return mpi.name, configurations


def ucc(options: Options, builder: Builder) -> tuple[str, list[Configuration]]:
    mpi = OpenMpi(options, builder)
    if not mpi.has("coll:ucc"):
        raise CompareError(f"{mpi.name} was built without it")
    package = next(Path(mpi.mpirun).parent.parent.glob("conda-meta/ucc-*.json"), None)
    name = f"UCC {package.name.split('-')[1]}" if package else f"UCC in {mpi.name}"
    command = mpi.command(f"{mpi.PML_UCX} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100")
    return name, [Configuration("", command, bound(options) | mpi.ucx, all_but("sendrecv"))]


# --- MPICH ---


def mpich(options: Options, builder: Builder) -> tuple[str, list[Configuration]]:
    prefix = packages.from_conda(options.cache / "mpich-5", "mpich=5")
    version = run([prefix / "bin/mpichversion", "--version"], 60).split()[2]
    program = builder.build("mpich", prefix / "bin/mpicc", "mpi.c", library_flags(prefix / "lib"))
    # Hydra gives each rank a session. Where Linux shares processors between sessions (autogroups),
    # such a rank cannot yield to another, and ranks that share a core are a hundred times slower.
    shares = crowded(options) or options.busy
    launcher, *flags = ("gforker" if shares else "hydra -launcher fork -iface lo").split()
    command = [f"{prefix}/bin/mpiexec.{launcher}", *flags, "-n", str(options.ranks), program]
    common = bound(options)
    if crowded(options):
        common |= {"MPIR_CVAR_POLLS_BEFORE_YIELD": "1"}
    if options.tcp:
        common |= {"MPIR_CVAR_NOLOCAL": "1"}
        variants = {
            "UCX": {"MPIR_CVAR_CH4_NETMOD": "ucx", **UCX_TCP},
            "libfabric": {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"},
        }
    else:
        ofi = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "shm"}
        # Its own shared-memory collectives never yield, so ranks that share a core take seconds.
        variants = {} if crowded(options) else {"": ofi}
        variants["point-to-point"] = {"MPIR_CVAR_DEVICE_COLLECTIVES": "none"}
    return f"MPICH {version}", [
        Configuration(label, command, common | settings) for label, settings in variants.items()
    ]


# --- Gloo ---


def gloo(options: Options, builder: Builder) -> tuple[str, list[Configuration]]:
    prefix = packages.from_debian(options.cache / "gloo", ["libgloo-dev", "libgloo0"])
    package = next(prefix.glob("libgloo0_*.deb"))
    version = re.sub(r".*~|\.\w+-.*", "", run(["dpkg-deb", "--field", package, "Version"], 60))
    folders = [prefix / "usr/lib", prefix / "usr/lib" / sysconfig.get_config_var("MULTIARCH")]
    # Its sums are in headers, so they are as fast as these flags make them.
    flags = ["-std=c++17", "-O3", "-march=native", "-isystem", str(prefix / "usr/include")]
    program = builder.build("gloo", CXX, "gloo.cc", [*flags, *library_flags(*folders), "-lgloo"])
    # It has no launcher. colld-run's daemon sleeps throughout.
    launcher = str(builder.programs / "colld-run")
    command = [launcher, "--private", "-n", str(options.ranks), "--", program]
    halving = {"PEER_ALGORITHM": "halving-doubling"}
    return f"Gloo {version.strip()}", [
        Configuration("", command),
        Configuration("halving-doubling", command, halving, ALLREDUCE),
    ]


# --- oneCCL ---

ONECCL = "2022.2.0"
# Without their dependencies, which are a gigabyte of GPU code. The shared library needs a GPU,
# so the driver links the archive for CPUs.
ONECCL_PACKAGES = [
    f"oneccl-devel=={ONECCL}",
    "impi-rt==2021.19.3",
    "modified-libfabric==2.6.14",
    "intel-cmplr-lib-rt==2026.2.1",
]
# The fastest of its own; "direct" is Intel MPI's. As a transport, Intel MPI beats libfabric.
ONECCL_ALGORITHMS = {
    "CCL_ALLREDUCE": "ring",
    "CCL_ALLGATHER": "ring",
    "CCL_REDUCE_SCATTER": "naive",
    "CCL_BCAST": "naive",
    "CCL_ALLTOALL": "scatter",
}


def oneccl(options: Options, builder: Builder) -> tuple[str, list[Configuration]]:
    prefix = packages.from_pypi(options.cache / f"oneccl-{ONECCL}", ONECCL_PACKAGES)
    flags = ["-std=c++17", "-isystem", str(prefix / "include"), *library_flags(prefix / "lib")]
    flags += [str(prefix / "lib/ccl/cpu/lib/libccl.a"), "-l:libintlc.so.5", "-lhwloc", "-pthread"]
    program = builder.build("oneccl", CXX, "oneccl.cc", flags)
    hydra = f"-launcher fork -iface lo -localhost 127.0.0.1 -hosts 127.0.0.1 -n {options.ranks}"
    command = [str(prefix / "bin/mpiexec.hydra"), *hydra.split(), program]
    common = bound(options) | {
        "CCL_ROOT": str(prefix),
        "CCL_KVS_IFACE": "lo",
        "CCL_ATL_TRANSPORT": "mpi",
        "CCL_ATL_SYNC_COLL": "1",
        # A worker thread would have to share the rank's core.
        "CCL_WORKER_OFFLOAD": "0",
        "I_MPI_ROOT": str(prefix),
        "I_MPI_PIN": "0",
        "I_MPI_MALLOC": "0",  # glibc's, which is told to keep freed memory
        "I_MPI_FABRICS": "ofi" if options.tcp else "shm",
        "FI_PROVIDER": "tcp",
        "FI_PROVIDER_PATH": str(prefix / "lib/libfabric"),
    }
    if options.tcp:
        common |= {"I_MPI_COLL_INTRANODE": "pt2pt"}
    if crowded(options):
        common |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    direct = dict.fromkeys(ONECCL_ALGORITHMS, "direct")
    configurations = [Configuration("direct", command, common | direct, all_but("sendrecv"))]
    if crowded(options):
        # Outside Intel MPI's collectives, only its worker thread yields.
        worker = {"CCL_WORKER_OFFLOAD": "1", "CCL_YIELD": "sched_yield", "CCL_SPIN_COUNT": "1"}
        configurations.append(Configuration("worker", command, common | worker, ["sendrecv"]))
    else:
        configurations.append(Configuration("own algorithms", command, common | ONECCL_ALGORITHMS))
    return f"oneCCL {ONECCL}", configurations


# --- All of them ---

Recipe = Callable[[Options, Builder], tuple[str, list[Configuration]]]
RECIPES: dict[str, tuple[str, Recipe]] = {
    "openmpi": ("Open MPI", open_mpi),
    "ucc": ("UCC", ucc),
    "mpich": ("MPICH", mpich),
    "gloo": ("Gloo", gloo),
    "oneccl": ("oneCCL", oneccl),
}


def prepare(options: Options, programs: Path, work: Path) -> list[Peer]:
    builder, peers = Builder(programs, work), []
    for library in options.peers:
        name, recipe = RECIPES[library]
        note(f"preparing {name}")
        try:
            peers.append(Peer(library, *recipe(options, builder)))
        except CompareError as error:
            note(f"leaving out {name}: {error}")
            peers.append(Peer(library, name, [], str(error).splitlines()[0]))
    return peers
