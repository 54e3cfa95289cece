"""However and whenever the base model was changed, what is saved with its adapters brings the whole model back."""

import copy
import shutil
from pathlib import Path

import pytest
import torch

from moefuse import lora, nn
from moefuse.lora._checksums import Checksums
from support_compare import assert_close
from support_transformers import transformers

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

BASE = Path(__file__).parents[1] / "fixtures" / "adapted_mixtral" / "base"
TOKENS = torch.arange(24).view(2, 12) * 7 % 16
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def load(folder=BASE, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moefuse", **options)


def adapted(model):
    lora.add_adapters(model, 2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def with_peft(model, **options):
    options = {"init_lora_weights": False, "target_modules": ["q_proj"], "target_parameters": STACKS} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


def trained(model, part):
    """By a fused optimiser, which counts no version, and frozen again afterwards."""
    chosen = [each.requires_grad_() for name, each in model.named_parameters() if part in name and "lora_" not in name]
    tokens = TOKENS.to(model.device)
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(chosen, 0.1, fused=True).step()
    model.zero_grad()
    for each in chosen:
        each.requires_grad_(False)
    return model


def loaded_before_register(folder=BASE):
    model = load(folder)
    for module in model.modules():
        vars(module).pop("_checksums_of_base", None)
    return model


@torch.no_grad()
def assert_same(model, other):
    assert_close(*(each.eval()(TOKENS.to(each.device)).logits.cpu() for each in (model, other)), 1e-4)


def beside_factors(folder):
    assert not (folder / "model.safetensors").exists()
    return [key for key in safetensors.load_file(folder / "adapter_model.safetensors") if ".lora_" not in key]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("part", ["experts", "mlp.gate.", "norm", "lm_head", "q_proj"])
def test_what_a_loop_trained_is_saved(part, when, device, tmp_path):
    for name, adapt in {"ours": adapted, "peft": with_peft}.items():
        model = load().to(device)
        model = adapt(trained(model, part)) if when == "before" else trained(adapt(model), part)
        model.save_pretrained(tmp_path / name)
        assert all(part in key for key in beside_factors(tmp_path / name))
        assert_same(load(tmp_path / name), model)
        assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name), model)

        lora.save_adapters(model, tmp_path / name / "alone")
        lora.load_adapters(again := load(), tmp_path / name / "alone")
        assert_same(again, model)


def test_an_edit_survives_being_loaded_and_saved_again(tmp_path):
    model = adapted(load())
    model.model.embed_tokens.weight.data[7] *= -1
    copy.deepcopy(model).save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same(load(tmp_path / "second"), model)


def test_a_module_that_took_anothers_place_is_saved(tmp_path):
    model = adapted(load())
    model.lm_head = torch.nn.Linear(model.config.hidden_size, model.config.vocab_size, bias=False).requires_grad_(False)
    lora.save_adapters(model, tmp_path)
    assert_same(load(tmp_path), model)


def test_tied_weights_are_saved_once_and_stay_tied(tmp_path):
    config = transformers.AutoConfig.from_pretrained(BASE, tie_word_embeddings=True, initializer_range=0.3)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    (model := trained(adapted(load(tmp_path / "base")), "embed_tokens")).save_pretrained(tmp_path / "adapters")
    assert len(beside_factors(tmp_path / "adapters")) == 1
    assert_same(load(tmp_path / "adapters"), model)


@pytest.mark.parametrize("history", ["resized", "packed"])
def test_a_base_that_no_longer_fits_its_checkpoint_is_saved_whole(history, tmp_path):
    model = trained(load(), "experts")
    model.resize_token_embeddings(24, mean_resizing=False) if history == "resized" else nn.quantize_experts(model, 8)
    adapted(model).save_pretrained(tmp_path)
    assert_same(load(tmp_path), model)


@pytest.mark.parametrize("history", ["narrowed", "widened", "packed", "unmerged", "merged", "older"])
def test_what_changes_nothing_adds_nothing_to_the_file(history, tmp_path):
    model = loaded_before_register() if history == "older" else load(dtype="bfloat16" if history == "widened" else None)
    if history == "packed":
        nn.quantize_experts(model, 8)
    model = with_peft(model).to(torch.bfloat16 if history == "narrowed" else torch.float32)
    if "merged" in history:
        model.merge_adapter()
    if history == "unmerged":
        model.unmerge_adapter()
    model.save_pretrained(tmp_path)
    assert not beside_factors(tmp_path)


def test_a_model_that_was_loaded_before_register_is_compared_with_its_files(tmp_path):
    (model := adapted(trained(loaded_before_register(), "norm"))).save_pretrained(tmp_path / "adapters")
    assert all("norm" in key for key in beside_factors(tmp_path / "adapters"))
    assert_same(load(tmp_path / "adapters"), model)

    model = loaded_before_register(shutil.copytree(BASE, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    adapted(model).save_pretrained(tmp_path / "whole")
    assert_same(load(tmp_path / "whole"), model)


def test_a_model_of_moefuses_modules_keeps_its_changes(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), nn.MoE(8, 8, 4, 2))
    again = copy.deepcopy(model)
    adapted(model)[0].weight.data.mul_(2)
    lora.save_adapters(model, tmp_path)
    lora.load_adapters(again, tmp_path)
    assert torch.equal(again[0].weight, model[0].weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize("size", [1, 7, 64])
def test_checksums_see_one_bit_and_the_order_but_not_the_layout(size, dtype, device):
    values = torch.arange(1, 2 * size + 2, device=device).to(dtype)[1:].view(2, size)
    known = Checksums.of(values)
    assert known.match(values.clone()) and known.match(values.mT.contiguous().mT)
    assert not known.match(values.flip(0))
    for place in range(values.nbytes):
        (other := values.clone()).view(-1).view(torch.uint8)[place] ^= 128
        assert not known.match(other)
