"""Several ranks against a single process, which each rank plays for itself on the tokens of all."""

import contextlib
import copy
import functools
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import manual
import moefuse
import train_expert_parallel
from moefuse.distributed import ExpertParallel, clip_grad_norm_, data_parallel, parameter_groups
from moefuse.nn import MoE
from ranks import World, on_every_rank
from support import TOLERANCE, assert_close, assert_identical, assert_zero, experts_case, raises_naming, reordered

HIDDEN, INNER, EXPERTS, TOP_K = 24, 16, 8, 3
WORLDS = {"2_cpu": World(2), "4_cpu": World(4), "2_cuda": World(2, "cuda")}
# Meshes ask for NCCL, which refuses ranks that share a GPU.
cpu_worlds = pytest.mark.parametrize("world", ["2_cpu", "4_cpu"], indirect=True)
two_ranks = pytest.mark.parametrize("world", ["2_cpu"], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def stop_worlds():
    yield
    for world in WORLDS.values():
        world.stop()


@pytest.fixture(params=WORLDS)
def world(request):
    if WORLDS[request.param].device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return WORLDS[request.param]


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "ep")[-len(shape) :])


def by_expert(tensor, placement=None):
    mesh = DeviceMesh.from_group(dist.group.WORLD, tensor.device.type)
    return distribute_tensor(tensor, mesh, [placement or Shard(0)], src_data_rank=None)


def assert_same(got, want, tolerance, name):
    """Compares a tensor with `want`, and a DTensor with this rank's share of it."""
    assert want.any(), f"the expected {name} is all zeros, which tests nothing"
    if isinstance(got, DTensor):
        want = distribute_tensor(want.detach().to(got.device), got.device_mesh, got.placements, src_data_rank=None)
        got, want = got.to_local(), want.to_local()
    assert_close(got, want, tolerance, name)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


# The operator on DTensor weights

PER_TOKEN = ("x", "expert_ids", "expert_weights", "shared", "grad", "result")
ROUTINGS = {
    "random": lambda ids: ids,
    "one_expert_for_all": lambda ids: torch.full_like(ids, EXPERTS - 1),
    "skipped_slots": lambda ids: ids + torch.tensor([0, 0, 0, -EXPERTS, EXPERTS, 2**32])[torch.randint(6, ids.shape)],
}


def own_tokens(tensor):
    """Unequal shares, and none for the last of four ranks."""
    shares = {2: [113, 37], 4: [70, 1, 79, 0]}[dist.get_world_size()]
    return tensor.split(shares)[dist.get_rank()]


def whole_case(device, dtype=torch.float32, routing="random", **options):
    case = experts_case("cpu", dtype, experts=EXPERTS, k=TOP_K, **options).map(ROUTINGS[routing], "expert_ids")
    return case.map(lambda tensor: tensor.to(device))


def own_part(case):
    names = [*case.tensors, "grad"]
    return case.but(**{name: (own_tokens if name in PER_TOKEN else by_expert)(case[name]) for name in names})


def check_outcome(got, case, tolerance):
    want = case.exact()
    for name, tensor in got.items():
        if name in PER_TOKEN:
            assert_close(tensor, own_tokens(want[name]), tolerance, name, floor=want[name].std().item())
        else:
            assert_same(tensor, want[name] / dist.get_world_size(), tolerance, name)


@contextlib.contextmanager
def messages():
    """The tensors that this rank sends by all-to-all, each with its numbers of rows by rank, less the handshake."""
    sent = []
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        yield sent
    sent += [(call.args[1], call.args[3]) for call in spy.call_args_list if len(call.args) > 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("routing", ROUTINGS)
@on_every_rank
def test_sharded_weights_give_the_references_outcome(device, routing, dtype):
    case = whole_case(device, dtype, routing, extras=True)
    got = own_part(case).run()
    check_outcome(got, case, case.tolerance)
    again = own_part(case).run()
    assert_identical(*({name: each[name] for name in PER_TOKEN if name in each} for each in (got, again)))


@on_every_rank
def test_options_and_transposed_weights_reach_the_local_layer(device):
    case = whole_case(device, activation="swiglu_oai", interleaved=True, limit=1.0).map(reordered, "gate_up", "down")
    check_outcome(own_part(case).run(), case, case.tolerance)


@on_every_rank
def test_a_batch_that_reaches_no_expert_gives_zeros(device):
    case = own_part(whole_case(device)).map(lambda ids: ids - EXPERTS, "expert_ids")
    for name, tensor in case.map(lambda x: x * torch.nan, "x", "expert_weights").run().items():
        assert_zero(tensor.to_local() if isinstance(tensor, DTensor) else tensor, torch.tensor(True), name)


@on_every_rank
def test_a_token_travels_once_to_each_rank_that_it_needs_and_in_autocasts_type(device):
    case = whole_case(device, routing="skipped_slots")
    with messages() as sent, torch.autocast(device, torch.bfloat16):
        got = own_part(case).run()
    assert (got["result"].dtype, got["x"].dtype) == (torch.bfloat16, torch.float32)
    check_outcome(got, case, 2 * TOLERANCE[torch.bfloat16])

    ranks, hidden = dist.get_world_size(), case["x"].shape[1]
    owners = [{e // (EXPERTS // ranks) for e in ids} for ids in own_tokens(case["expert_ids"]).tolist()]
    assert sent[0][1] == [sum(rank in token for token in owners) for rank in range(ranks)]
    # The figure in docs/distributed.md.
    assert sum(rows.shape[1] * rows.itemsize for rows, _ in sent) == 8 * hidden + 12 * TOP_K


@on_every_rank
def test_ranks_may_differ_in_whether_their_tokens_need_gradients(device):
    case = whole_case(device)
    names = ["down"] if is_last() else ["x", "expert_weights", "down"]
    part = own_part(case).training(*names)
    part.forward().backward(part.grad)
    check_outcome({name: part[name].grad for name in names}, case, case.tolerance)


DISAGREEMENTS = {
    "top_k": lambda case: case.map(lambda each: each[:, 1:], "expert_ids", "expert_weights"),
    "hidden_size": lambda case: case.map(lambda x: x[:, 1:], "x"),
    "intermediate_size": lambda case: own_part(whole_case(case["x"].device, inner=8)),
    "num_experts": lambda case: own_part(experts_case(case["x"].device, torch.float32, experts=4, k=TOP_K)),
    "x_dtype": lambda case: case.map(torch.Tensor.bfloat16, "x"),
    "expert_weights_dtype": lambda case: case.map(torch.Tensor.half, "expert_weights"),
    "trainable_weights": lambda case: case.training("down"),
}
FAULTS = {
    "expert_ids": lambda case: case.map(torch.Tensor.float, "expert_ids"),
    "expert_weights": lambda case: case.map(lambda weights: weights[:, 1:], "expert_weights"),
    "shared": lambda case: case.but(shared=case["x"][:, 1:]),
    "down": lambda case: case.map(DTensor.to_local, "down"),
    "DTensor": lambda case: case.but(x=by_expert(case["x"], Replicate())),
}


@on_every_rank
def test_one_odd_rank_makes_all_raise_and_the_group_lives_on(device):
    whole = whole_case(device)
    case = own_part(whole)
    for name, spoil in DISAGREEMENTS.items():
        with raises_naming("disagree", name):
            (spoil(case) if is_last() else case).forward()
    with raises_naming("disagree", "grad_enabled"), torch.set_grad_enabled(is_last()):
        case.forward()
    for name, spoil in FAULTS.items():
        with raises_naming(*[name] if is_last() else ["wrong arguments", str(dist.get_world_size() - 1)]):
            (spoil(case) if is_last() else case).forward()
    check_outcome(case.run(), whole, whole.tolerance)


@on_every_rank
def test_weights_that_are_not_evenly_sharded_by_expert_are_refused(device):
    with raises_naming("multiple", "5"):
        own_part(experts_case(device, experts=5)).forward()
    for placement in Shard(1), Replicate():
        with raises_naming("Shard", "Replicate"):
            whole_case(device).map(functools.partial(by_expert, placement=placement), "gate_up", "down").forward()


# Training


class Model(torch.nn.Module):
    """Two layers, each with an expert that its router never chooses."""

    def __init__(self, device):
        super().__init__()
        self.stem = torch.nn.Linear(HIDDEN, HIDDEN, device=device)
        options = {"bias": True, "bias_rate": 0.01, "shared_intermediate_size": 8, "device": device}
        self.layers = torch.nn.ModuleList(MoE(HIDDEN, INNER, EXPERTS, TOP_K, **options) for _ in range(2))
        for layer in self.layers:
            layer.router.bias[2] = -9
        self.recompute = False

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x))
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


def experts_with_fsdp(model, **options):
    mesh = mesh_of(dist.get_world_size() // 2, 2)
    for layer in expert_parallel(model, mesh["ep"]).layers:
        fully_shard(layer.experts, mesh=mesh["dp"], **options)
    return fsdp(model, **options)


class Trainer:
    def __init__(self, model, spread=None):
        self.model, self.is_spread = model, spread is not None
        self.call = spread(model) if spread else model
        # `foreach` is the default on GPUs. The large eps keeps Adam from magnifying rounding errors.
        self.optimizer = torch.optim.AdamW(parameter_groups(model), lr=0.02, eps=1e-3, foreach=True)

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
            layer.router.update_bias(dist.group.WORLD if self.is_spread else None)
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


def check_training(device, spread):
    model = Model(device)
    check_steps(Trainer(copy.deepcopy(model), spread), Trainer(model), range(3), device)


@pytest.mark.parametrize("spread", [DistributedDataParallel, experts_with_ddp, experts_with_recomputation])
@on_every_rank
def test_three_steps_on_a_group(device, spread):
    check_training(device, spread)


@cpu_worlds
@pytest.mark.parametrize("spread", [fsdp, experts_with_replicas, experts_with_fsdp])
@on_every_rank
def test_three_steps_on_a_mesh(device, spread):
    check_training(device, spread)


@cpu_worlds
@on_every_rank
def test_fsdp_in_mixed_precision(device):
    model = Model(device)
    for layer in model.layers:  # So that rounding cannot change the choice.
        layer.router.bias.copy_(torch.tensor([9, 0, 0, 0, 0, 9, 0, 9]))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    spread = Trainer(copy.deepcopy(model), functools.partial(experts_with_fsdp, mp_policy=policy))
    batches = batches_of(0, device)
    got, want = spread.step([batch.bfloat16() for batch in batches]), Trainer(model).step(batches)
    for name in want:
        if name.startswith("gradient"):
            assert_same(got[name], want[name], 3 * TOLERANCE[torch.bfloat16], name)


# The optimiser's groups differ from layout to layout.
BY_PARAMETER = StateDictOptions(flatten_optimizer_state_dict=True)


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
        set_state_dict(trainer.model, trainer.optimizer, **loaded, options=BY_PARAMETER)
    check_steps(resumed, single, [2], device)


def state_of(trainer):
    model, optimizer = get_state_dict(trainer.model, trainer.optimizer, options=BY_PARAMETER)
    return {"model_state_dict": model, "optim_state_dict": optimizer}


@pytest.mark.parametrize(
    ("before", "saved_with", "after", "loaded_with"),
    [
        ("4_cpu", experts_with_ddp, "2_cpu", experts_with_ddp),
        ("2_cpu", experts_with_ddp, "4_cpu", experts_with_fsdp),
        ("4_cpu", experts_with_fsdp, "2_cpu", DistributedDataParallel),
    ],
)
def test_training_resumes_under_another_world_size(before, saved_with, after, loaded_with, tmp_path):
    WORLDS[before].run(train_and_save, saved_with, tmp_path)
    WORLDS[after].run(load_and_train, loaded_with, tmp_path)


# The module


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
def test_a_compiled_model_runs_the_exchange_eagerly(device):
    single, x = MoE(HIDDEN, INNER, EXPERTS, TOP_K), torch.randn(20, HIDDEN)
    layer = ExpertParallel(copy.deepcopy(single))
    for module in torch.compile(layer, backend="aot_eager"), single:
        module(x).square().sum().backward()
    for name, parameter in single.named_parameters():
        assert_same(layer.get_parameter(name).grad, parameter.grad, 1e-5, name)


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


# Whole programs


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


def check_transformers_plan(device, folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    from transformers_support import takes_path

    single = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    plan = DistributedConfig(tp_size=dist.get_world_size(), enable_expert_parallel=True)
    mesh = mesh_of(dist.get_world_size())
    model = AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=plan, device_mesh=mesh, experts_implementation="moefuse"
    )
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)

    tokens = torch.randint(64, (2, 12))
    with takes_path("fused"):
        got = model(tokens, labels=tokens)
    want = single(tokens, labels=tokens)
    (got.loss + want.loss).backward()
    assert_same(got.logits, want.logits, 1e-5, "logits")
    for name, parameter in single.named_parameters():
        assert_same(model.get_parameter(name).grad, parameter.grad, 1e-4, name)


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

    importlib.import_module("transformers_support")  # It registers the backend.
    names = globals() | whole_case(device).arguments | {"device": device, "name": folder}
    names |= {"AutoModelForCausalLM": AutoModelForCausalLM, "this_ranks_batch": torch.randn(9, HIDDEN)}
    for sample in manual.samples("docs/distributed.md"):
        names["model"] = Blocks()  # The samples are alternatives.
        exec(sample, names)
        assert any(isinstance(each, DTensor) for each in [names["down"], *names["model"].parameters()])
