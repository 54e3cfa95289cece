"""What users have stored must still load, and mean the same.

Each file in fixtures/ holds what one version wrote, with an input and that version's result. They are never rewritten:
run as a script, this writes only those that are missing.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import moefuse
from moefuse import layouts, lora, nn, quant
from support_compare import assert_close

FIXTURES = Path(__file__).parent / "fixtures"
EXPERTS, HIDDEN, INNER, TOKENS = 3, 32, 32, 6
FORMATS = ["mxfp4", "nvfp4", "nf4", "fp8_block"]


def experts():
    return nn.Experts(EXPERTS, HIDDEN, 8, bias=True)


def quantized(*form, format=None, **options):
    floats = nn.Experts(EXPERTS, HIDDEN, INNER, bias=True, **options)
    return nn.QuantizedExperts.from_float(floats, *form, format=format)


def moe():
    return nn.MoE(HIDDEN, 8, EXPERTS, 2, shared_intermediate_size=8, bias_rate=0.1)


MODULES = {
    "experts": experts,
    "router": lambda: nn.Router(HIDDEN, EXPERTS, 2, bias_rate=0.1),
    "moe": moe,  # ExpertParallel has the same state dict.
    "quantized_experts_int8": partial(quantized, 8),
    "quantized_experts_int4": partial(quantized, 4, 32),
    "quantized_experts_v2_int8": partial(quantized, 8, interleaved=True, activation="swiglu_oai", limit=7.0),
    "quantized_experts_v2_int4": partial(quantized, 4, 32),
    "quantized_experts_v2_w8a8": partial(quantized, 8, None, 8),
    **{f"quantized_experts_v2_{name}": partial(quantized, format=name) for name in FORMATS},
    "lora_experts": lambda: lora.LoraExperts(experts(), 2, alpha=3),
}
ORDERS = {"plain": torch.clone, "nz": layouts.to_nz, "prepacked": quant.prepack}
WEIGHTS = [f"{order}_int{bits}" for order in ORDERS for bits in (8, 4)]


def read(name, device):
    return torch.load(FIXTURES / f"{name}.pt", map_location=device, weights_only=True)


def first_result(function, *inputs):
    return tree_leaves(function(*inputs))[0].detach()


def product(x, w, counts, scale):
    return moefuse.grouped_matmul_finalize_routing(x, w, counts, scale=scale)


@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict(device, name):
    stored, module = read(name, device), MODULES[name]().to(device)
    module.load_state_dict(stored["state"])
    # Another device may round an activation to the neighbouring int8.
    assert_close(first_result(module, *stored["inputs"]), stored["result"], 1e-2 if "w8a8" in name else 1e-5)


def test_pickled_packed_weights(device):
    for name, stored in read("packed_weights", device).items():
        assert torch.equal(stored["packed"].dequantize(), stored["values"]), name


def test_a_checkpoint_in_moefuse_s_own_scheme(device):
    from support_checkpoints import load, logits

    want = read("quantized_checkpoint", "cpu")["logits"]
    assert_close(logits(load(FIXTURES / "quantized_checkpoint").to(device)), want, 1e-4)


def test_the_files_of_adapters(device):
    pytest.importorskip("safetensors")
    stored, model = read("adapted_moe", device), moe().to(device)
    model.load_state_dict(stored["state"])
    lora.load_adapters(model, FIXTURES / "adapters")
    assert_close(model(*stored["inputs"]), stored["result"], 1e-5)


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantised_weights(device, name):
    stored = read(name, device)
    assert_close(product(*stored["inputs"]), stored["result"], 1e-5)


def randomized(module):
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_floating_point():
            tensor.detach().normal_(std=0.2)
    return module


def module_fixture(build):
    module = randomized(build())
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(2)
    inputs = [torch.randn(TOKENS, HIDDEN), *([] if isinstance(module, nn.MoE | nn.Router) else [ids, weights])]
    return {"state": dict(module.state_dict()), "inputs": inputs, "result": first_result(module, *inputs)}


def adapters_fixture():
    model, x = randomized(moe()), torch.randn(TOKENS, HIDDEN)
    state = dict(model.state_dict())
    lora.add_adapters(model, 2, alpha=3)
    randomized(model.experts.adapters)
    lora.save_adapters(model, FIXTURES / "adapters")
    return {"state": state, "inputs": [x], "result": first_result(model, x)}


def packed_fixture():
    forms = {name: {"format": name} for name in FORMATS} | {"int8": {"bits": 8}, "int4": {"bits": 4}}
    stacks = {name: moefuse.formats.quantize(torch.randn(2, 4, 64), **form, parts=2) for name, form in forms.items()}
    return {name: {"packed": packed, "values": packed.dequantize()} for name, packed in stacks.items()}


def checkpoint_fixture():
    from support_checkpoints import float_model, logits

    model = float_model("mixtral", hidden_size=32, num_hidden_layers=1)
    nn.quantize_experts(model, format="nvfp4")
    model.save_pretrained(FIXTURES / "quantized_checkpoint")
    return {"logits": logits(model)}


def weights_fixture(name):
    order, bits = name.split("_int")
    # Two panels wide when prepacked, and no whole number of NZ tiles deep.
    w, scale = quant.quantize_weight(torch.randn(1, 20, 2048 // int(bits)), int(bits))
    inputs = [quant.quantize_per_token(torch.randn(2, 20))[0], ORDERS[order](w), torch.tensor([2]), scale]
    return {"inputs": inputs, "result": product(*inputs)}


if __name__ == "__main__":
    makers = {name: partial(module_fixture, build) for name, build in MODULES.items()}
    makers |= {"adapted_moe": adapters_fixture} | {name: partial(weights_fixture, name) for name in WEIGHTS}
    makers |= {"packed_weights": packed_fixture, "quantized_checkpoint": checkpoint_fixture}
    for name, make in makers.items():
        if not (path := FIXTURES / f"{name}.pt").exists():
            torch.save(make(), path)
