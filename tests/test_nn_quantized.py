"""`nn.QuantizedExperts`, and the conversion of a model's experts."""

import dataclasses
from functools import partial

import pytest
import torch

from moefuse import nn, quant, reference
from support import FLOAT_TYPES, Recorder, assert_close, assert_identical, experts_case, raises_naming

WEIGHTS = ("gate_up_proj", "down_proj")


def dequantized(state, name):
    """A weight of the documented state dict, in fp64 and as `moe_experts` takes it."""
    w, scale = state[name], state[name + "_scale"].double()
    q = quant.unpack_int4(w) if w.dtype == torch.int32 else w
    return (q * scale.repeat_interleave(q.shape[1] // scale.shape[1], 1)).mT


def layer_case(
    device, dtype=torch.bfloat16, *, form=(4, 32), hidden=128, inner=64, sizes=(3, 0, 70, 141, 21), **options
):
    """A module, and a call of it whose reference is the float layer on the weights of its state dict."""
    experts = nn.Experts(len(sizes), hidden, inner, bias=True, device=device, dtype=dtype, **options)
    module = nn.QuantizedExperts.from_float(experts, *form)
    state = module.state_dict()
    case = experts_case(device, dtype, hidden=hidden, inner=8, sizes=list(sizes), extras=True)
    arguments = {"x": case["x"], "ids": case["expert_ids"], "weights": case["expert_weights"], "shared": case["shared"]}

    def exact(x, ids, weights, **shared):
        gate_up, down = (dequantized(state, name).to(x) for name in WEIGHTS)
        biases = {f"{name}_bias": state[f"{name}_proj_bias"].to(x) for name in ("gate_up", "down")}
        return reference.moe_experts(
            x, ids, weights, gate_up, down, **biases, **shared, **options | {"interleaved": True}
        )

    return module, dataclasses.replace(
        case, operator=module, reference=exact, arguments=arguments | {"shared_weight": -0.6}
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("form", [(8,), (4, 32)], ids=str)
def test_gradients_pass_through_the_frozen_weights(device, dtype, form):
    layer_case(device, dtype, form=form)[1].check()


@pytest.mark.parametrize(
    "options", [{"activation": "swiglu_oai"}, {"activation": "geglu"}, {"activation": "relu2"}], ids=str
)
@pytest.mark.parametrize(("hidden", "inner", "bits"), [(272, 208, 4), (37, 19, 8)])
def test_activations_and_odd_widths(device, options, hidden, inner, bits):
    layer_case(device, form=(bits,), hidden=hidden, inner=inner, **options)[1].check()


@pytest.mark.parametrize("form", [(8, None, 16), (4, 128, 16), (8, None, 8), (4, None, 8), (4, 64, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_wide_layers_with_groups_around_the_tiles(cuda, form, dtype):
    _, case = layer_case(cuda, dtype, form=form, hidden=896, inner=384, sizes=(1, 32, 33, 0, 64, 65, 128, 129, 300))
    if form[2] == 16:
        case.check()
    else:
        assert_close(case.forward(), case.exact()["result"], 1e-2)


@pytest.mark.sanitize
@pytest.mark.parametrize("form", [(8, None, 8), (4, 32, 8)], ids=str)
def test_int8_activations_are_close_and_refuse_gradients(device, form):
    _, case = layer_case(device, form=form)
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
    layer_case(device)[1].check(train=[name])


def test_no_tokens(device):
    outcome = layer_case(device)[1].map(lambda tensor: tensor[:0]).run()
    assert outcome["result"].shape == outcome["x"].shape == (0, 128)


def test_fake_kernels_compilation_and_autocast(device):
    module, case = layer_case(device, torch.float32)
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
def test_the_state_dict_round_trips_through_safetensors(device, tmp_path, assign):
    safetensors = pytest.importorskip("safetensors.torch")
    module, case = layer_case(device, inner=128)
    state = module.state_dict()
    assert (state["gate_up_proj"].shape, state["down_proj"].shape) == ((5, 128, 32), (5, 128, 16))
    safetensors.save_file(state, tmp_path / "experts.safetensors")
    loaded = nn.QuantizedExperts(
        5, 128, 128, 4, 32, bias=True, dtype=torch.bfloat16, device="meta" if assign else device
    )
    loaded.load_state_dict(safetensors.load_file(tmp_path / "experts.safetensors"), assign=assign)
    assert_identical(case.run(loaded.to(device)), case.run())


def test_there_is_one_copy_of_the_weights_and_casts_spare_the_scales(device):
    module, _ = layer_case(device)
    state = module.state_dict()
    assert all(tensor.is_cpu for tensor in state.values())
    assert sum(each.untyped_storage().nbytes() for each in module.buffers()) == sum(
        each.nbytes for each in state.values()
    )
    assert_identical(module.bfloat16().state_dict(), state)


def test_a_state_dict_that_does_not_fit_is_refused_untouched(device):
    module, _ = layer_case(device)
    before, other = (
        {name: each.clone() for name, each in module.state_dict().items()},
        layer_case(device)[0].state_dict(),
    )
    with raises_naming("format_version", "2", "Upgrade"):
        module.load_state_dict(other | {"format_version": torch.tensor(2)})
    with raises_naming("gate_up_proj", "bits"):
        module.load_state_dict(layer_case(device, form=(8, 32))[0].state_dict())
    with raises_naming("gate_up_proj_scale", "group_size"):
        module.load_state_dict(layer_case(device, form=(4, 64))[0].state_dict())
    assert_identical(module.state_dict(), before)


def test_wrong_arguments_are_named(device):
    _, case = layer_case(device)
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
    assert not any("experts" in name for name, _ in model.named_parameters())
    for got, wanted in zip(outcome(), want, strict=True):
        assert_close(got, wanted, 3e-2)
