"""What the nodes have, and whether each works by itself and reaches the first."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..process import CompareError
from .cluster import Cluster, format_commands
from .findings import Check, Findings
from .nodes import Node, run_on_each

MOST_HOST_RANKS = 8


def parse_object(output: str) -> dict[str, Any]:
    """Empty if there is none. Warnings may come before and after it."""
    start = re.search(r"^\{", output, re.MULTILINE)
    try:
        return dict(json.JSONDecoder().raw_decode(output, start.start())[0]) if start else {}
    except ValueError:
        return {}


def ask_daemons(cluster: Cluster, nodes: list[Node], *words: str) -> dict[Node, list[str]]:
    return {n: [*cluster.beside_daemon(n), cluster.program("colld-ctl"), *words] for n in nodes}


def judge(check: Check, status: int | None, output: str, cause: str = "") -> None:
    check.verdict = "hung" if status is None else "failed" if status else "passed"
    check.detail = cause or output[-1000:]


def check_links(cluster: Cluster, findings: Findings) -> None:
    first, *others = cluster.nodes
    cluster.start_daemons()
    for node in others:  # One at a time, since each loads the first node's link.
        commands = ask_daemons(cluster, [node], "ping", cluster.addresses[first], "--json")
        check = Check("Links", f"{node.name} to {first.name}", "ping")
        check.command = format_commands(commands)
        findings.checks.append(check)
        status, output = run_on_each(commands, cluster.options.timeout)[node]
        ping = parse_object(output)
        judge(check, status, output, ping.get("error") or "")
        if status == 0:
            figures = "{round_trip_us:.1f} µs round trip, {gb_per_s:.2f} GB/s, provider {provider}"
            check.detail = figures.format_map(ping)


def usable_gpus(topology: dict[str, Any]) -> list[dict[str, Any]]:
    """Only the first vendor's, as colld-bench takes them."""
    gpus = [gpu for gpu in topology["gpus"] if not gpu["error"]]
    return [gpu for gpu in gpus if gpu["vendor"] == gpus[0]["vendor"]]


def describe_nodes(cluster: Cluster) -> None:
    for flags in (["--json"], []):
        commands = ask_daemons(cluster, cluster.nodes, "topology", *flags)
        for node, (status, output) in run_on_each(commands, cluster.options.timeout).items():
            if status != 0:
                cause = output or "no answer in time"
                raise CompareError(f"colld-ctl topology failed on {node.name}: {cause}")
            if flags:
                node.gpus = usable_gpus(parse_object(output))
            else:
                node.topology = output


def selftest(cluster: Cluster, findings: Findings) -> None:
    command = [cluster.program("colld-ctl"), "selftest", "--json"]
    command += ["--timeout", str(cluster.options.timeout)]
    commands = dict.fromkeys(cluster.nodes, command)
    timeout = cluster.options.timeout * (3 + max(len(node.gpus) for node in cluster.nodes))
    for node, (status, output) in run_on_each(commands, timeout).items():
        shown, checks = format_commands({node: command}), []
        for device in parse_object(output).get("devices", []):
            table = "Selftest of the GPUs" if "ordinal" in device else "Selftest of the CPUs"
            row = f"{node.name}, {device['backend']} {device.get('ordinal', '')}".strip()
            checks += [
                Check(table, row, each["name"], each["result"], each.get("reason", ""), shown)
                for each in device["checks"]
            ]
        if status != 0 and not any(check.verdict == "failed" for check in checks):
            checks.append(Check("Selftest", node.name, "selftest", command=shown))
            judge(checks[-1], status, output)
        findings.checks += checks


def place_ranks(cluster: Cluster) -> tuple[Mapping[Node, int], Mapping[Node, int]]:
    """Each node's ranks on host memory, and those on GPUs."""
    nodes = cluster.nodes
    cores = min(MOST_HOST_RANKS, *(node.facts["cores"] for node in nodes))
    usual = max(len(node.gpus) for node in nodes) or cores
    each = cluster.options.ranks or max(usual, 2 if len(nodes) == 1 else 1)
    # Only on this machine can the race start the MPS server that a shared GPU needs.
    may_share = len(nodes) == 1 and cluster.is_this_machine
    on_gpus = {n: each if may_share else min(each, len(n.gpus)) for n in nodes if n.gpus}
    return dict.fromkeys(nodes, each), on_gpus
