"""Lets a job go on after it has lost ranks: with spares in their places, or without them.

    try:
        train()
    except RuntimeError:
        if not elastic.has_failed():
            raise
        elastic.repair("spares")    # or elastic.shrink()

A spare calls init_spare("spares") in the place of init_process_group().
"""

import math
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

import colld
from colld.pytorch.core import Core
from colld.pytorch.epoch import Epoch
from colld.pytorch.groups import core_of, cores
from colld.pytorch.options import Options
from colld.pytorch.work import backend_errors

# Another rank was lost, or has given up because of that. The next round may succeed.
_PASSING = colld.Status.PEER_LOST, colld.Status.ABORTED


def has_failed() -> bool:
    """Whether any group has. DDP and futures raise its error as a plain RuntimeError."""
    return any(core._error() for core in cores())


def _halt_all() -> list[Core]:
    """A peer may wait in any group. Returns them all, and the default group first."""
    if not core_of(dist.group.WORLD):
        raise ValueError('the default process group must have the backend "colld" alone')
    for core in (halted := cores()):
        core._halt()
    return halted


def _repair_once(spares: str | None, exclude: list[int], timeout: float | None) -> None:
    default, *others = _halt_all()
    default._host.comm.repair(spares, exclude, timeout=timeout)
    exclude.clear()  # Spares have those numbers now, if there is another round.
    epoch = Epoch.begin(default._host.comm, (core.options.key for core in others))
    default._resume(epoch, timeout)
    for core in others:
        # The default group has decided who goes on, so the others need no quorum of their own.
        key = core.options.key
        replaced = epoch.newcomers(key, core.options.global_ranks_in_group)
        core._host.comm.repair(epoch.spares_of(key), replaced, allow_minority=True, timeout=timeout)
        core._resume(epoch, timeout)


def repair(
    spares: str | None = None, *, exclude: Sequence[int] = (), timeout: timedelta | None = None
) -> None:
    """Mends all groups in place. Every rank that is alive and not excluded calls it."""
    unwanted = list(exclude)
    with backend_errors():
        while True:
            try:
                return _repair_once(spares, unwanted, timeout.total_seconds() if timeout else None)
            except colld.Error as error:
                if error.status not in _PASSING:
                    raise


def init_spare(
    spares: str,
    *,
    timeout: timedelta | None = None,
    device_id: torch.device | None = None,
    store: dist.Store | None = None,
) -> None:
    """Waits until a repair takes this process, and makes its default group.

    It must then make the job's other groups, in the order in which the job made them.
    """
    timeout = timeout or dist.constants.default_pg_timeout
    how: colld.JoinOptions = {"device": colld.HOST, "description": "default_pg"}
    how |= {"timeout": timeout.total_seconds(), "join_timeout": math.inf}
    options = Options()
    with backend_errors():
        while not options.epoch:
            try:
                options.place = colld.join_spare(spares, **how)
                options.epoch = Epoch.begin(options.place)
            except colld.Error as error:
                if options.place:
                    options.place._discard()
                if error.status not in _PASSING:
                    raise
    assert options.place
    _init(options, options.place, store or dist.HashStore(), timeout, device_id)


def shrink(*, exclude: Sequence[int] = (), timeout: timedelta | None = None) -> None:
    """Destroys all groups, and makes a default group of the ranks that call it, in their order."""
    default, *_ = _halt_all()
    store, device_id = dist.distributed_c10d._get_default_store(), dist.group.WORLD.bound_device_id
    options = Options(default.options.is_high_priority_stream)
    seconds = timeout.total_seconds() if timeout else None
    with backend_errors(), default._host.comm.shrink(exclude, timeout=seconds) as survivors:
        options.epoch = Epoch.begin(survivors)
        dist.destroy_process_group()
        _init(options, survivors, store, default.options._timeout, device_id)


def _init(
    options: Options,
    comm: colld.Communicator,
    store: dist.Store,
    timeout: timedelta,
    device_id: torch.device | None,
) -> None:
    dist.init_process_group(
        "colld",
        store=store,
        rank=comm.rank,
        world_size=comm.size,
        timeout=timeout,
        pg_options=options,
        device_id=device_id,
    )
