"""`nn.Experts`: its parameters, and that it hands all of them and its options to the operator."""

import pytest
import torch

from moefuse import nn, reference
from support_compare import TOLERANCE, assert_close

E, H, I, T, K = 6, 40, 24, 50, 2  # noqa: E741


def routed_tokens(device, dtype=torch.float32):
    weights, ids = torch.rand(2, T, E, device=device).topk(K)
    return torch.randn(2, T, H, device=device, dtype=dtype), ids, weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("bias", "options"),
    [
        (False, {}),
        (True, {"activation": "relu2"}),
        (True, {"activation": "swiglu_oai", "interleaved": True, "alpha": 0.7}),
    ],
)
def test_matches_the_reference(device, dtype, bias, options):
    experts = nn.Experts(E, H, I, bias=bias, device=device, dtype=dtype, **options)
    x, ids, weights = routed_tokens(device, dtype)
    grad = torch.randn_like(x)
    got = experts(x, ids, weights)
    got.backward(grad)

    exact = {name: p.detach().double().requires_grad_() for name, p in experts.named_parameters()}
    biases = {"gate_up_bias": exact.get("gate_up_proj_bias"), "down_bias": exact.get("down_proj_bias")}
    want = reference.moe_experts(
        x.double(), ids, weights.double(), exact["gate_up_proj"], exact["down_proj"], **biases, **options
    )
    want.backward(grad.double())
    assert got.dtype == dtype
    assert_close(got, want, TOLERANCE[dtype])
    for name, parameter in experts.named_parameters():
        assert_close(parameter.grad, exact[name].grad, TOLERANCE[dtype], name)


def test_limit_and_shared_output(device):
    experts = nn.Experts(E, H, I, limit=0.4, device=device)
    x, ids, weights = routed_tokens(device)
    shared = {"shared": torch.randn_like(x), "shared_weight": 0.01}
    want = reference.moe_experts(x, ids, weights, experts.gate_up_proj, experts.down_proj, limit=0.4, **shared)
    assert_close(experts(x, ids, weights, **shared), want, TOLERANCE[torch.float32])


@pytest.mark.parametrize(("activation", "width"), [("swiglu", 2 * I), ("gelu", I)])
def test_parameters_are_laid_out_as_in_transformers(activation, width):
    def shapes(bias):
        return {name: p.shape for name, p in nn.Experts(E, H, I, activation=activation, bias=bias).state_dict().items()}

    assert shapes(False) == {"gate_up_proj": (E, width, H), "down_proj": (E, H, I)}
    assert shapes(True) == shapes(False) | {"gate_up_proj_bias": (E, width), "down_proj_bias": (E, H)}


def test_meta_construction_then_initialisation_like_linear(device):
    with torch.device("meta"):
        experts = nn.Experts(E, H, I, bias=True)
    assert all(parameter.is_meta for parameter in experts.parameters())
    experts.to_empty(device=device).reset_parameters()
    for name, parameter in experts.named_parameters():
        scaled = parameter * (I if name.startswith("down") else H) ** 0.5
        assert scaled.abs().max() <= 1 + 1e-6
        assert scaled.std().item() == pytest.approx(3**-0.5, rel=0.15)


def test_compiles_whole(device):
    torch.compiler.reset()
    experts = nn.Experts(E, H, I, bias=True, limit=0.4, device=device)
    inputs = routed_tokens(device)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(*inputs), experts(*inputs), TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swish"}, "activation must be one of .*swiglu.*'swish'"),
        ({"activation": "relu", "limit": 7.0}, "limit needs a gated activation"),
        ({"hidden_size": -1}, "hidden_size must not be negative, got -1"),
    ],
)
def test_wrong_options_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        nn.Experts(**{"num_experts": E, "hidden_size": H, "intermediate_size": I} | options)
