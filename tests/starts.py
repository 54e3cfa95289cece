"""Runs the README's three starts as they stand, on the moefuse that is installed, and trains each one's model.

It works in a temporary folder, where small checkpoints have the names of those that the README downloads.
"""

import contextlib
import json
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import manual
import moefuse

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "eos_token_id": None}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "pad_token_id": 0}
STEPS = 5


def write_checkpoints():
    torch.manual_seed(0)
    for name, config in {
        "allenai/OLMoE-1B-7B-0924": transformers.OlmoeConfig(**SIZES, num_experts=8),
        "openai/gpt-oss-20b": transformers.GptOssConfig(**SIZES, num_local_experts=8),
    }.items():
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
    give_mxfp4_experts(Path("openai/gpt-oss-20b"))


def give_mxfp4_experts(folder):
    """Random ones, stored as gpt-oss's are."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 122, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))


def losses_of_training(model):
    """Only the experts, or their adapters, train. So the loss falls only if their gradients are right."""
    model.to("cuda" if torch.cuda.is_available() else "cpu").train()
    trained = [each for name, each in model.named_parameters() if each.requires_grad and ".experts." in name]
    optimizer, tokens = torch.optim.AdamW(trained, 3e-3), torch.randint(1, 64, (4, 32), device=model.device)
    for _ in range(STEPS):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        model.zero_grad()
        yield loss.item()


def main():
    warnings.filterwarnings("error", "moefuse cannot")
    names = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_checkpoints()
        for name, sample in zip(["bf16", "MXFP4 with LoRA", "FP8"], manual.samples("README.md"), strict=False):
            exec(sample, names)
            model = names["model"]
            first, *_, last = losses_of_training(model)
            packed = any(isinstance(each, moefuse.formats.PackedWeights) for each in model.parameters())
            backend = model.config._experts_implementation
            print(f"{name}, {backend} on {model.device}: the loss goes from {first:.2f} to {last:.2f}", flush=True)
            assert backend.startswith("moefuse") and packed == ("MXFP4" in name) and last < first - 0.1


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    main()
