"""One run of colld-bench or of the peers' driver, which print a line of JSON after each size."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..measuring import parse_rows
from ..process import CompareError, Talk

KEPT_LINES, KEPT_LETTERS = 12, 400
MOST_HANGS = 3  # of a kind, after which the rest of it is skipped

Start = Callable[[], tuple[Talk, str]]  # also gives the command


@dataclass
class Sweep:
    command: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)
    fault: str = ""  # failed or hung, after the rows
    cause: str = ""


def read_rows(talk: Talk, result: Sweep, timeout: float) -> None:
    deadline, others, patience = time.monotonic() + timeout, list[str](), 0.0
    try:
        while True:
            line = talk.read_line(deadline)
            if rows := parse_rows(line):
                result.rows += rows
                deadline = time.monotonic() + timeout
            elif line:  # The first failure is the cause, unless warnings came before it.
                others.append(line[:KEPT_LETTERS])
                del others[KEPT_LINES // 2 : -KEPT_LINES // 2]
    except TimeoutError:
        result.fault, result.cause = "hung", "\n".join([f"no result in {timeout} s", *others])
    except EOFError:
        patience = timeout
    finally:
        status = talk.stop(patience)
    # colld-bench goes on after a wrong value, and then exits with 1.
    explained = any(row["wrong"] for row in result.rows) and status == 1
    if not result.fault and (not result.rows or (status and not explained)):
        result.fault = "failed"
    if result.fault != "hung":
        result.cause = "\n".join([f"it ended with status {status}", *others])


def sweep(start: Start, timeout: float) -> Sweep:
    try:
        talk, command = start()
    except CompareError as error:
        return Sweep(fault="failed", cause=str(error))
    read_rows(talk, result := Sweep(command), timeout)
    return result
