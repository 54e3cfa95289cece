"""Whole Transformers models on the backend, used the way training scripts use them."""

import copy
import re
import subprocess
import sys

import pytest
import torch

from support_compare import TOLERANCE, assert_close
from support_transformers import assert_all_close, takes_path, transformers

# Errors of single layers add up through a model.
MODEL_TOLERANCE = 1e-4
SIZES = {
    "vocab_size": 96,
    "hidden_size": 48,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
# Between them: both storage orders, both gate layouts, biases and a clamp.
FAMILIES = {"qwen3_moe": {"moe_intermediate_size": 32}, "gpt_oss": {"intermediate_size": 32}}


@pytest.fixture(params=FAMILIES)
def config(request):
    return transformers.AutoConfig.for_model(request.param, **SIZES, **FAMILIES[request.param])


@pytest.fixture
def tokens(device):
    return torch.randint(SIZES["vocab_size"], (4, 12)).to(device)


def twins(config, device):
    """The same model twice: on Transformers' eager experts, and on moefuse."""
    eager = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device)
    ours = copy.deepcopy(eager)
    ours.set_experts_implementation("moefuse")
    return eager, ours


def step(model, tokens, autocast=None):
    """The logits and every gradient, by name."""
    with torch.autocast(tokens.device.type, autocast, enabled=autocast is not None):
        output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_step(eager, ours, tokens):
    with takes_path("fused"):
        got = step(ours, tokens)
    assert_all_close(got, step(eager, tokens), MODEL_TOLERANCE)


def test_training_step(device, config, tokens):
    assert_same_step(*twins(config, device), tokens)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, config, tokens, reentrant):
    eager, ours = twins(config, device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(eager, ours, tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_over_fp32_weights(device, config, tokens, dtype):
    # Rounding must change neither the routing nor which values are clamped.
    config.num_experts_per_tok, config.initializer_range = SIZES["num_local_experts"], 0.05
    eager, ours = twins(config, device)
    with takes_path("fused"):
        got = step(ours, tokens, dtype)
    want = step(eager, tokens)
    for name in filter(re.compile("logits|experts").search, want):
        assert name == "logits" or got[name].dtype == torch.float32
        assert_close(got[name], want[name], 3 * TOLERANCE[dtype], name)


def test_checkpoints_stay_as_they_are(device, config, tokens, tmp_path):
    eager, ours = twins(config, device)
    eager.save_pretrained(tmp_path / "eager")
    ours.save_pretrained(tmp_path / "ours")
    saved = [{file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("eager", "ours")]
    assert saved[0] == saved[1]

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", experts_implementation="moefuse")
    assert_same_step(eager, loaded.to(device), tokens)


def test_construction_on_the_meta_device(device, config, tokens):
    eager, _ = twins(config, device)
    with torch.device("meta"):
        ours = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), experts_implementation="moefuse")
    ours.to_empty(device=device).load_state_dict(eager.state_dict())
    for buffer, source in zip(ours.buffers(), eager.buffers(), strict=True):
        buffer.copy_(source)
    assert_same_step(eager, ours, tokens)


def test_generate(device, config, tokens):
    eager, ours = twins(config, device)
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 5, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    want = eager.eval().generate(tokens, **options)
    with takes_path("fused"):
        got = ours.eval().generate(tokens, **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.stack(got.logits), torch.stack(want.logits), MODEL_TOLERANCE)


def test_model_compiles_whole(device, config, tokens):
    torch.compiler.reset()
    config.num_hidden_layers = 1
    eager, ours = twins(config, device)
    ours.compile(fullgraph=True, backend="eager")
    assert_all_close(step(ours, tokens), step(eager, tokens), MODEL_TOLERANCE)


def test_trainer(device, config, tokens, tmp_path):
    pytest.importorskip("accelerate")

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=device == "cpu",
            max_steps=4,
            optim="sgd",
            learning_rate=0.3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # Several GPUs would bring in DataParallel.
        data = [{"input_ids": row, "labels": row} for row in tokens.cpu()]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    eager, ours = twins(config, device)
    with takes_path("fused"):
        losses = train(ours)
    assert losses[-1] < losses[0]
    assert_close(losses, train(eager), 10 * MODEL_TOLERANCE)


def test_peft_adapters_get_the_gradients_of_eager(device, config, tokens):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        # By default B starts as zeros, and A's gradient with it.
        lora = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(model, lora)

    eager, ours = map(adapt, twins(config, device))
    assert sum(p.requires_grad for p in ours.parameters()) == 4 * config.num_hidden_layers
    assert_same_step(eager, ours, tokens)


def test_transformers_is_needed_only_to_register():
    script = """
import sys
sys.modules["transformers"] = None
from moefuse.integrations.transformers import register
print("imported")
register()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "imported" in run.stdout
    assert "moefuse's backend needs Transformers" in run.stderr


def test_the_backend_needs_neither_peft_nor_accelerate():
    script = """
import sys
sys.modules["peft"] = sys.modules["accelerate"] = None
import moefuse, torch, transformers
moefuse.integrations.transformers.register()
config = transformers.MixtralConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="moefuse")
print(model(torch.arange(4)[None]).logits.shape)
moefuse.lora.add_adapters(model, 2)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "[1, 4, 8]" in run.stdout, run.stderr
    assert "need PEFT: pip install" in run.stderr
