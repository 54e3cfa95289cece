"""Trains the demo's model in bf16 and in FP8, on the same batches, and writes the held-out losses as JSON.

All runs go side by side, each in its own process. On a GPU each step is one CUDA graph, of 2,048 tokens. That gives an
expert 512 rows on average, enough for all three kinds of product to run in FP8. `plot_fp8.py` draws the result.
"""

import argparse
import json
import math
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

from corpus import python_documentation
from options import parse_options
from train_lm import SETTINGS, Setting, make_batches, make_model

BACKENDS = {"bf16": "moefuse", "FP8": "moefuse_fp8"}
BATCH = 8
PAGE = 4096  # bytes; every twentieth page of the text is held out
HELD_OUT_BATCHES = 32
READINGS = 20
EAGER_STEPS = 2  # They make the optimiser's state and the libraries' workspaces, which a graph cannot.


def split(text: bytes) -> tuple[bytes, bytes]:
    pages = [text[start : start + PAGE] for start in range(0, len(text), PAGE)]
    return b"".join(page for number, page in enumerate(pages) if number % 20), b"".join(pages[::20])


def compute_losses(model: PreTrainedModel, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As in the demo, but from the model's parts: its own forward reads from the GPU, which a graph cannot hold."""
    tokens, targets, body, scores = batch[:, :-1].long(), batch[:, 1:].long(), model.model, []
    hidden = body.embed_tokens(tokens)
    rotations = body.rotary_emb(hidden, torch.arange(tokens.shape[1], device=tokens.device)[None])
    for layer in body.layers:
        with layer.mlp.gate.register_forward_hook(lambda _gate, _inputs, outputs: scores.append(outputs[0])):
            hidden = layer(hidden, position_embeddings=rotations)
    loss = F.cross_entropy(model.lm_head(body.norm(hidden)).flatten(0, 1).float(), targets.flatten())
    routing = model.config.num_experts, model.config.num_experts_per_tok
    return loss, load_balancing_loss_func(tuple(scores), *routing, torch.ones_like(tokens))


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def run(precision: str, seed: int, setting: Setting, steps: int, device: torch.device) -> dict[str, Any]:
    """The seed chooses the first weights and the batches. The held-out batches are the same for all."""
    text, held_out_text = split(python_documentation())
    batches = make_batches(text, setting, steps, seed).to(device)
    held_out = make_batches(held_out_text, setting, HELD_OUT_BATCHES, seed=0).flatten(0, 1).to(device)
    model, on_gpu = make_model(setting, BACKENDS[precision], device, seed), device.type == "cuda"
    batch, rate = batches[0].clone(), torch.tensor(setting.learning_rate, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True, capturable=on_gpu)

    def step() -> None:
        loss, balance_loss = compute_losses(model, batch)
        (loss + model.config.router_aux_loss_coef * balance_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    losses, warmup, take_step = {}, math.ceil(steps / 5), step
    for done in range(1, steps + 1):
        if on_gpu and done == EAGER_STEPS + 1:
            take_step = graphed(step)
        batch.copy_(batches[done - 1])
        rate.fill_(setting.learning_rate * min(done / warmup, (steps + 1 - done) / (steps - warmup)))
        take_step()
        if done % max(steps // READINGS, 10) == 0 or done == steps:
            with torch.no_grad():
                losses[done] = statistics.fmean(compute_losses(model, part)[0].item() for part in held_out.chunk(4))
            print(f"{precision:<4} seed {seed} step {done:>5}: held-out loss {losses[done]:.4f}", flush=True)
    return {"precision": precision, "seed": seed, "steps": list(losses), "held_out_loss": list(losses.values())}


def report(runs: list[dict[str, Any]]) -> str:
    bf16, fp8 = ([each["held_out_loss"][-1] for each in runs if each["precision"] == name] for name in BACKENDS)
    mean = statistics.fmean(bf16)
    spreads = [f"{(max(losses) - min(losses)) / mean:.2%}" for losses in (bf16, fp8)]
    return (
        f"FP8's held-out loss is {statistics.fmean(fp8) / mean - 1:+.2%} from bf16's {mean:.4f}. "
        f"The seeds spread over {spreads[0]} in bf16 and {spreads[1]} in FP8."
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--steps", type=int, default=2000, help="steps in each run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="default: 0 1")
    args, device = parse_options(parser, argv)
    if args.out.exists() or not args.out.parent.is_dir():
        parser.error(f"{args.out} must be a new file in a folder that exists")

    setting = replace(SETTINGS[device.type], dtype=torch.bfloat16, batch=BATCH)
    jobs = [(precision, seed, setting, args.steps, device) for seed in args.seeds for precision in BACKENDS]
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        runs = list(pool.map(run, *zip(*jobs, strict=True)))
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    args.out.write_text(json.dumps({"device": hardware, "setting": asdict(setting), "runs": runs}, default=str) + "\n")
    print(report(runs))


if __name__ == "__main__":
    main()
