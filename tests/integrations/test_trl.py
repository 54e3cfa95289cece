"""The recipe of docs/trl.md with each of TRL's trainers, from a checkpoint to a merged export."""

import pytest
import torch

import moefuse
from moefuse.integrations.transformers import quantization_config
from support_compare import assert_close
from support_fp8 import require_fp8
from support_transformers import transformers

pytest.importorskip("trl")
import datasets
import peft
import tokenizers
import trl

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
DATA = {
    "SFT": {"text": ["a b c d", "e f g h i"]},
    "DPO": {"prompt": ["a b", "c"], "chosen": [" c d", " d e f"], "rejected": [" k", " l m"]},
    "GRPO": {"prompt": ["a b", "c"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **special).save_pretrained(folder)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(
        **sizes, vocab_size=16, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, initializer_range=0.12
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def trainer_for(method, form, base, folder, device, backend="moefuse"):
    """It keeps TRL's defaults, but for the run's length and a step that is large enough to see."""
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "use_cpu": device == "cpu", "disable_tqdm": True}
    more = {}
    if method == "GRPO":
        options["max_completion_length"] = 4
        more["reward_funcs"] = lambda completions, **_: [float(sum(map(ord, each)) % 7) for each in completions]
    if form != "full":
        more["peft_config"] = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=STACKS)
    if form == "quantized":
        more["quantization_config"] = quantization_config("nf4")
    arguments = getattr(trl, f"{method}Config")(
        folder, model_init_kwargs={"experts_implementation": backend}, **options
    )
    data = datasets.Dataset.from_dict(DATA[method])
    return getattr(trl, f"{method}Trainer")(base, args=arguments, train_dataset=data, **more)


@torch.no_grad()
def experts_output(model):
    """Outside the forward that Accelerate puts under autocast, and with a routing that no rounding can change."""
    experts = next(module for name, module in model.eval().named_modules() if name.endswith("mlp.experts"))
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    arguments = x, torch.arange(4)[:, None], torch.ones(4, 1)
    return experts(*(each.to(model.device) for each in arguments)).cpu()


@pytest.mark.parametrize("form", ["full", "lora", "quantized"])
@pytest.mark.parametrize("method", DATA)
def test_from_a_checkpoint_to_a_merged_export(device, base, method, form, tmp_path):
    trainer = trainer_for(method, form, base, tmp_path / "run", device)
    before = experts_output(trainer.model)
    trainer.train()
    trained = experts_output(trainer.model)
    assert (trained - before).norm() > 0.02 * before.norm(), "the experts did not train"

    for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
        with torch.autocast(device, torch.bfloat16):
            (row,) = moefuse.report(model)
        assert row.kernel != "not moefuse" and not row.reasons
        assert (row.format == "float32", row.adapters == "-") == (form != "quantized", form == "full")

    if form == "full":
        trainer.save_model(tmp_path / "merged")
    else:
        trainer.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", experts_implementation="eager")
    assert not hasattr(merged.config, "quantization_config")
    assert_close(experts_output(merged), trained, 1e-3)


@pytest.mark.parametrize("form", ["full", "quantized"])
def test_a_run_resumes(device, base, form, tmp_path):
    straight, resumed = (trainer_for("SFT", form, base, tmp_path / name, device) for name in ("straight", "resumed"))
    straight.train()
    resumed.train(str(tmp_path / "straight/checkpoint-1"))
    assert_close(experts_output(resumed.model), experts_output(straight.model), 1e-3)


@pytest.mark.parametrize(("method", "form"), [("SFT", "quantized"), ("DPO", "full"), ("GRPO", "lora")])
def test_fp8(device, base, method, form, tmp_path):
    require_fp8(device)
    trainer = trainer_for(method, form, base, tmp_path, device, "moefuse_fp8")
    before = experts_output(trainer.model)
    trainer.train()
    trained = experts_output(trainer.model)
    assert (trained - before).norm() > 0.02 * before.norm(), "the experts did not train"
    for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
        assert [row.precision for row in moefuse.report(model)] == ["fp8"]
    exported = trainer.model if form == "full" else trainer.model.merge_and_unload()
    exported.set_experts_implementation("eager")
    assert_close(trained, experts_output(exported), 0.12)
