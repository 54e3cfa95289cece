"""Saving, training and merging Transformers models whose experts are packed."""

import copy
import json
import pickle

import pytest
import torch

from moefuse import PackedWeights, lora, nn
from ranks import on_every_rank, two_ranks
from support_checkpoints import (
    SCHEMES,
    STACKS,
    TOKENS,
    float_model,
    load,
    logits,
    read_tensors,
    transformers,
    write_checkpoint,
)
from support_compare import assert_close, assert_identical, raises_naming

peft = pytest.importorskip("peft")


def as_bytes(folder):
    return {key: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for key, t in read_tensors(folder).items()}


def scheme_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize(("scheme", "family"), [*((each, None) for each in SCHEMES), ("awq", "mixtral")])
def test_what_was_read_is_written_bit_for_bit(device, tmp_path, scheme, family):
    write_checkpoint(tmp_path, scheme, family)
    load(tmp_path).to(device).save_pretrained(tmp_path / "again")
    assert as_bytes(tmp_path / "again") == as_bytes(tmp_path)
    assert scheme_in(tmp_path / "again") == scheme_in(tmp_path)


def test_a_copy_saves_too_and_may_replace_its_source(tmp_path):
    write_checkpoint(tmp_path, "gptq4")
    want = as_bytes(tmp_path)
    copied = copy.deepcopy(model := load(tmp_path))
    copied.hf_quantizer = pickle.loads(pickle.dumps(model.hf_quantizer))
    for each in copied, model:
        each.save_pretrained(tmp_path)
        assert as_bytes(tmp_path) == want


def test_a_decoded_matrix_that_was_trained_is_saved_as_floats(tmp_path):
    write_checkpoint(tmp_path, "mxfp8")
    model = load(tmp_path)
    model.model.layers[0].self_attn.q_proj.weight.data[0, 0] += 1e-3
    model.save_pretrained(tmp_path / "again")
    assert scheme_in(tmp_path / "again")["modules_to_not_convert"] == ["model.layers.0.self_attn.q_proj"]
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


FORMS = [{"format": each} for each in ("mxfp4", "nvfp4", "nf4", "fp8_block")]
FORMS += [{"bits": 8}, {"bits": 4, "group_size": 32, "activation_bits": 8}]


@pytest.mark.parametrize(
    ("family", "form"),
    [*(("mixtral", each) for each in FORMS), ("gpt_oss", FORMS[4]), ("gpt_oss", FORMS[5]), ("nemotron_h", FORMS[1])],
    ids=str,
)
def test_a_converted_model_comes_back_whole(device, tmp_path, family, form):
    nn.quantize_experts(model := float_model(family).to(device), **form)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, experts_implementation=None).to(device)), logits(model))

    torch.save(model.state_dict(), tmp_path / "state.pt")
    nn.quantize_experts(other := float_model(family, initializer_range=0.3).to(device), **form)
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(logits(other), logits(model))


def test_transformers_alone_refuses_a_converted_model(tmp_path):
    nn.quantize_experts(model := float_model("gpt_oss"), bits=8)
    model.save_pretrained(tmp_path)
    del (config := transformers.AutoConfig.from_pretrained(tmp_path)).quantization_config  # It skips unknown methods.
    with pytest.raises(RuntimeError, match="mismatch"):
        load(tmp_path, config=config, experts_implementation="eager")


def test_a_model_that_was_converted_in_part_is_not_saved(tmp_path):
    nn.quantize_experts((model := float_model()).model.layers[0], bits=8)
    with raises_naming("quantize_experts", "whole model"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def adapted(model, way):
    torch.manual_seed(1)
    if way == "peft":
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["o_proj"], target_parameters=STACKS))
    lora.add_adapters(model, 4)
    return model


def train(model, folder, resume=None):
    pytest.importorskip("accelerate")
    options = {"max_steps": 3, "save_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(folder, use_cpu=model.device.type == "cpu", disable_tqdm=True, **options)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume)
    return {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize(("way", "scheme"), [("peft", "gpt_oss"), ("moefuse", "ct_int4_zero")])
def test_training_resumes_and_its_adapters_fit_the_float_model(device, tmp_path, way, scheme):
    exact = write_checkpoint(tmp_path, scheme)
    before, model = logits(exact), adapted(load(tmp_path).to(device), way)
    trained = train(model, tmp_path / "run")
    assert all(each.any() for each in trained.values())
    assert any("experts" in name for name in trained)
    resumed = train(adapted(load(tmp_path).to(device), way), tmp_path / "resumed", str(tmp_path / "run/checkpoint-2"))
    torch.testing.assert_close(resumed, trained)

    want = logits(model)
    assert (want - before).norm() > 0.05 * want.norm()
    assert_close(logits(peft.PeftModel.from_pretrained(exact, tmp_path / "run/checkpoint-3")), want, 1e-4)
    assert_close(logits(load(tmp_path / "run/checkpoint-3")), want, 1e-4)


def test_training_the_rest_of_a_converted_model_resumes(tmp_path):
    def converted():
        nn.quantize_experts(model := float_model("mixtral"), format="nvfp4")
        return model

    trained = train(converted(), tmp_path / "run")
    assert not any("experts" in name for name in trained)
    assert_identical(train(converted(), tmp_path / "resumed", str(tmp_path / "run/checkpoint-2")), trained)


@pytest.mark.parametrize("dequantize_first", [False, True])
def test_merging_gives_a_float_model(tmp_path, dequantize_first):
    write_checkpoint(tmp_path, "deepseek")
    model = adapted(load(tmp_path), "peft")
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    want = logits(model)
    if dequantize_first:
        model.dequantize()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert scheme_in(tmp_path / "merged") is None
    assert_close(logits(load(tmp_path / "merged", experts_implementation="eager")), want, 1e-4)


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path, "gpt_oss")
    return tmp_path


@two_ranks
@on_every_rank
def test_ddp(device, folder):
    model = adapted(load(folder), "peft")
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    tokens = TOKENS.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
    parallel(tokens, labels=tokens).loss.backward()
    alone = adapted(load(folder), "peft")
    alone(TOKENS, labels=TOKENS).loss.backward()
    assert any(isinstance(each, PackedWeights) for each in model.parameters())
    for got, want in zip(model.parameters(), alone.parameters(), strict=True):
        if want.requires_grad:
            torch.testing.assert_close(got.grad, want.grad)
