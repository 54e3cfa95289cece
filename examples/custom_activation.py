"""Fuses an activation that moefuse does not have, Mish, into the experts layer; times it; and trains with it.

    python examples/custom_activation.py

It needs nothing built beforehand. The first run compiles the layer, and later ones find it in the cache.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F

import moefuse

# tanh(softplus(x)) is 1 - 2 / (1 + (1 + e^x)^2). In terms of r = sigmoid(-x) nothing can overflow.
MISH = """
    const Real r = sigmoid(-x), s = sigmoid(x);
    const Real t = s * (1 + r) / (1 + r * r);
    value = x * t;
    derivative = t + x * (1 - t * t) * s;
"""


def eager_experts(x, ids, weights, gate_up, down):
    """The same layer on PyTorch's own grouped product."""
    expert_of_row, slot_of_row = ids.flatten().sort()
    ends = torch.searchsorted(expert_of_row, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[slot_of_row // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    rows = F.grouped_mm(F.mish(gate) * up, down.mT, offs=ends)
    return (rows[slot_of_row.argsort()].unflatten(0, ids.shape) * weights.unsqueeze(-1)).sum(1)


def compare(fused_experts, device):
    on_gpu = device == "cuda"
    tokens, hidden, units, experts, top_k = (16384, 2048, 1024, 64, 8) if on_gpu else (256, 128, 64, 8, 2)
    options = {"device": device, "dtype": torch.bfloat16 if on_gpu else torch.float32}
    x, grad = torch.randn(2, tokens, hidden, **options)
    weights, ids = torch.randn(tokens, experts, **options).softmax(-1).topk(top_k)
    gate_up = torch.randn(experts, 2 * units, hidden, **options) / hidden**0.5
    down = torch.randn(experts, hidden, units, **options) / units**0.5
    leaves = [leaf.requires_grad_() for leaf in (x, weights, gate_up, down)]

    def step(layer):
        out = layer(x, ids, weights, gate_up, down)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    def milliseconds(layer, steps=10):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step(layer)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) * 1000 / steps

    pairs = zip(step(fused_experts), step(eager_experts), strict=True)
    difference = max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)
    rounds = [(milliseconds(fused_experts), milliseconds(eager_experts)) for _ in range(3)]
    fused, eager = map(statistics.median, zip(*rounds, strict=True))
    print(f"T {tokens}, H {hidden}, I {units}, E {experts}, k {top_k}, {options['dtype']}, forward and backward")
    print(f"fused {fused:.2f} ms, eager PyTorch {eager:.2f} ms: {eager / fused:.2f} times as fast")
    print(f"relative difference {difference:.1e}, the largest of the output's and the gradients'")


def train(fused_experts, device, steps, width=64, experts=8):
    """Teaches a router and its experts a function that no single linear map can follow."""
    router = torch.nn.Linear(width, experts, device=device)
    layer = moefuse.nn.Experts(experts, width, 2 * width, activation=fused_experts.activation, device=device)
    optimiser = torch.optim.AdamW([*router.parameters(), *layer.parameters()], lr=1e-2)
    for step in range(steps + 1):
        x = torch.randn(1024, width, device=device)
        with torch.autocast(device, enabled=device == "cuda", dtype=torch.bfloat16):
            scores, ids = router(x).topk(2)
            loss = F.mse_loss(layer(x, ids, scores.softmax(-1)), x * x.roll(1, -1))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % max(steps // 5, 1) == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200, help="of training")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    fused_experts = moefuse.jit.load(activation=MISH)
    compare(fused_experts, options.device)
    train(fused_experts, options.device, options.steps)


if __name__ == "__main__":
    main()
