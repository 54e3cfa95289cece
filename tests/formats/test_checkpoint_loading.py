"""`from_pretrained` on quantised checkpoints, and on float ones that it is to quantise."""

import itertools
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moefuse import PackedWeights, nn
from moefuse.integrations.transformers import quantization_config
from support_checkpoints import (
    SCHEMES,
    TOKENS,
    edit_config,
    float_model,
    load,
    logits,
    matrix,
    read_tensors,
    transformers,
    write_checkpoint,
    write_tensors,
)
from support_compare import assert_close, assert_identical, raises_naming

EXPERT = "model.layers.1.mlp.experts.7.up_proj"
# What each maker's own decoder rounds to.
ROUNDING = {"gptq4": 2**-11, "gptq8": 2**-11, "awq": 2**-11, "ct_nvfp4": 2**-7}


def values(model):
    return {
        name: (each.dequantize() if isinstance(each, PackedWeights) else each.detach()).cpu()
        for name, each in model.named_parameters()
    }


def packed_names(model):
    return [name for name, each in model.named_parameters() if isinstance(each, PackedWeights)]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_weight_is_what_its_maker_decodes(device, tmp_path, scheme):
    exact, model = write_checkpoint(tmp_path, scheme), load(tmp_path, device_map=device)
    assert len(packed_names(model)) == 4
    assert {each.device.type for each in model.parameters()} == {device}
    torch.testing.assert_close(values(model), values(exact), rtol=ROUNDING.get(scheme, 2**-22), atol=0)
    assert_close(logits(model), logits(model.dequantize() if scheme in ROUNDING else exact), 1e-4)


@pytest.mark.parametrize("family", ["mixtral", "nemotron_h"])
def test_families_with_other_names_or_no_gate(tmp_path, family):
    exact, model = write_checkpoint(tmp_path, "modelopt_nvfp4", family), load(tmp_path)
    assert packed_names(model)
    torch.testing.assert_close(values(model), values(exact), rtol=2**-22, atol=0)
    narrow = load(tmp_path, dtype=torch.bfloat16)
    assert {each.dtype for each in narrow.parameters() if each.dim() > 1} == {torch.bfloat16}


def test_matrices_that_the_model_joins_as_it_loads(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Concatenate, WeightConverter

    exact, tensors = write_checkpoint(tmp_path, "ct_fp8_channel"), read_tensors(tmp_path)
    for key in [key for key in tensors if ".o_proj." in key]:
        halves = (key.replace("o_proj", "top"), key.replace("o_proj", "bottom"))
        tensors |= zip(halves, map(torch.clone, tensors.pop(key).chunk(2)), strict=True)
    write_tensors(tmp_path, tensors)
    stock = conversion_mapping.get_checkpoint_conversion_mapping
    join = [WeightConverter(["top.weight", "bottom.weight"], "o_proj.weight", [Concatenate(0)])]
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda name: stock(name) + join if name == "qwen3_moe" else stock(name),
    )
    assert_identical(values(model := load(tmp_path)), values(exact))
    model.save_pretrained(tmp_path / "again")
    assert read_tensors(tmp_path / "again").keys() == tensors.keys()


def test_stacks_with_one_scale_for_each_expert(tmp_path):
    (exact := float_model()).save_pretrained(tmp_path, save_original_format=False)
    tensors = read_tensors(tmp_path)
    for name, weights in exact.named_parameters():
        if ".experts." in name:
            codes, scale = (100 * weights.data).to(torch.float8_e4m3fn), torch.rand(11, 1, 1) / 50
            tensors |= {name: codes, f"{name}_scale_inv": scale, f"{name}_activation_scale": torch.ones(11)}
            weights.data = codes.float() * scale
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, quant_method="fp8", weight_block_size=None, activation_scheme="static")
    assert_identical(values(load(tmp_path)), values(exact))


def test_llama_4_whose_quantised_experts_are_apart(tmp_path):
    (exact := float_model("llama4_text")).save_pretrained(tmp_path)
    tensors = {key: each for key, each in read_tensors(tmp_path).items() if ".experts." not in key}
    for name, weights in exact.named_parameters():
        module, _, stack = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(stack, [])
        for e, (at, part) in itertools.product(range(len(weights)), enumerate(parts)):
            place = weights.data[e].T.chunk(len(parts))[at]
            config, stored, place[:] = matrix("ct_fp8_channel", tuple(place.shape), at - e)
            tensors |= {f"{module}.{e}.{part}.{suffix}": each for suffix, each in stored.items()}
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, **config)
    assert_identical(values(model := load(tmp_path)), values(exact))
    assert_close(logits(model), logits(exact), 1e-4)


def test_gptq_s_second_version_stores_the_zero_points_themselves(tmp_path):
    write_checkpoint(tmp_path, "gptq4")
    want, tensors = values(load(tmp_path, disable_mmap=True)), read_tensors(tmp_path)
    write_tensors(tmp_path, {key: each + 0x11111111 if "qzeros" in key else each for key, each in tensors.items()})
    edit_config(tmp_path, checkpoint_format="gptq_v2")
    assert_identical(values(load(tmp_path)), want)


def test_layers_may_stay_float_and_the_checkpoint_may_be_in_shards(tmp_path):
    exact = write_checkpoint(tmp_path / "whole", "deepseek", only=r"layers\.1\..*_proj\.weight")
    load(tmp_path / "whole").save_pretrained(tmp_path / "shards", max_shard_size=20_000)
    model = load(tmp_path / "shards")
    assert packed_names(model) == [f"model.layers.1.mlp.experts.{name}_proj" for name in ("gate_up", "down")]
    assert_identical(values(model), values(exact))
    body = transformers.AutoModel.from_pretrained(tmp_path / "shards", experts_implementation="moefuse")
    assert_identical(values(body), values(exact.model))


def test_modelopt_s_own_file_is_read(tmp_path):
    exact = write_checkpoint(tmp_path, "modelopt_fp8")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (file := tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}', "utf-8-sig")
    assert_identical(values(load(tmp_path)), values(exact))
    file.write_text("{")
    with raises_naming("hf_quant_config.json"):
        load(tmp_path)


class LargestFloats(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        made = operator(*args, **kwargs or {})
        if type(made) is torch.Tensor and made.is_floating_point() and not made.is_meta:
            self.size = max(self.size, made.numel())
        return made


def test_no_float_stack_is_made_and_the_device_map_counts_packed_bytes(tmp_path):
    write_checkpoint(tmp_path, "ct_mxfp4")
    with LargestFloats() as largest:
        model = load(tmp_path)
    assert 0 < largest.size <= model.lm_head.weight.numel()
    name = packed_names(model)[0]
    assert model.hf_quantizer.param_element_size(model, name, model.get_parameter(name)) == 4.25 / 8


@pytest.mark.parametrize("ask", [quantization_config, transformers.FineGrainedFP8Config])
def test_floats_on_request(tmp_path, ask):
    exact, model = write_checkpoint(tmp_path, "deepseek"), load(tmp_path, quantization_config=ask(dequantize=True))
    assert not packed_names(model)
    assert all(each.requires_grad for each in model.parameters())
    model.save_pretrained(tmp_path / "floats")
    assert_identical(values(load(tmp_path / "floats", experts_implementation="eager")), values(exact))


def test_other_backends_load_as_without_moefuse(tmp_path):
    exact, model = write_checkpoint(tmp_path, "gpt_oss"), load(tmp_path, experts_implementation="eager")
    assert not packed_names(model)
    assert_close(logits(model.float()), logits(exact), 1e-2)


def test_hooks_for_several_devices_and_generation(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    exact, model = write_checkpoint(tmp_path, "gpt_oss"), load(tmp_path, device_map=device)
    accelerate.dispatch_model(model, dict.fromkeys(("model", "lm_head"), device), force_hooks=True)
    with torch.inference_mode():
        got = model.generate(TOKENS[:1].to(device), max_new_tokens=3, do_sample=False)
    assert got.tolist() == exact.generate(TOKENS[:1], max_new_tokens=3, do_sample=False).tolist()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_quantising_while_loading(device, tmp_path, family):
    (want := float_model(family)).save_pretrained(tmp_path)
    model = load(
        tmp_path, quantization_config=quantization_config("nf4"), device_map=device, experts_implementation=None
    )
    nn.quantize_experts(want.to(device), format="nf4")
    assert packed_names(model) == packed_names(want)
    assert_identical(values(model), values(want))
    model.save_pretrained(tmp_path / "packed")
    assert_identical(values(load(tmp_path / "packed")), values(want))


def without(part):
    return lambda tensors: {key: each for key, each in tensors.items() if part not in key}


def changed(key, function):
    return lambda tensors: tensors | {key: function(tensors.get(key))}


FAULTS = [
    ("deepseek", without(f"{EXPERT}.weight_scale_inv"), f"{EXPERT}.weight_scale_inv"),
    ("deepseek", without("0.mlp.experts.0.down_proj.weight_scale"), "experts.0.down_proj.weight_scale_inv"),
    ("deepseek", without("layers.0.self_attn.q_proj.weight_scale"), "q_proj.weight_scale_inv"),
    ("deepseek", without("layers.0.self_attn.q_proj"), "layers.0.self_attn.q_proj.weight"),
    ("deepseek", without(EXPERT), EXPERT),
    ("deepseek", without("layers.1.mlp.experts"), "layers.1.mlp.experts.gate_up_proj"),
    ("deepseek", changed(f"{EXPERT}.weight_scale_inv", lambda scale: scale[:1]), f"{EXPERT}.weight_scale_inv"),
    ("deepseek", changed(f"{EXPERT}.weight", torch.Tensor.float), f"{EXPERT}.weight"),
    ("deepseek", changed("model.norm.weight", lambda weight: weight[:1]), "model.norm.weight"),
    ("ct_int4", without(f"{EXPERT}.weight_packed"), f"{EXPERT}.weight_packed"),
    ("ct_int4", changed(f"{EXPERT}.weight_shape", lambda shape: shape.flip(0)), f"{EXPERT}.weight_shape"),
    ("ct_int4", changed(f"{EXPERT}.weight_g_idx", lambda _: torch.arange(64)), f"{EXPERT}.weight_g_idx"),
    ("ct_int4_zero", without(f"{EXPERT}.weight_zero_point"), f"{EXPERT}.weight_zero_point"),
    ("ct_nvfp4", without(f"{EXPERT}.weight_global_scale"), f"{EXPERT}.weight_global_scale"),
    ("modelopt_nvfp4", changed(f"{EXPERT}.pre_quant_scale", lambda _: torch.ones(64)), f"{EXPERT}.pre_quant_scale"),
    ("gptq4", changed(f"{EXPERT}.g_idx", lambda index: index.flip(0)), "desc_act"),
    ("gptq4", changed(f"{EXPERT}.bias", lambda _: torch.ones(32)), f"{EXPERT}.bias"),
    ("gptq8", changed(f"{EXPERT}.qzeros", lambda zeros: zeros | -1), f"{EXPERT}.qzeros"),
    ("gpt_oss", without("1.mlp.experts.down_proj_scales"), "experts.down_proj_scales"),
    ("gpt_oss", without("1.mlp.experts.down_proj_bias"), "experts.down_proj_bias"),
]


@pytest.mark.parametrize(("scheme", "damage", "word"), FAULTS, ids=[f"{each[0]}-{each[2][-24:]}" for each in FAULTS])
def test_a_faulty_tensor_is_named(tmp_path, scheme, damage, word):
    write_checkpoint(tmp_path, scheme)
    write_tensors(tmp_path, damage(read_tensors(tmp_path)))
    with raises_naming(word):
        load(tmp_path)


@pytest.mark.parametrize("part", [EXPERT, "experts.10.", "layers.1.mlp.experts"])
def test_a_float_checkpoint_that_lacks_experts_is_not_quantised(tmp_path, part):
    float_model().save_pretrained(tmp_path)
    write_tensors(tmp_path, without(part)(read_tensors(tmp_path)))
    with pytest.raises((ValueError, RuntimeError), match=r"experts\.gate_up_proj|conversion"):
        load(tmp_path, quantization_config=quantization_config(bits=8))


def test_a_scheme_that_cannot_be_read_is_named(tmp_path):
    write_checkpoint(tmp_path, "ct_int4")
    original = (tmp_path / "config.json").read_text()
    for word, entries in [
        ("aqlm", {"quant_method": "aqlm"}),
        ("marlin-24", {"format": "marlin-24"}),
        ("sparse-24-bitmask", {"sparsity_config": {"format": "sparse-24-bitmask"}}),
        ("transform_config", {"transform_config": {"config_groups": {"R4": {}}}}),
        ("num_bits=3", {"config_groups": {"a": {"weights": {"num_bits": 3, "strategy": "channel"}}}}),
        ("W4A8_AWQ", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}),
        ("gemv", {"quant_method": "awq", "version": "gemv"}),
        ("marlin", {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}),
        ("weight_block_size", {"quant_method": "fp8", "weight_block_size": "128"}),
    ]:
        (tmp_path / "config.json").write_text(original)
        edit_config(tmp_path, **entries)
        with raises_naming(word):
            load(tmp_path)


def test_wrong_requests_are_named(tmp_path):
    write_checkpoint(tmp_path / "packed", "deepseek")
    float_model().save_pretrained(tmp_path / "float")
    spilled = {"model": "cpu", "lm_head": "disk"}
    for word, folder, options in [
        ("already quantised", "packed", {"quantization_config": quantization_config("nf4")}),
        ("offloaded", "packed", {"device_map": spilled, "offload_folder": tmp_path}),
        ("needs a format", "float", {"quantization_config": quantization_config()}),
        ("fp5", "float", {"quantization_config": quantization_config("fp5")}),
        ("group_size", "float", {"quantization_config": quantization_config(bits=4, group_size=64)}),
        ("eager", "float", {"quantization_config": quantization_config("nf4"), "experts_implementation": "eager"}),
    ]:
        with raises_naming(word):
            load(tmp_path / folder, **options)
