"""`nn.QuantizedExperts`, and the conversion of a model's experts."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moefuse import nn
from support import FLOAT_TYPES, Recorder, experts_case, floor_for, random_cases
from support_compare import assert_close, assert_identical, raises_naming
from support_finalize import quantized_layer

SMOOTH = ["swiglu", "geglu", "geglu_tanh", "swiglu_oai", "silu", "gelu"]
FORMATS = ["mxfp4", "nvfp4", "nf4", "fp8_block"]


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("form", [(8,), (4, 32), *FORMATS], ids=str)
def test_gradients_pass_through_the_frozen_weights(device, dtype, form):
    quantized_layer(device, dtype, form=form)[1].check()


@pytest.mark.parametrize(
    "options", [{"activation": "swiglu_oai"}, {"activation": "geglu"}, {"activation": "relu2"}], ids=str
)
@pytest.mark.parametrize(("hidden", "inner", "bits"), [(272, 208, 4), (37, 19, 8)])
def test_activations_and_odd_widths(device, options, hidden, inner, bits):
    quantized_layer(device, form=(bits,), hidden=hidden, inner=inner, **options)[1].check()


@pytest.mark.parametrize("form", [(8, None, 16), (4, 128, 16), (8, None, 8), (4, None, 8), (4, 64, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_wide_layers_with_groups_around_the_tiles(cuda, form, dtype):
    _, case = quantized_layer(
        cuda, dtype, form=form, hidden=896, inner=384, sizes=(1, 32, 33, 0, 64, 65, 128, 129, 300)
    )
    if form[2] == 16:
        case.check()
    else:
        assert_close(case.forward(), case.exact()["result"], 1e-2)


@pytest.mark.memcheck
@pytest.mark.parametrize("form", [(8, None, 8), (4, 32, 8)], ids=str)
def test_int8_activations_are_close_and_refuse_gradients(device, form):
    _, case = quantized_layer(device, form=form)
    case = case.but(shared=None)
    assert_close(case.forward(), case.exact()["result"], 2e-2)
    with raises_naming("activation_bits"):
        case.run()


@pytest.mark.parametrize("options", [{}, {"interleaved": True, "limit": 0.5}, {"activation": "gelu"}], ids=str)
def test_eight_bits_follow_the_float_layer(device, options):
    experts = nn.Experts(5, 72, 40, bias=True, device=device, **options)
    case = experts_case(device, torch.float32)
    inputs = case["x"], case["expert_ids"], case["expert_weights"]
    assert_close(nn.QuantizedExperts.from_float(experts, 8)(*inputs), experts(*inputs), 1e-2)


@pytest.mark.parametrize("name", ["x", "weights", "shared"])
def test_each_gradient_alone(device, name):
    quantized_layer(device)[1].check(train=[name])


def test_a_second_derivative_is_refused(device):
    case = quantized_layer(device)[1].training()
    (gradient,) = torch.autograd.grad(case.forward().square().sum(), case["x"], create_graph=True)
    with raises_naming("second derivative"):
        gradient.sum().backward()


@given(data=st.data())
def test_random_calls(device, data):
    def build(hidden, inner, bits, grouped, **options):
        multiple = 32 if grouped else 8 if bits == 4 else 1
        hidden, inner = (size + -size % multiple for size in (hidden, inner))
        return quantized_layer(device, form=(bits, 32 if grouped else None), hidden=hidden, inner=inner, **options)[1]

    options = {"bits": st.sampled_from([4, 8]), "grouped": st.booleans(), "activation": st.sampled_from(SMOOTH)}
    case = data.draw(random_cases(build, ["hidden", "inner"], **options))
    case.check(floor=floor_for(case["x"], case["ids"]))


def test_no_tokens(device):
    outcome = quantized_layer(device)[1].map(lambda tensor: tensor[:0]).run()
    assert outcome["result"].shape == outcome["x"].shape == (0, 128)


def test_fake_kernels_compilation_and_autocast(device):
    module, case = quantized_layer(device, torch.float32)
    with Recorder() as recorder:
        case.run()
    assert len(recorder.primitives) == 2
    for primitive, args, kwargs in recorder.primitives:
        with torch.no_grad():
            torch.library.opcheck(primitive, args, kwargs, test_utils="test_faketensor")
    torch.compiler.reset()
    autocast = torch.autocast(device, torch.bfloat16)
    want = case.check(autocast(module), tolerance=1e-2)
    assert (want["result"].dtype, want["x"].dtype) == (torch.bfloat16, torch.float32)
    assert_identical(case.run(autocast(torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"))), want)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", [(4, 32), (4, 32, 8), "nvfp4", "fp8_block"], ids=str)
def test_the_state_dict_round_trips_through_safetensors(device, tmp_path, form, interleaved, assign):
    safetensors = pytest.importorskip("safetensors.torch")
    module, case = quantized_layer(device, form=form, interleaved=interleaved)
    safetensors.save_file(module.state_dict(), tmp_path / "experts.safetensors")
    integers, named = ((), {"format": form}) if isinstance(form, str) else (form, {})
    like = {"dtype": torch.bfloat16, "device": "meta" if assign else device}
    loaded = nn.QuantizedExperts(5, 128, 64, *integers, **named, bias=True, **like)
    loaded.load_state_dict(safetensors.load_file(tmp_path / "experts.safetensors"), assign=assign)
    assert loaded.interleaved == interleaved
    assert_identical(loaded.to(device).dequantize().state_dict(), module.dequantize().state_dict())
    assert torch.equal(*(each(case["x"], case["ids"], case["weights"]) for each in (loaded, module)))


@pytest.mark.parametrize("form", [(4, 32, 8), "nvfp4"], ids=str)
def test_there_is_one_copy_of_the_weights_and_casts_spare_the_scales(device, form):
    module, _ = quantized_layer(device, torch.float32, form=form)
    want = module.down_proj.dequantize()
    saved = sum(each.nbytes for name, each in module.state_dict().items() if "proj" in name)
    assert sum(each.untyped_storage().nbytes() for each in module.buffers()) == saved
    assert module.bfloat16().dequantize().down_proj.dtype == torch.bfloat16
    assert torch.equal(module.float().down_proj.dequantize(), want)


def test_a_state_dict_that_does_not_fit_is_refused_untouched(device):
    def state(**options):
        return quantized_layer(device, **options)[0].state_dict()

    module, _ = quantized_layer(device)
    before = {name: each.clone() for name, each in module.state_dict().items()}
    for word, other in [
        ("Upgrade", state() | {"format_version": torch.tensor(3)}),
        ("bits=8", state(form=(8, 32))),
        ("group_size=64", state(form=(4, 64))),
        ("nf4", state(form="nf4")),
        ("interleaved=True", state(interleaved=True)),
        ("geglu", state(activation="geglu")),
        ("limit=2", state(limit=2)),
        ("gate_up_proj_codes", state(inner=32)),
        ("down_proj_scale", {name: each for name, each in state().items() if name != "down_proj_scale"}),
        ("options", nn.Experts(5, 128, 64).state_dict()),
    ]:
        with raises_naming(word):
            module.load_state_dict(other, strict=False)
    assert_identical(module.state_dict(), before)


def test_wrong_arguments_are_named(device):
    _, case = quantized_layer(device)
    for name, wrong in ("x", case.map(lambda x: x[:, 1:], "x")), ("expert_ids", case.map(torch.Tensor.float, "ids")):
        with raises_naming(name):
            wrong.forward()
    convert = partial(nn.QuantizedExperts.from_float, nn.Experts(2, 64, 32))
    for name, form in ("bits", (3,)), ("group_size", (4, 64)), ("activation_bits", (8, None, 4)):
        with raises_naming(name):
            convert(*form)


def test_a_model_is_converted_whole_or_not_at_all():
    first = nn.Experts(2, 64, 64)
    model = torch.nn.Sequential(first, first, nn.Experts(2, 64, 32))
    with raises_naming("group_size"):
        nn.quantize_experts(model, 4, 64)
    assert model[0] is first
    nn.quantize_experts(model, 4, 32)
    assert all(isinstance(module, nn.QuantizedExperts) for module in model)
    assert model[0] is model[1]
    with raises_naming("no float experts"):
        nn.quantize_experts(model, 4)


def test_a_moe_layer_with_a_shared_expert(device):
    layer, x = nn.MoE(64, 32, 4, 2, shared_intermediate_size=32, device=device), torch.randn(2, 9, 64, device=device)
    want = layer(x)
    nn.quantize_experts(layer, 8)
    assert [name for name, _ in layer.named_parameters()] == ["router.weight"]
    assert_close(layer(x), want, 1e-2)


@pytest.mark.parametrize("family", ["olmoe", "gpt_oss"])
def test_a_transformers_model(device, family):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
    }
    sizes |= {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 4, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(
        family, **sizes, initializer_range=0.1, pad_token_id=None, eos_token_id=None
    )
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device)
    tokens = torch.randint(50, (2, 12), device=device)

    def outcome():
        logits = model(tokens).logits
        return logits, *torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)

    want = outcome()
    nn.quantize_experts(model, 8)
    assert not any(each.requires_grad for name, each in model.named_parameters() if "experts" in name)
    for got, wanted in zip(outcome(), want, strict=True):
        assert_close(got, wanted, 3e-2)
