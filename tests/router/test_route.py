"""`route`: the choice, the weights and their gradient."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from moefuse import reference
from support import FLOAT_TYPES, LAYOUTS, random_calls
from support_compare import assert_close, assert_identical, raises_naming
from support_router import route_case, spread_logits

# Every size of team, with rows that can be read in packs and rows that cannot.
SIZES = [(1, 1), (8, 2), (16, 16), (17, 3), (60, 4), (64, 64), (128, 8), (160, 6), (512, 10), (513, 10), (4096, 64)]
scores = pytest.mark.parametrize("score", ["softmax", "sigmoid"])


def assert_same_choice(logits, k, **options):
    got = moefuse.route(logits, k, **options)[1]
    on_cpu = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}
    assert_identical({"ids": got.cpu()}, {"ids": reference.route(logits.cpu().double(), k, **on_cpu)[1]})


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(("experts", "k"), SIZES)
def test_choice_weights_and_gradient(device, dtype, experts, k):
    for options in {}, {"renormalize": True, "scale": 2.5}, {"score": "sigmoid", "renormalize": k > 1}:
        case = route_case(device, dtype, 37, experts, k, **options)
        assert_same_choice(**case.arguments)
        if experts > 1:
            case.check()


@pytest.mark.parametrize(("experts", "k"), SIZES)
@pytest.mark.parametrize("centre", [1.0, -3.0, 0.0])
def test_logits_that_differ_in_their_last_bits_or_not_at_all(device, experts, k, centre):
    bits = torch.tensor(centre).view(torch.int32) + torch.randint(2 * experts, (37, experts), dtype=torch.int32)
    logits = bits.view(torch.float32).where(torch.rand(37, 1) < 0.5, torch.randn(37, experts))
    assert_same_choice(logits.to(device), k)


@given(st.data(), st.integers(1, 12), st.integers(2, 40) | st.sampled_from([64, 300]), st.sampled_from(FLOAT_TYPES))
def test_groups_and_ties_between_them(device, data, groups, size, dtype):
    top_groups = data.draw(st.integers(1, groups))
    k = data.draw(st.integers(1, min(64, top_groups * size)))
    # The scores are 0, 1/2 and 1, and the biases eighths, so that ranks are exact and often equal.
    logits = torch.tensor([-torch.inf, 0, torch.inf])[torch.randint(3, (19, groups * size))].to(device, dtype)
    bias = torch.randint(-24, 0, (groups * size,), device=device) / 8
    assert_same_choice(logits, k, score="sigmoid", bias=bias, groups=groups, top_groups=top_groups)


@scores
@pytest.mark.parametrize("groups", [{}, {"groups": 8, "top_groups": 3}, {"groups": 128, "top_groups": 40}], ids=str)
@pytest.mark.parametrize("bias_type", [None, torch.float32, torch.bfloat16], ids=str)
def test_the_bias_and_the_groups_steer_the_choice_alone(device, score, groups, bias_type):
    logits = torch.randn(60, 256, device=device)
    bias = bias_type and (torch.randn(256, device=device) / 50).to(bias_type).requires_grad_()
    weights, ids = moefuse.route(logits, 8, score=score, bias=bias, **groups)
    want_ids = reference.route(logits.double(), 8, score=score, bias=bias, **groups)[1]
    assert (ids != want_ids).any(1).sum() <= 1  # Ranks in fp32 may tie.
    assert_close(weights, reference.route(logits.double(), 8, score=score, expert_ids=ids)[0], 1e-5)
    assert not weights.requires_grad


@pytest.mark.memcheck
@scores
@pytest.mark.parametrize("experts", [8, 60, 1024])
@pytest.mark.parametrize("steered", [False, True])
def test_ids_are_distinct_and_in_range_whatever_the_logits(device, score, experts, steered):
    odd = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 3e38, -3e38], device=device)
    logits = torch.cat([odd[:, None].expand(-1, experts), odd[torch.randint(8, (30, experts))]])
    options = {"bias": odd[torch.randint(8, (experts,))], "groups": 4, "top_groups": 2} if steered else {}
    weights, ids = moefuse.route(logits, 4, score=score, **options)
    assert all(len(set(row) & set(range(experts))) == 4 for row in ids.tolist())
    assert weights[:2].isnan().all()
    if not steered:
        assert_same_choice(logits, 4, score=score)
        assert weights[logits.isnan().any(1), 0].isnan().all()


def test_experts_masked_by_minus_infinity_get_exact_zeros(device):
    case = route_case(device, experts=8, k=6, renormalize=True)
    case["logits"][:, ::2] = -torch.inf
    assert not case.check()["result"][:, 4:].any()


def test_saturated_scores_keep_their_order_and_their_gradient(device):
    case = route_case(device, score="sigmoid").map(lambda logits: logits + 22, "logits")
    assert_same_choice(**case.arguments)
    case.check()


@scores
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_replay_with_repeated_and_skipped_experts(device, score, renormalize, index_type):
    ids = torch.randint(-1, 7, (70, 5), device=device, dtype=index_type)
    case = route_case(device, experts=6, k=5, score=score, renormalize=renormalize, expert_ids=ids)
    got = case.run()
    for name, want in case.exact().items():
        assert_close(got[name], want, case.tolerance, name)
    assert torch.equal(moefuse.route(**case.arguments)[1], ids.int())


def test_a_skipped_token_may_hold_nan(device):
    ids = torch.tensor([[0, 1], [-1, 2**32]], device=device)
    case = route_case(device, tokens=2, k=2, renormalize=True, expert_ids=ids)
    case["logits"][1], case.grad[1] = torch.nan, torch.nan
    assert not any(tensor[1].any() for tensor in case.run().values())
    assert moefuse.route(**case.arguments)[1].tolist() == [[0, 1], [-1, -1]]


@pytest.mark.parametrize(("shape", "k"), [((2, 3, 16), 2), ((16,), 2), ((0, 16), 2), ((3, 0, 16), 2), ((5, 16), 0)])
def test_any_leading_axes(device, shape, k):
    case = route_case(device, k=k).but(torch.randn(*shape[:-1], k, device=device))
    case.but(logits=spread_logits(device, torch.float32, *shape)).check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    case = route_case(device, expert_ids=torch.randint(24, (70, 3), device=device)).map(LAYOUTS[layout])
    assert_identical(case.run(), case.map(torch.Tensor.contiguous).run())


@given(data=st.data())
def test_random_calls(device, data):
    experts = data.draw(st.integers(3, 40) | st.integers(3, 700), "experts")
    options = {
        "tokens": st.integers(8, 300),
        "k": st.integers(2, min(experts, 64)),
        "score": st.sampled_from(["softmax", "sigmoid"]),
        "renormalize": st.booleans(),
        "scale": st.sampled_from([1.0, 2.5]),
    }
    case = data.draw(random_calls(partial(route_case, device, experts=experts), **options))
    assert_same_choice(**case.arguments)
    case.check()


@scores
@pytest.mark.parametrize("renormalize", [False, True])
def test_gradcheck(score, renormalize):
    logits = spread_logits("cpu", torch.float64, 4, 6).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: moefuse.route(x, 3, score=score, renormalize=renormalize)[0], logits)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"k": 13}, ["k", "12", "13"]),
        ({"k": -1}, ["k"]),
        ({"logits": torch.ones(5, 100), "k": 65}, ["k", "64", "65"]),
        ({"logits": torch.ones(5, 4097)}, ["logits", "4096"]),
        ({"logits": torch.ones(5, 0), "k": 0}, ["logits"]),
        ({"logits": torch.ones(1, 12).expand(2**30, 12)}, ["logits", "limit"]),
        ({"logits": torch.ones(5, 12).long()}, ["logits", "int64"]),
        ({"score": "tanh"}, ["score", "tanh", "sigmoid"]),
        ({"groups": 5, "top_groups": 2}, ["groups", "12", "5"]),
        ({"groups": 0, "top_groups": 0}, ["groups", "0"]),
        ({"groups": 12, "top_groups": 6}, ["groups", "two"]),
        ({"groups": 4}, ["top_groups"]),
        ({"top_groups": 2}, ["groups"]),
        ({"groups": 4, "top_groups": 5}, ["top_groups", "4", "5"]),
        ({"groups": 4, "top_groups": 1}, ["top_groups", "4", "3"]),
        ({"bias": torch.ones(11)}, ["bias", "12", "11"]),
        ({"bias": torch.ones(12).int()}, ["bias", "int32"]),
        ({"expert_ids": torch.ones(5, 3).int()}, ["expert_ids", "4", "3"]),
        ({"expert_ids": torch.ones(5, 4)}, ["expert_ids", "float32"]),
    ],
)
def test_wrong_arguments_are_named(arguments, words):
    with raises_naming(*words):
        moefuse.route(**{"logits": torch.ones(5, 12), "k": 4} | arguments)
