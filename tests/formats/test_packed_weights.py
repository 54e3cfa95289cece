"""The formats' encoders, and `PackedWeights` as a tensor. test_checkpoint_loading.py holds decoders to their makers."""

import copy
import io
from pathlib import Path

import pytest
import torch

from moefuse import PackedWeights, moe_experts
from moefuse.formats import mxfp4, quantize
from support import experts_case
from support_compare import assert_close, raises_naming

# Each with its error on normal weights, and its bits for a weight.
FORMS = {
    "mxfp4": ({"format": "mxfp4"}, 0.115, 4.25),
    "nvfp4": ({"format": "nvfp4"}, 0.1, 4.5),
    "nf4": ({"format": "nf4"}, 0.095, 4.5),
    "fp8_block": ({"format": "fp8_block"}, 0.028, 8),
    "int8": ({"bits": 8}, 0.008, 8.125),
    "int4": ({"bits": 4, "group_size": 32}, 0.1, 5),
}
each_form = pytest.mark.parametrize("form", FORMS)


@each_form
@pytest.mark.parametrize("parts", [1, 2])
def test_error_and_size(device, form, parts):
    options, error, bits = FORMS[form]
    sizes = torch.tensor([1, 1e-12, 1e12, 0], device=device)[:, None, None]
    weights = torch.randn(4, 256, 256, device=device) * sizes
    packed = quantize(weights, **options, parts=parts)
    assert (packed.shape, packed.dtype, packed.device) == (weights.shape, weights.dtype, weights.device)
    assert 8 * sum(each.nbytes for each in packed.tensors().values()) / weights.numel() == pytest.approx(bits, abs=0.01)
    for got, want in zip(packed.dequantize(), weights, strict=True):
        assert_close(got, want, error)
    assert_close(quantize(packed.dequantize(), **options, parts=parts).dequantize()[0], packed.dequantize()[0], 1e-6)


@pytest.mark.parametrize("form", ["mxfp4", "nvfp4", "nf4", "fp8_block"])
def test_ragged_blocks_and_halves_that_are_quantised_apart(device, form):
    gate, up = torch.randn(2, 2, 136, 150, device=device)
    packed = quantize(torch.cat([gate, 1e-6 * up], 1), form, parts=2)
    apart = [quantize(half, form).dequantize() for half in (gate, 1e-6 * up)]
    assert torch.equal(packed.dequantize(), torch.cat(apart, 1))
    assert_close(apart[0][:, 128:, 128:], gate[:, 128:, 128:], 1.3 * FORMS[form][1])


@each_form
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(device, form, value):
    weights = torch.randn(2, 8, 64, device=device)
    weights[1, 2, 3] = value
    back = quantize(weights, **FORMS[form][0]).dequantize()
    assert back[0].isfinite().all()
    assert not back[1, 2, 3].isfinite()


def test_e2m1_rounds_ties_to_even(device):
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -0.26, -5.1], device=device)
    assert mxfp4.decode(mxfp4.round_to_e2m1(values)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6]


def test_nf4_is_that_of_bitsandbytes(device):
    vector = torch.load(Path(__file__).parents[1] / "fixtures" / "makers.pt", weights_only=True)["nf4"][32, 64]
    packed = quantize(vector["tensors"]["original"][None].to(device), "nf4")
    assert torch.equal(packed.dequantize()[0].cpu(), vector["value"])


@pytest.mark.parametrize(("options", "activation_bits"), [({"format": "nvfp4"}, 16), ({"bits": 4}, 8)], ids=str)
def test_it_lives_as_a_parameter(device, options, activation_bits):
    packed = quantize(torch.randn(3, 48, 64), **options, parts=2).with_activation_bits(activation_bits)
    want, module = packed.dequantize().to(device), torch.nn.ParameterList([torch.nn.Parameter(packed.mT)])
    module = copy.deepcopy(module).to(device, torch.float16).requires_grad_()
    assert (module[0].shape, module[0].dtype, module[0].requires_grad) == ((3, 64, 48), torch.float16, False)

    torch.save(module.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    emptied, on_meta = copy.deepcopy(module).to_empty(device=device), copy.deepcopy(module).to("meta")
    emptied.load_state_dict(state)
    on_meta.load_state_dict(state, assign=True)
    module[0].data = module[0].data.float()
    for each in module, emptied, on_meta:
        assert isinstance(each[0], torch.nn.Parameter)
        assert torch.equal(each[0].mT.dequantize(torch.float32), want)
        with torch.inference_mode():
            assert torch.equal(each[0].mT[1:].float().dequantize(), want[1:])
    assert torch.equal(torch.cat([each.dequantize() for each in packed.chunk(2)]), want.cpu())


def test_other_operations_raise_and_change_nothing():
    floats = torch.randn(2, 32, 32)
    packed = quantize(floats, "mxfp4")
    want = packed.dequantize()
    for operation in [
        lambda: packed + 1,
        lambda: floats @ packed,
        lambda: packed[0],
        lambda: packed[:, :16],
        lambda: packed.view(-1),
        lambda: packed.to(torch.int8),
        lambda: packed.data.add_(floats),
        lambda: packed.copy_(floats),
        lambda: floats.copy_(packed),
        lambda: setattr(packed, "data", floats),
    ]:
        with raises_naming("PackedWeights", "dequantize"):
            operation()
    with raises_naming("nf4", "mxfp4"):
        packed.copy_(quantize(floats, "nf4"))
    with raises_naming("transposed"):
        packed.mT.operand()
    assert torch.equal(packed.dequantize(), want)


def test_wrong_arguments_are_named():
    weights = torch.randn(2, 6, 64)
    for word, arguments, options in [
        ("format", [weights], {}),
        ("fp5", [weights, "fp5"], {}),
        ("bits", [weights, "nf4"], {"bits": 4}),
        ("group_size", [weights], {"bits": 4, "group_size": 48}),
        ("parts", [weights, "nf4"], {"parts": 3}),
        ("even", [weights[..., 1:], "nf4"], {}),
        ("weights", [weights[0], "nf4"], {}),
        ("already", [quantize(weights, "nf4"), "nf4"], {}),
    ]:
        with raises_naming(word):
            quantize(*arguments, **options)


def test_the_layer_compiles_over_parameters(device):
    case = experts_case(device, torch.bfloat16, hidden=64, inner=32)
    stacks = torch.nn.ParameterList(
        torch.nn.Parameter(quantize(case[name], "nvfp4").mT) for name in ("gate_up", "down")
    )
    x = case["x"].requires_grad_()

    def layer(x):
        return moe_experts(x, case["expert_ids"], case["expert_weights"], stacks[0].mT, stacks[1].mT)

    torch.compiler.reset()
    got, want = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x)
    assert isinstance(stacks[0], PackedWeights)
    assert torch.equal(got, want)
    assert torch.equal(*(torch.autograd.grad(each, x, want)[0] for each in (got, want)))
