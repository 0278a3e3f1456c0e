"""The group as a whole ProcessGroup, for PyTorch before 2.16.

Those releases take no Backend in Python, or do not pass all of its Work's methods on. PyTorch and
programs call this class directly, so it does what c10d's ProcessGroup would have done.
"""

import contextlib
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _python_dispatch as modes

from colld.pytorch.collectives import Collectives
from colld.pytorch.no_compile import never_compiled
from colld.pytorch.options import Options
from colld.pytorch.work import Work

# The dispatcher's operator for each method.
_OPERATORS = {
    **{name: f"{name}_" for name in ("allreduce", "allreduce_coalesced", "reduce", "broadcast")},
    **{name: f"{name}_" for name in ("allgather", "allgather_coalesced", "reduce_scatter")},
    **{name: f"{name}_" for name in ("gather", "scatter", "alltoall", "recv")},
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "all_to_all_single": "alltoall_base_",
    "recv_anysource": "recv_any_source_",
    "send": "send",
    "barrier": "barrier",
}
_BATCH_DEPTH = 8  # frames between batch_isend_irecv() and the backend, at most


class _Kernel(modes.TorchDispatchMode):
    """Lies below the program's modes, and stands in for the kernel, which needs a C++ backend."""

    def __init__(self, run: Callable[[], Work]) -> None:
        super().__init__()
        self._run = run
        self.work: Work | None = None

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # noqa: ANN401
        if op.namespace != "c10d":
            return op(*args, **(kwargs or {}))
        self.work = self._run()
        boxed = dist.Work.boxed(self.work)
        return boxed if len(op._schema.returns) == 1 else (args[0], boxed)


def _arguments(op: Any, group: dist.ProcessGroup, given: list[Any]) -> list[object]:  # noqa: ANN401
    """A method and its operator have the same tensors, peers and sizes, in the same order."""
    opts = given.pop() if given and hasattr(given[-1], "timeout") else None
    named = {
        "process_group": group.boxed(),
        "reduce_op": torch.classes.c10d.ReduceOp(),  # Python cannot box the real one.
        "root_rank": getattr(opts, "rootRank", 0),
        "root_tensor": 0,
        "sparse_indices": None,
        "device_ids": [],
        "async_op": getattr(opts, "asyncOp", True),
        "timeout": -1,
        "config": None,
    }
    rest = iter(given or [torch.empty(1)])  # A barrier's tensor only selects the kernel.
    return [named[a.name] if a.name in named else next(rest) for a in op._schema.arguments]


def _batch_length() -> int:
    """Of the batch_isend_irecv() that is making this call, or 0."""
    frame: Any = sys._getframe()
    for _ in range(_BATCH_DEPTH):
        if not (frame := frame.f_back):
            break
        if frame.f_code.co_name == "batch_isend_irecv" and "p2p_op_list" in frame.f_locals:
            return len(frame.f_locals["p2p_op_list"])
    return 0


@never_compiled
class ProcessGroup(Collectives, dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, options: Options) -> None:
        dist.ProcessGroup.__init__(self, rank, len(options.global_ranks_in_group))
        Collectives.__init__(self, store, rank, options)
        self._store = store
        self._description = "undefined"
        self._rest_of_batch = 0

    def _show(self, name: str, run: Callable[[], Work], given: list[Any]) -> Work:
        """Passes the call through the dispatch modes, such as CommDebugMode."""
        try:
            op = getattr(torch.ops.c10d, _OPERATORS[name]).default
            arguments = _arguments(op, self, given)
        except (KeyError, StopIteration):  # a short form, which only ProcessGroup has
            return run()
        lists = [isinstance(argument.type, torch.ListType) for argument in op._schema.arguments]
        if lists != [isinstance(argument, list) for argument in arguments]:  # another such form
            return run()
        kernel = _Kernel(run)
        with modes._disable_current_modes() as active, contextlib.ExitStack() as pushed:
            for mode in (kernel, *reversed(active)):
                modes._push_mode(mode)
                pushed.callback(modes._pop_mode)
            op(*arguments)
        return kernel.work or run()

    def _transfer(self, tensors: list[torch.Tensor], peer: int, tag: int, *, sends: bool) -> Work:
        """Older releases make a batch's calls one by one, which may deadlock on streams."""
        if not self._batch:
            self._rest_of_batch = _batch_length()
            if self._rest_of_batch:
                self.start_coalescing()
        rest, self._rest_of_batch = self._rest_of_batch, 0  # An exception ends the batch.
        work = Collectives._transfer(self, tensors, peer, tag, sends=sends)
        self._rest_of_batch = max(rest - 1, 0)
        if rest == 1:
            self.end_coalescing()
        return work

    def getGroupName(self) -> str:
        return str(self.options.group_name)

    def setGroupName(self, name: str) -> None:
        self.options.group_name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # PyTorch 2.15 would attach a recorder that cannot work without a C++ backend.
        if sys._getframe(1).f_code.co_name == "_maybe_attach_flight_recorder":
            return []
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    get_backend = _get_backend

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device
        Collectives.eager_connect_single_device(self, device)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        name = group_name or f"{self.group_name}:split:{ranks}"
        store = dist.PrefixStore(f"{name}/", self._store)
        timeout = timeout or self.options._timeout
        description = group_desc or f"{self._description}:split"
        part = self._split(store, ranks, opts or self.options, timeout, name, description)
        if part:
            part.setGroupDesc(description)
        return part

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(timeout, wait_all_ranks)


def _all_gather_out(tensor: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> object:  # noqa: ANN401
    """torch.compile emits it. PyTorch's own kernel does not reach a group in Python."""
    c10d = torch._C._distributed_c10d
    group = c10d._resolve_process_group(name) if isinstance(name, str) else name
    if not isinstance(group, ProcessGroup):
        op = torch.ops._c10d_functional.all_gather_into_tensor_out.default
        return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, tensor, size, name, out=out)
    c10d._register_work(out, group._allgather_base(out, tensor, c10d.AllgatherOptions()))
    return out


if torch.__version__ < (2, 14):
    _kernels = torch.library.Library("_c10d_functional", "IMPL")
    for _key in ("CPU", "CUDA"):
        _kernels.impl("all_gather_into_tensor_out", _all_gather_out, _key)
