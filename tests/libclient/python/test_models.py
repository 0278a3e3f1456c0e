"""Real work on a pretrained model: colld-run -n 3 python3 test_models.py

It needs transformers and accelerate, and downloads 270 MB from Hugging Face. The model has three
heads of keys and values, so tensor parallelism takes three ranks.
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from ranks import RANK, SIZE, run
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch_job import DEVICE, store

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "An allreduce gives every rank the sum of all ranks' inputs.",
    "The daemon watches every job on its node, and names late ranks.",
    "A barrier returns only once all of the ranks have reached it.",
]

# As torchrun sets them, for Accelerate.
os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), OMP_NUM_THREADS="1")
os.environ.update(WORLD_SIZE=str(SIZE), LOCAL_WORLD_SIZE=str(SIZE))
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
ROWS = [tokenizer(text, return_tensors="pt").input_ids[:, :12].to(DEVICE) for text in TEXTS]


def load(**changes: object) -> Any:  # noqa: ANN401
    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(MODEL, dtype=torch.float32, **changes).to(DEVICE)


def start_again(backend: str, name: str) -> None:
    dist.destroy_process_group()
    own = dist.PrefixStore(f"{name}-{backend}", store)
    dist.init_process_group(backend, store=own, rank=RANK, world_size=SIZE)


def check_against_gloo(train: Callable[[], list[float]]) -> None:
    losses = {}
    for backend in ("gloo", "colld"):
        start_again(backend, train.__name__)
        losses[backend] = train()
    if RANK == 0:
        print(f"{train.__name__}: {losses}")
    torch.testing.assert_close(losses["colld"], losses["gloo"], rtol=1e-4, atol=0)
    assert losses["colld"][-1] < 0.98 * losses["colld"][0], "the model does not learn"


def test_tensor_parallel_generation() -> None:
    model, prompt = load(), tokenizer("The capital of France is", return_tensors="pt").to(DEVICE)
    alone = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    mesh = dist.init_device_mesh(DEVICE.type, (SIZE,))
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    before = dist.group.WORLD._get_sequence_number_for_group()
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert dist.group.WORLD._get_sequence_number_for_group() - before >= 2 * len(model.model.layers)
    assert torch.equal(tokens, alone) and "Paris" in tokenizer.decode(tokens[0]), (tokens, alone)


def test_fine_tuning_under_fsdp2() -> None:
    def fsdp2() -> list[float]:
        model, mesh = load(), dist.init_device_mesh(DEVICE.type, (SIZE,))
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=2e-3), []
        for _ in range(2):
            optimizer.zero_grad()
            (loss := model(ROWS[RANK % 3], labels=ROWS[RANK % 3]).loss).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    check_against_gloo(fsdp2)


def test_trainer() -> None:
    def trainer() -> list[float]:
        rows = [{"input_ids": row[0], "labels": row[0]} for row in ROWS]
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                use_cpu=True,
                max_steps=3,
                per_device_train_batch_size=1,
                optim="sgd",
                learning_rate=0.02,
                logging_steps=1,
                save_strategy="no",
                disable_tqdm=True,
            )
            job = transformers.Trainer(
                load(num_hidden_layers=2).cpu(), arguments, train_dataset=rows
            )
            job.remove_callback(transformers.PrinterCallback)
            job.train()
        assert job.model_wrapped.process_group is dist.group.WORLD
        return [entry["loss"] for entry in job.state.log_history if "loss" in entry]

    check_against_gloo(trainer)


def test_accelerate() -> None:
    start_again("colld", "accelerate")
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(1, 1, bias=False))
    accelerator.backward(model(torch.tensor([2.0 * RANK])).sum())
    assert model.module.weight.grad.item() == SIZE - 1
    assert accelerator.gather(torch.tensor([RANK])).tolist() == list(range(SIZE))
    assert dist.get_backend(model.process_group) == "colld"


run(globals())
