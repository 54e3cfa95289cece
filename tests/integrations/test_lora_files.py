"""Files of adapters as they are found: older, trimmed, damaged, or saved from a wrapped model."""
# ruff: noqa: F811  (the fixture is imported)

import copy
import json
from unittest import mock

import pytest
import torch
from test_lora import E, H, I, K, T, randomise, routed_tokens, saved, two_layers  # noqa: F401
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from moefuse import lora, nn
from support_compare import TOLERANCE, assert_close, assert_identical

safetensors = pytest.importorskip("safetensors.torch")
CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / CONFIG).read_text()) | changes
    (folder / CONFIG).write_text(json.dumps({name: value for name, value in config.items() if name not in without}))


def adapted(model, folder, rank=4, **options):
    """Gives the model adapters, saves them, and returns a copy from before."""
    base = copy.deepcopy(model)
    lora.add_adapters(model, rank, **options)
    lora.save_adapters(randomise(model), folder)
    return base


def alphas(model):
    return [module.alpha for name, module in model.named_modules() if ".adapters." in name]


def assert_loads_as(model, base, folder):
    lora.load_adapters(base, folder)
    assert_identical(base.state_dict(), model.state_dict())
    assert alphas(base) == alphas(model)


def test_missing_options_have_pefts_defaults(tmp_path):
    base = adapted(model := two_layers("cpu"), tmp_path, rank=8)
    edit_config(tmp_path, without=["r", "lora_alpha", "rank_pattern", "target_modules"], alpha_pattern=None)
    assert_loads_as(model, base, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows(saved, tmp_path, encoding):
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text(), encoding, newline="\r\n")
    lora.load_adapters(saved[1], tmp_path)
    assert_identical(saved[1].state_dict(), saved[0].state_dict())


def test_pickled_tensors(saved, tmp_path):
    torch.save(safetensors.load_file(tmp_path / TENSORS), tmp_path / "adapter_model.bin")
    (tmp_path / TENSORS).unlink()
    lora.load_adapters(saved[1], tmp_path)
    assert_identical(saved[1].state_dict(), saved[0].state_dict())


@pytest.mark.parametrize("name", [CONFIG, TENSORS])
def test_a_damaged_file_is_named(saved, tmp_path, name):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=name):
        lora.load_adapters(saved[1], tmp_path)


@pytest.mark.parametrize("step", ["safetensors.torch.save_file", "pathlib.Path.write_text", "os.rename"])
def test_a_failed_save_leaves_nothing(saved, tmp_path, step):
    before = set(tmp_path.rglob("*"))
    with mock.patch(step, side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        lora.save_adapters(saved[0], tmp_path / "new" / "adapters")
    assert set(tmp_path.rglob("*")) == before


def swap_factors(folder):
    """Rewrites the tensors as PEFT laid them out before 0.19.1."""
    tensors = safetensors.load_file(folder / TENSORS)
    for key_a in [key for key in tensors if "lora_A" in key]:
        key_b = key_a.replace("lora_A", "lora_B")
        a, b = tensors[key_a].unflatten(0, (E, -1)), tensors[key_b].unflatten(1, (-1, E))
        tensors[key_a] = torch.einsum("ore->ero", b).flatten(0, 1).contiguous()
        tensors[key_b] = torch.einsum("eri->ire", a).flatten(1).contiguous()
    safetensors.save_file(tensors, folder / TENSORS)


@pytest.mark.parametrize(("hidden", "version"), [(2 * I, "0.18.1"), (2 * I, "0.19.0"), (H, "0.18.1"), (H, None)])
def test_the_layout_of_older_peft_is_converted(tmp_path, hidden, version):
    base = adapted(model := two_layers("cpu", hidden), tmp_path, alpha=6.0, targets=["gate_up"])
    swap_factors(tmp_path)
    edit_config(tmp_path, peft_version=version, inference_mode=True)
    assert_loads_as(model, base, tmp_path)


@pytest.mark.parametrize("version", [None, "0.19.1.dev0@UNKNOWN"])
def test_a_layout_that_nothing_tells_is_refused(tmp_path, version):
    base = adapted(two_layers("cpu", 2 * I), tmp_path, targets=["gate_up"])
    edit_config(tmp_path, peft_version=version, inference_mode=True)
    with pytest.raises(ValueError, match="set peft_version"):
        lora.load_adapters(base, tmp_path)


def test_factors_that_were_nested_the_other_way_round(tmp_path):
    base = adapted(model := two_layers("cpu"), tmp_path, alpha=6.0)
    tensors = safetensors.load_file(tmp_path / TENSORS)
    other = {
        k: k.replace(".base_layer", "") if "base_layer" in k else k.replace(".lora", ".base_layer.lora")
        for k in tensors
    }
    safetensors.save_file({other[key]: tensor for key, tensor in tensors.items()}, tmp_path / TENSORS)
    assert_loads_as(model, base, tmp_path)


def blocks():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(nn.MoE(H, I, E, K, score="sigmoid", bias_rate=0.01) for _ in range(2)))


def wrap(model):
    model[0], model[1] = checkpoint_wrapper(model[0]), torch.compile(model[1], backend="eager")
    return torch.nn.DataParallel(torch.compile(model, backend="eager"))


def test_wrappers_stay_out_of_the_files(tmp_path):
    base = adapted(model := blocks(), tmp_path / "plain", alpha=6.0)
    wrapped = wrap(base)
    lora.load_adapters(wrapped, tmp_path / "plain")
    assert isinstance(base[1]._orig_mod.experts, lora.LoraExperts)
    assert_identical(wrapped.state_dict(), wrap(model).state_dict())
    lora.save_adapters(wrapped, tmp_path / "wrapped")
    for name in CONFIG, TENSORS:
        assert (tmp_path / "wrapped" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()


def test_all_that_moved_is_saved_and_saved_again(tmp_path):
    model, x = blocks(), torch.randn(T, H) + 1
    lora.add_adapters(model, 4)
    model[1].router.weight.requires_grad_().data.normal_()
    for _ in range(10):
        randomise(model)(x)
        model[0].router.update_bias()
    lora.save_adapters(model, tmp_path / "first")
    lora.load_adapters(again := blocks(), tmp_path / "first")
    lora.save_adapters(again, tmp_path / "second")
    lora.load_adapters(last := blocks(), tmp_path / "second")
    assert model[0].router.bias.any()
    assert_identical(last.state_dict(), model.state_dict())

    theirs = pytest.importorskip("peft").PeftModel.from_pretrained(blocks(), tmp_path / "first", torch_device="cpu")
    assert_close(theirs(x), model(x), TOLERANCE[torch.float32])
    theirs.save_pretrained(tmp_path / "theirs")
    lora.load_adapters(back := blocks(), tmp_path / "theirs")
    assert torch.equal(back[0].router.bias, model[0].router.bias)


def test_adapters_are_not_dropped_in_silence(saved, device, tmp_path):
    model, base = saved
    with pytest.raises(ValueError, match="meta device"):
        lora.load_adapters(two_layers("meta"), tmp_path)

    base["one"] = torch.compile(base["one"])
    with pytest.raises(ValueError, match="compiled on its own"):
        lora.load_adapters(base, tmp_path)

    forward = model["one"].base_layer.forward
    model["one"].base_layer.forward = lambda *arguments, **options: forward(*arguments)
    with pytest.raises(RuntimeError, match="adapters would be left out"):
        model["one"](*routed_tokens(device))
