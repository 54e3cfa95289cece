"""`grouped_mm` names a wrong argument, is loud about wrong offsets, and goes on working."""

import pytest
import torch

from support import grouped_case
from support_compare import assert_identical, locate, raises_naming

# Each is a form, the wrong argument, how it is spoiled, and what else the message must hold. The right call has
# E = 6, M = 40, K = 72 and N = 88, but for the ragged axis, which is 240 long.
WRONG = {
    "a_vector": ("ragged_m", "mat_a", lambda t: t[0]),
    "a_rank_4": ("batched", "mat_a", lambda t: t[None]),
    "a_integer": ("ragged_m", "mat_a", torch.Tensor.int, "int32"),
    "b_vector": ("ragged_k", "mat_b", lambda t: t[:, 0]),
    "b_type": ("ragged_m", "mat_b", torch.Tensor.half, "float16", "bfloat16"),
    "b_depth_ragged_m": ("ragged_m", "mat_b", lambda t: t[:, :64], "64", "72"),
    "b_depth_ragged_k": ("ragged_k", "mat_b", lambda t: t[:239], "239", "240"),
    "b_depth_ragged_n": ("ragged_n", "mat_b", lambda t: t[:64], "64", "72"),
    "b_groups": ("batched", "mat_b", lambda t: t[:1], "1", "6"),
    "offs_missing_ragged_m": ("ragged_m", "offs", lambda t: None),
    "offs_missing_ragged_k": ("ragged_k", "offs", lambda t: None),
    "offs_missing_ragged_n": ("ragged_n", "offs", lambda t: None),
    "offs_list": ("ragged_m", "offs", torch.Tensor.tolist),
    "offs_float": ("ragged_m", "offs", torch.Tensor.float, "float32", "int32", "int64"),
    "offs_matrix": ("ragged_k", "offs", lambda t: t[None]),
    "offs_short": ("ragged_m", "offs", lambda t: t[:5], "5", "6"),
    "offs_long": ("ragged_n", "offs", lambda t: t.repeat_interleave(2), "12", "6"),
    "bias_width": ("ragged_m", "bias", lambda t: t[:, :80], "80", "88"),
    "bias_groups": ("ragged_k", "bias", lambda t: t[:5], "5", "6"),
    "bias_vector": ("batched", "bias", lambda t: t[0]),
    "bias_type": ("ragged_m", "bias", torch.Tensor.float, "float32", "bfloat16"),
    "out_dtype_other_half": ("ragged_m", "out_dtype", lambda _: torch.float16, "float16"),
    "out_dtype_integer": ("batched", "out_dtype", lambda _: torch.int32, "int32"),
}

MALFORMED = {
    "falling": ([70, 69, 200], torch.int32),
    "falling_last": ([70, 200, 0], torch.int64),
    "negative": ([-1, 70, 200], torch.int32),
    "most_negative": ([70, -(2**31), 200], torch.int32),
    "past_the_end": ([70, 140, 201], torch.int32),
    "far_past_the_end": ([70, 2**31 - 1, 2**31 - 1], torch.int32),
    "valid_in_the_low_word": ([70, 140, 2**32 + 200], torch.int64),
    "negative_in_the_high_word": ([70 - 2**32, 140, 200], torch.int64),
    "falling_between_32_and_33": ([*range(32), 30, *range(33, 70)], torch.int32),
    "falling_in_a_late_group": ([*range(1100), 1098], torch.int32),
}


@pytest.mark.parametrize("wrong", WRONG.values(), ids=WRONG)
def test_a_wrong_argument_is_named(device, wrong):
    form, name, spoil, *details = wrong
    case = grouped_case(device, form, bias=True).but(out_dtype=None)
    before = case.forward()
    with raises_naming(name, *details):
        case.map(spoil, name).forward()
    assert_identical({"result": case.forward()}, {"result": before})


def test_an_argument_that_the_form_lacks_is_named(device):
    full = grouped_case(device, "ragged_m", bias=True)
    for form, name in [("batched", "offs"), ("ragged_n", "bias")]:
        with raises_naming(name):
            grouped_case(device, form).but(**{name: full[name]}).forward()


@pytest.mark.parametrize("form", ["ragged_m", "ragged_k", "ragged_n"])
def test_the_limit_on_groups_is_stated(device, form):
    with raises_naming("4096", "4097"):
        grouped_case(device, form, sizes=[1] * 4097, m=8, k=8, n=8).forward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("form", ["ragged_m", "ragged_k", "ragged_n"])
def test_malformed_offsets_are_loud(device, form, dtype):
    for fault, (ends, index_type) in MALFORMED.items():
        spare = 200 if len(ends) < 200 else 1104
        valid = grouped_case(device, form, dtype, sizes=[0] * len(ends), spare=spare, m=8, k=8, n=8, bias=True)
        case = valid.but(offs=torch.tensor(ends, dtype=index_type, device=device))
        if device == "cuda":
            for name, tensor in case.run(train=["mat_a", "mat_b"]).items():
                assert tensor.isnan().all(), f"{fault}: {name} is not NaN at {locate(~tensor.isnan())}"
        else:
            with raises_naming("offs"):
                case.forward()
    grouped_case(device, form, dtype).check()
