"""Dispatch and combine for mixture-of-experts layers, with autograd. See docs/experts.md."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

import colld
from colld._experts import (
    REUSE_ROUTING,
    SEND_ONLY,
    CombineArgs,
    DispatchArgs,
    RawExperts,
    ask_for_huge_pages,
)
from colld._library import DTYPES
from colld.pytorch.no_compile import never_compiled

_Tokens = TypeVar("_Tokens", bound=torch.Tensor | tuple[torch.Tensor, torch.Tensor])  # with scales

_DTYPES = {
    **{getattr(torch, name): DTYPES[name] for name in ("float32", "float16", "bfloat16")},
    torch.float8_e4m3fn: DTYPES["float8_e4m3"],
    torch.float8_e5m2: DTYPES["float8_e5m2"],
}
_ID_DTYPES = {torch.int32: DTYPES["int32"], torch.int64: DTYPES["int64"]}


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _floats(tensor: torch.Tensor) -> colld.Buffer:
    return colld.Buffer(tensor.data_ptr(), tensor.numel(), "float32")


def _join(group: dist.ProcessGroup | None, device: torch.device) -> colld.Communicator:
    """The group only passes an id round, so it may have any backend."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    rank = dist.get_rank(group)
    identity = [colld.create_id() if rank == 0 else b""]
    dist.broadcast_object_list(identity, ranks[0], group)
    ordinal = device.index if device.type == "cuda" else colld.HOST
    return colld.join_id(
        identity[0], rank, len(ranks), device=ordinal, description="experts", global_ranks=ranks
    )


@never_compiled
class Handle:
    """A dispatch's routing. `origins` has (rank * max_tokens + token) * top_k + k for each row."""

    def __init__(self, experts: "Experts", token_count: int) -> None:
        self._experts, self._token_count = experts, token_count
        self._stream = experts._stream()  # whose memory its tensors have
        self._memory = experts._empty(torch.uint8, experts._raw.handle_bytes)
        self.counts = experts._empty(torch.int32, experts.num_local_experts)
        self.origins = experts._empty(torch.int32, experts.max_rows)

    def wait(self) -> None:
        """Ends the call that had wait=False. On a GPU, only the current stream waits."""
        if (address := self._memory.data_ptr()) in self._experts._started:
            self._experts._end(address)


class _Started(NamedTuple):
    """A call with wait=False. Its tensors are detached, since their graph holds the handle."""

    handle: weakref.ref[Handle]
    stream: int | None
    tensors: list[torch.Tensor]  # that it still uses


@never_compiled
class Experts:
    """The buffers that a model's MoE layers share. Every rank of the group makes the same calls."""

    def __init__(
        self,
        group: dist.ProcessGroup | colld.Communicator | None = None,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        device: torch.device | str | int,
        max_rows: int | None = None,
        row_multiple: int = 1,
    ) -> None:
        self.device = torch.empty(0, device=device).device
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the device is {self.device}, not a CPU or a CUDA or ROCm GPU")
        self.top_k, self.hidden, self.max_tokens = top_k, hidden, max_tokens
        self._owns_comm = not isinstance(group, colld.Communicator)
        self.comm = group if isinstance(group, colld.Communicator) else _join(group, self.device)
        sizes = num_experts, top_k, hidden, max_tokens, row_multiple
        with contextlib.ExitStack() as undo:
            if self._owns_comm:
                undo.callback(self.comm.leave)
            self._raw = RawExperts(self.comm, self.device.type != "cuda", *sizes)
            undo.pop_all()
        self.num_local_experts = own = num_experts // self.comm.size
        most = self.comm.size * max_tokens * min(top_k, own) + own * max(row_multiple - 1, 0)
        self.max_rows = most if max_rows is None else max_rows
        self._started: dict[int, _Started] = {}  # by the address of the handle's memory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.comm.abort()
        self.close()

    def repair(self) -> None:
        """After comm.repair(), the survivors call this where the spares create their Experts."""
        self._raw.repair()
        self._started.clear()

    def close(self) -> None:
        """A collective call, which frees the buffers."""
        self._raw.close()
        self._started.clear()
        if self._owns_comm:
            self.comm.leave()

    def dispatch(
        self, x: _Tokens, topk_idx: torch.Tensor, *, wait: bool = True
    ) -> tuple[_Tokens, torch.Tensor, Handle]:
        """Returns this rank's rows, how many each of its experts has, and the handle."""
        with self._refusing():
            tokens, scales = x if isinstance(x, tuple) else (x, None)
            tokens = self._checked("x", tokens, _DTYPES, None, self.hidden)
            ids = self._checked("topk_idx", topk_idx, _ID_DTYPES, len(tokens), self.top_k)
            if scales is not None:
                scales = self._checked("the scales", scales, (torch.float32,), len(tokens), None)
            handle = Handle(self, len(tokens))
            if scales is None:
                return _Dispatch.apply(tokens, self, handle, ids, wait), handle.counts, handle
            rows, row_scales = self._dispatch(tokens, handle, self.max_rows, ids, scales, wait)
        return cast(_Tokens, (rows, row_scales)), handle.counts, handle

    def combine(
        self,
        rows: torch.Tensor,
        handle: Handle,
        topk_weights: torch.Tensor | None = None,
        *,
        wait: bool = True,
    ) -> torch.Tensor:
        """Returns each token's weighted sum of its rows."""
        with self._refusing():
            if handle._experts is not self:
                raise ValueError("the handle is from a dispatch of another Experts")
            rows = self._checked("rows", rows, _DTYPES, None, self.hidden)
            if topk_weights is not None:
                shape = handle._token_count, self.top_k
                topk_weights = self._checked("topk_weights", topk_weights, _DTYPES, *shape).float()
            combined: torch.Tensor = _Combine.apply(rows, topk_weights, self, handle, wait)
        return combined

    @contextlib.contextmanager
    def _refusing(self, calls: int = 1) -> Iterator[None]:
        """A call that ends before it reaches the library still takes its place in the order."""
        end = self.comm._places + calls
        try:
            yield
        except BaseException:
            if self.comm._places < end:
                self.comm._count_refusal()
            raise

    def _checked(
        self, name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype], *shape: int | None
    ) -> torch.Tensor:
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} is {tensor.dtype}, not one of {', '.join(map(str, dtypes))}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, not on {self.device}")
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.dim() != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, not [{wanted}]")
        return tensor.contiguous()

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor.is_cpu:
            ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def _stream(self) -> int | None:
        is_gpu = self.device.type == "cuda"
        return torch._C._cuda_getCurrentRawStream(self.device.index) if is_gpu else None

    def _record_stream(self, tensors: Iterable[torch.Tensor], home: int | None) -> None:
        """The allocator would otherwise reuse them as soon as their own stream could."""
        if self._stream() != home:
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(self.device))

    def _end(self, address: int) -> None:
        self._raw.receive(address, self._stream())
        started = self._started.pop(address)
        self._record_stream(started.tensors, started.stream)

    def _end_abandoned(self) -> None:
        """A checkpoint's recomputation may stop between a call and its wait()."""
        for address, started in list(self._started.items()):
            if not started.handle() and not (
                self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            ):
                self._end(address)

    def _run(
        self,
        args: DispatchArgs | CombineArgs,
        handle: Handle,
        wait: bool,
        *used: torch.Tensor | None,
    ) -> None:
        self._end_abandoned()
        own, stream = (handle._memory, handle.counts, handle.origins), self._stream()
        self._record_stream(own, handle._stream)
        args.flags |= SEND_ONLY * (not wait)
        args.token_count, args.handle = handle._token_count, handle._memory.data_ptr()
        self._raw.run(args, stream)
        if not wait:
            kept = [tensor.detach() for tensor in (*own, *used) if tensor is not None]
            self._started[handle._memory.data_ptr()] = _Started(weakref.ref(handle), stream, kept)

    def _dispatch(
        self,
        tokens: torch.Tensor,
        handle: Handle,
        row_count: int,
        ids: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
        wait: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Without ids, it follows the handle's routing."""
        rows, row_scales = self._empty(tokens.dtype, row_count, self.hidden), None
        args = DispatchArgs(
            flags=REUSE_ROUTING, dtype=_DTYPES[tokens.dtype], row_capacity=row_count
        )
        args.tokens, args.rows = tokens.data_ptr(), rows.data_ptr()
        if ids is not None:
            args.flags, args.id_dtype, args.ids = 0, _ID_DTYPES[ids.dtype], ids.data_ptr()
            args.counts, args.origins = handle.counts.data_ptr(), handle.origins.data_ptr()
        if scales is not None:
            args.scale_count, args.scales = scales.shape[1], scales.data_ptr()
            row_scales = self._empty(torch.float32, row_count, scales.shape[1])
            args.row_scales = row_scales.data_ptr()
        self._run(args, handle, wait, tokens, ids, scales, rows, row_scales)
        return rows, row_scales

    def _combine(
        self, rows: torch.Tensor, handle: Handle, weights: torch.Tensor | None, wait: bool = True
    ) -> torch.Tensor:
        tokens = self._empty(rows.dtype, handle._token_count, self.hidden)
        args = CombineArgs(dtype=_DTYPES[rows.dtype], row_capacity=len(rows))
        args.rows, args.weights, args.tokens = rows.data_ptr(), _address(weights), tokens.data_ptr()
        self._run(args, handle, wait, rows, weights, tokens)
        return tokens

    def _everyones(self, values: torch.Tensor) -> torch.Tensor:
        """From a number for each of this rank's ids to one for each origin, and a last 0."""
        own = self.max_tokens * self.top_k
        everyones = values.new_zeros(self.comm.size * own + 1)
        block = everyones[self.comm.rank * own :][:own]
        block[: values.numel()] = values.flatten()
        self.comm.allgather(_floats(block), _floats(everyones[:-1]), stream=self._stream())
        return everyones

    def _to_sources(self, values: torch.Tensor, origins: torch.Tensor) -> torch.Tensor:
        """From a number for each row to one for each of this rank's ids."""
        own = values.new_empty(self.max_tokens, self.top_k)
        everyones = values.new_zeros(self.comm.size * own.numel() + 1)
        everyones[origins] = values
        self.comm.reduce_scatter(_floats(everyones[:-1]), _floats(own), stream=self._stream())
        return own


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        tokens: torch.Tensor,
        experts: Experts,
        handle: Handle,
        ids: torch.Tensor,
        wait: bool,
    ) -> torch.Tensor:
        ctx.experts, ctx.handle = experts, handle
        return experts._dispatch(tokens, handle, experts.max_rows, ids, wait=wait)[0]

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # noqa: ANN401
        with ctx.experts._refusing():
            of_tokens = ctx.experts._combine(gradient.contiguous(), ctx.handle, None)
        return of_tokens, None, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        rows: torch.Tensor,
        weights: torch.Tensor | None,
        experts: Experts,
        handle: Handle,
        wait: bool,
    ) -> torch.Tensor:
        ctx.experts, ctx.handle, ctx.row_count = experts, handle, len(rows)
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        return experts._combine(rows, handle, weights, wait)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # noqa: ANN401
        experts, handle, (rows, weights) = ctx.experts, ctx.handle, ctx.saved_tensors
        with experts._refusing(1 + (rows is not None) + (weights is not None)):
            of_rows = experts._dispatch(gradient.contiguous(), handle, ctx.row_count)[0]
            origins = handle.origins[: ctx.row_count]  # -1 is no origin, and picks the last 0.
            extra = (0, ctx.row_count - len(origins))
            origins, of_weights = torch.nn.functional.pad(origins.long(), extra, value=-1), None
            of_rows.masked_fill_(origins[:, None] < 0, 0)
            if rows is not None:
                # Autocast would narrow a dot product.
                products = of_rows.to(torch.float32, copy=True).mul_(rows).sum(1)
                of_weights = experts._to_sources(products, origins)[: len(gradient)]
            if weights is not None:
                of_rows *= experts._everyones(weights)[origins][:, None]
        return of_rows, of_weights, None, None, None
