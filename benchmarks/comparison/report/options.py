"""The command line, and the manual."""

import argparse
import datetime
import os
import re
import shlex
from pathlib import Path

from ..options import COLLECTIVES, list_of, output_path, positive, setting, size_list
from ..process import ROOT

CHECKED = (
    *COLLECTIVES,
    *("reduce", "gather", "scatter", "allgatherv", "reduce-scatterv", "alltoallv", "gatherv"),
    *("scatterv", "barrier", "experts"),
)
SIZES, QUICK_SIZES = "8,1K,8K,64K,1M,16M,128M", "1K,64K,1M,16M"

DESCRIPTION = """\
Checks every collective on your nodes and GPUs, races the installed NCCL and MPI, and writes one
HTML file with the verdicts, plots, machines and commands.

Start it once. It starts daemons and ranks of its own, needs no root, and downloads nothing. Each
node needs colld at the same path, and Python 3.11. Without NCCL or MPI, colld is timed alone."""

EPILOG = """\
A call that is wrong, fails or hangs is recorded, and the run goes on. After Ctrl-C, the report has
what was done. The exit status is 1 if a call of any library was wrong, failed or hung; else 130
after an interruption; and 2 for bad usage.

Examples:
  colld-report --quick
  colld-report --nccl /opt/nccl/lib/libnccl.so.2 --label "rack 4" -o rack4.html
  salloc -N 4 --exclusive --gpus-per-node 8 colld-report
  colld-report --hosts node1,node2 --set 'interfaces=ib*'
  colld-report --hostfile $PBS_NODEFILE --launcher mpirun"""


class Options(argparse.Namespace):
    hosts: list[str] | None
    launcher: list[str] | None
    ranks: int | None
    set: list[str]
    quick: bool
    memory: list[str]
    collective: list[str]
    sizes: list[int]
    repeats: int
    timeout: int
    nccl: str | None
    mpicc: str | None
    mpirun: list[str] | None
    output: Path
    label: str
    bin: Path
    version: bool


def host_names(names: list[str]) -> list[str]:
    for name in names:
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            raise argparse.ArgumentTypeError(f"{name!r} is not a host's name or IPv4 address")
    if not names:
        raise argparse.ArgumentTypeError("it names no host")
    return names


def host_list(text: str) -> list[str]:
    return host_names(text.replace(",", " ").split())


def host_file(path: str) -> list[str]:
    """As MPI and PBS write them: a host may come again, or be followed by its slots."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read it: {error}") from None
    names = (re.split(r"[\s:#]", line.strip())[0] for line in lines)
    return host_names(list(dict.fromkeys(filter(None, names))))


def command_words(text: str) -> list[str]:
    if words := shlex.split(text):
        return words
    raise argparse.ArgumentTypeError("it is empty")


def add_nodes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Where (default: the Slurm job's nodes, else this machine)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--hosts", type=host_list, metavar="LIST", help="names that all of the nodes can resolve")
    add("--hostfile", type=host_file, dest="hosts", metavar="FILE", help="a name on each line")
    add = group.add_argument
    how = "how to reach a node: ssh, srun, mpirun, or any command that runs its last argument on "
    how += "{host} (default: srun in a Slurm job, else ssh)"
    add("--launcher", type=command_words, metavar="COMMAND", help=how)
    many = "on each node (default: one for each GPU; with none, for each core up to 8)"
    add("-n", "--ranks", type=positive, metavar="N", help=many)
    what = (
        "a setting for the daemons; they start with trusted_interfaces=*, as peers do not encrypt"
    )
    add("--set", type=setting, action="append", default=[], metavar="NAME=VALUE", help=what)


def add_work(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("What").add_argument
    add(
        "--quick", action="store_true", help="fewer kinds of memory, sizes and repeats; no selftest"
    )
    add("--memory", type=list_of("host", "gpu"), metavar="LIST", help="host, gpu (default: both)")
    which = "as colld-bench names them (default: all)"
    add("--collective", type=list_of(*CHECKED), default="all", metavar="LIST", help=which)
    add("--sizes", type=size_list, metavar="LIST", help=f"of the races (default: {SIZES})")
    add("--repeats", type=positive, metavar="N", help="turns of each library (default: 3)")
    patience = "after which a size counts as hung (default: 60)"
    add("--timeout", type=positive, default=60, metavar="SECONDS", help=patience)

    add = parser.add_argument_group("Peers (none leaves one out)").add_argument
    add("--nccl", metavar="FILE", help="(default: the loader's, CUDA's or pip's libnccl.so.2)")
    add("--mpicc", metavar="PROGRAM", help="MPI's compiler (default: mpicc)")
    starts = "MPI's launcher, with any options (default: the mpirun beside mpicc, else srun)"
    add("--mpirun", type=command_words, metavar="COMMAND", help=starts)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="colld-report",
        usage=argparse.SUPPRESS,
        description=f"Usage: colld-report [OPTION...]\n{DESCRIPTION}",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    add_nodes(parser)
    add_work(parser)
    add = parser.add_argument_group("Other options").add_argument
    name = datetime.datetime.now().strftime("colld-report-%Y%m%d-%H%M%S.html")
    dated = "(default: colld-report-DATE-TIME.html)"
    add("-o", "--output", type=output_path, default=name, metavar="FILE", help=dated)
    add("--label", default="", metavar="TEXT", help="for the report's title")
    built = ROOT / (os.environ.get("COLLD_BUILD_DIR") or "build") / "bin"
    programs = Path(os.environ.get("COLLD_REPORT_BIN") or built)
    add("--bin", type=Path, default=programs, metavar="FOLDER", help="another colld's programs")
    add("-h", "--help", action="help", help="show this help")
    add("--version", action="store_true", help="show the version")
    return parser


def parse(arguments: list[str]) -> Options:
    parser = make_parser()
    options = parser.parse_args(arguments, Options())
    if options.memory == [] or not options.collective:
        parser.error("--memory and --collective cannot be none")
    if not (options.bin / "colld-bench").exists():
        parser.error(f"there is no colld-bench in {options.bin}: run scripts/build, or give --bin")
    options.bin = options.bin.resolve()
    options.sizes = options.sizes or size_list(QUICK_SIZES if options.quick else SIZES)
    options.repeats = options.repeats or (1 if options.quick else 3)
    return options
