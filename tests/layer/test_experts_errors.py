"""`moe_experts` names a wrong argument, and goes on working."""

import pytest
import torch

from support import experts_case
from support_compare import assert_identical, raises_naming

# Each is the wrong argument, how it is spoiled, and what else the message must hold. The right call has 150 tokens,
# H = 72, I = 40, E = 5 and k = 2.
WRONG = {
    "x_integer": ("x", torch.Tensor.int, "int32"),
    "x_scalar": ("x", lambda t: t[0, 0]),
    "x_width": ("x", lambda t: t[:, :64], "64", "72"),
    "ids_float": ("expert_ids", torch.Tensor.float, "float32", "int32", "int64"),
    "ids_int16": ("expert_ids", torch.Tensor.short, "int16"),
    "ids_tokens": ("expert_ids", lambda t: t[:149], "149", "150"),
    "ids_flat": ("expert_ids", lambda t: t[:, 0]),
    "ids_other_leading_axes": ("expert_ids", lambda t: t.view(2, 75, 2), "75", "150"),
    "weights_integer": ("expert_weights", torch.Tensor.int, "int32"),
    "weights_slots": ("expert_weights", lambda t: t[:, :1], "1", "2"),
    "weights_transposed": ("expert_weights", lambda t: t.mT),
    "gate_up_rank": ("gate_up", lambda t: t[0]),
    "gate_up_type": ("gate_up", torch.Tensor.half, "float16", "bfloat16"),
    "gate_up_odd": ("gate_up", lambda t: t[:, :79], "79"),
    "gate_up_without_gate": ("gate_up", lambda t: t[:, :40]),
    "gate_up_transposed": ("gate_up", lambda t: t.mT, "72", "80"),
    "gate_up_missing": ("gate_up", lambda t: None),
    "down_rank": ("down", lambda t: t[None]),
    "down_type": ("down", torch.Tensor.float, "float32", "bfloat16"),
    "down_experts": ("down", lambda t: t[:4], "4", "5"),
    "down_hidden": ("down", lambda t: t[:, :64], "64", "72"),
    "down_inner": ("down", lambda t: t[..., :32], "32"),
    "gate_up_bias_width": ("gate_up_bias", lambda t: t[:, :40], "40", "80"),
    "gate_up_bias_rank": ("gate_up_bias", lambda t: t[0]),
    "gate_up_bias_type": ("gate_up_bias", torch.Tensor.float, "float32", "bfloat16"),
    "down_bias_experts": ("down_bias", lambda t: t[:1], "1", "5"),
    "down_bias_type": ("down_bias", torch.Tensor.half, "float16", "bfloat16"),
    "shared_tokens": ("shared", lambda t: t[:1], "1", "150"),
    "shared_type": ("shared", torch.Tensor.float, "float32", "bfloat16"),
    "activation_unknown": ("activation", lambda _: "swish", "swish", "swiglu", "relu2"),
    "activation_function": ("activation", lambda _: torch.relu),
    "limit_negative": ("limit", lambda _: -1.0),
    "limit_nan": ("limit", lambda _: float("nan")),
    "alpha_text": ("alpha", lambda _: "one"),
}


@pytest.mark.parametrize("wrong", WRONG.values(), ids=WRONG)
def test_a_wrong_argument_is_named(device, wrong):
    name, spoil, *details = wrong
    case = experts_case(device, extras=True, activation="swiglu", limit=None, alpha=1.702)
    before = case.forward()
    with raises_naming(name, *details):
        case.map(spoil, name).forward()
    assert_identical({"result": case.forward()}, {"result": before})


def test_limit_needs_a_gate(device):
    with raises_naming("limit", "relu"):
        experts_case(device, activation="relu", limit=7.0).forward()
