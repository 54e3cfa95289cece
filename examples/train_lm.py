"""Trains a small Mixture-of-Experts language model twice, on Transformers' stock experts and on moefuse's.

Both runs start from the same weights and see the same batches, so their losses should agree. The model reads bytes.
"""

import argparse
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModelForCausalLM, OlmoeConfig, PreTrainedModel

from corpus import python_documentation
from moefuse.integrations.transformers import register
from options import parse_options

STEPS_PER_READING = 10  # reading a loss waits for the GPU, so the progress bar does it only now and then


@dataclass(frozen=True)
class Setting:
    """The size of the model and of its batches, and how it is trained."""

    dtype: torch.dtype
    layers: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    batch: int
    length: int
    learning_rate: float


SETTINGS = {
    "cuda": Setting(
        torch.bfloat16,
        layers=4,
        hidden=1024,
        intermediate=512,
        experts=32,
        top_k=8,
        batch=64,
        length=256,
        learning_rate=4e-4,
    ),
    "cpu": Setting(
        torch.float32,
        layers=2,
        hidden=128,
        intermediate=128,
        experts=8,
        top_k=2,
        batch=16,
        length=128,
        learning_rate=2e-3,
    ),
}


@dataclass(frozen=True)
class Result:
    losses: list[float]
    tokens_per_second: float

    @property
    def final_loss(self) -> float:
        """The mean over the last tenth of the steps, since one batch's loss is noisy."""
        return statistics.fmean(self.losses[-math.ceil(len(self.losses) / 10) :])


def make_batches(text: bytes, setting: Setting, steps: int, seed: int) -> torch.Tensor:
    """Random windows of the text, [steps, batch, length + 1]. The extra byte is the last position's target."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, setting.length + 1, 1)
    return windows[torch.randint(len(windows), (steps, setting.batch), generator=torch.Generator().manual_seed(seed))]


def make_model(setting: Setting, backend: str, device: torch.device, seed: int) -> PreTrainedModel:
    register()
    config = OlmoeConfig(
        vocab_size=256,
        num_hidden_layers=setting.layers,
        hidden_size=setting.hidden,
        num_attention_heads=setting.hidden // 64,
        intermediate_size=setting.intermediate,
        num_experts=setting.experts,
        num_experts_per_tok=setting.top_k,
        norm_topk_prob=True,
        max_position_embeddings=setting.length,
        pad_token_id=None,
        eos_token_id=None,
        use_cache=False,
    )
    torch.manual_seed(seed)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=setting.dtype, experts_implementation=backend)


def compute_losses(model: PreTrainedModel, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The next-byte loss in nats, and the routers' load-balancing loss."""
    tokens = batch.to(model.device).long()
    output = model(tokens[:, :-1], output_router_logits=True)
    return F.cross_entropy(output.logits.flatten(0, 1).float(), tokens[:, 1:].flatten()), output.aux_loss


def train(model: PreTrainedModel, batches: torch.Tensor, learning_rate: float, label: str) -> Result:
    """One step per batch. The first fifth of them warm the learning rate up, and are not timed."""
    steps = len(batches)
    warmup = math.ceil(steps / 5)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / (steps - warmup))
    )

    def clock() -> float:
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
        return time.perf_counter()

    model.train()
    losses = []
    progress = tqdm(batches.to(model.device), desc=f"{label:<10}", unit="step")
    for step, batch in enumerate(progress):
        if step == warmup:
            start = clock()
        loss, balance_loss = compute_losses(model, batch)
        (loss + model.config.router_aux_loss_coef * balance_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if step % STEPS_PER_READING == 0:
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    seconds = clock() - start
    return Result(torch.stack(losses).tolist(), batches[warmup:, :, 1:].numel() / seconds)


def report(stock: Result, ours: Result) -> str:
    rows = [
        ("", "stock", "moefuse", "ratio"),
        ("first loss", *_compare(stock.losses[0], ours.losses[0], ".4f")),
        ("final loss", *_compare(stock.final_loss, ours.final_loss, ".4f")),
        ("tokens/s", *_compare(stock.tokens_per_second, ours.tokens_per_second, ",.0f")),
    ]
    return "\n".join("{:<10} {:>10} {:>10} {:>7}".format(*row) for row in rows)


def _compare(stock: float, ours: float, style: str) -> tuple[str, str, str]:
    return format(stock, style), format(ours, style), f"{ours / stock:.3f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="what to train on (default: Python's documentation)")
    parser.add_argument("--steps", type=int, default=200, help="steps in each run (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches (default: %(default)s)")
    args, device = parse_options(parser, argv)
    setting = SETTINGS[device.type]
    try:
        text = args.text.read_bytes() if args.text else python_documentation()
    except OSError as error:
        parser.error(f"cannot read the text: {error}")
    if len(text) <= setting.length:
        parser.error(f"--text must hold more than {setting.length} bytes, but {args.text} holds {len(text)}")

    print(
        f"OLMoE with {setting.layers} layers of width {setting.hidden}, {setting.top_k} of {setting.experts} experts, "
        f"in {setting.dtype} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}\n"
        f"{args.steps} steps of {setting.batch * setting.length:,} tokens from {len(text):,} bytes of text",
        flush=True,
    )
    batches = make_batches(text, setting, args.steps, args.seed)

    def run(label: str, backend: str) -> Result:
        return train(make_model(setting, backend, device, args.seed), batches, setting.learning_rate, label)

    # Ours goes first, so that a build without GPU kernels says so at once.
    ours = run("moefuse", "moefuse")
    stock = run("stock", "grouped_mm")
    print(f"\n{report(stock, ours)}")


if __name__ == "__main__":
    main()
