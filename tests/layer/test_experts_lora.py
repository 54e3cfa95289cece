"""`moe_experts` with low-rank adapters, whose term the products take as extra blocks of depth."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import FLOAT_TYPES, LAYOUTS, Recorder, experts_case, floor_for, random_cases, reordered, saved_bytes
from support_compare import assert_identical, raises_naming

FACTORS = ["gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b"]
BOTH = {"gate_up": 16, "down": 8}

# The tuned kernel must serve every case whose widths suit it, whatever the rank.
tuned = pytest.mark.filterwarnings("error:moefuse is using its slower")


def adapted(device, dtype=torch.bfloat16, ranks=BOTH, **options):
    return experts_case(device, dtype, ranks=ranks, **{"sizes": [130, 0, 50, 260, 1]} | options)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"activation": "gelu"}], ids=str)
@pytest.mark.parametrize("swapped", [[], ["gate_up", "down"]], ids=["row_major", "column_major"])
def test_matches_the_reference(device, dtype, options, swapped):
    case = adapted(device, dtype, extras=True, **options)
    case.but(**{name: reordered(case[name]) for name in swapped}).check()


@tuned
@pytest.mark.parametrize("rank", [0, 1, 4, 64, 72, 136])
@pytest.mark.parametrize("names", [["gate_up"], ["down"], ["gate_up", "down"]], ids="+".join)
def test_ranks(device, rank, names):
    adapted(device, ranks=dict.fromkeys(names, rank)).check()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "variant", [{"portable": True}, {"slabs": 2, "tickets": 0}, {"slabs": 4, "tickets": 1}], ids=str
)
@pytest.mark.parametrize(("hidden", "inner"), [(8, 520), (64, 256), (128, 64), (264, 8), (584, 328)])
def test_kernel_variants_on_edge_widths(cuda, force, variant, hidden, inner):
    force(**variant)
    case = adapted(cuda, hidden=hidden, inner=inner, ranks={"gate_up": 72, "down": 16})
    case.check()
    case.map(reordered, "gate_up", "down").check()


def test_more_tiles_than_multiprocessors(cuda):
    adapted(cuda, sizes=None, tokens=9000, experts=40, hidden=328, inner=264).check()


@pytest.mark.parametrize("size", ["tokens", "hidden", "inner", "experts", "k"])
def test_empty_sizes(device, size):
    adapted(device, sizes=None, **{size: 0}).check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_the_factors(device, layout):
    case = adapted(device).map(LAYOUTS[layout], *FACTORS)
    assert_identical(case.run(), case.map(torch.Tensor.contiguous, *FACTORS).run())


@given(data=st.data())
def test_random_calls(device, data):
    ranks = st.dictionaries(st.sampled_from(list(BOTH)), st.integers(2, 80), min_size=1)
    cases = random_cases(lambda **kw: experts_case(device, **kw), ["hidden", "inner"], ranks=ranks)
    case = data.draw(cases)
    case.check(floor=max(0.5, floor_for(case["x"], case["expert_ids"])))


@pytest.mark.parametrize("train", [*([name] for name in FACTORS), ["x"], FACTORS], ids="+".join)
def test_frozen_inputs(device, train):
    adapted(device).check(train=train)


def test_gradcheck():
    torch.manual_seed(0)
    case = adapted("cpu", torch.float64, {"gate_up": 2, "down": 1}, sizes=[3, 0, 4], hidden=3, inner=2)
    names = ["x", "expert_weights", *FACTORS]
    leaves = [case[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(lambda *t: case.but(**dict(zip(names, t, strict=True))).forward(), leaves)


@tuned
def test_fp32_factors_over_narrow_weights(device):
    case = adapted(device).map(torch.Tensor.float, *FACTORS)
    for outcome in case.check(), case.map(reordered, *FACTORS).check():
        assert outcome["result"].dtype == torch.bfloat16
        assert {outcome[name].dtype for name in FACTORS} == {torch.float32}


def test_a_skipped_token_may_hold_nan(device):
    case = adapted(device)
    case["expert_ids"][::3] = -1
    want = case.run()
    case["x"][::3] = case.grad[::3] = torch.nan
    got = case.run()
    assert_identical(got, want)


def test_nothing_of_the_weights_size_is_made(device):
    case = adapted(device, sizes=[9, 0, 5], hidden=136, inner=200)
    with Recorder() as recorder:
        case.run(train=["x", "expert_weights", *FACTORS])
    assert max(recorder.sizes) < case["down"].numel() / 2


def test_backward_keeps_only_the_thin_products_more(device):
    case = adapted(device)
    more = saved_bytes(case) - saved_bytes(case.but(**dict.fromkeys(FACTORS)))
    assert more == case["expert_ids"].numel() * sum(BOTH.values()) * 2


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda factor: None, ["None"]),
        (lambda factor: factor[0], ["shape"]),
        (lambda factor: factor[1:], ["shape"]),
        (lambda factor: factor[:, :-8, :-8], ["shape"]),
        (torch.Tensor.int, ["int32"]),
    ],
    ids=["missing", "one_matrix", "fewer_experts", "smaller", "integers"],
)
def test_a_wrong_factor_is_named(device, name, spoil, words):
    with raises_naming(name, *words):
        adapted(device).map(spoil, name).forward()


def test_ranks_that_differ_are_not_padded_into_agreement(device):
    with raises_naming("down_lora_b", "shape"):
        adapted(device, ranks={"down": 4}).map(lambda b: b[..., :3], "down_lora_b").forward()
