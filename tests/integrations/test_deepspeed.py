"""DeepSpeed's own experts, AutoEP and ZeRO, with and without moefuse."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moefuse
from ranks import on_every_rank, two_ranks
from support_compare import assert_close, raises_naming
from support_transformers import assert_all_close, transformers

pytest.importorskip("deepspeed")
import deepspeed
from deepspeed.moe.ep_experts import GroupedExperts

from moefuse.integrations.deepspeed import fuse_experts

E, H, INNER, COUNTS = 4, 64, 32, [20, 0, 5, 39]


@pytest.fixture(scope="module", autouse=True)
def ranks_that_serve_no_other_file(worlds):
    """ZeRO-3 replaces `F.linear` for the rest of its process's life."""
    yield
    worlds["2_cpu"].stop()


def experts(device, dtype=torch.float32, **options):
    module = GroupedExperts(H, INNER, E, use_grouped_mm=False, activation_alpha=1.3, activation_limit=1.0, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return module.to(device, dtype)


def results(module, weighted=False):
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, sum(COUNTS) + 8, H, generator=generator).to(module.w1)  # It pads the rows.
    leaves = {"x": x.requires_grad_()}
    if weighted:
        leaves["row_weights"] = torch.rand(len(x), generator=generator).to(x.device).requires_grad_()
    out = module(num_tokens_per_expert=torch.tensor(COUNTS, device=x.device), **leaves)
    out.backward(grad)
    return {"out": out} | {name: each.grad for name, each in (*leaves.items(), *module.named_parameters())}


@pytest.mark.parametrize(
    ("activation", "weighted"),
    [("swiglu", False), ("swiglu", True), ("geglu_tanh", False), ("swiglu_clamped", False), ("swiglu_oai", False)],
)
def test_outputs_gradients_and_keys_are_the_stock_ones(device, activation, weighted):
    stock = experts(device, activation=activation)
    fuse_experts(ours := copy.deepcopy(stock))
    assert_all_close(results(ours, weighted), results(stock, weighted), 1e-4)
    assert list(ours.state_dict()) == list(stock.state_dict())


def test_fp8(device):
    stock = experts(device, torch.bfloat16)
    fuse_experts(ours := copy.deepcopy(stock), precision="fp8")
    (row,), (stock_row,) = moefuse.report(ours), moefuse.report(stock)
    assert row.precision == "fp8" and "deepspeed.fuse_experts" in stock_row.reasons[0]
    if row.kernel == "none":
        pytest.skip("needs the Hopper kernels")
    got, want = results(ours), results(stock)
    assert_all_close(got, want, 0.12)
    assert (got["out"] - want["out"]).norm() > 0.02 * want["out"].norm(), "it did not run in FP8"


def test_what_it_cannot_compute_is_refused():
    with raises_naming("GroupedExperts", "deepspeed.initialize"):
        fuse_experts(torch.nn.Linear(2, 2))
    module = experts("cpu")
    module.grouped_mm_fn = torch.mm
    with raises_naming("replaced"):
        fuse_experts(module)
    assert type(module) is GroupedExperts


def engine_for(backend, stage, **settings):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(
        **sizes, vocab_size=32, num_hidden_layers=1, num_experts=E, num_experts_per_tok=2, initializer_range=0.2
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=backend)
    settings |= {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True, "lr": 0.01, "eps": 1e-3}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5},
    }
    # Its shared-memory collectives would be compiled first, which takes a minute. Gloo's serve as well.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None), mock.patch.dict(os.environ):
        deepspeed.init_distributed("gloo")
        return deepspeed.initialize(model=model, config=settings)[0]


def losses(engine):
    """Each depends on all gradients of the steps before it."""
    tokens = torch.randint(32, (2, 12), generator=torch.Generator().manual_seed(dist.get_rank()))
    seen = []
    for _ in range(3):
        seen.append(engine(tokens, labels=tokens).loss)
        engine.backward(seen[-1])
        engine.step()
    engine.destroy()
    assert seen[-1] < 0.95 * seen[0]
    return torch.stack(seen)


on_the_host = pytest.mark.skipif(torch.cuda.is_available(), reason="DeepSpeed would take the GPU, and NCCL two")


@on_the_host
@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
@on_every_rank
def test_a_transformers_model_under_zero(device, stage):
    ours = engine_for("moefuse", stage)
    assert moefuse.report(ours) == [("module.model.layers.0.mlp.experts", "CPU", "float32", "float32", "-", ())]
    assert_close(losses(ours), losses(engine_for("grouped_mm", stage)), 1e-5)


@on_the_host
@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
@on_every_rank
def test_its_own_expert_parallelism(device, stage):
    autoep = {"enabled": True, "autoep_size": 2, "preset_model": "qwen3_moe", "use_grouped_mm": False}
    fuse_experts(ours := engine_for("eager", stage, expert_parallel=autoep))
    assert [row.kernel for row in moefuse.report(ours)] == ["CPU"]
    assert_close(losses(ours), losses(engine_for("eager", stage, expert_parallel=autoep)), 1e-5)
