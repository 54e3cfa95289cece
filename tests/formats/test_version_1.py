"""State dicts that moefuse 0.1 stored. test_stored_files.py loads those of a lone module into its like."""

from pathlib import Path

import pytest
import torch

from moefuse import nn
from support_compare import assert_close, raises_naming


def read(name, device="cpu"):
    return torch.load(Path(__file__).parents[1] / "fixtures" / f"{name}.pt", device, weights_only=True)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("interleaved", [None, True])
def test_a_module_takes_it_in_its_own_order(device, assign, interleaved):
    stored, home = read("quantized_experts_int4", device), "meta" if assign else device
    module = nn.QuantizedExperts(3, 32, 32, 4, 32, bias=True, interleaved=interleaved, device=home)
    module.load_state_dict(stored["state"], assign=assign)
    assert_close(module(*stored["inputs"]), stored["result"], 1e-5)


def test_other_options_are_named():
    state = read("quantized_experts_int4")["state"]
    for word, options in ("bits", {"bits": 8}), ("mxfp4", {"format": "mxfp4"}):
        with raises_naming(word):
            nn.QuantizedExperts(3, 32, 32, **options, bias=True).load_state_dict(state)


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "nemotron_h"])
def test_a_converted_transformers_model(device, family):
    transformers = pytest.importorskip("transformers")
    stored = read("quantized_models_v1")[family]
    config = transformers.AutoConfig.for_model(family, **stored["sizes"])
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    nn.quantize_experts(model, *stored["form"])
    model.load_state_dict(stored["state"])
    with torch.no_grad():
        logits = model(stored["tokens"].to(device), use_cache=False).logits
    assert_close(logits, stored["logits"], 1e-4 if stored["form"][2] == 16 else 1e-2)
