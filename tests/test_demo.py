"""The examples, at a size that takes seconds."""

import dataclasses
import json
import math

import pytest
import torch

pytest.importorskip("transformers")
import plot_fp8
import quantize_lm
import train_fp8
import train_lm
from support_fp8 import require_fp8


@pytest.fixture(autouse=True)
def small_settings(monkeypatch):
    sizes = {"layers": 1, "hidden": 64, "intermediate": 64, "experts": 4, "top_k": 2, "batch": 8, "length": 32}
    for name, setting in train_lm.SETTINGS.items():
        monkeypatch.setitem(train_lm.SETTINGS, name, dataclasses.replace(setting, **sizes, learning_rate=3e-3))


def test_both_backends_learn_alike(device, capsys):
    train_lm.main(["--steps", "40", "--device", device])
    first, final, speed = (
        [float(figure.replace(",", "")) for figure in line.split()[-3:]]
        for line in capsys.readouterr().out.splitlines()[-3:]
    )
    assert first[:2] == pytest.approx([math.log(256)] * 2, rel=0.03)
    assert max(final[:2]) < 3.5
    assert final[1] == pytest.approx(final[0], rel=0.02)
    assert speed[2] == pytest.approx(speed[1] / speed[0], rel=0.01, abs=0.001)


@pytest.mark.parametrize("backend", ["grouped_mm", "moefuse"])
def test_only_our_run_uses_our_operators(backend):
    setting = train_lm.SETTINGS["cpu"]
    model = train_lm.make_model(setting, backend, torch.device("cpu"), seed=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train_lm.compute_losses(model, train_lm.make_batches(bytes(range(256)), setting, steps=1, seed=0)[0])
    assert any(event.name.startswith("moefuse::") for event in profile.events()) == (backend == "moefuse")


def test_fp8_learns_like_bf16(device, tmp_path):
    require_fp8(device)
    setting = dataclasses.replace(train_lm.SETTINGS[device], dtype=torch.bfloat16)
    runs = [train_fp8.run(precision, 0, setting, 40, torch.device(device)) for precision in train_fp8.BACKENDS]
    bf16, fp8 = (run["held_out_loss"][-1] for run in runs)
    assert bf16 < 3.5 and fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.02)

    pytest.importorskip("matplotlib")
    (tmp_path / "losses.json").write_text(json.dumps({"runs": runs}))
    plot_fp8.main([str(tmp_path / "losses.json"), str(tmp_path / "losses.svg")])
    assert "FP8, seed 0" in (tmp_path / "losses.svg").read_text()


def test_batches_are_seeded_windows_of_the_text():
    def batches(seed):
        return train_lm.make_batches(bytes(range(256)), train_lm.SETTINGS["cpu"], steps=5, seed=seed)

    assert batches(0).shape == (5, 8, 33)
    assert (batches(0).diff() == 1).all()
    assert torch.equal(batches(0), batches(0)) and not torch.equal(batches(0), batches(1))


def test_there_is_enough_documentation():
    assert len(train_lm.python_documentation()) > 1_000_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "cannot read the text"),
        (["--text", "short.txt"], "more than 32 bytes, but short.txt holds 5"),
        (["--steps", "1"], "--steps must be at least 2"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("short")
    with pytest.raises(SystemExit):
        train_lm.main(arguments)
    assert message in capsys.readouterr().err


def test_quantised_forms_are_smaller_and_nearly_as_good(device, capsys, monkeypatch):
    monkeypatch.setitem(quantize_lm.FORMS["W4A16"], "group_size", 32)
    quantize_lm.main(["--steps", "20", "--device", device])
    rows = {
        name: (float(loss), float(size))
        for name, loss, size in map(str.split, capsys.readouterr().out.splitlines()[-4:])
    }
    assert rows["bf16"][0] < 4.5
    assert [loss for loss, _ in rows.values()] == pytest.approx([rows["bf16"][0]] * 4, rel=0.02)
    assert rows["bf16"][1] > rows["W8A8"][1] > rows["W4A8"][1]
