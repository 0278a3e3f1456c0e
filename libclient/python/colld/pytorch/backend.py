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
from colld.pytorch.epoch import Epoch
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.options import Options
from colld.pytorch.watchdog import switch
from colld.pytorch.work import backend_errors


@never_compiled
class Backend(Collectives, torch._C._distributed_c10d.Backend):
    supports_shrinking = True

    def __init__(self, store: dist.Store, rank: int, options: Options) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, rank, len(options.global_ranks_in_group))
        self._dumps = switch("TORCH_FR_DUMP_ON_TIMEOUT", switch("TORCH_NCCL_DUMP_ON_TIMEOUT", True))
        Collectives.__init__(self, store, rank, options)

    def split(self, store: dist.Store, ranks: list[int], given: Any) -> "Backend | None":  # noqa: ANN401
        description = getattr(given, "group_desc", "")
        return self._split(store, ranks, given, given._timeout, given.group_name, description)

    def shrink(self, excluded: list[int], flags: int, given: object) -> "Backend":
        """For shrink_group(). As in the NCCL library, only a healthy group may keep a minority."""
        old, kept = self.options, sorted(set(range(self._size)) - set(excluded))
        ranks = [old.global_ranks_in_group[rank] for rank in kept]
        ranks = ranks if old.is_subgroup else list(range(len(kept)))
        options = Options.of(given or old, old._timeout, ranks, old.description)
        options.group_name, options.is_subgroup = f"{old.group_name}:shrunk", old.is_subgroup
        if has_failed := bool(flags & dist.distributed_c10d.SHRINK_ABORT or self._error()):
            self._halt()
        with backend_errors(), self._host.comm.shrink(excluded, allow_minority=not has_failed) as s:
            if s.size != len(kept):
                raise colld.Error(f"{len(kept) - s.size} more ranks were lost than are excluded")
            options.epoch = Epoch.begin(s)
            shrunk = Backend(self._host._store, kept.index(self._rank), options)
        if self._gpu:
            shrunk.eager_connect_single_device(self._gpu.device)
        return shrunk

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
