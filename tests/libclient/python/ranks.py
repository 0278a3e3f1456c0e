"""Runs a module's tests on every rank that colld-run has started, in the order of their text."""

import contextlib
import faulthandler
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from unittest import SkipTest

RANK = int(os.environ["COLL_RANK"])
SIZE = int(os.environ["COLL_SIZE"])
LAST = SIZE - 1


def allow_death() -> None:
    """Goes on in a child, so that colld-run does not take the last rank's SIGKILL for a failure."""
    if RANK == LAST and (child := os.fork()):
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(0 if status == -signal.SIGKILL else status)


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def await_true(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline, "the condition has not come true"
        time.sleep(0.01)


def await_clients(count: int) -> None:
    """Each client has one thread, which /proc may show for a moment after its end."""
    for _ in range(500):
        with contextlib.suppress(OSError):
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
            if names.count("collclient\n") == count:
                return
        time.sleep(0.01)
    raise AssertionError(f"the process does not have {count} connections")


def signal_when_blocked(number: int) -> None:
    """Signals the main thread once it waits. A timer could strike before its call has begun."""
    main = threading.main_thread()

    def place() -> object:
        frame = sys._current_frames()[main.ident or 0]
        return frame.f_code, frame.f_lasti

    def is_blocked() -> bool:
        before = place()
        time.sleep(0.02)
        state = Path(f"/proc/self/task/{main.native_id}/stat").read_text().rpartition(") ")[2]
        return state.startswith("S") and place() == before

    def send() -> None:
        await_true(is_blocked)
        os.kill(os.getpid(), number)

    threading.Thread(target=send).start()


@contextlib.contextmanager
def raises(kind: type[BaseException], pattern: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error!r} does not say {pattern!r}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def _end_process(failure: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(failure)
    os._exit(1)


def run(names: Mapping[str, Callable[[], None]]) -> None:
    """Arguments choose tests by a part of their names."""
    threading.excepthook = _end_process
    for name, test in list(names.items()):
        if name.startswith("test_") and any(word in name for word in sys.argv[1:] or [""]):
            faulthandler.dump_traceback_later(int(os.getenv("COLLD_TEST_SECONDS", "60")), exit=True)
            try:
                test()
                outcome = f"passed: {name}"
            except SkipTest as reason:
                outcome = f"skipped: {name}: {reason}"
            if RANK == 0:
                print(outcome, flush=True)
