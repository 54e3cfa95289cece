"""Whole programs on several ranks: Transformers' expert-parallel plan, the example and the manual."""

import functools
import importlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import manual
import moefuse
import train_expert_parallel
from moefuse.nn import MoE
from ranks import cpu_worlds, on_every_rank
from support import experts_case
from support_compare import raises_naming
from support_distributed import EXPERTS, HIDDEN, INNER, TOP_K, assert_same, mesh_of


@pytest.mark.parametrize(
    ("world", "family", "sizes"),
    [
        ("2_cpu", "qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 16}),
        ("4_cpu", "qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16}),
        ("2_cpu", "gpt_oss", {"num_local_experts": 8, "intermediate_size": 16}),
    ],
    indirect=["world"],
)
def test_transformers_own_expert_parallel_plan(world, family, sizes, tmp_path):
    save_small_model(tmp_path, family, **sizes)
    world.run(check_transformers_plan, tmp_path)


def save_small_model(folder, family, **sizes):
    transformers = pytest.importorskip("transformers")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    common = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **common, **heads | sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def load_under_the_plan(folder, by_expert=True):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    importlib.import_module("support_transformers")  # It registers the backend.
    plan = DistributedConfig(tp_size=dist.get_world_size(), enable_expert_parallel=by_expert)
    return AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=plan, device_mesh=mesh_of(dist.get_world_size()), experts_implementation="moefuse"
    )


def check_transformers_plan(device, folder):
    from transformers import AutoModelForCausalLM

    from support_transformers import takes_path

    single = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    model = load_under_the_plan(folder)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)

    tokens = torch.randint(64, (2, 12))
    with takes_path("fused"):
        got = model(tokens, labels=tokens)
    want = single(tokens, labels=tokens)
    (got.loss + want.loss).backward()
    assert_same(got.logits, want.logits, 1e-5, "logits")
    for name, parameter in single.named_parameters():
        assert_same(model.get_parameter(name).grad, parameter.grad, 1e-4, name)


@pytest.mark.parametrize(
    ("world", "family", "sizes"),
    [
        ("4_cpu", "qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 16}),
        ("2_cpu", "gpt_oss", {"num_local_experts": 8, "intermediate_size": 16}),
    ],
    indirect=["world"],
)
def test_adapters_under_that_plan(world, family, sizes, tmp_path):
    pytest.importorskip("peft")
    save_small_model(tmp_path / "base", family, **sizes)
    world.run(check_adapters_under_the_plan, tmp_path)


def check_adapters_under_the_plan(device, folder):
    """Each rank has its own seed, and compares the plan with one process that loads what that rank saved."""
    from transformers import AutoModelForCausalLM

    def train(model):
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1.0)
        for _ in range(2):  # A gets its first gradient in the second.
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    tokens, own = torch.randint(64, (2, 12)), folder / str(dist.get_rank())
    torch.manual_seed(dist.get_rank())
    model = load_under_the_plan(folder / "base")
    single = AutoModelForCausalLM.from_pretrained(folder / "base", experts_implementation="moefuse")
    moefuse.lora.add_adapters(model, rank=4, alpha=8)
    moefuse.lora.save_adapters(model, own / "new")
    moefuse.lora.load_adapters(single, own / "new")
    got, want = train(model), train(single)
    assert len(want) == 8 and got.keys() == want.keys()
    for name in want:
        assert_same(got[name], want[name], 1e-3, name)

    moefuse.lora.save_adapters(model, own / "trained")
    moefuse.lora.load_adapters(again := load_under_the_plan(folder / "base"), own / "trained")
    assert_same(again(tokens).logits, single(tokens).logits, 1e-3, "logits")


def test_cached_fp8_weights_follow_an_update_under_that_plan(worlds, tmp_path):
    save_small_model(tmp_path, "qwen3_moe", num_experts=4, moe_intermediate_size=16)
    worlds["2_cpu"].run(check_cached_weights, tmp_path)


@torch.no_grad()
def check_cached_weights(device, folder):
    model, tokens = load_under_the_plan(folder), torch.randint(64, (2, 12))
    model.set_experts_implementation("moefuse_fp8")
    with moefuse.fp8.cached_weights():
        before = model(tokens).logits
        model.model.layers[0].mlp.experts.down_proj.neg_()
        after = model(tokens).logits
    assert not torch.equal(before, after) and torch.equal(after, model(tokens).logits)


def test_adapters_refuse_experts_that_the_plan_cuts(worlds, tmp_path):
    pytest.importorskip("peft")
    save_small_model(tmp_path, "qwen3_moe", num_experts=4, moe_intermediate_size=16)
    worlds["2_cpu"].run(check_refusal, tmp_path)


def check_refusal(device, folder):
    with raises_naming("whole experts", "enable_expert_parallel"):
        moefuse.lora.add_adapters(load_under_the_plan(folder, by_expert=False), rank=4)


@cpu_worlds
@on_every_rank
def test_the_example_learns_and_resumes(device, tmp_path):
    run = functools.partial(train_expert_parallel.train, mesh_of(dist.get_world_size() // 2, 2))
    first, second = run(steps=12, save=tmp_path), run(steps=1, resume=tmp_path)
    assert max(first[-1], second[0]) < 0.8 * first[0]


@pytest.mark.parametrize("world", ["4_cpu"], indirect=True)
def test_the_manual(world, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("Transformers would give each rank a GPU")
    sizes = {"num_experts": 8, "moe_intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4}
    save_small_model(tmp_path, "qwen3_moe", **sizes)
    world.run(run_the_manual, tmp_path)


class Blocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([torch.nn.Sequential()])
        self.blocks[0].moe = MoE(HIDDEN, INNER, EXPERTS, TOP_K)

    def forward(self, x):
        return self.blocks[0](x).square().mean()


def run_the_manual(device, folder):
    from transformers import AutoModelForCausalLM

    importlib.import_module("support_transformers")  # It registers the backend.
    imported = torch, moefuse, init_device_mesh, fully_shard, distribute_tensor, Shard, AutoModelForCausalLM
    names = {each.__name__: each for each in imported} | experts_case(device, experts=EXPERTS, k=TOP_K).arguments
    names |= {"device": device, "name": folder, "this_ranks_batch": torch.randn(9, HIDDEN)}
    for sample in manual.samples("docs/distributed.md"):
        names["model"] = Blocks()  # The samples are alternatives.
        exec(sample, names)
        assert any(isinstance(each, DTensor) for each in [names["down"], *names["model"].parameters()])
