"""The group as a c10d Backend, from PyTorch 2.16 on.

PyTorch's own ProcessGroup stands in front of it. So every call passes the dispatcher, where the
profiler, dispatch modes and the Flight Recorder see it, and other backends can share the group.
"""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

import colld
from colld.pytorch.collectives import Collectives
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.options import Options
from colld.pytorch.watchdog import switch


@never_compiled
class Backend(Collectives, torch._C._distributed_c10d.Backend):
    def __init__(self, store: dist.Store, rank: int, options: Options) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, rank, len(options.global_ranks_in_group))
        self._dumps = switch("TORCH_FR_DUMP_ON_TIMEOUT", switch("TORCH_NCCL_DUMP_ON_TIMEOUT", True))
        Collectives.__init__(self, store, rank, options)

    def split(self, store: dist.Store, ranks: list[int], given: Any) -> "Backend | None":  # noqa: ANN401
        description = getattr(given, "group_desc", "")
        return self._split(store, ranks, given, given._timeout, given.group_name, description)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:  # noqa: ANN401
        self._monitored_barrier(getattr(opts, "timeout", opts), wait_all_ranks)

    def _note_failure(self) -> None:
        """Writes the Flight Recorder's dump. Its own abort hook hangs if Python code calls it."""
        error = self._error()
        if not self._dumps or not error or error.status == colld.Status.ABORTED:
            return
        self._dumps = False
        rank = self.options.global_ranks_in_group[self._rank]
        # The program must hear of the failure, and not of a full disk.
        with contextlib.suppress(RuntimeError):
            if dist.distributed_c10d._world.pg_flight_recorder_hooks:
                torch._C._distributed_c10d._dump_fr_trace_file(rank, True, True, backend="colld")
