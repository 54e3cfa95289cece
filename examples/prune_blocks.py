"""Learns which blocks of a network matter, prunes the others, and prints accuracy, density and time.

The network guesses each byte of Python's documentation from the 16 before it. Its two hidden layers start with all
their blocks, each behind a gate, and an L1 penalty pulls the gates that the task does not need towards 0.
"""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corpus import python_documentation
from moefuse import BlockSparseLayout
from moefuse.nn import BlockSparseLinear
from options import parse_options

CONTEXT = 16
GATE_RATE = 0.02
PENALTY = 0.3  # on the mean of |gate|
HELD_OUT = 1 << 15


@dataclass(frozen=True)
class Setting:
    width: int
    block_size: int
    batch: int
    learning_rate: float


SETTINGS = {"cuda": Setting(4096, 64, 8192, 1e-3), "cpu": Setting(512, 32, 256, 3e-3)}


def make_model(setting: Setting) -> nn.Sequential:
    width, side = setting.width, setting.width // setting.block_size
    layout = BlockSparseLayout(torch.ones(side, side), setting.block_size)
    return nn.Sequential(
        *(nn.Embedding(256, width // CONTEXT), nn.Flatten()),
        *(BlockSparseLinear(layout, gated=True), nn.ReLU()),
        *(BlockSparseLinear(layout, gated=True), nn.ReLU()),
        nn.Linear(width, 256),
    )


def sparse_layers(model: nn.Module) -> list[BlockSparseLinear]:
    return [layer for layer in model.modules() if isinstance(layer, BlockSparseLinear)]


def replaced(model: nn.Sequential, convert: Callable[[BlockSparseLinear], nn.Module]) -> nn.Sequential:
    return nn.Sequential(*(convert(each) if isinstance(each, BlockSparseLinear) else each for each in model))


def as_linear(layer: BlockSparseLinear) -> nn.Linear:
    linear = nn.Linear(layer.in_features, layer.out_features, device=layer.weight.device)
    linear.load_state_dict({"weight": layer.to_dense().T, "bias": layer.bias})
    return linear


def draw(windows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Contexts, and the bytes that follow them."""
    drawn = windows[torch.randint(len(windows), (count,), device=windows.device)].long()
    return drawn[:, :-1], drawn[:, -1]


def train(model: nn.Module, windows: Tensor, setting: Setting, steps: int, penalty: float = 0.0) -> None:
    gates = [layer.gate for layer in sparse_layers(model)]
    others = [parameter for name, parameter in model.named_parameters() if not name.endswith("gate")]
    groups = [{"params": others}, {"params": gates, "lr": GATE_RATE}]
    optimizer = torch.optim.Adam(groups, setting.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / steps))
    for _ in range(steps):
        contexts, targets = draw(windows, setting.batch)
        with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda):
            loss = F.cross_entropy(model(contexts), targets)
        (loss + penalty * torch.cat(gates).abs().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def prune(model: nn.Module, density: float, at_random: bool = False) -> nn.Module:
    """A copy in which each layer has the blocks of its largest gates."""
    model = copy.deepcopy(model)
    for layer in sparse_layers(model):
        scores = torch.rand_like(layer.gate) if at_random else layer.gate.abs()
        layer.gate.data[scores.argsort(descending=True)[round(density * len(scores)) :]] = 0
        layer.prune_()
    return model


@torch.no_grad()
def report(label: str, model: nn.Sequential, held_out: tuple[Tensor, Tensor], batch: int) -> None:
    """Measures the model as it would be served: gates folded into the weights, and on the GPU in bf16."""
    layers, (contexts, targets) = sparse_layers(model), held_out
    density = sum(layer.layout.density for layer in layers) / len(layers) if layers else 1.0
    model = copy.deepcopy(replaced(model, BlockSparseLinear.folded))
    model = model.bfloat16() if contexts.is_cuda else model

    def accuracy() -> float:  # Reading it waits for the GPU.
        return (torch.cat([model(part).argmax(1) for part in contexts.split(batch)]) == targets).float().mean().item()

    accuracy()
    began = time.perf_counter()
    share = accuracy()
    ms = (time.perf_counter() - began) * 1e3 * batch / len(targets)
    print(f"{label:<28} {share:>8.1%} {density:>8.1%} {ms:>11.3f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="before pruning; half as many follow (%(default)s)")
    parser.add_argument("--density", type=float, default=0.2, help="the share of blocks to keep (%(default)s)")
    args, device = parse_options(parser, argv)
    if not 0 <= args.density <= 1:
        parser.error(f"--density must be from 0 to 1, but is {args.density}")

    torch.manual_seed(0)
    setting = SETTINGS[device.type]
    text = torch.frombuffer(bytearray(python_documentation()), dtype=torch.uint8).to(device)
    windows, unseen = (part.unfold(0, CONTEXT + 1, 1) for part in text.tensor_split([len(text) * 9 // 10]))
    held_out = draw(unseen, HELD_OUT)
    print(f"Layers of width {setting.width} in blocks of {setting.block_size}, batches of {setting.batch}, on {device}")
    print(f"\n{'':<28} {'accuracy':>8} {'density':>8} {'ms a batch':>11}", flush=True)

    with device:
        model = make_model(setting)
    train(model, windows, setting, args.steps, PENALTY)
    report("all blocks, as nn.Linear", replaced(model, as_linear), held_out, setting.batch)
    report("pruned at random", prune(model, args.density, at_random=True), held_out, setting.batch)
    model = prune(model, args.density)
    report("pruned by gate", model, held_out, setting.batch)
    train(model, windows, setting, args.steps // 2)
    report("pruned by gate, then tuned", model, held_out, setting.batch)


if __name__ == "__main__":
    main()
