"""Dispatch and combine from PyTorch, against the same sums in one process."""

import runpy
import signal
from pathlib import Path
from unittest import SkipTest, mock

import colld
import torch
import torch.distributed as dist
from colld.pytorch.experts import Experts
from ranks import LAST, RANK, SIZE, raises, run, signal_when_blocked
from torch.utils.checkpoint import checkpoint
from torch_job import DEVICE, needs_gpu

COUNT, TOP_K, HIDDEN, TOKENS = 3 * SIZE, 3, 48, 10


def create(**more: int) -> Experts:
    return Experts(
        None,
        num_experts=COUNT,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        device=DEVICE,
        **more,
    )


def batch(rank: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Small integers, so that all sums are exact. The ids are skewed, and some are -1."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    x = torch.randint(-3, 4, (TOKENS, HIDDEN), generator=generator)
    ids = (torch.rand(TOKENS, COUNT, generator=generator) * torch.arange(COUNT)).topk(TOP_K).indices
    ids[torch.rand(ids.shape, generator=generator) < 0.2] = -1
    weights = torch.randint(-2, 3, ids.shape, generator=generator)
    return x.to(DEVICE, torch.bfloat16), ids.to(DEVICE), weights.to(DEVICE, torch.float32)


def expected(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """If the experts change nothing."""
    return (x * (weights * (ids >= 0)).sum(1, keepdim=True)).to(x.dtype)


def test_example() -> None:
    runpy.run_path(str(Path(__file__).parents[3] / "examples/moe.py"))["compare"](DEVICE)


def test_gradients_ignore_padding_and_unused_rows() -> None:
    x, ids, weights = batch(RANK)
    inputs = x.requires_grad_(), weights.requires_grad_()
    with create(row_multiple=4) as experts:
        rows, _, handle = experts.dispatch(x, ids)
        rows = rows + torch.where(handle.origins < 0, torch.nan, 0)[:, None].to(rows.dtype)
        output = experts.combine(rows, handle, weights)
        *got, of_rows = torch.autograd.grad(output, (*inputs, rows), x.detach())
    assert torch.equal(output, expected(x, ids, weights))
    assert not of_rows[handle.origins < 0].any()
    wanted = torch.autograd.grad(expected(x, ids, weights), inputs, x.detach())
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_backward_under_autocast() -> None:
    x, ids, weights = batch(RANK)
    x = x * 5  # Some of the gradients then need more bits than bfloat16 has.
    with create() as experts, torch.autocast(DEVICE.type, torch.bfloat16):
        rows, _, handle = experts.dispatch(x, ids)
        experts.combine(rows, handle, weights.requires_grad_()).backward(x)
    assert weights.grad is not None
    assert torch.equal(weights.grad, x.float().square().sum(1, keepdim=True) * (ids >= 0))


def test_checkpoint_abandons_calls() -> None:
    """A recomputation stops at the last tensor that it saves, which is before handle.wait()."""
    x, ids, weights = batch(RANK)

    def layer(x: torch.Tensor) -> torch.Tensor:
        rows, _, handle = experts.dispatch(x, ids)
        output = experts.combine(rows, handle, weights, wait=False)
        handle.wait()
        return output

    with create() as experts:
        for _ in range(10):
            output = checkpoint(layer, x.requires_grad_(), use_reentrant=False)
            assert torch.equal(torch.autograd.grad(output, x, x)[0], expected(x, ids, weights))


def test_tensors_outlast_other_streams() -> None:
    """The allocator must hear of each stream but the first. Host calls ignore their stream."""
    if DEVICE.type != "cpu":
        raise SkipTest("its streams are not real")
    x, ids, weights = batch(RANK)
    stream, heard = [1], set()

    def hear(tensor: torch.Tensor, stream: int) -> None:
        heard.add((tensor.data_ptr(), stream))

    with (
        create() as experts,
        mock.patch.object(experts, "_stream", lambda: stream[0]),
        mock.patch("torch.cuda.current_stream", lambda _: stream[0]),
        mock.patch("torch.Tensor.record_stream", hear),
    ):
        rows, counts, handle = experts.dispatch(x, ids, wait=False)
        assert not heard
        stream[0] = 2
        handle.wait()
        stream[0] = 3
        experts.combine(rows, handle, weights)
    assert heard >= {(tensor.data_ptr(), 2) for tensor in (x, ids, rows, counts, handle._memory)}
    assert heard >= {(tensor.data_ptr(), 3) for tensor in (handle.origins, handle._memory)}


def test_float8_with_scales() -> None:
    batches = [batch(rank) for rank in range(SIZE)]
    everyones = torch.cat([x for x, _, _ in batches])
    all_ids = torch.cat([ids for _, ids, _ in batches]).flatten()
    x, ids, _ = batches[RANK]
    with create() as experts:
        both, counts, _ = experts.dispatch((x.to(torch.float8_e4m3fn), x[:, :5].float()), ids.int())
    tokens = [(all_ids == 3 * RANK + n).nonzero()[:, 0] // TOP_K for n in range(3)]
    wanted = everyones[torch.cat(tokens)].float()
    assert counts.tolist() == [len(some) for some in tokens]
    assert torch.equal(both[0][: len(wanted)].float(), wanted)
    assert torch.equal(both[1][: len(wanted)], wanted[:, :5])


def test_two_batches_overlap() -> None:
    batches = [batch(RANK, seed) for seed in (1, 2)]
    with create() as experts:
        sent = [experts.dispatch(x.clone(), ids, wait=False) for x, ids, _ in batches]
        outputs = []
        for (rows, _, handle), (_, _, weights) in zip(sent, batches, strict=True):
            handle.wait()
            outputs.append(experts.combine(rows, handle, weights, wait=False))
        for (_, _, handle), output, inputs in zip(sent, outputs, batches, strict=True):
            handle.wait()
            assert torch.equal(output, expected(*inputs))


def test_one_graph_serves_any_routing() -> None:
    needs_gpu()
    x, ids, weights = static = batch(RANK)
    graph = torch.cuda.CUDAGraph()
    with create() as experts:
        with torch.cuda.graph(graph):
            rows, _, handle = experts.dispatch(x, ids, wait=False)
            handle.wait()
            output = experts.combine(rows, handle, weights)
        for seed in range(3):
            for tensor, fresh in zip(static, batch(RANK, seed), strict=True):
                tensor.copy_(fresh)
            graph.replay()
            assert torch.equal(output, expected(*static))


def test_call_without_memory_keeps_its_place() -> None:
    """Rank 0 skips a batch, so its next must not meet the others' first."""
    x, ids, _ = batch(RANK)
    with create() as experts:
        if RANK == 0:
            with mock.patch.object(experts, "hidden", 1 << 50), raises(RuntimeError, "alloc"):
                experts.dispatch(x.new_empty(0, experts.hidden), ids[:0])
        with raises(colld.Error, "refused"):
            experts.dispatch(x, ids)
            experts.comm.flush()
            experts.comm.check()
        dist.barrier()


def test_interrupted_creation() -> None:
    with create() as experts:
        options = {"num_experts": SIZE, "top_k": 1, "hidden": 1, "max_tokens": 1, "device": DEVICE}
        dist.barrier()
        if RANK == 0:
            with raises(KeyboardInterrupt, ""):
                signal_when_blocked(signal.SIGINT)
                Experts(experts.comm, **options)
        dist.barrier()


def test_errors_and_repair() -> None:
    x, ids, _ = batch(RANK)
    with create() as experts:
        with raises(ValueError, r"topk_idx has the shape \[10, 2\], not \[10, 3\]"):
            experts.dispatch(x, ids[:, :2])
        with raises(TypeError, "x is torch.float64"):
            experts.dispatch(x.double(), ids)
        with create() as others:
            rows, _, handle = others.dispatch(x, ids)
        with raises(ValueError, "another Experts"):
            experts.combine(rows, handle)
        ids[4, 0] = COUNT if RANK == LAST else 0
        with raises(colld.Error, f"rank {LAST}.* token 4 has the expert id {COUNT}"):
            _, counts, _ = experts.dispatch(x, ids)
            assert counts.tolist() == [-1] * 3
            experts.comm.check()
        experts.comm.repair()
        experts.repair()
        x, ids, weights = batch(RANK)
        rows, _, handle = experts.dispatch(x, ids)
        assert torch.equal(experts.combine(rows, handle, weights), expected(x, ids, weights))


run(globals())
