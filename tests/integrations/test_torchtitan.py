"""torchtitan's own MoE, with and without the override."""

import functools
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moefuse
from ranks import on_every_rank, two_ranks
from support import Recorder
from support_compare import assert_close, raises_naming

pytest.importorskip("torchtitan")
import torch_remat
import torchtitan
from torchtitan.config.override import OverrideConfig, apply_overrides, derive, parse_cli_imports
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig, FullActivationRematConfig
from torchtitan.models.common import activation, config_utils
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.nn_modules import RMSNorm

E, H, INNER, K, T = 4, 64, 32, 2, 48
OVERRIDE = "moefuse.integrations.torchtitan.fuse_experts"
FP8 = OVERRIDE + '={"precision": "fp8"}'
TOLERANCE = {OVERRIDE: 2e-2, FP8: 0.12}


@functools.cache
def biased_linear():
    """gpt-oss's, without its package, which imports whole models and with them parts of a nightly PyTorch."""
    name, path = "torchtitan.models.gpt_oss.moe", Path(torchtitan.__file__).parent / "models/gpt_oss/moe.py"
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.GptOssGroupedLinear


def as_gpt_oss(experts):
    experts.w13, experts.w2 = (derive(each, biased_linear().Config) for each in (experts.w13, experts.w2))
    experts.activation_fn = activation.ClampedSwiGLU.Config(swiglu_alpha=1.3, swiglu_limit=1.5)


def with_a_norm(experts):
    experts.output_postprocess = RMSNorm.Config(normalized_shape=H)


def build(device, override=None, change=None, dtype=torch.bfloat16, enable_ep=False):
    """The same weights every time."""
    router = config_utils.make_router_config(
        dim=H, num_experts=E, gate_param_init={}, score_func=activation.Softmax.Config(), top_k=K
    )
    experts = config_utils.make_routed_experts_config(
        dim=H, hidden_dim=INNER, num_experts=E, top_k=K, param_init={}, enable_ep=enable_ep
    )
    if change:
        change(experts)
    config = config_utils.make_moe_config(num_experts=E, router=router, routed_experts=experts, enable_sp=False)
    if override:
        assert apply_overrides(OverrideConfig(imports=parse_cli_imports([override])), config)
    moe, generator = config.build(), torch.Generator().manual_seed(0)
    for parameter in moe.parameters():
        parameter.data = (torch.randn(parameter.shape, generator=generator) / parameter.shape[-1] ** 0.5).to(dtype)
    return moe.to(device)


def results(moe, call=None, seed=0):
    like = next(moe.parameters())
    x, grad = torch.randn(2, T, H, generator=torch.Generator().manual_seed(seed)).to(like)
    out = (moe if call is None else call)(x.requires_grad_())
    out.backward(grad)
    return {"out": out, "x": x.grad} | {name: each.grad for name, each in moe.named_parameters()}


def assert_same(got, want, override=OVERRIDE):
    assert got.keys() == want.keys()
    for name in want:
        assert want[name].any() and got[name].dtype == want[name].dtype
        assert_close(got[name], want[name], TOLERANCE[override], name)
    assert override != FP8 or (got["out"] - want["out"]).norm() > 0.02 * want["out"].norm(), "it did not run in FP8"


@pytest.mark.parametrize("override", [OVERRIDE, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("change", [None, as_gpt_oss, with_a_norm])
def test_outputs_gradients_and_keys_are_the_stock_ones(device, change, override):
    if override == FP8 and moefuse.report(build(device, FP8))[0].kernel == "none":
        pytest.skip("needs the Hopper kernels")
    ours, stock = build(device, override, change), build(device, None, change)
    got, want = results(ours), results(stock)
    if change is as_gpt_oss:  # Rounding moves values across the clamp, which switches their gradients on and off.
        for name in "x", "routed_experts.w13.weight", "routed_experts.w13.bias":
            got_one, want_one = got.pop(name).float(), want.pop(name).float()
            assert (got_one - want_one).norm() < (0.3 if override == FP8 else 0.1) * want_one.norm()
    assert_same(got, want, override)
    assert list(ours.state_dict()) == list(stock.state_dict())


def test_float32_parameters_multiply_in_bfloat16(device):
    assert_same(*(results(build(device, override, dtype=torch.float32)) for override in (OVERRIDE, None)))


@pytest.mark.parametrize("change", [None, with_a_norm], ids=["tokens", "rows"])
@pytest.mark.parametrize(
    ("policy", "forwards"),
    [
        (DefaultActivationRematConfig(), 2),
        (FullActivationRematConfig(), 2),
        (SimpleNamespace(save_regions=["*"], recompute_regions=[]), 1),
    ],
    ids=["default", "full", "save_all"],
)
def test_selective_checkpointing_follows_the_policy(device, policy, forwards, change):
    moe = build(device, OVERRIDE, change)
    moe.configure_remat_regions(policy.save_regions, policy.recompute_regions)
    with Recorder() as recorder:
        got = results(moe, torch_remat.checkpoint(region_name="moe")(lambda x: -moe(x)))
    stock = build(device, None, change)
    assert_same(got, results(stock, lambda x: -stock(x)))
    assert sum(call[0] in moefuse.GEMM_OPERATORS for call in recorder.primitives) == forwards


@pytest.mark.parametrize("change", [None, with_a_norm], ids=["tokens", "rows"])
def test_it_compiles_whole(device, change):
    torch.compiler.reset()
    moe = build(device, OVERRIDE, change)
    moe.routed_experts.compile(fullgraph=True, backend="aot_eager")  # Its router needs a nightly PyTorch for that.
    assert_same(results(moe), results(build(device, None, change)))


def uneven_all_to_all(outputs, inputs, group):
    """Gloo takes parts of unequal sizes only as one tensor."""
    received, sizes = torch.cat(outputs), [len(each) for each in outputs]
    dist.all_to_all_single(received, torch.cat(inputs), sizes, [len(each) for each in inputs], group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torchtitan's parallelism needs a newer PyTorch")
@two_ranks
@pytest.mark.parametrize(
    ("override", "ep", "checks_types"),
    [(OVERRIDE, 2, True), (FP8, 2, False), (OVERRIDE, 1, True)],
    ids=["ep", "ep_fp8", "dp"],
)
@on_every_rank
def test_its_own_expert_parallelism(device, override, ep, checks_types):
    import spmd_types
    from torchtitan.distributed import parallelism_context
    from torchtitan.distributed import spmd_types as meshes

    parallelism_context.device_type = meshes.device_type = device
    context = ParallelismContext(1, 2, 1, 1, 1, ep, 2, enable_sequence_parallel=False)
    context.build_mesh()

    def run(override):
        moe = build(device, override, enable_ep=ep > 1)
        moe._parallelize(context)
        assert len(moe.routed_experts.w13.weight) == E // ep
        policy = DefaultActivationRematConfig()
        moe.configure_remat_regions(policy.save_regions, policy.recompute_regions)

        def call(x):
            with context.activate_spmd(typechecking=checks_types):
                spmd_types.assert_type(x, moe._sharding_config.in_src_shardings["x_TD"])
                return torch_remat.checkpoint(region_name="moe")(moe)(x)

        with (
            context.activate_spmd(),
            mock.patch.object(dist, "all_to_all", uneven_all_to_all),
            # With this, a nightly PyTorch lets torch_remat word an error.
            mock.patch.object(torch._C, "_set_storage_data_ptr_access_error_msg", create=True),
        ):
            return results(moe, call, seed=dist.get_rank())

    assert_same(run(override), run(None), override)


def test_report_tells_the_two_apart():
    (ours,), (stock,) = moefuse.report(build("cpu", FP8)), moefuse.report(build("cpu"))
    assert ours == ("routed_experts", "CPU", "bfloat16", "fp8", "-", ())
    assert stock.kernel == "not moefuse" and OVERRIDE in stock.reasons[0]


def test_what_it_cannot_compute_is_refused():
    class Rounding(GroupedLinear):
        @dataclass(kw_only=True, slots=True)
        class Config(GroupedLinear.Config):
            pass

    with raises_naming("SiTUGLU"):
        build("cpu", OVERRIDE, lambda experts: setattr(experts, "activation_fn", activation.SiTUGLU.Config()))
    with raises_naming("Rounding"):
        build("cpu", OVERRIDE, lambda experts: setattr(experts, "w2", derive(experts.w2, Rounding.Config)))
    with raises_naming("precision"):
        build("cpu", OVERRIDE + '={"precision": "fp4"}')
