"""Optimiser steps and checkpoints in each parallel layout, against a single process."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from moefuse import moe_experts
from moefuse.distributed import ExpertParallel, clip_grad_norm_, data_parallel, parameter_groups
from moefuse.lora import LoraExperts, add_adapters
from moefuse.nn import Experts, MoE
from ranks import PATIENCE, cpu_worlds, on_every_rank, two_ranks
from support_compare import TOLERANCE, raises_naming
from support_distributed import EXPERTS, HIDDEN, INNER, TOP_K, assert_same, mesh_of


class Model(torch.nn.Module):
    """Two layers, each with an expert that its router never chooses."""

    def __init__(self, device):
        super().__init__()
        self.stem = torch.nn.Linear(HIDDEN, HIDDEN, device=device)
        options = {"bias": True, "bias_rate": 0.01, "shared_intermediate_size": 8, "device": device}
        self.layers = torch.nn.ModuleList(MoE(HIDDEN, INNER, EXPERTS, TOP_K, **options) for _ in range(2))
        for layer in self.layers:
            layer.router.bias[2] = -9
        self.recompute = self.in_place = False

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            out = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
            x = out.add_(x) if self.in_place else x + out
        return x


def expert_parallel(model, group=None):
    model.layers = torch.nn.ModuleList(ExpertParallel(layer, group) for layer in model.layers)
    return model


def fsdp(model, **options):
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh_of(dist.get_world_size()), **options)
    return model


def experts_with_ddp(model):
    return data_parallel(expert_parallel(model))


def experts_with_recomputation(model):
    model.recompute = True
    return experts_with_ddp(model)


def experts_with_replicas(model):
    return data_parallel(expert_parallel(model, mesh_of(dist.get_world_size() // 2, 2)))


def experts_with_copies_outside_their_mesh(model):
    return data_parallel(expert_parallel(model, mesh_of(2, dist.get_world_size() // 2)["ep"]))


def experts_ignored_by_fsdp(model):
    layers = expert_parallel(model).layers
    return fsdp(model, ignored_params={each for layer in layers for each in layer.experts.parameters()})


def experts_with_fsdp(model, **options):
    mesh = mesh_of(dist.get_world_size() // 2, 2)
    for layer in expert_parallel(model, mesh["ep"]).layers:
        fully_shard(layer.experts, mesh=mesh["dp"], **options)
    return fsdp(model, **options)


class Trainer:
    def __init__(self, model, spread=None, kind="foreach"):
        self.model, self.is_spread = model, spread is not None
        self.call = spread(model) if spread else model
        # `foreach` is the default on GPUs. The large eps keeps Adam from magnifying rounding errors.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, **{kind: True})

    def step(self, batches):
        """Trains on this rank's batch or, as the single process, on all. Returns what there is to compare."""
        self.optimizer.zero_grad()
        x = batches[dist.get_rank()] if self.is_spread else torch.cat(batches)
        out = self.call(x)
        (out.square().sum() / (1 if self.is_spread else len(batches))).backward()
        if self.is_spread:
            norm = clip_grad_norm_(self.model, 1.0)
        else:
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            out = out.split([len(batch) for batch in batches])[dist.get_rank()]
        self.optimizer.step()
        for layer in self.model.layers:
            layer.router.update_bias()
        gradients = {f"gradient of {name}": each.grad for name, each in self.model.named_parameters()}
        return {"norm": norm} | ({"out": out} if len(out) else {}) | gradients | self.model.state_dict()


def batches_of(step, device):
    """A batch for each rank. The ranks take turns to have no tokens."""
    generator, ranks = torch.Generator().manual_seed(step), dist.get_world_size()
    return [torch.randn((rank + step) % ranks * 17, HIDDEN, generator=generator).to(device) for rank in range(ranks)]


def check_steps(spread, single, steps, device):
    for step in steps:
        got, want = (trainer.step(batches_of(step, device)) for trainer in (spread, single))
        assert got.keys() == want.keys()
        assert not want["gradient of layers.0.experts.down_proj"][2].any()
        for name in want:
            assert_same(got[name], want[name], 2e-5, f"{name} at step {step}")


def check_training(device, spread, kind="foreach"):
    model = Model(device)
    check_steps(Trainer(copy.deepcopy(model), spread, kind), Trainer(model), range(3), device)


def check_gradients(model, call, single, run):
    """`call` runs `model`, and `single` is the same in one process. `run(call, rank)` gives a rank's output."""
    run(call, dist.get_rank()).square().sum().backward()
    for rank in range(dist.get_world_size()):
        (run(single, rank).square().sum() / dist.get_world_size()).backward()
    for got, (name, want) in zip(model.parameters(), single.named_parameters(), strict=True):
        if want.requires_grad:
            assert_same(got.grad, want.grad, 2e-5, name)


@pytest.mark.parametrize("spread", [DistributedDataParallel, experts_with_ddp, experts_with_recomputation])
@on_every_rank
def test_three_steps_on_a_group(device, spread):
    check_training(device, spread)


@cpu_worlds
@pytest.mark.parametrize(
    "spread",
    [fsdp, experts_with_replicas, experts_with_copies_outside_their_mesh, experts_ignored_by_fsdp, experts_with_fsdp],
)
@on_every_rank
def test_three_steps_on_a_mesh(device, spread):
    check_training(device, spread)


@on_every_rank
def test_three_steps_of_a_fused_optimiser(device):
    check_training(device, experts_with_ddp, "fused")


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_every_rank
def test_an_overflow_in_one_shard_skips_the_step_everywhere(device, kind):
    model = Model(device)
    call, scaler = experts_with_ddp(model), torch.amp.GradScaler(device, 4.0)
    optimizer = torch.optim.SGD(parameter_groups(model), lr=0.1, momentum=0.5, **{kind: True})
    for overflows in False, True:
        before = [each.detach().clone() for each in model.parameters()]
        scaler.scale(call(torch.randn(9, HIDDEN, device=device)).square().mean()).backward()
        if overflows and dist.get_rank() == 1:
            model.layers[1].experts.down_proj.grad.to_local()[0, 0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        assert {torch.equal(*pair) for pair in zip(before, model.parameters(), strict=True)} == {overflows}
    assert scaler.get_scale() == 2


@pytest.mark.parametrize(
    ("spread", "experts_are_told"),
    [(experts_ignored_by_fsdp, False), (experts_with_fsdp, False), (experts_with_fsdp, True)],
)
@cpu_worlds
@on_every_rank
def test_the_experts_follow_fsdp_in_summing_gradients(device, spread, experts_are_told):
    single, x = Model(device), torch.randn(dist.get_world_size(), 9, HIDDEN)
    model = spread(copy.deepcopy(single))
    for unit in model, *model.layers, *[layer.experts for layer in model.layers if experts_are_told]:
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    (model(x[dist.get_rank()]).square().sum() + single(x).square().sum()).backward()
    for got, (name, want) in zip(model.parameters(), single.named_parameters(), strict=True):
        assert_same(got.grad, want.grad, 2e-5, name)


@two_ranks
@pytest.mark.parametrize("compiled", [False, True])
@on_every_rank
def test_another_models_failed_backward_changes_no_gradient(device, compiled):
    failed = fully_shard(torch.nn.Linear(HIDDEN, HIDDEN), mesh=mesh_of(2))
    failed.set_gradient_divide_factor(1.0)
    out = failed(torch.randn(3, HIDDEN))
    out.register_hook(lambda _grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        out.sum().backward()

    single, x = Model(device), torch.randn(2, 9, HIDDEN)
    if not compiled:  # Their factors are scaled copies of parameters.
        add_adapters(single.layers[0], rank=4, alpha=8)
        for parameter in filter(lambda each: each.requires_grad, single.layers[0].parameters()):
            torch.nn.init.normal_(parameter, std=0.2)
    model = experts_ignored_by_fsdp(copy.deepcopy(single))
    for unit in model, *model.layers:
        unit.set_gradient_divide_factor(4.0)
        unit.set_force_sum_reduction_for_comms(True)
    for layer in model.layers if compiled else ():
        layer.experts.compile(fullgraph=True, backend="aot_eager")
    (model(x[dist.get_rank()]).square().sum() + single(x).square().sum() / 4).backward()
    for got, (name, want) in zip(model.parameters(), single.named_parameters(), strict=True):
        if want.requires_grad:
            assert_same(got.grad, want.grad, 2e-5, name)
    del failed, out
    gc.collect()


@cpu_worlds
@on_every_rank
def test_a_pipelines_stages_balance_their_own_routers(device):
    mesh, x = mesh_of(2, dist.get_world_size() // 2), torch.randn(2, dist.get_world_size() // 2, 30, HIDDEN)
    stage, replica = mesh.get_coordinate()
    single = MoE(HIDDEN, INNER, EXPERTS, TOP_K, bias_rate=0.1)
    wrapped = DistributedDataParallel(copy.deepcopy(single), process_group=mesh.get_group("ep"))
    wrapped(x[stage, replica])
    single(x[stage])
    for moe in wrapped.module, single:
        moe.router.update_bias()
    assert_same(wrapped.module.router.bias, single.router.bias, 0, "bias")


@cpu_worlds
@on_every_rank
def test_a_residual_may_be_added_in_place_under_fsdp(device):
    single, x = Model(device), torch.randn(3, 5, HIDDEN)
    single.layers[0].shared_expert = single.layers[1].shared_expert = None
    single.in_place = True
    spread = experts_with_fsdp(copy.deepcopy(single))
    check_gradients(spread, spread, single, lambda call, rank: call(x + rank))


@two_ranks
@on_every_rank
def test_experts_may_be_wrapped_before_they_are_sharded(device):
    single, x = Model(device), torch.randn(9, HIDDEN)
    add_adapters(single.layers[0], rank=4, alpha=8)
    for name, parameter in single.named_parameters():
        if name.endswith(".b"):
            torch.nn.init.normal_(parameter, std=0.2)
    spread = copy.deepcopy(single)
    spread.layers[1].experts = checkpoint_wrapper(spread.layers[1].experts)
    check_gradients(spread, experts_with_ddp(spread), single, lambda call, rank: call(x + rank))


@cpu_worlds
@on_every_rank
def test_adapters_may_be_added_after_sharding(device):
    single, x = Model(device), torch.randn(9, HIDDEN)
    spread = expert_parallel(copy.deepcopy(single), mesh_of(dist.get_world_size() // 2, 2))
    for model in single, spread:
        torch.manual_seed(1)
        add_adapters(model, rank=4, alpha=8)
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter, std=0.2)
    check_gradients(spread, data_parallel(spread), single, lambda call, rank: call(x + rank))


class Branching(Model):
    def __init__(self, device):
        super().__init__(device)
        self.branch = torch.nn.Linear(HIDDEN, HIDDEN, device=device)

    def forward(self, x, takes_branch):
        return super().forward(self.branch(x) if takes_branch else x)


@on_every_rank
def test_ranks_may_use_different_parameters(device):
    single, x = Branching(device), torch.randn(9, HIDDEN, device=device)
    spread = expert_parallel(copy.deepcopy(single))
    call = data_parallel(spread, find_unused_parameters=True, bucket_cap_mb=0.001)
    check_gradients(spread, call, single, lambda call, rank: call(x + rank, rank == 0))
    assert call.process_group._get_backend(torch.device(device)).options._timeout == PATIENCE

    out, orders = call(x.requires_grad_(), dist.get_rank() == 0), [None] * dist.get_world_size()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out.sum().backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    dist.all_gather_object(orders, [event.name for event in events if event.name.startswith("c10d::")])
    assert len(set(orders[0])) == 2 and all(order == orders[0] for order in orders)


class OwnWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        moe = MoE(HIDDEN, INNER, EXPERTS, TOP_K)
        self.router, self.gate_up, self.down = moe.router, moe.experts.gate_up_proj, moe.experts.down_proj

    def forward(self, x):
        weights, ids = self.router(x)
        return moe_experts(x, ids, weights, self.gate_up, self.down)


@pytest.mark.parametrize("wrapped", [False, True])
@two_ranks
@on_every_rank
def test_data_parallel_leaves_out_the_models_own_sharded_weights(device, wrapped):
    single, x = OwnWeights(), torch.randn(9, HIDDEN)
    spread = copy.deepcopy(single)
    for name in "gate_up", "down":
        setattr(spread, name, torch.nn.Parameter(distribute_tensor(getattr(single, name), mesh_of(2), [Shard(0)])))
    call = data_parallel(checkpoint_wrapper(spread) if wrapped else spread)
    check_gradients(spread, call, single, lambda call, rank: call(x + rank))


@cpu_worlds
@on_every_rank
def test_copies_that_nothing_would_average_are_refused(device):
    mesh = mesh_of(2, dist.get_world_size() // 2)
    with raises_naming("routers", "drift"):
        data_parallel(expert_parallel(Model(device)), process_group=mesh.get_group("ep"))
    model = expert_parallel(Model(device), mesh["ep"])
    fsdp(model, ignored_params={each for layer in model.layers for each in layer.experts.parameters()})
    with raises_naming("nothing averages", "2-D mesh"):
        model(torch.randn(9, HIDDEN)).sum().backward()
    del model
    gc.collect()  # FSDP holds that it is still in this backward pass.


@two_ranks
@on_every_rank
def test_fsdp_leaves_the_routing_weights_wide(device):
    options = {"mesh": mesh_of(2), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    outer, x = MoE(HIDDEN, INNER, EXPERTS, TOP_K, shared_intermediate_size=8), torch.randn(9, HIDDEN)
    nested = copy.deepcopy(outer)
    nested.experts = checkpoint_wrapper(fully_shard(nested.experts, **options))
    assert torch.equal(*(fully_shard(moe, **options)(x) for moe in (outer, nested)))


@pytest.mark.parametrize("adapted", [False, True])
@two_ranks
@on_every_rank
def test_so_it_does_for_experts_outside_a_layer(device, adapted):
    experts = Experts(EXPERTS, HIDDEN, INNER)
    experts = LoraExperts(experts, 4) if adapted else experts
    x, (weights, ids) = torch.randn(9, HIDDEN), torch.rand(9, EXPERTS).topk(TOP_K)
    want = copy.deepcopy(experts).bfloat16()(x.bfloat16(), ids, weights)
    fully_shard(experts, mesh=mesh_of(2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert torch.equal(experts(x, ids, weights), want) and torch.equal(experts(x, ids, weights=weights), want)


@cpu_worlds
@on_every_rank
def test_fsdp_in_mixed_precision(device):
    model = Model(device)
    for layer in model.layers:  # So that rounding cannot change the choice.
        layer.router.bias.copy_(torch.tensor([9, 0, 0, 0, 0, 9, 0, 9]))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    spread = Trainer(copy.deepcopy(model), functools.partial(experts_with_fsdp, mp_policy=policy))
    batches = batches_of(0, device)
    got, want = spread.step([batch.bfloat16() for batch in batches]), Trainer(model).step(batches)
    for name in want:
        if name.startswith("gradient"):
            assert_same(got[name], want[name], 3 * TOLERANCE[torch.bfloat16], name)


def train_and_save(device, spread, folder):
    model = Model(device)
    trainers = {"spread": Trainer(copy.deepcopy(model), spread), "single": Trainer(model)}
    check_steps(*trainers.values(), range(2), device)
    dcp.save(state_of(trainers["spread"]), checkpoint_id=folder / "sharded")
    if dist.get_rank() == 0:
        torch.save(state_of(trainers["single"]), folder / "single.pt")


def load_and_train(device, spread, folder):
    torch.manual_seed(1)
    resumed, single = Trainer(Model(device), spread), Trainer(Model(device))
    state = state_of(resumed)
    dcp.load(state, checkpoint_id=folder / "sharded")
    for trainer, loaded in (resumed, state), (single, torch.load(folder / "single.pt")):
        set_state_dict(trainer.model, trainer.optimizer, **loaded)
    check_steps(resumed, single, [2], device)


@two_ranks
@on_every_rank
def test_an_optimiser_that_was_saved_with_a_group_for_each_mesh_resumes(device, tmp_path):
    def with_two_groups(trainer):
        sharded = [[each for each in trainer.model.parameters() if isinstance(each, DTensor) == it] for it in (0, 1)]
        trainer.optimizer = torch.optim.AdamW([{"params": each} for each in sharded], lr=0.02, eps=1e-3)
        return trainer

    model = Model(device)
    before, single = with_two_groups(Trainer(copy.deepcopy(model), experts_with_ddp)), Trainer(model)
    check_steps(before, single, range(2), device)
    dcp.save(state_of(before), checkpoint_id=tmp_path)
    resumed = Trainer(Model(device), experts_with_ddp)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    set_state_dict(resumed.model, resumed.optimizer, **state)
    check_steps(resumed, single, [2], device)


def state_of(trainer):
    model, optimizer = get_state_dict(trainer.model, trainer.optimizer)
    return {"model_state_dict": model, "optim_state_dict": optimizer}


@pytest.mark.parametrize(
    ("before", "saved_with", "after", "loaded_with"),
    [
        ("4_cpu", experts_with_ddp, "2_cpu", experts_with_ddp),
        ("2_cpu", experts_with_ddp, "4_cpu", experts_with_fsdp),
        ("4_cpu", experts_with_fsdp, "2_cpu", DistributedDataParallel),
    ],
)
def test_training_resumes_under_another_world_size(before, saved_with, after, loaded_with, worlds, tmp_path):
    worlds[before].run(train_and_save, saved_with, tmp_path)
    worlds[after].run(load_and_train, loaded_with, tmp_path)


@two_ranks
@on_every_rank
def test_adafactor_refuses_sharded_experts(device):
    with pytest.raises(RuntimeError, match="one shard's norm"):
        torch.optim.Adafactor(ExpertParallel(MoE(HIDDEN, INNER, EXPERTS, TOP_K)).parameters()).step()
