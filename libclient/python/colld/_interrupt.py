"""Lets Ctrl-C through while the library blocks.

Python runs signal handlers only in its main thread, and only between calls. So that thread leaves
a blocking call to another, and waits in a way that a signal can end.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_Result = TypeVar("_Result")


def interruptibly(
    job: Callable[[], _Result],
    discard: Callable[[_Result], object],
    watch: Callable[[], None] | None = None,
) -> _Result:
    """After an interruption the job goes on, and `discard` gets its result.

    `watch` runs once a second, and interrupts by raising.
    """
    if not watch and threading.current_thread() is not threading.main_thread():
        return job()
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    def abandon(_: object) -> None:
        with contextlib.suppress(Exception):
            discard(outcome.result())

    try:
        threading.Thread(target=run, name="colld", daemon=True).start()
    except RuntimeError:  # Python is ending.
        return job()
    try:
        while watch and not wait([outcome], timeout=1).done:
            watch()
        outcome.exception()
    except BaseException:
        outcome.add_done_callback(abandon)
        raise
    return outcome.result()
