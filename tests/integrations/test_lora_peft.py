"""Adapters in Transformers models, held to PEFT on the eager experts: files in both directions, and the fused path."""
# ruff: noqa: F811  (the fixtures are imported)

import copy
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from test_transformers import MODEL_TOLERANCE, config, step, tokens, twins  # noqa: F401
from test_transformers_families import CLASSES, default_experts
from torch.utils.checkpoint import checkpoint

from moefuse import lora
from moefuse.integrations.peft import fuse_adapters
from support_compare import TOLERANCE, assert_close
from support_transformers import assert_all_close, routed_tokens, shrink, takes_path

peft = pytest.importorskip("peft")

TARGETS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def lora_config(**options):
    # By default B starts as zeros, and A's gradient with it.
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": [], "target_parameters": TARGETS, "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def with_peft(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora_config(**options))


def forbid_folding():
    return mock.patch.object(peft.tuners.lora.ParamWrapper, "_activate_lora", side_effect=AssertionError("folded"))


def descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter -= parameter.grad


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_parameters": TARGETS[:1]},
        {"target_parameters": ["layers.1.mlp.experts.down_proj"], "use_rslora": True},
        {"rank_pattern": {"gate_up_proj": 9}, "alpha_pattern": {r"layers\.0\..*": 2}},
    ],
    ids=["both", "gate_up", "one_layer_rslora", "patterns"],
)
def test_adapters_come_from_peft_train_alike_and_go_back(device, config, tokens, tmp_path, options):
    eager, ours = twins(config, device)
    fresh, theirs = copy.deepcopy(eager), with_peft(eager, **options)
    theirs.save_pretrained(tmp_path / "theirs")
    lora.load_adapters(ours, tmp_path / "theirs")
    with takes_path("fused"):
        before = step(ours, tokens)["logits"]
    assert_close(before, step(theirs, tokens)["logits"], MODEL_TOLERANCE)

    descend(ours)
    descend(theirs)
    lora.save_adapters(ours, tmp_path / "ours")
    back = peft.PeftModel.from_pretrained(fresh, tmp_path / "ours")
    assert_all_close(*map(peft.get_peft_model_state_dict, (back, theirs)), MODEL_TOLERANCE)
    assert_close(back(tokens).logits, ours(tokens).logits, MODEL_TOLERANCE)
    assert not torch.allclose(ours(tokens).logits, before, atol=1e-2)


@pytest.mark.parametrize(("module_name", "class_name"), CLASSES)
def test_peft_reads_the_adapters_of_every_family(module_name, class_name, tmp_path):
    torch.manual_seed(0)
    ours = torch.nn.ModuleDict({"experts": shrink(default_experts(module_name, class_name), "cpu")})
    eager, inputs = copy.deepcopy(ours), routed_tokens("cpu")
    ours.experts.config._experts_implementation, eager.experts.config._experts_implementation = "moefuse", "eager"
    lora.add_adapters(ours, 3)
    for adapter in ours.experts.adapters.values():
        torch.nn.init.normal_(adapter.b)
    lora.save_adapters(ours, tmp_path)
    theirs = peft.PeftModel.from_pretrained(eager, tmp_path, torch_device="cpu")
    assert_close(ours.experts(*inputs), theirs.experts(*inputs), TOLERANCE[torch.float32])


def test_a_file_with_other_adapters_loads_whole(device, config, tokens, tmp_path):
    eager, ours = twins(config, device)
    theirs = with_peft(eager, target_modules=["q_proj"])
    theirs.save_pretrained(tmp_path)
    lora.load_adapters(ours, tmp_path)
    assert_close(ours(tokens).logits, theirs(tokens).logits, MODEL_TOLERANCE)


def test_another_backend_is_refused(config):
    eager, ours = twins(config, "cpu")
    for call in lambda: lora.add_adapters(eager, 4), lambda: fuse_adapters(with_peft(eager)):
        with pytest.raises(ValueError, match="need experts_implementation='moefuse', but it is 'eager'"):
            call()
    with pytest.raises(ValueError, match="target_parameters"):
        fuse_adapters(ours)


@pytest.mark.parametrize("path", ["fused", "unfused"])
def test_peft_is_fused_unasked_and_has_the_gradients_of_stock_peft(device, config, tokens, path):
    eager, ours = (with_peft(model, target_modules=["q_proj"]) for model in twins(config, device))
    ours.gradient_checkpointing_enable()
    if path == "unfused":
        for layer in ours.base_model.model.model.layers:
            experts = layer.mlp.experts.get_base_layer()
            experts._apply_gate = lambda h, gate=experts._apply_gate: gate(h)
    with takes_path(path), forbid_folding():
        got = step(ours, tokens)
    assert_all_close(got, step(eager, tokens), MODEL_TOLERANCE)


def test_a_fused_model_is_still_a_peft_model(device, config, tokens, tmp_path):
    models = stock, fused = [with_peft(model) for model in twins(config, device)]
    fuse_adapters(fused)

    def assert_alike():
        assert_close(fused(tokens).logits, stock(tokens).logits, MODEL_TOLERANCE)

    with stock.disable_adapter(), fused.disable_adapter():
        assert_alike()
    fused.save_pretrained(tmp_path)
    for model in models:
        model.load_adapter(tmp_path, "second")
        model.base_model.set_adapter(["default", "second"])
    with forbid_folding():
        both = fused(tokens).logits
    assert_alike()
    fused.set_experts_implementation("eager")
    assert_alike()
    fused.set_experts_implementation("moefuse")
    fused.merge_adapter()
    assert_alike()
    fused.unmerge_adapter()
    assert_close(fused.merge_and_unload()(tokens).logits, both, MODEL_TOLERANCE)


def test_adapters_compile_whole_under_a_checkpoint(device, config, tokens):
    torch.compiler.reset()
    config.num_hidden_layers = 1
    eager, ours = (with_peft(model) for model in twins(config, device))
    experts, want = (model.get_base_model().model.layers[0].mlp.experts for model in (ours, eager))
    weights, ids = torch.rand(9, 4, device=device).topk(2)
    inputs = torch.randn(9, config.hidden_size, device=device), ids, weights
    run = torch.compile(partial(checkpoint, experts, use_reentrant=False), fullgraph=True, backend="aot_eager")
    with forbid_folding():
        got = run(*inputs)
    assert_close(got, want(*inputs), MODEL_TOLERANCE)


def test_weights_that_zero3_has_emptied(config):
    model, tokens = twins(config, "cpu")[1], torch.arange(12)[None]
    want, held = model(tokens).logits, {}
    for name, parameter in model.named_parameters():
        if name.endswith(tuple(TARGETS)):
            held[parameter], parameter.ds_shape, parameter.data = parameter.data, parameter.shape, torch.empty(0)
    lora.add_adapters(model, 4)
    fuse_adapters(model)
    for parameter, values in held.items():
        parameter.data = values
    assert_close(model(tokens).logits, want, MODEL_TOLERANCE)


def test_a_replaced_forward_never_drops_the_adapters(config):
    stock, ours = (with_peft(model) for model in twins(config, "cpu"))
    experts, tokens = ours.get_base_model().model.layers[0].mlp.experts.get_base_layer(), torch.arange(12)[None]
    want, forward = stock(tokens).logits, experts.forward

    experts.forward = lambda *arguments, **options: forward(*arguments, **options)
    with forbid_folding():
        assert_close(ours(tokens).logits, want, MODEL_TOLERANCE)

    experts.forward = lambda x, ids, weights: forward(x, ids, weights)
    with pytest.warns(UserWarning, match="moefuse cannot fuse the adapters"):
        assert_close(ours(tokens).logits, want, MODEL_TOLERANCE)

    experts.forward = lambda *arguments, **options: forward(*arguments)
    with pytest.raises(RuntimeError, match="adapters would be left out"):
        ours(tokens)


def test_peft_needs_no_call_to_keep_the_bias_and_to_refuse_what_it_would_skip(tmp_path):
    """In a process of its own, where nothing has installed the hooks."""
    script = """
import copy, sys, peft, pytest, torch
from moefuse import nn

base = torch.nn.Sequential(nn.MoE(32, 32, 4, 2, bias_rate=0.1), torch.nn.Linear(32, 32))
model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=["1"]))
model.base_model.model[0].router.bias += 1
model.save_pretrained(sys.argv[1])
assert peft.PeftModel.from_pretrained(copy.deepcopy(base), sys.argv[1]).base_model.model[0].router.bias.eq(1).all()

nn.quantize_experts(base, bits=8)
with pytest.raises(ValueError, match="0.experts, a QuantizedExperts"):
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["1"], target_parameters=["experts.down_proj"]))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
