"""Trains MoE layers with their experts spread over the ranks, on GPUs or, where there are none, on CPUs.

    torchrun --nproc-per-node 4 examples/train_expert_parallel.py --replicas 2 --save first
    torchrun --nproc-per-node 2 examples/train_expert_parallel.py --resume first

The task is to imitate a fixed random function.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from moefuse.distributed import ExpertParallel, data_parallel
from moefuse.nn import MoE

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, LAYERS, TOKENS = 64, 32, 16, 4, 2, 256


class Block(torch.nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.norm = torch.nn.RMSNorm(HIDDEN)
        moe = MoE(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, renormalize=True, balance_coefficient=0.01)
        self.moe = ExpertParallel(moe, mesh)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.moe(self.norm(x))


def train(mesh: DeviceMesh, steps: int, resume: Path | None = None, save: Path | None = None) -> list[float]:
    """Returns each step's loss, averaged over the ranks."""
    device = mesh.device_type
    torch.manual_seed(0)
    mixing = torch.randn(HIDDEN, HIDDEN).to(device) / HIDDEN**0.5
    blocks = [Block(mesh) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*blocks, torch.nn.Linear(HIDDEN, HIDDEN)).to(device)
    replicated = data_parallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def state() -> dict:
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))

    if resume:
        dcp.load(saved := state(), checkpoint_id=resume)
        set_state_dict(model, optimizer, **saved)

    torch.manual_seed(1 + dist.get_rank())  # Each rank has tokens of its own.
    losses = torch.empty(steps, device=device)
    for step in range(steps):
        x = torch.randn(TOKENS, HIDDEN, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.mse_loss(replicated(x), torch.tanh(x @ mixing))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach()

    if save:
        dcp.save(state(), checkpoint_id=save)
    dist.all_reduce(losses)
    return (losses / mesh.size()).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--replicas", type=int, default=1, help="copies of each expert (default: 1)")
    parser.add_argument("--resume", type=Path, help="a checkpoint to start from, saved by any number of ranks")
    parser.add_argument("--save", type=Path, help="a new folder for the final checkpoint")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    if arguments.steps < 1 or arguments.replicas < 1 or ranks % arguments.replicas:
        parser.error(f"--steps must be positive, and --replicas a divisor of the {ranks} ranks")
    if arguments.resume and not arguments.resume.is_dir():
        parser.error(f"there is no checkpoint at {arguments.resume}")
    if arguments.save and arguments.save.exists():
        parser.error(f"{arguments.save} already exists")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (arguments.replicas, ranks // arguments.replicas), mesh_dim_names=("dp", "ep"))
    losses = train(mesh, arguments.steps, arguments.resume, arguments.save)
    if dist.get_rank() == 0:
        print(f"{ranks} ranks on {device}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
