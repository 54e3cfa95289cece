"""`experts_implementation="moefuse_fp8"`, against the same model on the 16-bit backend."""

import pytest
import torch

from moefuse import PackedWeights, lora
from support_checkpoints import TOKENS, float_model, load, transformers, write_checkpoint
from support_compare import assert_identical
from support_fp8 import error_of, require_fp8


def outcome(model):
    """Of the first layer's experts, since FP8's error would change the choices of a later router."""
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    torch.manual_seed(0)
    x, (weights, ids) = torch.randn(70, 64).to(model.device), torch.rand(70, 3).to(model.device).topk(2)
    out = experts(x.requires_grad_(), ids, weights)
    leaves = [x, *[each for each in experts.parameters() if each.requires_grad]]
    return dict(enumerate([out, *torch.autograd.grad(out, leaves, x.detach().flip(0))]))


def assert_runs_in_fp8(model, gradients):
    got = outcome(model)
    assert model(TOKENS.to(model.device), use_cache=False).logits.isfinite().all()
    model.set_experts_implementation("moefuse")
    errors = [error_of(got[key], want) for key, want in outcome(model).items()]
    assert len(errors) == 1 + gradients and errors[0] > 0.02 and max(errors) < 0.1, errors
    model.set_experts_implementation("moefuse_fp8")
    assert_identical(outcome(model), got)


@pytest.mark.parametrize(
    ("family", "gradients"), [("qwen3_moe", 3), ("gpt_oss", 5), ("llama4_text", 3), ("nemotron_h", 3)]
)
def test_families(device, tmp_path, family, gradients):
    require_fp8(device)
    float_model(family).save_pretrained(tmp_path)
    assert_runs_in_fp8(load(tmp_path, experts_implementation="moefuse_fp8").to(device), gradients)


@pytest.mark.parametrize("scheme", [None, "deepseek", "gpt_oss"])
def test_adapters_on_float_and_quantised_checkpoints(device, tmp_path, scheme):
    pytest.importorskip("peft")
    require_fp8(device)
    if scheme is None:
        float_model().save_pretrained(tmp_path)
    else:
        write_checkpoint(tmp_path, scheme)
    model = load(tmp_path, experts_implementation="moefuse_fp8", device_map=device)
    assert any(isinstance(each, PackedWeights) for each in model.parameters()) == (scheme is not None)
    lora.add_adapters(model, 4)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    assert_runs_in_fp8(model, 5)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"hidden_act": "mish"}, "cannot run Qwen3MoeExperts in FP8"), ({"moe_intermediate_size": 24}, "multiples of 16")],
)
def test_a_model_that_cannot_run_in_fp8_raises(sizes, message):
    model = float_model(**sizes)
    model.set_experts_implementation("moefuse_fp8")
    with pytest.raises(ValueError, match=message):
        model(TOKENS)


def test_a_family_out_of_reach_raises():
    config = transformers.SwitchTransformersConfig(vocab_size=8, d_model=8, d_ff=8, d_kv=4, num_heads=2, num_experts=2)
    with pytest.raises(ValueError, match=r"cannot run SwitchTransformers\w+ in FP8"):
        transformers.AutoModel.from_config(config).set_experts_implementation("moefuse_fp8")
    with pytest.raises(ValueError, match=r"cannot run SwitchTransformers\w+ in FP8"):
        transformers.AutoModel.from_config(config, experts_implementation="moefuse_fp8")
