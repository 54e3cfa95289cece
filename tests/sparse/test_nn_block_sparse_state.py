"""The state dict of nn.BlockSparseLinear."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moefuse
from moefuse import BlockSparseLayout
from moefuse.nn import BlockSparseLinear
from support_compare import assert_close, assert_identical, raises_naming
from support_sparse import RAGGED, random_layer

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_version_1_still_loads(device):
    """The file is never written again. It has a pruned layer's state dict, an input, and the output in fp64."""
    stored = torch.load(FIXTURES / "block_sparse_linear_v1.pt")
    layer = BlockSparseLinear(BlockSparseLayout(torch.ones(4, 5), 8), gated=True, normalize=True)
    layer.load_state_dict(stored["state_dict"])
    assert_close(layer.to(device)(stored["x"].to(device)), stored["y"], 1e-5)
    assert_identical(layer.cpu().state_dict(), stored["state_dict"])


def test_pickles_of_version_1_still_open(device):
    """These files are never written again either."""
    layout = pickle.loads((FIXTURES / "block_layout.pickle").read_bytes())
    assert (layout.shape, layout.block_size) == ((32, 40), 8) and torch.equal(layout.mask, RAGGED.bool())
    stored = torch.load(FIXTURES / "block_sparse_linear_pickled.pt", weights_only=False)
    for layer in stored["layer"], BlockSparseLinear.from_state_dict(stored["layer"].state_dict(), feature_axis=0):
        assert_close(layer.to(device)(stored["x"].to(device)), stored["y"], 1e-5)


def test_a_new_pickle_names_no_private_module():
    assert b"moefuse._" not in pickle.dumps(random_layer("cpu"))


def test_a_pruned_model_loads_into_a_new_process(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = torch.nn.Sequential(random_layer("cpu").prune_(1.0), random_layer("cpu", mask=RAGGED.T).prune_())
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    program = """
import moefuse, safetensors.torch, torch
layouts = [moefuse.BlockSparseLayout(torch.ones(grid), 16) for grid in [(4, 5), (5, 4)]]
model = torch.nn.Sequential(*(moefuse.nn.BlockSparseLinear(layout, gated=True) for layout in layouts))
model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
torch.save(model(torch.eye(64)), "y.pt")
"""
    environment = os.environ | {"PYTHONPATH": str(Path(moefuse.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert_close(torch.load(tmp_path / "y.pt"), model(torch.eye(64)), 1e-6)


SOURCES = {
    "the same layout": {},
    "as many blocks elsewhere": {"mask": RAGGED.flip(0)},
    "more blocks": {"mask": torch.ones(4, 5)},
    "no blocks": {"mask": torch.zeros(4, 5)},
    "smaller blocks": {"mask": torch.eye(8, 10), "size": 8},
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("inference", [False, True])
def test_loading_brings_the_layout_and_keeps_the_parameter_objects(device, inference, source):
    source, layer = random_layer("cpu", **source), random_layer(device)
    x = torch.randn(7, 64)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    earlier = layer(x.to(device)).sum()
    with torch.inference_mode(inference):
        layer.load_state_dict(source.state_dict())
    assert layer.layout == source.layout
    for each, its in (layer, optimizer), (source, torch.optim.SGD(source.parameters(), 0.1)):
        each(x.to(each.weight.device)).sum().backward()
        its.step()
    assert_close(layer(x.to(device)), source(x), 1e-5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_a_meta_layer_takes_a_state_by_assignment(device):
    source, layer = random_layer(device).prune_(), random_layer("meta")
    layer.load_state_dict(source.state_dict(), assign=True)
    x = torch.randn(7, 64, device=device)
    assert torch.equal(layer(x), source(x))


def test_an_assigned_gate_stays_wide():
    layer, state = random_layer("meta"), random_layer("cpu").state_dict()
    state = {key: each.bfloat16() if each.is_floating_point() else each for key, each in state.items()}
    layer.load_state_dict(state, assign=True)
    assert (layer.weight.dtype, layer.gate.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("options", [{"bias": False}, {"normalize": True}], ids=str)
def test_a_layer_can_be_made_from_its_state_alone(device, options):
    model = torch.nn.ModuleDict({"a": random_layer(device), "b": random_layer(device, **options).half().prune_()})
    layer = BlockSparseLinear.from_state_dict(model.state_dict(), "b.")
    x = torch.randn(7, 64, device=device).half()
    assert torch.equal(layer(x), model.b(x))
    assert layer.gate.dtype == torch.float32


def test_a_state_dict_shares_no_layout_with_its_layer():
    layer = random_layer("cpu")
    layer.state_dict()["layout.coords"].zero_()
    assert torch.equal(layer.layout.mask, RAGGED.bool())


def test_distributed_checkpoint_finds_every_key():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    source, model = (torch.nn.Sequential(random_layer("cpu", mask=mask)) for mask in (RAGGED.flip(0), RAGGED))
    set_model_state_dict(model, get_model_state_dict(source))
    assert_identical(model.state_dict(), source.state_dict())


def test_a_partial_state_without_blocks_loads_as_usual():
    layer = random_layer("cpu")
    missing, _ = layer.load_state_dict({"bias": torch.zeros(80)}, strict=False)
    assert not layer.bias.any()
    assert set(missing) == layer.state_dict().keys() - {"bias"}


def assert_refused(device, state, *words):
    model = torch.nn.Sequential(random_layer(device))
    before = copy.deepcopy(model.state_dict())
    with raises_naming(*words):
        model.load_state_dict(state, strict=False)
    assert_identical(model.state_dict(), before)


def other_state(**options):
    return torch.nn.Sequential(random_layer("cpu", **{"mask": torch.eye(4, 5)} | options)).state_dict()


DAMAGE = {
    "newer": ("format_version", lambda version: version + 1, "Upgrade"),
    "no such version": ("format_version", lambda version: 0 * version, "damaged"),
    "a number": ("format_version", int, "tensor"),
    "outside": ("layout.coords", lambda coords: coords + 1, "within"),
    "negative": ("layout.coords", lambda coords: coords - 1, "within"),
    "twice": ("layout.coords", lambda coords: coords[[0, 0, 2, 3]], "twice"),
    "reordered": ("layout.coords", lambda coords: coords.flip(0), "checksum"),
    "truncated": ("layout.coords", lambda coords: coords[:-1], "checksum"),
    "flattened": ("layout.coords", torch.flatten, "shape"),
    "cast to floats": ("layout.coords", lambda coords: coords.bfloat16(), "integers"),
    "without values": ("layout.coords", lambda coords: coords.to("meta"), "meta"),
    "vast": ("layout.shape", lambda shape: shape << 40, "limit"),
    "three sizes": ("layout.shape", lambda shape: shape[[0, 1, 1]], "shape"),
    "block size 17": ("layout.block_size", lambda size: size + 1, "block_size"),
    "block size 8": ("layout.block_size", lambda size: size // 2, "checksum"),
    "short weight": ("weight", lambda weight: weight[1:], "shape"),
    "integer weight": ("weight", lambda weight: weight.int(), "floats"),
    "meta weight": ("weight", lambda weight: weight.to("meta"), "meta"),
    "short gate": ("gate", lambda gate: gate[1:], "shape"),
    "short bias": ("bias", lambda bias: bias[1:], "shape"),
}


@pytest.mark.parametrize(("key", "spoil", "word"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_state_changes_nothing(device, key, spoil, word):
    state = other_state()
    assert_refused(device, state | {f"0.{key}": spoil(state[f"0.{key}"])}, f"0.{key.partition('.')[0]}", word)


def test_an_incomplete_state_changes_nothing(device):
    state = other_state()
    for absent in state:
        assert_refused(device, {key: value for key, value in state.items() if key != absent}, "lacks", absent)


def test_the_state_of_another_kind_of_layer_changes_nothing(device):
    assert_refused(device, other_state(mask=torch.ones(4, 6)), "0.layout.shape", "96", "80")
    assert_refused(device, other_state(normalize=True), "0.gain", "from_state_dict")
