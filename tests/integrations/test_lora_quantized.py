"""Adapters over quantised experts, held to the same adapters over the float weights that the integers stand for."""

import copy

import pytest
import torch

from moefuse import lora, nn
from support import HALF_TYPES, Recorder
from support_compare import TOLERANCE, assert_close

E, H, I, K = 5, 128, 64, 2  # noqa: E741


def exactly_quantizable(bits, device, **options):
    """Experts whose weights lose nothing in `bits` bits."""
    experts, top = nn.Experts(E, H, I, **options), 2 ** (bits - 1) - 1
    for weights in experts.gate_up_proj, experts.down_proj:
        integers = torch.randint(-top, top + 1, weights.shape)
        integers[..., ::32] = top
        weights.data = integers / 2.0 ** (bits + 2)
    return experts.to(device)


def adapted(experts):
    module = lora.LoraExperts(experts, 4, alpha=6)
    generator = torch.Generator().manual_seed(1)
    for parameter in module.adapters.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 6)
    return module


def outcome(module, device, dtype, tokens=150):
    torch.manual_seed(2)
    weights, ids = torch.rand(tokens, E + 1).to(device).topk(K)  # The id E skips its slot.
    x, shared, grad = torch.randn(3, tokens, H).bfloat16().to(device, dtype)
    leaves = {"x": x.requires_grad_(), "weights": weights.requires_grad_(), "shared": shared.requires_grad_()}
    leaves |= dict(module.adapters.named_parameters())
    out = module(x, ids, weights, shared=shared, shared_weight=0.5)
    return {"out": out} | dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True))


@pytest.mark.filterwarnings("error:moefuse is using its slower")
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 32)])
@pytest.mark.parametrize("options", [{}, {"interleaved": True, "bias": True}, {"activation": "gelu"}], ids=str)
def test_matches_the_float_experts(device, dtype, bits, group_size, options):
    experts = exactly_quantizable(bits, device, **options)
    got = outcome(adapted(nn.QuantizedExperts.from_float(experts, bits, group_size)), device, dtype)
    assert got["out"].dtype == dtype
    for name, want in outcome(adapted(experts.cpu()), "cpu", torch.float32).items():
        assert_close(got[name], want, 1.5 * TOLERANCE[dtype], name)


def test_nothing_of_the_weights_size_is_made(device):
    experts = exactly_quantizable(8, device)
    module = adapted(nn.QuantizedExperts.from_float(experts, 8))
    with Recorder() as recorder:
        outcome(module, device, torch.bfloat16, tokens=10)
    assert max(recorder.sizes) < experts.down_proj.numel() / 2


def test_adapters_move_to_the_float_model(device, tmp_path):
    pytest.importorskip("safetensors")
    model = torch.nn.ModuleDict({"experts": exactly_quantizable(4, device).bfloat16()})
    quantized = copy.deepcopy(model)
    nn.quantize_experts(quantized, 4)
    quantized["experts"] = adapted(quantized["experts"])
    lora.save_adapters(quantized, tmp_path)
    lora.load_adapters(model, tmp_path)
    got, want = (outcome(each["experts"], device, torch.bfloat16)["out"] for each in (quantized, model))
    assert_close(got, want, 1.5 * TOLERANCE[torch.bfloat16])


def test_int8_activations_are_refused(device):
    module = adapted(nn.QuantizedExperts.from_float(exactly_quantizable(8, device), 8, activation_bits=8))
    with pytest.raises(ValueError, match="activation_bits=16, but it is 8"):
        outcome(module, device, torch.bfloat16)
