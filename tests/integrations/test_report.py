"""`moefuse.report` says what runs."""

import pytest
import torch

import moefuse
from support import has_hopper_kernels
from support_compare import raises_naming
from support_transformers import transformers

peft = pytest.importorskip("peft")

EXPERTS = "model.layers.0.mlp.experts"


def qwen(backend="moefuse", **options):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(**sizes, vocab_size=8, num_hidden_layers=1, num_experts=4, **options)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=backend)


def test_our_own_modules():
    layers = {"plain": moefuse.nn.MoE(64, 64, 4, 2), "fp8": moefuse.nn.Experts(4, 64, 64, precision="fp8")}
    model = torch.nn.ModuleDict(layers | {"packed": moefuse.nn.MoE(64, 64, 4, 2)})
    moefuse.nn.quantize_experts(model.packed, format="nf4")
    moefuse.lora.add_adapters(model.packed, 4, targets=["down"])
    with torch.autocast("cpu", torch.bfloat16):
        plain, fp8, packed = moefuse.report(model)
    assert plain == ("plain.experts", "CPU", "float32", "bfloat16", "-", ())
    assert (fp8.name, fp8.precision) == ("fp8", "fp8")
    assert packed.name == "packed.experts" and "nf4" in packed.format and packed.adapters == "down_proj r=4"


def test_a_transformers_model_with_pefts_adapters():
    model = peft.get_peft_model(qwen(), peft.LoraConfig(r=2, target_parameters=["gate_up_proj", "down_proj"]))
    (row,) = moefuse.report(model)
    assert row == (f"base_model.model.{EXPERTS}", "CPU", "float32", "float32", "gate_up_proj r=2, down_proj r=2", ())
    with model.disable_adapter():
        assert moefuse.report(model)[0].adapters == "-"


def test_each_slower_path_has_its_reason():
    (stock,), (unfused,) = moefuse.report(qwen("eager")), moefuse.report(qwen(hidden_act="tanh"))
    assert (stock.name, stock.kernel, stock.reasons) == (EXPERTS, "not moefuse", ("experts_implementation is 'eager'",))
    assert unfused.kernel == "CPU" and "activation is not fused" in unfused.reasons[0]
    (nowhere,) = moefuse.report(moefuse.nn.Experts(4, 64, 64, device="meta"))
    assert nowhere.kernel == "none" and "meta" in nowhere.reasons[0]


def test_the_kernel_follows_the_type_and_the_widths(cuda):
    def row(hidden, dtype):
        return moefuse.report(moefuse.nn.Experts(4, hidden, 64, device=cuda, dtype=dtype))[0]

    assert row(64, torch.bfloat16).kernel == ("Hopper" if has_hopper_kernels() else "portable")
    assert row(64, torch.float32).kernel == "portable" and "bfloat16" in row(64, torch.float32).reasons[0]
    assert "pad" in row(60, torch.bfloat16).reasons[-1]


def test_it_prints_as_a_table():
    heading, line = str(moefuse.report(qwen("eager"))).splitlines()
    assert heading.index("kernel") == line.index("not moefuse") and line.startswith(EXPERTS)
    assert str(moefuse.report(torch.nn.Linear(2, 2))) == "no experts modules"
    with raises_naming("model", "str"):
        moefuse.report("allenai/OLMoE-1B-7B-0924")
