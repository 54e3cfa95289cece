"""`ExpertParallel`: what it keeps, how it is called, and what it refuses."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moefuse
from moefuse.distributed import EXCHANGE_OPERATORS, ExpertParallel, _layer
from moefuse.lora import add_adapters, save_adapters
from moefuse.nn import MoE
from ranks import cpu_worlds, on_every_rank, two_ranks
from support_compare import raises_naming
from support_distributed import EXPERTS, HIDDEN, INNER, TOP_K, assert_same, is_last, mesh_of


def test_the_package_needs_no_import_of_its_own(monkeypatch):
    monkeypatch.delattr(moefuse, "distributed")
    assert moefuse.distributed.ExpertParallel is ExpertParallel
    assert not hasattr(moefuse, "distribute")


@on_every_rank
def test_each_rank_keeps_only_its_share_of_the_first_ranks_experts(device):
    first = MoE(HIDDEN, INNER, EXPERTS, TOP_K, device=device)
    torch.manual_seed(dist.get_rank())
    moe = MoE(HIDDEN, INNER, EXPERTS, TOP_K, device=device).eval()
    moe.experts.gate_up_proj.requires_grad_(False)
    layer = ExpertParallel(moe)
    down = layer.experts.down_proj
    assert_same(down, first.experts.down_proj, 0, "down_proj")
    assert down.to_local().untyped_storage().nbytes() == first.experts.down_proj.nbytes // dist.get_world_size()
    assert down.requires_grad and not layer.experts.gate_up_proj.requires_grad and not layer.training
    assert layer.state_dict().keys() == first.state_dict().keys()


@cpu_worlds
@on_every_rank
def test_a_subgroup_with_padding_and_replay_from_the_meta_device(device):
    single = MoE(HIDDEN, INNER, EXPERTS, TOP_K)
    pair = mesh_of(dist.get_world_size() // 2, 2).get_group("ep")
    layer = ExpertParallel(MoE(HIDDEN, INNER, EXPERTS, TOP_K, device="meta"), pair).to_empty(device=device)
    state = single.state_dict()
    layer.load_state_dict(
        state | {n: distribute_tensor(state[n], layer.mesh, [Shard(0)]) for n in state if "_proj" in n}
    )

    torch.manual_seed(dist.get_rank())
    mask, ids = torch.rand(3, 9) < 0.7, torch.randint(EXPERTS, (3, 9, TOP_K))
    x = torch.randn(3, 9, HIDDEN).where(mask[..., None], torch.nan)
    with torch.no_grad():
        assert_same(layer(x, mask, expert_ids=ids), single(x, mask, expert_ids=ids), 1e-5, "out")


@two_ranks
@on_every_rank
def test_experts_go_to_a_device_that_the_groups_backend_serves(device):
    mesh = mesh_of(2)
    for backends, made_on, wanted in [
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", "meta", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", "meta", "cuda"),
        (dist.get_backend_config(), "meta", "cpu"),
    ]:
        with (
            mock.patch.object(dist, "get_backend_config", return_value=backends),
            mock.patch.object(DeviceMesh, "from_group", return_value=mesh) as from_group,
        ):
            ExpertParallel(MoE(HIDDEN, INNER, EXPERTS, TOP_K, device=made_on))
        assert from_group.call_args.args[1] == wanted, (backends, made_on)


@two_ranks
@on_every_rank
def test_a_compiled_model_runs_the_exchange_eagerly(device):
    single, x = MoE(HIDDEN, INNER, EXPERTS, TOP_K), torch.randn(20, HIDDEN)
    layer = ExpertParallel(copy.deepcopy(single))
    for module in torch.compile(layer, backend="aot_eager"), single:
        module(x).square().sum().backward()
    for name, parameter in single.named_parameters():
        assert_same(layer.get_parameter(name).grad, parameter.grad, 1e-5, name)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "frozen"])
@two_ranks
@on_every_rank
def test_a_layer_that_does_not_train_compiles_whole(device, mode):
    torch.compiler.reset()
    single = MoE(HIDDEN, INNER, EXPERTS, TOP_K).requires_grad_(mode != "frozen")
    layer = torch.compile(ExpertParallel(copy.deepcopy(single)), fullgraph=True, dynamic=True, backend="aot_eager")
    with getattr(torch, mode, torch.enable_grad)():
        for tokens in 5, 11:
            x = torch.randn(tokens + dist.get_rank(), HIDDEN)
            assert_same(layer(x), single(x), 1e-5, "out")


def all_to_alls(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return sum(event.name == "c10d::alltoall_base_" for event in profile.events())


@pytest.mark.parametrize("compiled", [False, True])
@cpu_worlds
@on_every_rank
def test_a_selective_checkpoint_keeps_the_exchange_and_compiles_whole(device, compiled):
    torch.compiler.reset()
    single = MoE(HIDDEN, INNER, EXPERTS, TOP_K, bias_rate=0.1, balance_coefficient=0.5)
    layer = ExpertParallel(copy.deepcopy(single), mesh_of(dist.get_world_size() // 2, 2))
    keep = functools.partial(create_selective_checkpoint_contexts, EXCHANGE_OPERATORS)

    def call(x):
        return checkpoint(lambda x: layer(x).square().sum(), x, use_reentrant=False, context_fn=keep)

    call = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else call
    for sizes in [20, 9, 13, 5], [7, 0, 2, 11]:
        batches = [torch.randn(size, HIDDEN, requires_grad=True) for size in sizes[: dist.get_world_size()]]
        x = batches[dist.get_rank()].detach().requires_grad_()
        call(x).backward()
        sum(single(batch).square().sum() for batch in batches).backward()
        torch.testing.assert_close(x.grad, batches[dist.get_rank()].grad)
    assert_same(layer.experts.down_proj.grad, single.experts.down_proj.grad / len(batches), 1e-5, "down_proj")
    assert all_to_alls(lambda: call(x).backward()) == 6
    with mock.patch.object(_layer, "WORK_FOR_PARTS", 0):
        assert compiled or all_to_alls(lambda: call(x).backward()) == 11


@two_ranks
@on_every_rank
def test_a_rank_without_tokens_repeats_the_same_exchanges_in_a_compiled_checkpoint(device):
    torch.compiler.reset()
    single, whole = MoE(HIDDEN, INNER, EXPERTS, TOP_K), torch.randn(9, HIDDEN, requires_grad=True)
    layer, x = ExpertParallel(copy.deepcopy(single)), whole.detach()[: 0 if is_last() else None].requires_grad_()

    def call(x):
        return checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)  # Backward needs the layer's output.

    (torch.compile(call, fullgraph=True, backend="aot_eager")(x).sum() + single(whole).sin().sum()).backward()
    torch.testing.assert_close(x.grad, whole.grad[: len(x)])
    for name, weight in single.experts.named_parameters():
        assert_same(layer.experts.get_parameter(name).grad, weight.grad / 2, 1e-5, name)


@two_ranks
@on_every_rank
def test_exchanges_that_a_rank_without_tokens_would_repeat_out_of_step_are_refused(device):
    torch.compiler.reset()
    singles, whole = [MoE(HIDDEN, INNER, EXPERTS, TOP_K) for _ in range(2)], torch.randn(9, HIDDEN, requires_grad=True)
    first, second = layers = [ExpertParallel(copy.deepcopy(single)) for single in singles]
    frozen = ExpertParallel(copy.deepcopy(singles[0]).requires_grad_(False))
    x = whole.detach()[: 0 if is_last() else None].requires_grad_()
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")

    def side_by_side(x, first, second):
        return (first(x) + second(x)).sin()  # Backward needs both outputs.

    for call in (
        lambda x: checkpoint(side_by_side, x, first, second, use_reentrant=False),
        lambda x: (checkpoint(first, x, use_reentrant=False) + second(x)).sin(),
        lambda x: checkpoint(lambda x: frozen(x.detach()) * x, x, use_reentrant=False),
    ):
        with raises_naming("rank 1", "no tokens", "checkpoint"):
            compiled(call)(x)

    checkpoint(compiled(side_by_side), x, first, second, use_reentrant=False).sum().backward()
    side_by_side(whole, *singles).sum().backward()
    torch.testing.assert_close(x.grad, whole.grad[: len(x)])
    for layer, single in zip(layers, singles, strict=True):
        for name, weight in single.experts.named_parameters():
            assert_same(layer.experts.get_parameter(name).grad, weight.grad / 2, 1e-5, name)


@cpu_worlds
@on_every_rank
def test_new_weights_differ_from_shard_to_shard_and_agree_between_copies(device):
    ranks = dist.get_world_size()
    layer = ExpertParallel(MoE(HIDDEN, INNER, EXPERTS, TOP_K, bias=True, device="meta"), mesh_of(ranks // 2, 2))
    layer.to_empty(device=device)
    for seed in 1, dist.get_rank():
        torch.manual_seed(seed)
        layer.reset_parameters()
        for stack in layer.experts.parameters():
            shards = [torch.empty_like(stack.to_local()) for _ in range(ranks)]
            dist.all_gather(shards, stack.to_local().detach())
            assert len(torch.cat(shards).unique(dim=0)) == EXPERTS


@pytest.mark.parametrize("local", [False, True])
@cpu_worlds
@on_every_rank
def test_main_grad_gets_the_mean_gradient(device, local):
    single, ranks = MoE(HIDDEN, INNER, EXPERTS, TOP_K), dist.get_world_size()
    layer, x = ExpertParallel(copy.deepcopy(single), mesh_of(ranks // 2, 2)), torch.randn(ranks, 9, HIDDEN)
    layer.experts.accumulate_into_main_grad = True
    with raises_naming("gate_up.main_grad"):
        layer(x)
    buffers = {name: torch.ones_like(weight) for name, weight in layer.experts.named_parameters()}
    for name, weight in layer.experts.named_parameters():
        weight.main_grad = buffers[name].to_local() if local else buffers[name]
    (layer(x[dist.get_rank()]).square().sum() + single(x).square().sum() / ranks).backward()
    for name, weight in single.experts.named_parameters():
        assert_same(buffers[name] - 1, weight.grad, 1e-4, name)
        assert layer.experts.get_parameter(name).grad is None


@two_ranks
@on_every_rank
def test_main_grad_keeps_the_exchange_out_of_a_graph_that_could_hold_it(device):
    torch.compiler.reset()
    single, x = MoE(HIDDEN, INNER, EXPERTS, TOP_K), torch.randn(2, 9, HIDDEN)
    layer, own = ExpertParallel(copy.deepcopy(single)), x[dist.get_rank()]
    layer.experts.accumulate_into_main_grad = True
    for weight in layer.experts.parameters():
        weight.main_grad = torch.zeros_like(weight)
    whole = torch.compile(layer, fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="never with accumulate_into_main_grad"):
        whole(own)
    with torch.no_grad():
        assert_same(whole(own), single(own), 1e-5, "out")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        (torch.compile(layer, backend="aot_eager")(own).square().sum() + single(x).square().sum() / 2).backward()
    for name, weight in single.experts.named_parameters():
        assert_same(layer.experts.get_parameter(name).main_grad, weight.grad, 1e-4, name)


@on_every_rank
def test_a_wrong_layer_or_input_raises_on_every_rank(device):
    def moe(**changes):
        sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_experts": EXPERTS, "top_k": TOP_K}
        return MoE(**sizes | changes, device=device)

    with raises_naming("multiple", "7"):
        ExpertParallel(moe(num_experts=7))
    for changes in {"num_experts": 7}, {"top_k": 1}, {"bias": True}, {"activation": "geglu"}, {"dtype": torch.half}:
        with raises_naming("disagree", f"rank {dist.get_world_size() - 1}"):
            ExpertParallel(moe(**changes) if is_last() else moe())
    with raises_naming("MoE", "Experts"):
        ExpertParallel(moe().experts)

    layer = ExpertParallel(original := moe())
    with raises_naming("already sharded"):
        ExpertParallel(original)
    with raises_naming("x must be" if is_last() else "wrong arguments"):
        layer(torch.randn(5, HIDDEN + is_last(), device=device))


@pytest.mark.parametrize("compiled", [False, True])
@two_ranks
@on_every_rank
def test_a_failure_ahead_of_the_exchange_raises_on_every_rank_and_the_group_lives_on(device, compiled):
    single, x = MoE(HIDDEN, INNER, EXPERTS, TOP_K), torch.randn(5, HIDDEN)
    layer = ExpertParallel(copy.deepcopy(single))
    call = torch.compile(layer, backend="eager") if compiled else layer
    faults = {
        "dtype": {"x": x.bfloat16()},
        "expert_ids": {"x": x, "expert_ids": torch.zeros(4, TOP_K, dtype=torch.int32)},
        "NoneType": {"x": None},
    }
    for word, arguments in faults.items():
        with pytest.raises(Exception, match=word if is_last() else "wrong arguments"):
            call(**arguments if is_last() else {"x": x})
    assert_same(call(x), single(x), 1e-5, "out")


@two_ranks
@on_every_rank
def test_a_recomputation_that_ends_ahead_of_the_exchange_is_no_failure(device):
    single, x = MoE(HIDDEN, INNER, EXPERTS, TOP_K, shared_intermediate_size=8), torch.randn(5, HIDDEN)
    single.requires_grad_(False).shared_expert.requires_grad_()
    layer = ExpertParallel(copy.deepcopy(single))
    out = checkpoint(layer, x, use_reentrant=False) if is_last() else layer(x)
    (out + single(x)).sum().backward()
    assert_same(layer.shared_expert.down_proj.grad, single.shared_expert.down_proj.grad, 1e-5, "down_proj")
    assert_same(layer(x), single(x), 1e-5, "out")


@two_ranks
@on_every_rank
def test_a_mesh_that_descends_is_refused(device):
    with raises_naming("ascend"):
        ExpertParallel(MoE(HIDDEN, INNER, EXPERTS, TOP_K), DeviceMesh(device, [1, 0]))


@two_ranks
@on_every_rank
def test_sharded_adapters_are_not_saved_in_part(device, tmp_path):
    moe = MoE(HIDDEN, INNER, EXPERTS, TOP_K)
    add_adapters(moe, rank=4)
    with raises_naming("sharded", "torch.distributed.checkpoint"):
        save_adapters(ExpertParallel(moe), tmp_path)
    assert not any(tmp_path.iterdir())
