"""What was trained comes back: through `Trainer`, `save_pretrained`, PEFT, and from the files of moefuse 0.1.

Mixtral serves because Transformers both renames its keys and splits its experts when it saves.
"""

import copy
from pathlib import Path

import pytest
import torch

from moefuse import lora, nn
from support_compare import assert_close, raises_naming
from support_transformers import transformers

peft = pytest.importorskip("peft")
pytest.importorskip("accelerate")

STORED = Path(__file__).parents[1] / "fixtures" / "adapted_mixtral"
TOKENS = torch.arange(24).view(2, 12) * 7 % 16


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moefuse", **options)


@pytest.fixture
def base(device):
    return lambda: load(STORED / "base").to(device)


def adapted(model, **options):
    lora.add_adapters(model, 2, alpha=3, **options)
    return randomised(model)


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def train(model, folder, resume=None, **options):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.03, "lr_scheduler_type": "constant"} | options
    arguments = transformers.TrainingArguments(
        folder, use_cpu=model.device.type == "cpu", report_to="none", disable_tqdm=True, **options
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Several GPUs would bring in DataParallel.
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data).train(resume)
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS.to(model.device)).logits.cpu()


def assert_same(model, other):
    assert_close(logits(model), logits(other), 1e-4)


def trained_parts(model):
    return {name.split(".layers.0.")[1].split(".")[0] for name, p in model.named_parameters() if p.requires_grad}


def with_trained_router(model):
    adapted(model).model.layers[0].mlp.gate.requires_grad_()
    return model


@pytest.mark.parametrize("prepare", [lambda model: model, adapted, with_trained_router], ids=["full", "lora", "mixed"])
def test_trainer_resumes_and_its_checkpoints_load(base, prepare, tmp_path):
    straight = train(prepare(base()), tmp_path / "straight")
    assert_same(train(prepare(base()), tmp_path / "resumed", tmp_path / "straight/checkpoint-2"), straight)
    assert_same(load(tmp_path / "resumed/checkpoint-4"), straight)


def test_trainer_resumes_from_shards(base, tmp_path):
    straight = train(base(), tmp_path)
    load(middle := tmp_path / "checkpoint-2").save_pretrained(tmp_path / "shards", max_shard_size=2000)
    (middle / "model.safetensors").unlink()
    for file in (tmp_path / "shards").glob("model*"):
        file.rename(middle / file.name)
    assert_same(train(base(), tmp_path / "resumed", middle), straight)


@pytest.mark.parametrize("prepare", [lambda model: model, adapted], ids=["full", "lora"])
def test_trainer_loads_the_best_model(base, prepare, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    model = train(prepare(base()), tmp_path, eval_strategy="steps", eval_steps=2, **best)
    assert_same(model, load(tmp_path / "checkpoint-2"))


def test_every_library_opens_what_any_saved(base, tmp_path):
    model = adapted(base())
    model.save_pretrained(tmp_path / "transformers")
    lora.save_adapters(torch.compile(model), tmp_path / "moefuse")
    for folder in tmp_path.iterdir():
        lora.load_adapters(again := base(), folder)
        for other in again, load(folder), peft.AutoPeftModelForCausalLM.from_pretrained(folder):
            assert_same(other, model)


def test_adapters_are_fp32_over_16_bit_weights(base):
    assert {p.dtype for p in adapted(base().bfloat16()).parameters() if p.requires_grad} == {torch.float32}


@pytest.mark.parametrize("first", ["peft", "moefuse"])
def test_pefts_adapters_and_ours_train_and_are_saved_together(base, first, tmp_path):
    attention = peft.LoraConfig(r=3, lora_alpha=5, use_rslora=True, target_modules=["q_proj"])
    if first == "peft":
        model = adapted(peft.get_peft_model(base(), attention))
    else:
        model = randomised(peft.get_peft_model(adapted(base()), attention))
    assert trained_parts(model) == {"mlp", "self_attn"}
    assert not attention.target_parameters

    model.save_pretrained(tmp_path / "peft")
    assert_same(peft.PeftModel.from_pretrained(base(), tmp_path / "peft"), model)
    lora.save_adapters(model, tmp_path / "moefuse")
    lora.load_adapters(again := base(), tmp_path / "moefuse")
    assert_same(again, model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same(load(tmp_path / "merged"), again)


def test_adapters_that_cannot_be_saved_together_are_refused(base):
    dropout = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)
    with pytest.raises(ValueError, match="lora_dropout"):
        adapted(peft.get_peft_model(base(), dropout))
    with pytest.raises(ValueError, match="lora_dropout"):
        peft.get_peft_model(adapted(base()), dropout)
    with pytest.raises(ValueError, match="same adapter_name"):
        peft.get_peft_model(adapted(base()), peft.LoraConfig(target_modules=["q_proj"]), "other")


def test_a_failed_load_leaves_the_model_as_it_was(base, tmp_path):
    from safetensors.torch import load_file, save_file

    adapted(base()).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.other.lora_A.weight": torch.ones(1)}, file)
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors: .*other\.lora_A"):
        lora.load_adapters(model := base(), tmp_path)
    assert repr(model) == repr(base())
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.save_pretrained(tmp_path / "whole")
    assert_same(load(tmp_path / "whole"), base())


def test_adapters_that_transformers_cannot_see_are_refused_before_training(base, tmp_path):
    inner, by_hand = base(), base()
    adapted(inner.model)
    block = by_hand.model.layers[0].mlp
    block.experts = lora.LoraExperts(block.experts, 2)
    for model in inner, by_hand:
        for save in model.save_pretrained, lambda folder, model=model: train(model, folder):
            with pytest.raises(ValueError, match="does not know of the adapters"):
                save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_offloaded_experts_are_refused(tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = load(STORED / "base", device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path)
    with pytest.raises(ValueError, match="is offloaded"):
        lora.load_adapters(model, STORED / "adapters")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match="are offloaded"):
        peft.get_peft_model(model, config)(TOKENS)


def test_the_base_models_state_dict_still_loads(base):
    other, model = randomised(base()), base()
    lora.add_adapters(model, 2)
    assert not copy.deepcopy(model).load_state_dict(other.state_dict(), strict=False).unexpected_keys
    model.load_state_dict(other.state_dict(), strict=False)
    assert_same(model, other)


def test_an_adapted_state_dict_gives_a_plain_model_its_base(base):
    other, model = randomised(base()), base()
    left_out = model.load_state_dict(adapted(copy.deepcopy(other)).state_dict(), strict=False)
    assert not left_out.missing_keys and all(".lora_" in key for key in left_out.unexpected_keys)
    assert_same(model, other)


def new_model(seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(STORED / "base", initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="moefuse")


@pytest.mark.parametrize("history", ["new", "trained", "updated", "merged"])
def test_a_base_that_no_checkpoint_holds_is_saved_with_its_adapters(base, history, tmp_path):
    model = new_model(0) if history == "new" else randomised(base()) if history == "updated" else base()
    if history == "trained":
        train(model, tmp_path / "run", save_strategy="no")
    if history == "merged":
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        model = randomised(peft.get_peft_model(model, config)).merge_and_unload()
    adapted(model).save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same(load(tmp_path / "second"), model)
    assert not (tmp_path / "second/model.safetensors").exists()


def test_a_run_on_such_a_base_resumes(tmp_path):
    straight = train(adapted(new_model(0)), tmp_path / "straight")
    assert_same(train(adapted(new_model(1)), tmp_path / "resumed", tmp_path / "straight/checkpoint-2"), straight)


def test_a_model_whose_adapters_were_deleted_is_saved_whole(base, tmp_path):
    (model := adapted(base())).delete_adapter("default")
    model.save_pretrained(tmp_path)
    assert_same(load(tmp_path), base())


def test_a_new_head_is_saved_with_the_adapters(tmp_path):
    def classifier(folder):
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(folder, experts_implementation="moefuse", pad_token_id=0)

    (model := adapted(classifier(STORED / "base"))).save_pretrained(tmp_path)
    assert_same(classifier(tmp_path), model)


def test_what_trained_is_saved_even_if_it_is_frozen_again(base, tmp_path):
    model = train(with_trained_router(base()), tmp_path / "run", save_strategy="no").requires_grad_(False)
    model.save_pretrained(tmp_path / "first")
    peft.PeftModel.from_pretrained(base(), tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same(peft.PeftModel.from_pretrained(base(), tmp_path / "second"), model)


def test_a_merged_model_is_not_saved_beside_its_adapters(base, tmp_path):
    lora.save_adapters(adapted(base()), tmp_path)
    with pytest.raises(FileExistsError, match="a second time"):
        peft.PeftModel.from_pretrained(base(), tmp_path).merge_and_unload().save_pretrained(tmp_path)


@pytest.mark.parametrize("change", ["another_head", "quantized"])
def test_a_model_that_was_changed_after_loading_resumes(base, change, tmp_path):
    def changed():
        model = base()
        if change == "quantized":
            nn.quantize_experts(model, bits=8)
        else:
            model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.LayerNorm(16, device=model.device))
        return model

    straight = train(changed(), tmp_path / "straight")
    assert_same(train(changed(), tmp_path / "resumed", tmp_path / "straight/checkpoint-2"), straight)


def test_a_run_that_could_not_be_saved_does_not_start(base, tmp_path):
    nn.quantize_experts(model := base(), bits=8)
    wrapper = torch.nn.Sequential(model)
    wrapper.device = model.device
    with raises_naming("Sequential", "packed experts"):
        train(wrapper, tmp_path)


def test_a_quantized_model_saves_the_state_dict_that_it_is_given(base, tmp_path):
    model, other = base(), randomised(base())
    floats = model.get_memory_footprint()
    for each in model, other:
        nn.quantize_experts(each, bits=8)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same(load(tmp_path), other)
    assert model.get_memory_footprint() < floats


def test_what_version_0_1_stored(base, tmp_path):
    """It trained `adapted(base)` as `train` does. The adapters were saved from a compiled model."""
    stored = torch.load(STORED / "results.pt", weights_only=True)
    (model := adapted(base())).load_state_dict(stored["state"])
    lora.load_adapters(loaded := base(), STORED / "adapters")
    resumed = train(adapted(base()), tmp_path, STORED / "checkpoint-2")
    for each in model, loaded, resumed:
        assert_close(logits(each), stored["logits"], 1e-4)
