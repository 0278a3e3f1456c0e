"""monitored_barrier(). Rank 0 hears from all ranks and answers, or names late ones like Gloo."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from colld.pytorch.host import Host
from colld.pytorch.work import Work, backend_errors

_TAG = 2**32  # Programs' tags have 32 bits.


def _transfer(host: Host, peer: int, *, sends: bool) -> Work:
    with backend_errors():
        return host.transfer(torch.empty(0, device="cpu"), peer, _TAG, sends=sends)


def _in_the_job(host: Host, ranks: list[int]) -> str:
    """Gloo's words have the group's ranks, so the job's follow them."""
    numbers = [host.comm._global_ranks[rank] for rank in ranks]
    listed = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, numbers))}"
    return "" if numbers == ranks else f" (global {listed})"


def _await_all(host: Host, timeout: timedelta, wait_all_ranks: bool) -> None:
    deadline = time.monotonic() + timeout.total_seconds()
    limit = f"{timeout // timedelta(milliseconds=1)} ms"
    if not timeout and host.comm.size > 1:
        raise dist.DistBackendError(f"Rank 0 timed out in monitoredBarrier after {limit}.")
    late, cause = [], None
    works = [_transfer(host, peer, sends=False) for peer in range(1, host.comm.size)]
    for peer, work in enumerate(works, 1):
        try:
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-3)))
        except dist.DistBackendError as error:
            late.append(peer)
            cause = cause or error
            if not wait_all_ranks:
                break
    if late:
        who = f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, late))}"
        text = f"[Rank 0]: {who} failed to pass monitoredBarrier in {limit}"
        text += _in_the_job(host, late)
        raise dist.DistBackendError(f"{text}\n Original exception: \n{cause}") from cause


def monitored_barrier(host: Host, timeout: timedelta, wait_all_ranks: bool) -> None:
    if host.comm.rank == 0:
        try:
            _await_all(host, timeout, wait_all_ranks)
        except dist.DistBackendError:
            host.comm.abort()  # or the others would wait for the group's time-out
            raise
        for work in [_transfer(host, peer, sends=True) for peer in range(1, host.comm.size)]:
            work.wait()
        return
    try:
        _transfer(host, 0, sends=True).wait()
        _transfer(host, 0, sends=False).wait()
    except dist.DistBackendError as error:
        raise dist.DistBackendError(
            f"Rank {host.comm.rank} successfully reached monitoredBarrier, but received errors "
            "while waiting for send/recv from rank 0. Please check rank 0 logs for faulty rank."
            f"{_in_the_job(host, [0])}\n Original exception: \n{error}"
        ) from error
