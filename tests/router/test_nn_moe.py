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
        return out + shared, reference.balance_loss(logits, ids, score="sigmoid") + reference.z_loss(logits)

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


def test_the_losses_train_through_a_checkpoint_or_raise(device):
    moe, (x, mask) = make(device), batch(device)
    want, checkpointed = step(moe, x, mask), partial(checkpoint, moe, use_reentrant=False)
    assert_identical(step(moe, x, mask, checkpointed), want)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, mask: checkpointed(x, mask), fullgraph=True, backend="aot_eager")
    moe.router.load.zero_()
    assert_all_close(step(moe, x, mask, compiled), want)
    assert torch.equal(moe.router.load, moe.router.counts())

    checkpoint(moe, x.requires_grad_(), mask, use_reentrant=True)
    for loss in moe.router.balance_loss, moe.router.z_loss:
        with raises_naming("no gradient", "balance_coefficient"):
            loss()
    with torch.no_grad():
        assert_close(moe.router.balance_loss() + moe.router.z_loss(), want["loss"], 1e-6)


CALLERS = {
    "plain": lambda moe: moe,
    "reentrant": lambda moe: partial(checkpoint, moe, use_reentrant=True),
    "checkpoint": lambda moe: partial(checkpoint, moe, use_reentrant=False),
    "compiled": lambda moe: torch.compile(
        lambda *inputs: checkpoint(moe, *inputs, use_reentrant=False), fullgraph=True, backend="aot_eager"
    ),
}


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("caller", CALLERS)
def test_coefficients_act_as_terms_of_the_scaled_loss_in_every_call(device, caller, score):
    torch.compiler.reset()
    moe = make(device, score=score, balance_coefficient=3.0, z_coefficient=2.0)
    by_hand = make(device, score=score)
    by_hand.load_state_dict(moe.state_dict())
    call = CALLERS[caller](moe)
    for scale in 1.0, torch.tensor([0.25], device=device):
        nn.set_loss_scale(moe, scale)
        got = want = 0
        for x, mask in batch(device), batch(device):
            got += call(x.requires_grad_(), mask).square().mean()
            want += by_hand(x, mask).square().mean() + 3 * by_hand.router.balance_loss() + 2 * by_hand.router.z_loss()
        (scale * (got + want)).backward()
        assert_close(moe.router.weight.grad, by_hand.router.weight.grad, 2e-5)

    for each in moe.eval(), by_hand:
        each.zero_grad()
        each(x).square().mean().backward()
    assert torch.equal(moe.router.weight.grad, by_hand.router.weight.grad)


def test_a_graphed_layer_trains_by_its_coefficients_and_refuses_a_loss_from_outside(cuda):
    moe, (x, _) = make(cuda, balance_coefficient=1.0, dtype=torch.bfloat16), batch(cuda, 100, torch.bfloat16)
    eager = copy.deepcopy(moe)
    torch.cuda.make_graphed_callables(moe, (torch.randn_like(x).requires_grad_(),))
    for each in moe, eager:
        nn.set_loss_scale(each, 64.0)
        each(x.requires_grad_()).square().mean().backward()
    assert torch.equal(moe.router.weight.grad, eager.router.weight.grad)
    with raises_naming("no gradient", "CUDA graph"):
        moe.router.balance_loss()


def test_torch_func_gives_the_coefficients_gradient_and_refuses_to_count(device):
    moe, x = nn.MoE(16, 8, 4, 2, balance_coefficient=2.0, z_coefficient=0.5).to(device), torch.randn(9, 16).to(device)
    got = torch.func.grad(lambda each: torch.func.functional_call(moe, each, x).sum())(dict(moe.named_parameters()))
    moe(x).sum().backward()
    assert_close(got["router.weight"], moe.router.weight.grad, 1e-5)
    with pytest.raises(RuntimeError, match="cannot count the load"):
        torch.vmap(nn.Router(16, 4, 2, bias_rate=0.1, device=device))(x[None])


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


@pytest.mark.parametrize("narrowed_by", ["assign", "fsdp"])
def test_a_bias_that_was_narrowed_from_outside_keeps_moving(device, narrowed_by):
    router = nn.Router(HIDDEN, 2, 1, bias_rate=1e-3, device=device)
    router.bias.fill_(1.0)
    if narrowed_by == "assign":
        router.load_state_dict(router.state_dict() | {"bias": router.bias.bfloat16()}, assign=True)
    for _ in range(20):
        if narrowed_by == "fsdp":  # As its `buffer_dtype` does, again after every state dict.
            router.bias.data = router.bias.bfloat16()
        router(torch.ones(1, HIDDEN, device=device), expert_ids=torch.zeros(1, 1, device=device).int())
        router.update_bias()
    assert router.bias.tolist() == pytest.approx([0.98, 1.02], abs=1e-5)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_layer_first_called_under_inference_mode_trains(device, by_hand):
    moe, state, (x, _) = make("meta", z_coefficient=0.1), make(device).state_dict(), batch(device)
    if by_hand:  # As Transformers and FSDP do.
        moe.experts, moe.shared_expert = make(device).experts, None
        moe.router.weight, moe.router.bias = torch.nn.Parameter(state["router.weight"]), state["router.bias"].half()
    else:
        moe.load_state_dict(state, assign=True)
    with torch.inference_mode():
        moe(x)
    nn.set_loss_scale(moe, 2.0)
    moe(x).sum().backward()
    moe.router.update_bias()
    assert moe.router.weight.grad.any() and moe.router.bias.any()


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


def test_a_layer_with_coefficients_may_be_called_twice_in_a_graph_for_every_size(device):
    torch.compiler.reset()
    moe, (x, mask) = make(device, balance_coefficient=0.5, z_coefficient=0.1), batch(device)

    def twice(x):
        return moe(x + moe(x, mask), mask).square().sum()

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    got, want = (torch.autograd.grad(call(x), moe.router.weight)[0] for call in (compiled, twice))
    assert_close(got, want, 1e-5)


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
        (["z_coefficient", "nan"], lambda: make("cpu", z_coefficient=torch.nan)),
        (["Router", "Linear"], lambda: nn.set_loss_scale(torch.nn.Linear(1, 1), 2.0)),
        (["meta"], lambda: nn.set_loss_scale(make("meta"), 2.0)),
        (["last call"], lambda: make("cpu").router.counts()),
        (["x", "32", "31"], lambda: make("cpu")(torch.ones(4, 31))),
        (["mask", "4", "5"], lambda: make("cpu")(torch.ones(4, 32), torch.ones(5).bool())),
    ]:
        with raises_naming(*words):
            attempt()


def test_compiled_autograd_follows_an_eager_forward(device):
    moe, (x, mask) = make(device, score="softmax"), batch(device)
    want = step(moe, x, mask)
    out, loss = with_losses(moe, x, mask)
    total = out.square().sum() + loss
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        total.backward()
    for name, parameter in moe.named_parameters():
        assert_close(parameter.grad, want[name].double(), 1e-5, name)
