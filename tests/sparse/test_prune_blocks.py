"""The example that learns gates, at a size that takes seconds."""

import pytest

import prune_blocks


def test_learned_gates_prune_better_than_chance(device, capsys, monkeypatch):
    monkeypatch.setitem(prune_blocks.SETTINGS, device, prune_blocks.Setting(128, 16, 128, 5e-3))
    monkeypatch.setattr(prune_blocks, "HELD_OUT", 4096)
    prune_blocks.main(["--steps", "400", "--density", "0.25", "--device", device])
    rows = [
        [float(cell.rstrip("%")) for cell in line.split()[-3:]] for line in capsys.readouterr().out.splitlines()[-4:]
    ]
    (whole, at_random, by_gate, tuned), densities, times = zip(*rows, strict=True)
    assert whole > 19  # above the share of the commonest byte
    assert by_gate > at_random + 5
    assert tuned > whole - 2
    assert densities == (100, 25, 25, 25)
    assert min(times) > 0


@pytest.mark.parametrize(("option", "value"), [("--steps", "1"), ("--density", "20")])
def test_bad_arguments_are_named(capsys, option, value):
    with pytest.raises(SystemExit):
        prune_blocks.main([option, value])
    assert f"{option} must be" in capsys.readouterr().err
