"""DDP training that goes on, with the same losses, when a worker is killed. No worker restarts.

    export COLL_TOKEN=run-1 MASTER_ADDR=localhost MASTER_PORT=29500 WORLD_SIZE=3
    python elastic_ddp.py --spare &
    for rank in 0 1 2; do RANK=$rank python elastic_ddp.py & done
    kill -9 $!

Start the workers with a launcher that leaves the others alone when one dies, such as `srun
--no-kill --kill-on-bad-exit=0`. torchrun does not. End the spares that are left with the job.
"""

import argparse
import io
import os

import torch
import torch.distributed as dist
from colld.pytorch import elastic
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Otherwise a failed GPU collective ends the process.
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"


def log(line: str) -> None:
    """In one write, so that the ranks' lines do not mix."""
    print(f"{line}\n", end="", flush=True)


class Trainer:
    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self.model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 1)).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step = -1  # the next to take, once this rank has the job's state

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """It depends only on the step and the rank, so whoever has the rank gets the same."""
        torch.manual_seed(self.step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(32, 64).to(self.device)
        return inputs, inputs.sum(1, keepdim=True).sin()

    def catch_up(self) -> None:
        """Spares have no state, and a failure may have stopped some ranks a step before others."""
        steps = [torch.tensor([0]) for _ in range(dist.get_world_size())]
        dist.all_gather(steps, torch.tensor([self.step]))
        source = int(torch.cat(steps).argmax())
        latest, saved = int(steps[source]), io.BytesIO()
        if latest < 0:
            raise SystemExit("all ranks that had the state are lost: start from a checkpoint")
        if dist.get_rank() == source:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], saved)
        sent = [saved.getvalue()]
        dist.broadcast_object_list(sent, source, device=torch.device("cpu"))
        if self.step < latest:
            model, optimizer = torch.load(io.BytesIO(sent[0]), map_location="cpu")
            self.model.load_state_dict(model)
            self.optimizer.load_state_dict(optimizer)
            self.step = latest

    def train(self, steps: int) -> None:
        self.catch_up()
        # A failed step leaves DDP's reducer halfway, so all ranks take a new one. It must not
        # broadcast, since a failure on a GPU would then leave NaN in the weights.
        ddp = DistributedDataParallel(self.model, init_sync=False)
        try:
            while self.step < steps:
                inputs, targets = self.batch()
                self.optimizer.zero_grad()
                loss = nn.functional.mse_loss(ddp(inputs), targets)
                loss.backward()
                dist.barrier()  # It raises if a GPU collective has failed, before that does harm.
                self.optimizer.step()
                log(f"step {self.step} rank {dist.get_rank()} loss {loss.item()}")
                self.step += 1
        finally:
            ddp._remove_autograd_hooks()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--spare", action="store_true", help="wait for a worker to be lost")
    parser.add_argument("--spares", default="spares", help="across nodes: spares@HOST")
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cuda:0")
    parser.add_argument("--steps", type=int, default=10000)
    arguments = parser.parse_args()
    gpu = arguments.device if arguments.device.type == "cuda" else None

    trainer = Trainer(arguments.device)  # A spare does all that is slow before it waits.
    if arguments.spare:
        elastic.init_spare(arguments.spares, device_id=gpu)
    else:
        dist.init_process_group("colld", device_id=gpu)
        trainer.step = 0 if dist.get_rank() == 0 else -1
    while True:
        try:
            trainer.train(arguments.steps)
            dist.barrier()  # Nobody leaves while a peer may still need its state.
            break
        except RuntimeError as error:
            if not elastic.has_failed():
                raise
            log(f"repairing after: {error}")
        elastic.repair(arguments.spares)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
