"""The examples on quantised experts, at a size that takes a second."""

import string

import pytest
import torch

from support_checkpoints import float_model, load, logits, transformers, write_checkpoint

pytest.importorskip("peft")
pytest.importorskip("accelerate")
import tokenizers

import finetune_quantized
import gpt_oss_120b_step


@pytest.mark.parametrize("scheme", ["gpt_oss", None])
def test_fine_tuning_from_a_directory(device, tmp_path, scheme):
    folder, text = tmp_path / "model", tmp_path / "text.txt"
    write_checkpoint(folder, scheme) if scheme else float_model().save_pretrained(folder)
    letters = tokenizers.models.BPE({letter: at for at, letter in enumerate(string.ascii_lowercase)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(folder)
    text.write_text(string.ascii_lowercase * 4)
    arguments = [folder, "--text", text, "--output", tmp_path / "out", "--steps", 2, "--length", 26, "--device", device]
    finetune_quantized.main([*map(str, arguments), *([] if scheme else ["--format", "nf4"])])

    tuned = load(tmp_path / "out")
    assert [bool(each.any()) for name, each in tuned.named_parameters() if "lora_B" in name] == [True] * 6
    assert not torch.equal(logits(tuned), logits(load(folder)))
    with pytest.raises(SystemExit):
        finetune_quantized.main(list(map(str, arguments)))


def test_the_step_at_gpt_oss_s_sizes_learns(device, monkeypatch, capsys):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_local_experts": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setattr(gpt_oss_120b_step, "SIZES", gpt_oss_120b_step.SIZES | sizes)
    monkeypatch.setattr(gpt_oss_120b_step, "LOSS_ROWS", 24)
    gpt_oss_120b_step.main(["--length", "16", "--steps", "12", "--device", device])
    *_, result = lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert losses[-1] < losses[0] < 4.3
    assert "tokens/s" in result
