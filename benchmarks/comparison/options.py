"""The command line, and the manual."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

from .results import UNITS

COLLECTIVES = ("allreduce", "allgather", "reduce-scatter", "broadcast", "alltoall", "sendrecv")
PEERS = ("openmpi", "ucc", "mpich", "gloo", "oneccl")
SIZES = "8,1K,64K,1M,16M,128M"

DESCRIPTION = """\
Times colld and its peers side by side, and prints Markdown tables.

All contenders run in interleaved repeats, on float32 data that colld-bench's own code makes,
checks and times. A ratio is the peer's time over colld's, so above 1 colld is faster. Each peer
runs in its few best configurations, and the best peer is the fastest of them all at that size.

This is for host memory. For GPU memory and NCCL, see benchmarks/compare --gpu --help."""

EPILOG = """\
peers, installed in the cache on first use:
  openmpi   Open MPI 5, from conda-forge with micromamba; without that, the one on PATH
  ucc       UCC, through that Open MPI; it has no sendrecv
  mpich     MPICH 5, from conda-forge
  gloo      Gloo, from Debian; always over TCP, and its reduce-scatter works on a copy
  oneccl    oneCCL for CPUs, from PyPI (x86-64)

  A peer that cannot be installed, fails, or gives a wrong value is left out and named. One that
  reaches --timeout keeps the sizes that it finished; with --busy some would need many minutes. The
  saved JSON has every contender's command and environment.

  Peers and colld run in a network namespace that has only loopback, and on the CPUs that this
  script may use: choose them with taskset. With --tcp, a peer's data must be seen on loopback.

the work:
  Sizes are colld-bench's: the bytes of a rank's larger buffer, rounded to whole blocks. Broadcast
  is from rank 0 and in place, which is the only form that MPI has. The rest are out of place.
  sendrecv is a ring: each rank sends to the next and receives from the one before.

exit status:
  1 if colld fails or gives a wrong value, or if every peer of a table fails; 2 for bad usage.

examples:
  benchmarks/compare --memory malloc,shared --lane default,daemon --json two.json
  taskset -c 0,1 benchmarks/compare -n 4 --busy --timeout 30 --json busy.json
  benchmarks/compare --tcp --memory shared --peers openmpi,mpich
  benchmarks/compare --collective all --sizes 64K,1M,16M
  benchmarks/compare --load two.json busy.json --plot ratios.svg"""


class Options(argparse.Namespace):
    collective: list[str]
    ranks: int
    sizes: list[int]
    tcp: bool
    fresh: bool
    busy: bool
    peers: list[str]
    memory: list[str]
    lane: list[str]
    repeats: int
    time: int
    timeout: int
    json: Path | None
    plot: Path | None
    plot_times: bool
    load: list[Path]
    bin: Path | None
    mpicc: str | None
    mpirun: str | None
    cache: Path
    host_network: bool


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def setting(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return text


def size_list(text: str) -> list[int]:
    sizes = set()
    for item in text.split(","):
        found = re.fullmatch(r"(\d+)([KMG]?)(?:I?B)?", item.strip().upper())
        size = int(found[1]) * UNITS[found[2]] if found else 0
        if size == 0 or size % 4:
            raise argparse.ArgumentTypeError(f"{item!r} is not a size in whole floats, such as 64K")
        sizes.add(size)
    return sorted(sizes)


def list_of(*choices: str) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if text in ("all", "none"):
            return list(choices) if text == "all" else []
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(choices)}")
        return list(dict.fromkeys(text.split(",")))

    return parse


def output_path(text: str) -> Path:
    """Refuses before the measuring what would fail after it."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="benchmarks/compare",
        usage="%(prog)s [OPTION...]",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    def add_list(name: str, choices: tuple[str, ...], default: str, what: str) -> None:
        text = f"{what}{', '.join(choices)} or all (default: {default})"
        add(name, type=list_of(*choices), default=default, metavar="LIST", help=text)

    def add_number(*names: str, default: int, metavar: str, what: str) -> None:
        text = f"{what} (default: {default})"
        add(*names, type=positive, default=default, metavar=metavar, help=text)

    add = parser.add_argument_group("what to measure").add_argument
    add_list("--collective", COLLECTIVES, "allreduce", "")
    add_number("-n", "--ranks", default=2, metavar="N", what="may be more than the cores")
    add("--sizes", type=size_list, metavar="LIST", help=f"(default: {SIZES})")
    add("--tcp", action="store_true", help="TCP on loopback, with a daemon for each rank")
    add("--fresh", action="store_true", help="rewrite the input before each call, untimed")
    add("--busy", action="store_true", help="run one busy process beside every contender")

    add = parser.add_argument_group("contenders").add_argument
    add_list("--peers", PEERS, "all", "none, ")
    add_list("--memory", ("malloc", "shared"), "malloc", "colld's, shared being coll_mem_alloc: ")
    add_list("--lane", ("default", "daemon"), "default", "colld's: ")

    add = parser.add_argument_group("how long").add_argument
    add_number("--repeats", default=5, metavar="N", what="runs of each contender")
    add_number("--time", default=200, metavar="MS", what="of timed calls for each size")
    add_number("--timeout", default=300, metavar="SECONDS", what="for each run")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=output_path, metavar="FILE", help="save every repeat's times")
    add("--plot", type=output_path, metavar="FILE.svg", help="draw the ratios, a panel a table")
    add("--plot-times", action="store_true", help="draw the times instead")
    saved = "use saved times, and measure nothing; --collective, --peers, --memory and --lane pick"
    add("--load", type=Path, nargs="+", default=[], metavar="FILE", help=saved)

    add = parser.add_argument_group("the machine").add_argument
    add("--bin", type=Path, metavar="FOLDER", help="colld's programs (default: build them)")
    add("--mpicc", help="another Open MPI's compiler wrapper")
    add("--mpirun", help="that Open MPI's launcher")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colld"
    add("--cache", type=Path, default=cache, metavar="FOLDER", help="(default: %(default)s)")
    add("--host-network", action="store_true", help="no namespace: peers listen on any interface")
    return parser


def parse(arguments: list[str]) -> Options:
    parser = make_parser()
    options = parser.parse_args(arguments, Options())
    if options.load:
        parser.set_defaults(collective="all", memory="all", lane="all")
        options = parser.parse_args(arguments, Options())
        if options.sizes or options.tcp or options.fresh or options.busy:
            parser.error("--load takes no --sizes, --tcp, --fresh or --busy")
    if not (options.collective and options.memory and options.lane):
        parser.error("only --peers can be none")
    if bool(options.mpicc) != bool(options.mpirun):
        parser.error("give both --mpicc and --mpirun, or neither")
    if options.plot_times and not options.plot:
        parser.error("--plot-times needs --plot")
    if options.plot and options.plot.suffix != ".svg":
        parser.error("--plot takes a name that ends in .svg")
    options.sizes = options.sizes or size_list(SIZES)
    options.cache = options.cache.resolve()
    return options
