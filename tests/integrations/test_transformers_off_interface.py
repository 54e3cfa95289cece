"""The families that Transformers' experts interface does not reach, against their stock code."""

import copy
import pickle

import pytest
import torch
from test_transformers import MODEL_TOLERANCE, SIZES, assert_same_step, step, tokens, twins  # noqa: F401

from moefuse import lora
from moefuse.integrations import _backend
from support_compare import assert_close
from support_transformers import assert_all_close, takes_path, transformers

# ruff: noqa: F811  (the fixture is imported)

each_family = pytest.mark.parametrize("family", ["llama4", "dbrx"])


def config_of(family, activation="silu"):
    if family == "llama4":
        sizes = SIZES | {"intermediate_size": 32, "intermediate_size_mlp": 40}
        return transformers.Llama4TextConfig(**sizes, hidden_act=activation)
    experts = {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2, "ffn_act_fn": {"name": activation}}
    return transformers.DbrxConfig(
        vocab_size=SIZES["vocab_size"],
        d_model=48,
        n_heads=2,
        n_layers=2,
        initializer_range=0.2,
        attn_config={"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        ffn_config=experts | {"hidden_size": 48},
    )


@each_family
def test_training_step(device, family, tokens, tmp_path):
    eager, ours = twins(config_of(family), device)
    assert_same_step(eager, pickle.loads(pickle.dumps(ours)), tokens)

    eager.zero_grad()
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moefuse").to(device)
    assert_same_step(eager, loaded, tokens)

    loaded.set_experts_implementation("eager")
    with takes_path("neither"):
        assert_close(loaded(tokens).logits, eager(tokens).logits, MODEL_TOLERANCE)


@each_family
def test_an_activation_that_is_not_fused(device, family, tokens):
    eager, ours = twins(config_of(family, "mish"), device)
    with takes_path("unfused"):
        got = step(ours, tokens)
    assert_all_close(got, step(eager, tokens), MODEL_TOLERANCE)


@each_family
def test_compiles_whole(device, family, tokens):
    torch.compiler.reset()
    eager, ours = twins(config_of(family), device)
    name = "model.layers.0.feed_forward" if family == "llama4" else "transformer.blocks.0.ffn"
    ours.get_submodule(name).compile(fullgraph=True, backend="eager")
    assert_close(ours(tokens).logits, eager(tokens).logits, MODEL_TOLERANCE)


def test_the_text_model_inside_llama4(device, tokens):
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16, "image_size": 28}
    config = transformers.Llama4Config(text_config=config_of("llama4"), vision_config=vision)
    model = transformers.Llama4ForConditionalGeneration(config).to(device)
    want = model(tokens).logits
    model.set_experts_implementation({"text_config": "moefuse"})
    with takes_path("fused"):
        assert_close(model(tokens).logits, want, MODEL_TOLERANCE)


def test_llama4s_adapters_fit_the_stock_model(device, tokens, tmp_path):
    peft = pytest.importorskip("peft")
    eager, ours = twins(config_of("llama4"), device)
    again = copy.deepcopy(ours)
    lora.add_adapters(ours, 3, alpha=5)
    for parameter in ours.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    lora.save_adapters(ours, tmp_path)
    lora.load_adapters(again, tmp_path)
    theirs = peft.PeftModel.from_pretrained(eager, tmp_path, is_trainable=True)
    assert_same_step(theirs.get_base_model(), again, tokens)


def test_llama4s_router_takes_an_adapter(device, tokens):
    peft = pytest.importorskip("peft")
    eager, ours = twins(config_of("llama4"), device)
    for model in eager, ours:
        torch.manual_seed(0)
        model.add_adapter(
            peft.LoraConfig(target_modules=[], target_parameters=["router.weight"], init_lora_weights=False)
        )
    assert_same_step(eager, ours, tokens)


def test_experts_out_of_reach_are_named():
    _backend._warn_once.cache_clear()
    config = transformers.SwitchTransformersConfig(vocab_size=8, d_model=8, d_ff=8, d_kv=4, num_heads=2, num_experts=2)
    with pytest.warns(UserWarning, match="moefuse cannot run SwitchTransformers"):
        transformers.AutoModel.from_config(config, experts_implementation="moefuse")
