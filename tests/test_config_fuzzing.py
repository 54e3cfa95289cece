"""Configurations with one entry left out or spoilt. Each loads the right weights, or raises an error that says why."""

import copy
import json
import re
from functools import reduce
from operator import getitem
from random import Random

import pytest
import torch
from hypothesis import settings

from moefuse import lora, nn
from moefuse.integrations.transformers import quantization_config
from support_checkpoints import SCHEMES, STACKS, float_model, load, logits, write_checkpoint
from support_compare import assert_identical

ABSENT = object()
JUNK = [ABSENT, None, True, False, 0, -1, 7, 2**70, 0.5, float("nan"), "", "(", "32", [], [None], ["x", 3], [[]], {}]
JUNK += [{"x": None}, {"(": 2}, {"down_proj": "2"}, {"x": [1]}]
#: Entries that are read if they are there.
OPTIONAL = dict.fromkeys(["sparsity_config", "transform_config", "dynamic", "quantization", "modules_to_not_convert"])


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from paths(child, (*path, key))


def spoilt(config, share=1.0):
    """Some of the ways to change one entry, the same in every run: each as its path, the value and the new config."""
    changes = [(path, junk) for path in paths(config) for junk in JUNK]
    count = min(len(changes), max(int(share * settings().max_examples), 1))
    for path, junk in Random(json.dumps(config, sort_keys=True)).sample(changes, count):
        changed = copy.deepcopy(config)
        parent = reduce(getitem, path[:-1], changed)
        if junk is ABSENT:
            del parent[path[-1]]
        else:
            parent[path[-1]] = junk
        yield path, "absent" if junk is ABSENT else junk, changed


def weights_of(model):
    return {name: each.dequantize() if hasattr(each, "codes") else each for name, each in model.state_dict().items()}


@pytest.mark.parametrize("scheme", [*SCHEMES, "moefuse"])
def test_a_checkpoint_s_quantization_config(tmp_path, scheme):
    if scheme == "moefuse":
        float_model().save_pretrained(tmp_path / "float")
        load(tmp_path / "float", quantization_config=quantization_config(bits=4)).save_pretrained(tmp_path)
    else:
        write_checkpoint(tmp_path, scheme)
    want, config = weights_of(load(tmp_path)), json.loads((tmp_path / "config.json").read_text())
    faults = []
    for path, junk, changed in spoilt(OPTIONAL | config["quantization_config"], share=0.2):
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": changed}))
        try:
            assert_identical(weights_of(load(tmp_path)), want)
        except Exception as error:
            if not isinstance(error, ValueError) or not re.search(f"moefuse cannot read|{path[-1]}", str(error)):
                faults.append(f"{path} = {junk!r}: {error!r}"[:300])
    assert not faults, "\n".join(faults)


def own_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(nn.MoE(32, 16, 3, 2))


def output_of(model):
    return model(torch.linspace(-2, 2, 160).view(5, 32)) if isinstance(model, torch.nn.Sequential) else logits(model)


def save_adapted(base, folder):
    """A file with all of PEFT's options, or with moefuse's own few. Returns the adapted model's output."""
    model = copy.deepcopy(base)
    if isinstance(base, torch.nn.Sequential):
        lora.add_adapters(model, 2, alpha=3)
    else:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["o_proj"], target_parameters=STACKS)
        model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    lora.save_adapters(model, folder)
    return output_of(model)


def changes_the_scale(path, junk):
    """Such a file is as sound as the first, and means something else."""
    is_number = type(junk) in (int, float) and junk == junk
    return (path == ("lora_alpha",) and (is_number or junk == "absent")) or (path == ("use_rslora",) and junk is True)


@pytest.mark.parametrize("library", ["moefuse", "transformers"])
def test_an_adapter_config(tmp_path, library):
    base = own_model() if library == "moefuse" else float_model("mixtral")
    if library == "transformers":
        base.set_experts_implementation("moefuse")
    want, before = save_adapted(base, tmp_path), output_of(base)
    file, faults = tmp_path / "adapter_config.json", []
    for path, junk, changed in spoilt(json.loads(file.read_text()), share=4):
        file.write_text(json.dumps(changed))
        model = copy.deepcopy(base)
        try:
            lora.load_adapters(model, tmp_path)
        except ValueError as error:
            is_sound = str(tmp_path) in str(error) and torch.equal(output_of(model), before)
        else:
            is_sound = changes_the_scale(path, junk) or torch.equal(output_of(model), want)
        if not is_sound:
            faults.append(f"{path} = {junk!r}")
    assert not faults, "\n".join(faults)
