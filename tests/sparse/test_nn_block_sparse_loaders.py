"""nn.BlockSparseLinear under loaders that do more than call `load_state_dict`."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moefuse import BlockSparseLayout
from moefuse.nn import BlockSparseLinear
from ranks import on_every_rank, two_ranks
from support_compare import assert_close, assert_identical, raises_naming
from support_sparse import RAGGED, random_layer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MASKS = {"the same": RAGGED, "as many blocks": RAGGED.flip(0), "more blocks": torch.ones(4, 5)}


def model_of(device, mask=RAGGED):
    return torch.nn.Sequential(random_layer(device, mask=mask, normalize=True))


def load_from_the_first_rank(model, state, **options):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, **options)
    return set_model_state_dict(model, dict(state) if dist.get_rank() == 0 else {}, options=options)


@two_ranks
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("form", ["plain", "meta", "compiled"])
@on_every_rank
def test_the_first_rank_broadcasts_its_layout(device, form, mask):
    source, model = model_of(device, MASKS[mask]), model_of("meta" if form == "meta" else device)
    load_from_the_first_rank(torch.compile(model) if form == "compiled" else model, source.state_dict())
    assert_identical(model.state_dict(), source.state_dict())


@two_ranks
@pytest.mark.parametrize("mask", ["the same", "as many blocks"])
@pytest.mark.parametrize("form", ["replicated", "sharded", "sharded on meta"])
@on_every_rank
def test_a_wrapped_layer_trains_on_what_was_broadcast(device, form, mask):
    source, model = model_of(device, MASKS[mask]), model_of("meta" if "meta" in form else device)
    mesh = dist.init_device_mesh(device, (2,))
    wrapped = DistributedDataParallel(model) if form == "replicated" else fully_shard(model, mesh=mesh)
    load_from_the_first_rank(wrapped, source.state_dict())
    x = torch.randn(2, 5, 64)
    for _ in range(2):
        wrapped(x[dist.get_rank()]).square().mean().backward()
        source(x).square().mean().backward()
    got = model[0].weight.grad
    assert_close(got if form == "replicated" else got.full_tensor(), source[0].weight.grad, 1e-5)


@two_ranks
@on_every_rank
def test_a_broadcast_may_leave_the_layer_out_but_not_a_part_of_it(device):
    model = model_of(device).append(torch.nn.Linear(80, 3))
    want = copy.deepcopy(model.state_dict()) | {"1.bias": torch.ones(3)}
    load_from_the_first_rank(model, {"1.bias": want["1.bias"]}, strict=False)
    state = model_of(device, MASKS["as many blocks"]).state_dict()
    for absent in "0.gate", "0.layout.coords":
        with raises_naming("lacks", absent):
            load_from_the_first_rank(model, {key: state[key] for key in state if key != absent}, strict=False)
    assert_identical(dict(model.state_dict()), dict(want))


@two_ranks
@pytest.mark.parametrize("change", ["pruning", "loading"])
@on_every_rank
def test_replicas_cannot_drift_after_the_number_of_blocks_has_changed(device, change):
    layer, x = random_layer(device, bias=False), torch.randn(2, 5, 64)
    old = DistributedDataParallel(layer)
    if change == "pruning":
        layer.prune_()
    else:
        layer.load_state_dict(random_layer(device, MASKS["more blocks"], bias=False).state_dict())
    with raises_naming("DistributedDataParallel", "again"):
        old(x)
    (want,) = torch.autograd.grad(layer(x).square().mean(), layer.weight)
    new = DistributedDataParallel(layer)
    new(x[dist.get_rank()]).square().mean().backward()
    assert_close(layer.weight.grad, want, 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_read_in_place_never_meet_another_layout(device, compiled, tmp_path):
    torch.compiler.reset()
    source, model = model_of(device, MASKS["as many blocks"]), model_of(device)
    call = torch.compile(model, backend="eager") if compiled else model
    x = torch.randn(5, 64, device=device)
    call(x)
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
    for use in lambda: call(x), model.state_dict, model[0].to_dense, model[0].prune_:
        with raises_naming("another layout", "load_state_dict"):
            use()
    model.load_state_dict(state)
    assert torch.equal(call(x), source(x))


def test_saving_and_averaging_in_place_leave_a_compiled_layer_alone(device):
    torch.compiler.reset()
    model, average = model_of(device), model_of(device)
    compiled, x = torch.compile(average, fullgraph=True, backend="eager"), torch.randn(5, 64, device=device)
    compiled(x)
    for ours, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        ours.copy_(0.999 * ours + 0.001 * theirs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), copy.deepcopy(average)(x))
    average.load_state_dict(average.state_dict())
    assert average[0].layout == model[0].layout


def test_from_pretrained_says_how_to_load_it(tmp_path):
    transformers, safetensors = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer = BlockSparseLinear(BlockSparseLayout(torch.ones(4, 4, device="cpu").tril(), 16), gated=True)
            self.post_init()

    saved, again = Model(config := transformers.PretrainedConfig()), Model(config)
    saved.save_pretrained(tmp_path)
    with raises_naming("BlockSparseLinear", "from_pretrained", "load_state_dict"):
        Model.from_pretrained(tmp_path)
    again.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert_identical(again.state_dict(), saved.state_dict())
