"""nn.BlockSparseLinear. test_nn_block_sparse_state.py covers what it stores."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

from moefuse import BlockSparseLayout
from moefuse.nn import BlockSparseLinear
from support_compare import assert_close, assert_identical, raises_naming
from support_sparse import RAGGED, random_gate, random_layer, random_mask

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")


def outcome(layer, x, call=None):
    y = layer(x) if call is None else call(x)
    names, parameters = zip(*layer.named_parameters(), strict=True)
    return {"y": y.detach(), **dict(zip(names, torch.autograd.grad(y.square().sum(), parameters), strict=True))}


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("axis", [-1, 0])
def test_the_layer_and_its_gradients(device, axis, normalize):
    layer = random_layer(device, normalize=normalize, feature_axis=axis)

    def exact(x):
        dense = layer.layout.to_dense(layer.weight.double())
        dense = F.normalize(dense, dim=0) * layer.gain if normalize else dense
        dense = dense * layer.layout.to_dense(layer.gate[:, None, None].expand_as(layer.weight))
        assert_close(layer.to_dense(), dense, 1e-6)
        return (x.T.double() @ dense + layer.bias).T if axis == 0 else x.double() @ dense + layer.bias

    x = torch.randn((64, 21) if axis == 0 else (21, 64), device=device)
    got = outcome(layer, x)
    for name, want in outcome(layer, x, exact).items():
        assert_close(got[name], want, 1e-5, name)


def test_the_default_initialiser_follows_each_features_fan_in(device):
    layer = BlockSparseLinear(BlockSparseLayout(RAGGED, 64), gated=True, normalize=False, device=device)
    bounds = torch.tensor([128, 64, 128, 192, torch.inf]).rsqrt()
    for values in layer.to_dense().view(-1, 5, 64), layer.bias.view(1, 5, 64):
        assert values.abs().amax((0, 2)).tolist() == pytest.approx(bounds.tolist(), rel=0.15)
    assert (layer.gate == 1).all()


def test_the_identity_initialiser(device):
    layout = BlockSparseLayout(random_mask(6, 6, 0.5) | torch.eye(6, dtype=torch.bool), 8)
    x = torch.randn(5, 48, device=device).bfloat16()
    assert torch.equal(BlockSparseLinear(layout, init="identity", device=device, dtype=x.dtype)(x), x)


ORTHOGONAL_MASKS = {
    "full": torch.ones(3, 3),
    "tall": torch.ones(4, 2),
    "wide": torch.ones(2, 4),
    "checkered": torch.eye(2).repeat(2, 2),
}


@pytest.mark.parametrize("mask", ORTHOGONAL_MASKS.values(), ids=ORTHOGONAL_MASKS)
def test_the_orthogonal_initialiser_is_exact_on_dense_parts(device, mask):
    dense = BlockSparseLinear(BlockSparseLayout(mask, 8), init="orthogonal", device=device).to_dense()
    assert_close(torch.linalg.svdvals(dense.cpu()), torch.ones(min(dense.shape)), 1e-5)


def test_elsewhere_it_makes_each_block_column_orthonormal(device):
    layer = BlockSparseLinear(BlockSparseLayout(RAGGED, 8), init="orthogonal", device=device, dtype=torch.float16)
    columns = layer.to_dense().double().view(32, 5, 8).transpose(0, 1)[:4]
    assert_close(columns.mT @ columns, torch.eye(8).expand(4, 8, 8), 1e-3)


@pytest.mark.parametrize("init", ["default", "identity", "orthogonal"])
def test_a_layer_without_blocks_gives_its_bias(device, init):
    layout = BlockSparseLayout(torch.zeros(2, 3), 8)
    layer = BlockSparseLinear(layout, gated=True, normalize=True, init=init, device=device)
    torch.nn.init.normal_(layer.bias)
    for each in layer, layer.folded(), BlockSparseLinear.from_state_dict(layer.prune_().state_dict()):
        assert torch.equal(outcome(each, torch.randn(4, 16, device=device))["y"], layer.bias.expand(4, 24))


@pytest.mark.parametrize("options", [{}, {"gated": True, "normalize": True}], ids=["plain", "gated"])
def test_from_dense_keeps_the_largest_blocks(device, options):
    linear = torch.nn.Linear(64, 80, device=device)
    large = RAGGED.kron(torch.ones(16, 16)).to(device)
    linear.weight.data *= 1 + 3 * large.T
    x = torch.randn(7, 64, device=device)
    for source, bias in (linear, None), (linear.weight.T, linear.bias):
        layer = BlockSparseLinear.from_dense(source, 16, 8 / 20, bias, **options)
        assert layer.layout == BlockSparseLayout(RAGGED, 16)
        assert_close(layer(x), x @ (linear.weight.T * large) + linear.bias, 1e-5)
    counts = [BlockSparseLinear.from_dense(torch.ones(16, 40), 8, density).layout.blocks for density in (0, 0.5, 1)]
    assert counts == [0, 5, 10]


def test_bsr_and_folding_keep_the_function(device):
    layer, x = random_layer(device, normalize=True), torch.randn(7, 64, device=device)
    assert torch.equal(layer.to_bsr().to_dense(), layer.to_dense())
    for plain in BlockSparseLinear.from_bsr(layer.to_bsr(), layer.bias), layer.folded():
        assert [name for name, _ in plain.named_parameters()] == ["weight", "bias"]
        assert plain.layout.blocks == layer.gate.count_nonzero()
        assert_close(plain(x), layer(x), 1e-5)


@pytest.mark.parametrize("normalize", [False, True])
def test_pruning_is_closing_the_small_gates(device, normalize):
    layer, x = random_layer(device, normalize=normalize), torch.randn(7, 64, device=device)
    closed = copy.deepcopy(layer)
    closed.gate.data[closed.gate.abs() <= 1] = 0
    assert layer.prune_(1.0).layout.blocks == closed.gate.count_nonzero() > 0
    assert_close(layer(x), closed(x), 1e-5)
    assert torch.equal(layer.prune_(torch.inf)(x), layer.bias.expand(7, 80))


def test_training_goes_on_through_pruning(device):
    x = torch.randn(7, 64, device=device)
    pruned = random_layer(device)
    whole, closed = copy.deepcopy(pruned), pruned.gate == 0
    for layer in pruned, whole:
        optimizer = torch.optim.Adam(layer.parameters(), 0.01)
        for step in range(4):
            optimizer.zero_grad()
            loss = layer(x).square().sum()  # The last step's is still alive, and with it the old shapes.
            loss.backward()
            if layer is pruned and step == 1:
                layer.prune_(optimizer=optimizer)
            optimizer.step()
            if len(layer.gate) == len(closed):
                layer.gate.data[closed] = 0
    assert pruned.layout.blocks == (~closed).sum()
    assert_close(pruned.to_dense(), whole.to_dense(), 1e-4)


def test_an_optimizer_whose_state_cannot_be_cut_is_refused():
    layer = random_layer("cpu")
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=1)
    optimizer.step(lambda: (loss := layer(torch.ones(64)).sum(), loss.backward())[0])
    before = copy.deepcopy(layer.state_dict())
    with raises_naming("optimizer", "blocks"):
        layer.prune_(1.0, optimizer)
    assert_identical(layer.state_dict(), before)


def test_moving_and_casting_leave_the_gates_exact(device):
    layer, x = random_layer("cpu", normalize=True), torch.randn(7, 64)
    want, gate = layer(x), layer.gate.detach().clone()
    want.sum().backward()
    layer.to(device, torch.bfloat16)
    assert {name: value.grad.dtype for name, value in layer.named_parameters() if value.dtype != torch.bfloat16} == {
        "gate": torch.float32
    }
    assert torch.equal(layer.gate.cpu(), gate)
    assert_close(layer(x.to(device, torch.bfloat16)), want, 1e-2)
    assert_close(layer.cpu().double()(x.double()), want, 1e-2)
    assert layer.gate.dtype == torch.float64


def test_gates_that_a_wrapper_has_narrowed_still_work(device):
    layer, x = random_layer(device), torch.randn(7, 64, device=device)
    narrow = {name: value.bfloat16() for name, value in layer.named_parameters()}
    assert_close(torch.func.functional_call(layer, narrow, x.bfloat16()), layer(x), 1e-2)


def test_made_on_the_meta_device(device):
    with torch.device("meta"):
        layer = BlockSparseLinear(BlockSparseLayout(RAGGED, 16), gated=True, normalize=True, init="orthogonal")
        assert layer(torch.empty(3, 64)).shape == (3, 80)
    layer.to_empty(device=device).reset_parameters()
    x = torch.randn(3, 64, device=device)
    assert_close(layer(x), x @ layer.to_dense(), 1e-5)
    assert layer.to_dense()[:, :64].norm(dim=0).tolist() == pytest.approx([1] * 64, rel=1e-5)


def test_under_fsdp_it_initialises_and_trains_but_keeps_its_layout():
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        layer = BlockSparseLinear(BlockSparseLayout(torch.ones(2, 2), 8), gated=True, init="identity", device="meta")
        fully_shard(layer, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        layer.to_empty(device="cpu").reset_parameters()
        with raises_naming("DTensor", "sharded"):
            layer.prune_(2.0)
        y = layer(x := torch.randn(3, 16))
        y.sum().backward()
        assert torch.equal(y, x)
        assert_close(layer.gate.grad.full_tensor().sum(), x.sum(), 1e-5)
    finally:
        torch.distributed.destroy_process_group()


def test_copies_and_pickles_are_independent(device):
    layer, x = random_layer(device), torch.randn(7, 64, device=device)
    want, file = outcome(layer, x), io.BytesIO()
    torch.save(layer, file)
    copies = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer.prune_(1.0)
    for other in copies:
        assert_identical(outcome(other, x), want)


def test_compiled_before_and_after_pruning(device):
    torch.compiler.reset()
    layer = random_layer(device, normalize=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for samples, stance in (7, "default"), (300, "fail_on_recompile"), (9, "default"):
        x = torch.randn(samples, 64, device=device)
        if samples == 9:
            layer.prune_(1.0)
        with torch.compiler.set_stance(stance):
            assert_identical(outcome(layer, x, compiled), outcome(layer, x))


def test_layers_of_equal_sizes_share_a_compilation(device):
    torch.compiler.reset()
    run = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="eager")
    x = torch.randn(7, 64, device=device)
    for mask, stance in (RAGGED, "default"), (RAGGED.flip(1), "fail_on_recompile"):
        layer = random_layer("cpu", mask=mask).to(device)
        with torch.compiler.set_stance(stance):
            assert torch.equal(run(layer, x), layer(x))


def test_inductor_with_its_graphs(cuda):
    torch.compiler.reset()
    layer, x = random_layer(cuda).bfloat16(), torch.randn(40, 64, device=cuda).bfloat16()
    compiled, want = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), outcome(layer, x)
    for _ in range(3):
        for name, got in outcome(layer, x, compiled).items():
            assert_close(got, want[name], 1e-2, name)


def test_a_graph_follows_the_gates_and_survives_loading_the_same_layout(cuda):
    layer, x = random_layer(cuda, normalize=True).bfloat16(), torch.randn(40, 64, device=cuda).bfloat16()
    outcome(layer, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = outcome(layer, x)
    layer.load_state_dict(random_layer("cpu", normalize=True).state_dict())
    for _ in range(2):
        layer.gate.data.copy_(random_gate(layer.layout, cuda))
        graph.replay()
        assert_identical(captured, outcome(layer, x))


LAYOUT, DENSE = BlockSparseLayout(RAGGED, 16), torch.ones(32, 48)
FAULTS = {
    "a mask": (lambda: BlockSparseLinear(RAGGED), ["layout", "Tensor"]),
    "init": (lambda: BlockSparseLinear(LAYOUT, init="normal"), ["init", "orthogonal"]),
    "axis": (lambda: BlockSparseLinear(LAYOUT, feature_axis=1), ["feature_axis"]),
    "width": (lambda: BlockSparseLinear(LAYOUT)(torch.ones(2, 80)), ["x", "64"]),
    "no gates": (lambda: BlockSparseLinear(LAYOUT).prune_(), ["gated"]),
    "threshold": (lambda: random_layer("cpu").prune_(torch.nan), ["threshold"]),
    "block size": (lambda: BlockSparseLinear.from_dense(DENSE, 12, 0.5), ["block_size", "12"]),
    "half blocks": (lambda: BlockSparseLinear.from_dense(DENSE, 32, 0.5), ["dense", "block_size"]),
    "density": (lambda: BlockSparseLinear.from_dense(DENSE, 16, 25), ["density", "25"]),
    "NaN": (lambda: BlockSparseLinear.from_dense(DENSE * torch.nan, 16, 0.5), ["dense", "NaN"]),
    "bias": (lambda: BlockSparseLinear.from_dense(DENSE, 16, 0.5, torch.ones(1)), ["bias", "48"]),
}


@pytest.mark.parametrize(("call", "words"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_argument_is_named(call, words):
    with raises_naming(*words):
        call()
