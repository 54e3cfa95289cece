"""Takes LoRA steps on a model of gpt-oss-120b's sizes with random MXFP4 experts, and prints peak memory and speed."""

import argparse
import time

import peft
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GptOssConfig

import moefuse
from options import parse_options

SIZES = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
LOSS_ROWS = 512  # The logits of 4,096 tokens would take 10 GB with their gradient.


@torch.no_grad()
def random_model(device: torch.device) -> torch.nn.Module:
    """It is quantised on the meta device, so its float experts never exist."""
    config = GptOssConfig(**SIZES)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    moefuse.nn.quantize_experts(model, format="mxfp4")
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, moefuse.PackedWeights):
            parameter.codes.random_(256)
            parameter.scale.random_(118, 120)  # 2⁻⁹ or 2⁻⁸
        elif "norm" in name:
            parameter.fill_(1)
        else:  # Large embeddings keep the tokens apart, and so spread them over the experts.
            parameter.normal_(std=1 if "embed" in name else 0.01)
    return model


def loss_of(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    def part(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model.lm_head(rows).float(), labels, reduction="sum")

    hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
    pieces = zip(hidden.split(LOSS_ROWS), tokens[:, 1:].flatten().split(LOSS_ROWS), strict=True)
    return sum(checkpoint(part, *piece, use_reentrant=False) for piece in pieces) / len(hidden)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="of which the first is not timed (default: %(default)s)")
    parser.add_argument("--sequences", type=int, default=4, help="(default: %(default)s)")
    parser.add_argument("--length", type=int, default=1024, help="(default: %(default)s)")
    parser.add_argument("--rank", type=int, default=8, help="(default: %(default)s)")
    args, device = parse_options(parser, argv)

    torch.manual_seed(0)
    model = random_model(device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    attention, stacks = [f"{each}_proj" for each in "qkvo"], ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    with device:
        adapted = peft.get_peft_model(
            model, peft.LoraConfig(r=args.rank, target_modules=attention, target_parameters=stacks)
        )
    adapted.train().print_trainable_parameters()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)
    tokens = torch.randint(SIZES["vocab_size"], (args.sequences, args.length + 1), device=device)

    for step in range(args.steps):
        if step == 1:
            start = time.perf_counter()
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)  # Reading the loss waits for the whole step.
    speed = (args.steps - 1) * args.sequences * args.length / (time.perf_counter() - start)
    peak = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if device.type == "cuda" else ""
    print(f"{args.sequences} × {args.length} tokens, rank {args.rank}: {speed:,.0f} tokens/s{peak}")


if __name__ == "__main__":
    main()
