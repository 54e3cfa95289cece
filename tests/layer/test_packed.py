"""The layer on packed weights, through each of its decoders."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from moefuse import PackedWeights
from moefuse.formats import quantize
from support import (
    FLOAT_TYPES,
    HALF_TYPES,
    check_forward,
    experts_case,
    on_packed,
    on_sorted_rows,
    saved_bytes,
    with_up_apart,
)
from support_packed import DECODERS, FORMATS

RANKS = {"gate_up": 8, "down": 16}
each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("hidden", [192, 2144])
def test_scratch_gives_the_bits_of_the_float_layer(device, choose, format, dtype, hidden):
    choose(decoder=DECODERS["scratch"], window=2)
    case = experts_case(device, dtype, sizes=[3, 0, 150, 71, 9], hidden=hidden, inner=64, extras=True, ranks=RANKS)
    packed = on_packed(case, FORMATS[format])
    values = {name: each.dequantize(dtype) for name, each in packed.operator.keywords.items()}
    got, want = packed.run(), case.but(**values).run(train=packed.differentiable)
    assert [name for name in got if not torch.equal(got[name], want[name])] == []


@each_format
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("slabs", [2, 4])
def test_decoding_in_the_gemm_gives_the_bits_of_scratch(cuda, force, format, dtype, slabs):
    case = experts_case(cuda, dtype, sizes=[3, 0, 300, 129], hidden=448, inner=320, extras=True, ranks=RANKS)
    case, outcomes = on_packed(case, FORMATS[format]), []
    for decoder in "scratch", "hopper":
        force(decoder=DECODERS[decoder], slabs=slabs)
        outcomes.append(case.run())
    assert [name for name in outcomes[0] if not torch.equal(outcomes[0][name], outcomes[1][name])] == []


@pytest.mark.parametrize("least", [0, 126, 128, 200])
def test_the_gemm_decodes_mxfp4_scales_of_any_size(cuda, force, least):
    case = on_packed(experts_case(cuda, sizes=[3, 300], hidden=448, inner=320), FORMATS["mxfp4"])
    case.operator.keywords["down"].scale.random_(least, least + 3)
    results = []
    for decoder in "scratch", "hopper":
        force(decoder=DECODERS[decoder])
        results.append(case.forward())
    assert results[0].any()
    assert torch.equal(*results)


@each_format
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(1216, 320), (96, 32)])
def test_the_thin_gemm(cuda, force, format, dtype, hidden, inner):
    force(decoder=DECODERS["thin"])
    case = experts_case(cuda, dtype, sizes=[3, 0, 1, 41], hidden=hidden, inner=inner, extras=True, ranks=RANKS)
    for form in case, case.but(interleaved=True):
        check_forward(on_packed(form, FORMATS[format]))


def test_with_deterministic_algorithms_a_token_does_not_depend_on_its_batch(cuda, deterministic):
    case = on_packed(experts_case(cuda, tokens=6000, hidden=128, inner=64), FORMATS["nf4"])
    whole = case.forward()
    for tokens in 1, 200:
        part = case.map(lambda tensor, tokens=tokens: tensor[:tokens], "x", "expert_ids", "expert_weights")
        assert torch.equal(part.forward(), whole[:tokens])


@pytest.mark.parametrize("tokens", [1, 2000])
def test_small_weights_keep_their_scales_in_fp16(device, tokens):
    case = experts_case(device, torch.float16, tokens=tokens, hidden=128, inner=64)
    case = case.but(gate_up=case["gate_up"] * 16, down=case["down"] / 2000)
    check_forward(on_packed(case, FORMATS["int8"]))


@given(data=st.data())
def test_random_combinations(device, choose, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    choose(decoder=data.draw(st.sampled_from([-1, *DECODERS.values()])), window=data.draw(st.integers(0, 2)))
    is_sorted, width = data.draw(st.booleans()), st.integers(1, 6).map(lambda n: 32 * n)
    case = experts_case(
        device,
        data.draw(st.sampled_from(HALF_TYPES)),
        sizes=[40, *data.draw(st.lists(st.integers(0, 3) | st.integers(0, 200), max_size=4))],
        hidden=data.draw(width),
        inner=data.draw(width),
        k=1 if is_sorted else 2,
        extras=data.draw(st.booleans()),
        ranks=data.draw(st.sampled_from([None, RANKS])),
        scale_inputs=data.draw(st.booleans()),
        activation=data.draw(st.sampled_from(["swiglu", "swiglu_oai", "gelu"])),
    )
    case = on_sorted_rows(case) if is_sorted else case
    if case["activation"] != "gelu":
        case = data.draw(st.sampled_from([case, case.but(interleaved=True), with_up_apart(case)]))
    case = on_packed(case, FORMATS[data.draw(st.sampled_from(list(FORMATS)))])
    case.check(tolerance=1.5 * case.tolerance)
    check_forward(case)


def test_adapters_keep_little_more_than_h(device):
    case = experts_case(device, tokens=500, hidden=64, inner=256, ranks=RANKS)
    packed = on_packed(case, FORMATS["mxfp4"])
    weights = sum(each.nbytes for stack in packed.operator.keywords.values() for each in stack.tensors().values())
    assert saved_bytes(packed) - weights <= 1.07 * (500 * 2) * (2 * 256) * 2


def test_scratch_is_bounded_whatever_the_number_of_experts(cuda, force):
    force(decoder=DECODERS["scratch"])
    experts, width = 300, 1024  # 1.3 GB in bf16

    def stack(rows):
        one = quantize(torch.randn(1, rows, width, device=cuda, dtype=torch.bfloat16), "mxfp4")
        tensors = {name: each.repeat(experts, 1, 1) for name, each in one.tensors().items()}
        return PackedWeights((experts, rows, width), one.dtype, one.format, **tensors)

    gate_up, down = stack(2 * width), stack(width)
    x, ids = torch.randn(experts, width, device=cuda, dtype=torch.bfloat16), torch.arange(experts, device=cuda)[:, None]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = moefuse.moe_experts(x, ids, torch.ones(experts, 1, device=cuda), gate_up, down)
    assert torch.cuda.max_memory_allocated() - before < 420e6
    assert torch.equal(out, moefuse.moe_experts(x, ids * 0, torch.ones(experts, 1, device=cuda), gate_up, down))


def test_codes_and_scales_that_do_not_agree_are_refused():
    case = experts_case("cpu", hidden=64, inner=32)
    good = quantize(case["down"], "mxfp4")
    bad = PackedWeights(good.shape, good.dtype, good.format, good.codes, good.scale[:, :-1])
    with pytest.raises(ValueError, match=r"down must have shape \[E, blocks down, blocks across\] in its scales"):
        case.but(down=bad).forward()
