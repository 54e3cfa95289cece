"""`nn.MoE` and `nn.Router`: the layer's results, its statistics, bias-based balancing, and life as a module."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from moefuse import nn, reference
from support_compare import assert_close, assert_identical, raises_naming

HIDDEN, EXPERTS, K = 32, 8, 2
ROUTING = {"score": "sigmoid", "renormalize": True, "groups": 4, "top_groups": 2, "scale": 2.5}


def make(device, **options):
    return nn.MoE(
        HIDDEN, 16, EXPERTS, K, shared_intermediate_size=24, bias_rate=0.01, device=device, **ROUTING | options
    )


def batch(device, tokens=21, dtype=torch.float32):
    return torch.randn(3, tokens, HIDDEN, device=device, dtype=dtype), torch.rand(3, tokens, device=device) < 0.7


def with_losses(moe, x, mask=None, forward=None):
    return (moe if forward is None else forward)(x, mask), moe.router.balance_loss() + moe.router.z_loss()


def step(moe, x, mask=None, forward=None, whole=None):
    """The layer's result, its auxiliary losses, and every gradient."""
    leaves = {"x": x.detach().requires_grad_(), **dict(moe.named_parameters())}
    out, loss = whole(leaves["x"], mask) if whole else with_losses(moe, leaves["x"], mask, forward)
    gradients = torch.autograd.grad(out.square().sum() + loss, list(leaves.values()))
    return {"out": out.detach(), "loss": loss.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_all_close(got, want, tolerance=2e-5):
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


def test_the_layer_is_its_definition(device):
    moe, (x, _) = make(device), batch(device)
    moe.router.bias.normal_(std=0.1)
    exact = copy.deepcopy(moe).double()

    def definition(x, _mask):
        logits = F.linear(x, exact.router.weight)
        weights, ids = reference.route(logits, K, bias=exact.router.bias, **ROUTING)
        gate, up = F.linear(x, exact.shared_expert.gate_up_proj[0]).chunk(2, -1)
        shared = F.linear(F.silu(gate) * up, exact.shared_expert.down_proj[0])
        out = reference.moe_experts(x, ids, weights, exact.experts.gate_up_proj, exact.experts.down_proj)
        return out + shared, reference.balance_loss(logits, ids) + reference.z_loss(logits)

    assert_all_close(step(moe, x), step(exact, x.double(), whole=definition))


def test_padding_counts_for_nothing(device):
    moe, (x, mask) = make(device, bias=True), batch(device)
    want, want_counts = step(moe, x[mask]), moe.router.counts()
    got = step(moe, x.masked_fill(~mask[..., None], torch.nan), mask.long())
    for name in "out", "x":
        assert not got[name][~mask].any()
        got[name] = got[name][mask]
    assert_all_close(got, want)
    assert torch.equal(moe.router.counts(), want_counts)


def test_a_replayed_choice_is_used_and_counted_exactly(device):
    router, ids = nn.Router(1, EXPERTS, K, device=device).bfloat16(), torch.randint(EXPERTS, (9001, K), device=device)
    _, replayed = router(torch.ones(9001, 1, device=device).bfloat16(), expert_ids=ids)
    assert torch.equal(replayed, ids.int())
    assert torch.equal(router.counts(), ids.flatten().bincount())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_does_not_count_twice(device, reentrant, compiled):
    torch.compiler.reset()
    moe, (x, mask) = make(device), batch(device)
    layer = torch.compile(moe, fullgraph=True, backend="aot_eager") if compiled else moe
    for _ in range(2):
        checkpoint(lambda x: layer(x, mask).sin(), x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert moe.router.counts().sum() == K * mask.sum()
    assert torch.equal(moe.router.load, 2 * moe.router.counts())


def test_the_losses_train_through_a_checkpoint_or_say_that_they_do_not(device):
    moe, (x, mask) = make(device), batch(device)
    assert_identical(step(moe, x, mask, partial(checkpoint, moe, use_reentrant=False)), step(moe, x, mask))
    checkpoint(moe, x.requires_grad_(), use_reentrant=True)
    with pytest.warns(UserWarning, match="use_reentrant=False"):
        moe.router.balance_loss()


def test_the_bias_evens_out_the_load(device):
    router, x = nn.Router(HIDDEN, EXPERTS, K, bias_rate=0.004, device=device), batch(device, 300)[0] + 1
    spreads = []
    for _ in range(100):
        router(x)
        spreads.append(router.load.max() / router.load.float().mean())
        router.update_bias()
    assert spreads[0] > 2 and spreads[-1] < 1.25
    router.eval()(x)
    assert not router.load.any()


def test_update_bias_sums_the_load_over_a_group(monkeypatch):
    router = nn.Router(HIDDEN, 3, 1, bias_rate=0.5)
    router.load += torch.tensor([2**40, 2, 0])
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda load, group: load.add_(group))
    router.update_bias(torch.tensor([0, 2**40 - 1, 2**40 - 1]))
    assert router.bias.tolist() == [0, -0.5, 0.5]


@pytest.mark.parametrize("cast", [torch.nn.Module.bfloat16, torch.nn.Module.half])
def test_the_bias_stays_fp32(device, cast):
    moe = make("cpu")
    bias = moe.router.bias.normal_().clone()
    moe = cast(moe).to(device, moe.router.weight.dtype)
    assert moe.router.bias.dtype == torch.float32 and torch.equal(moe.router.bias.cpu(), bias)
    x, _ = batch(device, dtype=moe.router.weight.dtype)
    assert moe(x).dtype == x.dtype


def test_fp32_logits_ignore_autocast(device):
    router, (x, _) = nn.Router(HIDDEN, EXPERTS, K, fp32_logits=True, device=device), batch(device)
    with torch.autocast(device, torch.bfloat16):
        weights, _ = router(x)
    assert torch.equal(weights, router(x)[0])


@pytest.mark.parametrize("assign", [False, True])
def test_construction_on_the_meta_device(device, assign):
    with torch.device("meta"):
        moe = make(None)
        assert moe(torch.empty(5, HIDDEN)).shape == (5, HIDDEN)
    if assign:
        moe.load_state_dict(make(device).state_dict(), assign=True)
    else:
        moe.to_empty(device=device).reset_parameters()
    assert all(tensor.isfinite().all() for tensor in step(moe, *batch(device)).values())
    assert not moe.router.bias.any() and torch.equal(moe.router.load, moe.router.counts())


def test_a_used_layer_can_be_copied(device):
    moe, (x, _) = make(device), batch(device)
    want = moe(x)
    for other in copy.deepcopy(moe), pickle.loads(pickle.dumps(moe)):
        assert torch.equal(other(x), want)


@pytest.mark.parametrize("losses_inside", [False, True])
def test_one_compilation_serves_every_size(device, losses_inside):
    torch.compiler.reset()
    moe = make(device)
    eager = copy.deepcopy(moe)
    compile = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled = {"whole": compile(partial(with_losses, moe))} if losses_inside else {"forward": compile(moe)}
    for tokens, stance in (21, "default"), (2, "fail_on_recompile"), (50, "fail_on_recompile"):
        x, mask = batch(device, tokens)
        with torch.compiler.set_stance(stance):
            assert_all_close(step(moe, x, mask, **compiled), step(eager, x, mask))
    assert torch.equal(moe.router.load, eager.router.load)


def test_a_graph_replays_a_whole_step(cuda):
    moe, (x, mask) = make(cuda, dtype=torch.bfloat16), batch(cuda, 100, torch.bfloat16)
    step(moe, x, mask)
    moe.router.update_bias()
    eager, graph = copy.deepcopy(moe), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(moe, x, mask)
        moe.router.update_bias()
    for _ in range(3):
        for static, new in zip((x, mask), batch(cuda, 100, torch.bfloat16), strict=True):
            static.copy_(new)
        graph.replay()
        assert_identical(captured, step(eager, x, mask))
        eager.router.update_bias()
        assert torch.equal(moe.router.bias, eager.router.bias)


def test_wrong_use_is_named():
    for words, attempt in [
        (["top_k", "8", "9"], lambda: nn.MoE(HIDDEN, 16, 8, 9)),
        (["groups", "3"], lambda: make("meta", groups=3)),
        (["score", "tanh"], lambda: make("cpu", score="tanh")),
        (["bias_rate"], lambda: nn.Router(HIDDEN, 8, 2, bias_rate=-1.0)),
        (["bias_rate"], lambda: nn.Router(HIDDEN, 8, 2).update_bias()),
        (["last call"], lambda: make("cpu").router.counts()),
        (["x", "32", "31"], lambda: make("cpu")(torch.ones(4, 31))),
        (["mask", "4", "5"], lambda: make("cpu")(torch.ones(4, 32), torch.ones(5).bool())),
    ]:
        with raises_naming(*words):
            attempt()
