"""Tiny quantised checkpoints, put together from the matrices of formats/make_vectors.py."""

import json
import re
from pathlib import Path

import pytest
import torch

from moefuse.integrations.transformers import register

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
register()

VECTORS = torch.load(Path(__file__).parent / "fixtures" / "makers.pt", weights_only=True)
TOKENS = torch.randint(3, 48, (4, 12), generator=torch.Generator().manual_seed(0))
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

_SIZES = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "head_dim": 32}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": 2}
_SIZES |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "initializer_range": 0.1}
_FAMILIES = {  # More than ten experts, since names sort otherwise than numbers.
    "qwen3_moe": {"num_experts": 11},
    "mixtral": {"num_local_experts": 3},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 32},
    "gpt_oss": {"num_local_experts": 3},
    "nemotron_h": {"n_routed_experts": 3, "layers_block_type": ["attention", "moe"], "n_group": 1, "topk_group": 1}
    | {"moe_shared_expert_intermediate_size": 32},
}

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
#: Schemes that store what another maker's package computes, under other names.
_RENAMED = {
    "deepseek": ("ct_fp8_block", _FP8 | {"weight_block_size": [24, 16]}, {"weight_scale": "weight_scale_inv"}),
    "mxfp8": ("ct_mxfp8", _FP8 | {"weight_block_size": [1, 32]}, {"weight_scale": "weight_scale_inv"}),
    "fp8_tensor": ("ct_fp8_tensor", _FP8 | {"weight_block_size": None}, {"weight_scale": "weight_scale_inv"}),
    "deepseek_fp4": (
        "ct_mxfp4",
        _FP8 | {"weight_block_size": [128, 128]},
        {"weight_packed": "weight", "weight_scale": "scale"},
    ),
}
SCHEMES = [*(name for name in VECTORS if name != "nf4"), *_RENAMED]


def float_model(family="qwen3_moe", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES[family] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            parameter.data.normal_(std=0.1)
    return model.eval()


def load(folder, **options):
    options = {"experts_implementation": "moefuse", "dtype": torch.float32} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS.to(model.device), use_cache=False).logits.cpu()


def read_tensors(folder):
    return {key: each.clone() for key, each in safetensors.load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    safetensors.save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")


def edit_config(folder, **entries):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | entries
    (folder / "config.json").write_text(json.dumps(config))


def matrix(scheme, shape, power):
    """The scheme's config, and the tensors and value of a matrix that is 2^power times the maker's."""
    source, config, names = _RENAMED.get(scheme, (scheme, None, {}))
    vector = VECTORS[source][shape]
    tensors = {name: each.clone() for name, each in vector["tensors"].items()}
    name = next(n for n in ("weight_global_scale", "weight_scale_2", "weight_scale", "scales") if n in tensors)
    if tensors[name].dtype == torch.uint8:
        tensors[name] += power % 256
    else:
        tensors[name] *= 2.0 ** (-power if name == "weight_global_scale" else power)
    if scheme == "deepseek_fp4":
        tensors = {"weight_packed": tensors["weight_packed"].view(torch.int8)} | {
            "weight_scale": tensors["weight_scale"].view(torch.float8_e8m0fnu)
        }
    tensors = {names.get(name, name): each for name, each in tensors.items()}
    return config or vector["config"], tensors, vector["value"].float() * 2.0**power


def write_checkpoint(folder, scheme, family=None, only=r"(_proj|\.w\d)\.weight$|experts\.\w+_proj$"):
    """Saves a checkpoint whose matching matrices are quantised, and returns the float model that it stands for."""
    float_model(family or ("gpt_oss" if scheme == "gpt_oss" else "qwen3_moe")).save_pretrained(folder)
    floats, stored = read_tensors(folder), {}
    for count, (key, weights) in enumerate(floats.items()):
        if not re.search(only, key) or (scheme == "gpt_oss" and weights.dim() == 2):
            stored[key] = weights
        elif weights.dim() == 2:
            config, tensors, floats[key] = matrix(scheme, tuple(weights.shape), count % 5 - 3)
            stored |= {key.removesuffix("weight") + name: each for name, each in tensors.items()}
        else:  # gpt-oss's stacks, which the model holds transposed.
            halves = weights.shape[2] * weights.shape[1] // (64 * 32)
            shape = (weights.shape[2] // halves, weights.shape[1])
            drawn = [matrix(scheme, shape, at % 5 - 2) for at in range(len(weights) * halves)]
            config, lead = drawn[0][0], (len(weights), -1)
            floats[key] = torch.cat([value for _, _, value in drawn]).unflatten(0, lead).mT
            for name in drawn[0][1]:
                stored[f"{key}_{name}"] = torch.cat([tensors[name] for _, tensors, _ in drawn]).unflatten(0, lead)
    write_tensors(folder, floats)
    exact = load(folder, experts_implementation="eager", disable_mmap=True)
    write_tensors(folder, stored)
    edit_config(folder, **config)
    return exact
