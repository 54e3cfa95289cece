"""`moefuse.lora` on moefuse's own modules."""

import copy
import json

import pytest
import torch

from moefuse import lora, nn
from support_compare import TOLERANCE, assert_close, assert_identical

E, H, I, T, K = 6, 40, 24, 50, 2  # noqa: E741


def two_layers(device, hidden=H, **options):
    return torch.nn.ModuleDict({name: nn.Experts(E, hidden, I, device=device, **options) for name in ("one", "two")})


def routed_tokens(device, dtype=torch.float32):
    weights, ids = torch.rand(T, E, device=device).topk(K)
    return torch.randn(T, H, device=device, dtype=dtype), ids, weights


def randomise(model):
    for name, parameter in model.named_parameters():
        if name.endswith(".b"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.fixture
def saved(device, tmp_path):
    """A model whose adapters are in `tmp_path`, and a copy from before it had any."""
    pytest.importorskip("safetensors")
    base = two_layers(device)
    model = copy.deepcopy(base)
    model["one"] = lora.LoraExperts(model["one"], 4, alpha=6)
    model["two"] = lora.LoraExperts(model["two"], 3, targets=["down"])
    lora.save_adapters(randomise(model), tmp_path)
    return model, base


def test_new_adapters_change_nothing_and_are_all_that_trains(device):
    model, inputs = two_layers(device, bias=True, dtype=torch.bfloat16), routed_tokens(device, torch.bfloat16)
    model["head"] = torch.nn.Linear(H, H)
    want = model["one"](*inputs)
    lora.add_adapters(model, 4)
    assert torch.equal(model["one"](*inputs), want)
    trained = {name: (p.shape, p.dtype) for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 8
    assert trained["two.adapters.gate_up_proj.b"] == ((E, 2 * I, 4), torch.float32)


def test_an_adapter_stands_for_its_scaled_product(device):
    merged, inputs = nn.Experts(E, H, I, bias=True, device=device), routed_tokens(device)
    adapted = randomise(lora.LoraExperts(copy.deepcopy(merged), 4, alpha=10))
    with torch.no_grad():
        for name, adapter in adapted.adapters.items():
            merged.get_parameter(name).add_(2.5 * adapter.b @ adapter.a)
    shared = {"shared": torch.randn_like(inputs[0]), "shared_weight": 0.1}
    assert_close(adapted(*inputs, **shared), merged(*inputs, **shared), TOLERANCE[torch.float32])


def test_training_lowers_the_loss(device):
    adapted = lora.LoraExperts(nn.Experts(E, H, I, device=device, dtype=torch.bfloat16), 8)
    inputs, target = routed_tokens(device, torch.bfloat16), torch.randn(T, H, device=device)
    optimizer, losses = torch.optim.Adam(adapted.adapters.parameters(), 0.03), []
    for _ in range(30):
        losses.append((adapted(*inputs) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2


def test_compiles_whole(device):
    torch.compiler.reset()
    adapted, inputs = randomise(lora.LoraExperts(nn.Experts(E, H, I, device=device), 4, alpha=8)), routed_tokens(device)
    compiled = torch.compile(adapted, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), adapted(*inputs))


def test_a_whole_moe_layer(device):
    moe, x = nn.MoE(H, I, E, K, shared_intermediate_size=16, device=device), torch.randn(T, H, device=device)
    want = moe(x)
    lora.add_adapters(moe, 4)
    assert_close(moe(x), want, TOLERANCE[torch.float32])
    randomise(moe)(x).square().sum().backward()
    assert [p.grad.any() for p in moe.parameters() if p.requires_grad] == [True] * 8


def test_shared_experts_share_their_adapters():
    model = two_layers("cpu")
    model["two"] = model["one"]
    lora.add_adapters(model, 2)
    assert isinstance(model["two"], lora.LoraExperts)
    assert model["two"] is model["one"]


def test_saved_adapters_load_as_they_were(device, saved, tmp_path):
    (model, loaded), inputs = saved, routed_tokens(device)
    lora.load_adapters(loaded, tmp_path)
    assert_identical(loaded.state_dict(), model.state_dict())
    assert all(torch.equal(loaded[name](*inputs), model[name](*inputs)) for name in model)


def test_peft_reads_ranks_and_targets_that_differ_by_layer(device, saved, tmp_path):
    (model, base), inputs = saved, routed_tokens(device)
    theirs = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path)
    for name in model:
        assert_close(getattr(theirs, name)(*inputs), model[name](*inputs), TOLERANCE[torch.float32])


def test_saving_replaces_nothing(saved, tmp_path):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="adapter_config"):
        lora.save_adapters(randomise(saved[0]), tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("hidden", "changes", "message"),
    [
        (H + 8, {}, r"one.base_layer.lora_A.weight must have shape \[24, 48\] .* \[24, 40\]"),
        (H, {"target_parameters": ["one.gate_up_proj", "one.down_proj"]}, "other things .*two.lora_A"),
        (H, {"target_parameters": ["gate_up_proj", "down_proj"]}, "lacks .*two.base_layer.lora_A"),
        (H, {"peft_type": "IA3"}, "does not describe LoRA"),
        (H, {"use_dora": True}, "adapter_config.json: .*cannot follow use_dora=True"),
        (H, {"init_lora_weights": "pissa"}, "cannot follow init_lora_weights"),
        (H, {"alora_invocation_tokens": [3]}, "cannot follow alora_invocation_tokens"),
        (H, {"an_option_of_the_future": 2}, "cannot follow an_option_of_the_future"),
        (H, {"use_rslora": "false"}, "use_rslora must be a bool"),
        (H, {"r": "4"}, "adapter_config.json: .*rank must be a positive integer"),
        (H, {"lora_alpha": None}, "adapter_config.json: .*alpha must be finite"),
    ],
)
def test_files_that_do_not_fit_leave_the_model_alone(saved, tmp_path, hidden, changes, message):
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    model = two_layers("cpu", hidden)
    with pytest.raises(ValueError, match=message):
        lora.load_adapters(model, tmp_path)
    assert all(type(each) is nn.Experts and each.down_proj.requires_grad for each in model.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be a positive integer, got 0"),
        ({"alpha": float("nan")}, "alpha must be finite"),
        ({"targets": "down"}, "targets must be a collection"),
        ({"targets": []}, "targets must be a collection"),
        ({"model": torch.nn.Linear(2, 2)}, "model has neither"),
        ({"model": nn.Experts(E, H, I)}, "wrap it in LoraExperts"),
        ({"model": torch.nn.Sequential(lora.LoraExperts(nn.Experts(E, H, I), 2))}, "already has adapters, at '0'"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        lora.add_adapters(**{"model": two_layers("cpu"), "rank": 4} | options)


@pytest.mark.parametrize("quantized", [False, True])
def test_base_weights_pass_between_plain_and_adapted_models(device, quantized):
    source, middle, target = models = [two_layers(device) for _ in range(3)]
    for model in models if quantized else ():
        nn.quantize_experts(model, bits=8)
    lora.add_adapters(middle, 2)
    assert not middle.load_state_dict(source.state_dict(), strict=False).unexpected_keys
    assert not target.load_state_dict(middle.state_dict(), strict=False).missing_keys
    assert_identical(target.state_dict(), source.state_dict())


def test_running_statistics_are_saved_with_the_adapters(device, tmp_path):
    model = torch.nn.Sequential(nn.MoE(H, I, E, K), torch.nn.BatchNorm1d(H)).to(device)
    loaded = copy.deepcopy(model)
    lora.add_adapters(model, 2)
    model(torch.randn(T, H, device=device))
    lora.save_adapters(model, tmp_path)
    lora.load_adapters(loaded, tmp_path)
    assert_identical(loaded.state_dict(), model.state_dict())


def test_an_adapted_layer_is_initialised_from_the_meta_device(device):
    lora.add_adapters(moe := nn.MoE(H, I, E, K, device="meta"), 2)
    for parameter in moe.to_empty(device=device).parameters():
        parameter.detach().fill_(torch.nan)
    moe.reset_parameters()
    assert all(each.isfinite().all() and each.any() != name.endswith(".b") for name, each in moe.named_parameters())


def test_quantising_keeps_the_precision():
    nn.quantize_experts(moe := nn.MoE(32, 32, E, K, precision="fp8"), format="fp8_block")
    assert moe.experts.precision == moe.experts.dequantize().precision == "fp8"
