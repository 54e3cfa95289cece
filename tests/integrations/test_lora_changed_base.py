"""However and whenever the base model was changed, what is saved with its adapters brings the whole model back."""

import copy
import functools
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from moefuse import PackedWeights, lora, nn
from moefuse.lora import _checksums
from moefuse.lora._changes import take_as_base
from moefuse.lora._checksums import Checksums
from support_compare import assert_close
from support_transformers import transformers

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

BASE = Path(__file__).parents[1] / "fixtures" / "adapted_mixtral" / "base"
TOKENS = torch.arange(24).view(2, 12) * 7 % 16
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


@pytest.fixture
def tied(tmp_path):
    config = transformers.AutoConfig.from_pretrained(BASE, tie_word_embeddings=True, initializer_range=0.3)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_tied_weights_are_saved_once_and_stay_tied(tied, tmp_path):
    (model := trained(adapted(load(tied)), "embed_tokens")).save_pretrained(tmp_path / "adapters")
    assert len(beside_factors(tmp_path / "adapters")) == 1
    assert_same(load(tmp_path / "adapters"), model)


def save(how, model, folder):
    """Adapts the model, and saves it in one of the three ways."""
    model = with_peft(model) if how == "peft" else adapted(model)
    lora.save_adapters(model, folder) if how == "moefuse" else model.save_pretrained(folder)
    return model


def assert_loads_onto(base, folder, model):
    assert_same(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder), model)
    lora.load_adapters(base, folder)
    assert_same(base, model)


def resized(model):
    model.resize_token_embeddings(24, mean_resizing=False)
    return model


def packed(model):
    nn.quantize_experts(model, 8)
    return model


savers = pytest.mark.parametrize("how", ["moefuse", "peft", "transformers"])


@savers
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_resized_embeddings_are_saved(how, tmp_path):
    model = save(how, resized(trained(load(), "experts")), tmp_path)
    assert_loads_onto(resized(load()), tmp_path, model)
    with pytest.raises(ValueError, match="must have shape"):
        lora.load_adapters(load(), tmp_path)
    if how == "transformers":
        assert_same(load(tmp_path), model)


def test_resized_embeddings_are_saved_where_peft_would_not(tmp_path):
    (model := with_peft(resized(load()))).save_pretrained(tmp_path, save_embedding_layers=False)
    assert_loads_onto(resized(load()), tmp_path, model)


@savers
def test_experts_that_were_trained_and_then_quantised_are_saved(how, tmp_path):
    (base := packed(trained(load(), "experts"))).save_pretrained(tmp_path / "base")
    model = save(how, base, folder := tmp_path / "adapters")
    assert_same(load(folder), model)
    for other in load(), packed(load()), (kept := load(tmp_path / "base")):
        assert_loads_onto(other, folder, model)
    assert sum(isinstance(each, PackedWeights) for each in kept.parameters()) == 2
    (other := load(tmp_path / "base")).load_adapter(folder)
    assert_same(other, model)


@savers
@pytest.mark.parametrize("prepare", [copy.deepcopy, packed])
def test_a_model_from_a_configuration_does_not_pass_for_its_checkpoint(how, prepare, tmp_path):
    config = transformers.AutoConfig.from_pretrained(BASE)
    base = prepare(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="moefuse"))
    model = save(how, copy.deepcopy(base), tmp_path)
    assert_loads_onto(base, tmp_path, model)
    if how == "transformers":
        assert_same(load(tmp_path), model)
    else:
        assert not beside_factors(tmp_path)
        assert not peft.PeftConfig.from_pretrained(tmp_path).base_model_name_or_path


@savers
def test_a_base_that_was_saved_and_reloaded_adds_nothing_to_the_file(how, tmp_path):
    packed(resized(trained(load(), "experts"))).save_pretrained(tmp_path / "base")
    model = save(how, load(tmp_path / "base"), tmp_path / "adapters")
    assert not beside_factors(tmp_path / "adapters")
    assert_same(load(tmp_path / "adapters"), model)


def test_dequantised_experts_are_saved_only_once_trained(tmp_path):
    packed(load()).save_pretrained(tmp_path / "base")
    save("moefuse", load(tmp_path / "base").dequantize(), tmp_path / "same")
    assert not beside_factors(tmp_path / "same")
    model = save("moefuse", trained(load(tmp_path / "base").dequantize(), "experts"), tmp_path / "trained")
    assert_loads_onto(load(tmp_path / "base"), tmp_path / "trained", model)


def test_a_changed_weight_is_not_saved_with_adapters_merged_into_it(tmp_path):
    (model := with_peft(trained(load(), "q_proj"))).merge_adapter()
    with pytest.raises(ValueError, match="unmerge"):
        lora.save_adapters(model, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_change_under_a_wrapper_or_outside_the_given_state_dict_is_saved(tmp_path):
    model = with_peft(trained(load(), "norm"))
    layers = model.get_base_model().model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if ".lora_" in k})
    assert len(beside_factors(tmp_path)) == 3


@savers
def test_offloaded_weights_add_nothing_to_the_file(how, tmp_path):
    places = {"model.embed_tokens": "disk", "lm_head": "disk"}
    places |= dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb"], "cpu")
    model = save(how, base := load(device_map=places, offload_folder=tmp_path / "disk"), tmp_path / "first")
    pytest.importorskip("accelerate.hooks").remove_hook_from_submodules(base)
    model.save_pretrained(tmp_path / "second")
    assert not beside_factors(tmp_path / "first") and not beside_factors(tmp_path / "second")


@pytest.mark.parametrize("history", ["narrowed", "widened", "half", "packed", "unmerged", "merged", "older"])
def test_what_changes_nothing_adds_nothing_to_the_file(history, tmp_path):
    first = "bfloat16" if history in ("widened", "half") else None
    model = loaded_before_register() if history == "older" else load(dtype=first)
    if history == "half":  # Small values are rounded.
        take_as_base(model.apply(lambda module: [each.data.mul_(1e-2) for each in module.parameters(False)]))
    if history == "packed":
        nn.quantize_experts(model, 8)
    model = with_peft(model).to({"narrowed": torch.bfloat16, "half": torch.float16}.get(history, torch.float32))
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


ignores_ties = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@ignores_ties
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head", "norm"]}, {"trainable_token_indices": [0, 7]}])
def test_transformers_loads_what_peft_trains_whole(options, tied, tmp_path):
    for name in "first", "second":
        model = trained(with_peft(load(tied), **options), ".default")
        model.save_pretrained(tmp_path / name)
    (again := load(tmp_path / "first")).load_adapter(tmp_path / "second", "second")
    again.set_adapter("second")
    assert_same(again, model)
    assert_same(load(tmp_path / "second"), model)


def test_transformers_loads_a_classifiers_head(tmp_path):
    classifier = functools.partial(
        transformers.AutoModelForSequenceClassification.from_pretrained,
        experts_implementation="moefuse",
        pad_token_id=0,
    )
    (model := with_peft(classifier(BASE), task_type="SEQ_CLS")).save_pretrained(tmp_path)
    assert_same(classifier(tmp_path), model)


def test_weights_that_transformers_loads_with_adapters_stay_frozen_and_are_saved_again(tmp_path):
    packed(load()).save_pretrained(base := tmp_path / "base")
    model = save("peft", with_peft(load(base)).merge_and_unload(), tmp_path / "first")
    (again := load(base)).load_adapter(tmp_path / "first", is_trainable=True)
    assert all(each.requires_grad == (".lora_" in name) for name, each in again.named_parameters())
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same(load(tmp_path / "second"), model)


def test_a_stack_that_a_merge_unpacked_is_saved_once_trained(tmp_path):
    packed(load()).save_pretrained(base := tmp_path / "base")
    merged = with_peft(load(base), target_parameters=STACKS[1:]).merge_and_unload()
    model = save("peft", trained(merged, "gate_up_proj"), tmp_path / "adapters")
    assert_loads_onto(load(base), tmp_path / "adapters", model)


@ignores_ties
@pytest.mark.parametrize("copied", ["embed_tokens", "lm_head"])
def test_a_changed_weight_that_is_tied_to_a_copied_module_is_saved(copied, tied, tmp_path):
    model = with_peft(trained(load(tied), "embed_tokens"), modules_to_save=[copied])
    trained(model, ".default").save_pretrained(tmp_path / "adapters")
    assert_loads_onto(load(tied), tmp_path / "adapters", model)
    assert_same(load(tmp_path / "adapters"), model)


def test_a_base_with_trained_tokens_is_saved_from_a_given_state_dict(tmp_path):
    model = resized(load())
    model.add_adapter(peft.LoraConfig(target_modules=[], target_parameters=STACKS, trainable_token_indices=[7, 20]))
    trained(model, ".default").save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_same(load(tmp_path), model)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
@pytest.mark.parametrize("how", ["peft", "transformers"])
def test_adapters_on_attention_alone_are_saved_with_the_changes(how, options, tmp_path):
    model, config = load(), peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    if how == "peft":
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    trained(model, "experts").save_pretrained(tmp_path)
    assert len(beside_factors(tmp_path)) == 2
    assert_same(peft.PeftModel.from_pretrained(load(), tmp_path), model)
    assert_same(load(tmp_path), model)


def test_a_model_with_merged_attention_is_not_saved_beside_its_adapters(tmp_path):
    (model := with_peft(load(), target_parameters=None)).save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="a second time"):
        model.merge_and_unload().save_pretrained(tmp_path)


@ignores_ties
@pytest.mark.filterwarnings("ignore:Input and output embeddings are no longer tied")
def test_a_head_that_a_merge_untied_is_not_loaded_into_the_embeddings(tied, tmp_path):
    copied = {"modules_to_save": ["lm_head"]}
    merged = trained(with_peft(load(tied), **copied), ".default").merge_and_unload()
    with pytest.raises(ValueError, match=r"lm_head\.weight is tied in the model's checkpoint"):
        with_peft(merged)

    (model := with_peft(copy.deepcopy(merged), **copied)).save_pretrained(tmp_path / "copied")
    assert_loads_onto(load(tied), tmp_path / "copied", model)

    adapted(merged).save_pretrained(tmp_path / "whole")
    assert_same(load(tmp_path / "whole"), merged)
    with pytest.raises(ValueError, match="save and reload the base"):
        lora.save_adapters(merged, tmp_path / "alone")


def test_adaloras_ranks_do_not_pass_for_the_bases(tmp_path):
    peft.get_peft_model(load(), peft.AdaLoraConfig(target_modules=["q_proj"], total_step=5)).save_pretrained(tmp_path)
    assert not beside_factors(tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_pissa_is_subtracted_once_from_a_base_that_is_saved_beside_it(tmp_path):
    (model := resized(load())).add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa"))
    model.save_pretrained(tmp_path)
    assert_same(load(tmp_path), model)
    assert_same(peft.PeftModel.from_pretrained(resized(load()), tmp_path), model)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_the_residual_that_an_unloaded_adapter_left_is_saved_with_the_next(init, tmp_path):
    model = with_peft(with_peft(load(), init_lora_weights=init, target_parameters=None).unload())
    model.save_pretrained(tmp_path)
    assert_same(peft.PeftModel.from_pretrained(load(), tmp_path), model)


@ignores_ties
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("part", ["o_proj", "embed_tokens"])
def test_an_adapter_on_a_tied_head_is_saved_and_saved_again(part, tied, tmp_path):
    model = trained(load(tied), part)
    model.add_adapter(peft.LoraConfig(target_modules=["lm_head"], target_parameters=STACKS, init_lora_weights=False))
    model.save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert len(beside_factors(tmp_path / "second")) == 2
    assert_same(load(tmp_path / "second"), model)


def test_a_model_of_moefuses_modules_keeps_its_changes(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), nn.MoE(8, 8, 4, 2))
    again = copy.deepcopy(model)
    adapted(model)[0].weight.data.mul_(2)
    lora.save_adapters(model, tmp_path)
    lora.load_adapters(again, tmp_path)
    assert torch.equal(again[0].weight, model[0].weight)


def test_moefuses_experts_that_were_changed_and_quantised_under_adapters_are_saved(tmp_path):
    model = torch.nn.Sequential(nn.MoE(32, 32, 4, 2))
    again = packed(copy.deepcopy(model))
    adapted(model)[0].experts.base_layer.down_proj.data.mul_(2)
    lora.save_adapters(packed(model), tmp_path)
    lora.load_adapters(again, tmp_path)
    assert torch.equal(again(x := torch.randn(5, 32)), model(x))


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


@pytest.mark.parametrize("chunk", [5, 16, 100])
def test_checksums_see_negated_columns_in_chunks_of_any_size(chunk, monkeypatch):
    monkeypatch.setattr(_checksums, "_CHUNK", chunk)
    known = Checksums.of(values := torch.randn(2, 4, 8))
    assert known.match(values.mT.contiguous().mT)
    for signs in 1 - 2 * torch.eye(8):
        assert not known.match(values * signs)
