"""Sharding changes no weight, and one rank can save the adapters alone."""

import os
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from moefuse import lora
from ranks import on_every_rank, two_ranks
from support_compare import raises_naming
from support_distributed import mesh_of
from support_transformers import transformers

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

BASE = Path(__file__).parents[1] / "fixtures" / "adapted_mixtral" / "base"
TOKENS = torch.arange(24).view(2, 12) * 7 % 16
ZERO = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
        "reduce_bucket_size": 10**5,
    },
}

with_deepspeed = pytest.mark.skipif(
    torch.cuda.is_available() or not find_spec("deepspeed"), reason="needs DeepSpeed, which would take any GPU"
)
libraries = pytest.mark.parametrize("library", ["peft", "transformers"])


@pytest.fixture(scope="module", autouse=True)
def ranks_that_serve_no_other_file(worlds):
    """ZeRO-3 replaces `F.linear` for the rest of its process's life."""
    yield
    worlds["2_cpu"].stop()


def load():
    from moefuse.integrations.transformers import register

    register()
    return transformers.AutoModelForCausalLM.from_pretrained(BASE, experts_implementation="moefuse")


def adapted(model, library):
    if library == "peft":
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[], target_parameters=["down_proj"]))
    lora.add_adapters(model, 2)
    return model


def beside_factors(folder):
    assert not (folder / "model.safetensors").exists()
    keys = safetensors.load_file(folder / "adapter_model.safetensors")
    return [key.removeprefix("base_model.model.") for key in keys if ".lora_" not in key]


@two_ranks
@libraries
@on_every_rank
def test_fsdp2(device, library, tmp_path):
    base = load()
    base.model.norm.weight.data.mul_(2)
    model, policy = adapted(base, library), MixedPrecisionPolicy(torch.bfloat16)
    for module in *base.model.layers, model:
        fully_shard(module, mesh=mesh_of(dist.get_world_size()), mp_policy=policy)
    model(TOKENS, labels=TOKENS).loss.backward()
    for _ in range(2):
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            model.save_pretrained(tmp_path, state_dict=state)
            assert beside_factors(tmp_path) == ["model.norm.weight"]
    with raises_naming("sharded"):
        lora.save_adapters(model, tmp_path / "alone")


@contextmanager
def deepspeed_on_gloo():
    import deepspeed

    # Its shared-memory collectives would be compiled first, which takes a minute.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None), mock.patch.dict(os.environ):
        deepspeed.init_distributed("gloo")
        yield deepspeed


def sharded_as_it_loads(library, unfrozen=()):
    """The model and its engine."""
    from transformers.integrations import HfDeepSpeedConfig

    with deepspeed_on_gloo() as deepspeed:
        sharding = HfDeepSpeedConfig(ZERO)  # In force while it lives.
        model = adapted(load(), library)
        del sharding
        model.enable_input_require_grads()  # Else ZeRO-3 frees the first factors before their gradients are made.
        assert all(hasattr(each, "ds_shape") for name, each in model.named_parameters() if ".lora_" not in name)
        for name in unfrozen:
            model.get_parameter(name).requires_grad_()
        optimizer = {"type": "AdamW", "params": {"torch_adam": True}}
        return model, deepspeed.initialize(model=model, config=ZERO | {"optimizer": optimizer})[0]


@with_deepspeed
@two_ranks
@libraries
@on_every_rank
def test_zero3_that_shards_as_it_loads(device, library, tmp_path):
    model, engine = sharded_as_it_loads(library)
    for _ in range(2):
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=library == "peft")
        if dist.get_rank() == 0:
            model.save_pretrained(tmp_path, state_dict=state)
            assert not beside_factors(tmp_path)
    engine.destroy()


@with_deepspeed
@two_ranks
@on_every_rank
def test_a_weight_that_trained_as_a_shard_and_was_frozen_again_is_saved(device, tmp_path):
    model, engine = sharded_as_it_loads("transformers", unfrozen=["lm_head.weight"])
    engine.backward(engine(TOKENS, labels=TOKENS).loss)
    engine.step()
    model.lm_head.requires_grad_(False)
    state = engine._zero3_consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path, state_dict=state)
        assert beside_factors(tmp_path) == ["lm_head.weight"]
    engine.destroy()


@with_deepspeed
@two_ranks
@on_every_rank
def test_trainer_refuses_a_frozen_change_that_zero3_would_leave_out(device, tmp_path):
    base = load()
    base.model.norm.weight.data.mul_(2)
    model = adapted(base, "peft")
    with deepspeed_on_gloo():
        options = transformers.TrainingArguments(tmp_path, deepspeed=ZERO, report_to=[], per_device_train_batch_size=2)
        with raises_naming("model.norm.weight", "ZeRO-3"):
            transformers.Trainer(model, options, train_dataset=[{"input_ids": TOKENS[0]}]).train()
