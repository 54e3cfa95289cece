"""The operator on DTensor weights, on several ranks."""

import contextlib
import functools
import math
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moefuse.distributed import _layer
from moefuse.distributed._exchange import Link
from moefuse.distributed._handshake import PARTS
from ranks import cpu_worlds, on_every_rank, two_ranks
from support import experts_case, reordered
from support_compare import TOLERANCE, assert_close, assert_identical, assert_zero, raises_naming
from support_distributed import EXPERTS, TOP_K, assert_same, is_last

PER_TOKEN = ("x", "expert_ids", "expert_weights", "shared", "grad", "result")
ROUTINGS = {
    "random": lambda ids: ids,
    "one_expert_for_all": lambda ids: torch.full_like(ids, EXPERTS - 1),
    "skipped_slots": lambda ids: ids + torch.tensor([0, 0, 0, -EXPERTS, EXPERTS, 2**32])[torch.randint(6, ids.shape)],
}


def by_expert(tensor, placement=None):
    mesh = DeviceMesh.from_group(dist.group.WORLD, tensor.device.type)
    return distribute_tensor(tensor, mesh, [placement or Shard(0)], src_data_rank=None)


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
    with mock.patch.object(Link, "start", autospec=True, side_effect=Link.start) as spy:
        yield sent
    sent += [call.args[1:3] for call in spy.call_args_list]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("routing", ROUTINGS)
@on_every_rank
def test_sharded_weights_give_the_references_outcome(device, routing, dtype):
    case = whole_case(device, dtype, routing, extras=True)
    got = own_part(case).run()
    check_outcome(got, case, case.tolerance)
    again = own_part(case).run()
    assert_identical(*({name: each[name] for name in PER_TOKEN if name in each} for each in (got, again)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("routing", ROUTINGS)
@on_every_rank
def test_all_ranks_send_in_parts_if_one_has_much_work(device, routing, dtype):
    case = whole_case(device, dtype, routing, extras=True)
    with messages() as sent, mock.patch.object(_layer, "WORK_FOR_PARTS", 10**9 if is_last() else 0):
        check_outcome(own_part(case).run(), case, case.tolerance)
    assert len(sent) == 5 * (PARTS - 1)  # The last part stays where it is.


@two_ranks
@on_every_rank
def test_no_rank_sends_in_parts_if_one_is_in_a_whole_graph(device):
    torch.compiler.reset()
    case = whole_case(device)
    operator = torch.compile(case.operator, fullgraph=True, backend="aot_eager") if is_last() else case.operator
    with mock.patch.object(_layer, "WORK_FOR_PARTS", 0):
        check_outcome(own_part(case).run(operator), case, case.tolerance)


@on_every_rank
def test_rows_are_under_way_while_each_part_computes_forward_and_backward(device):
    case = own_part(whole_case(device)).training("x", "expert_weights", "gate_up")
    with mock.patch.object(_layer, "WORK_FOR_PARTS", 0), Schedule() as schedule:
        case.forward().backward(case.grad)
    assert len(schedule.under_way_at_layer) == 2 * PARTS + 1 and min(schedule.under_way_at_layer) > 0
    assert schedule.under_way_at_layer[-1] == 2 * (PARTS - 1)  # The last wgrad runs with all gradients on their way.
    assert schedule.under_way == 0


@two_ranks
@on_every_rank
def test_the_parts_wgrads_are_summed_without_a_pass_of_their_own(device):
    case = own_part(whole_case(device)).training("gate_up", "down")
    with mock.patch.object(_layer, "WORK_FOR_PARTS", 0):
        out = case.forward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out.backward(case.grad)
    names = [event.name for event in profile.events()]
    assert names.count("moefuse::_experts_backward_into") == PARTS and not {"aten::add", "aten::add_"} & set(names)


@on_every_rank
def test_a_recomputation_that_ends_early_leaves_no_rows_under_way(device):
    case = own_part(whole_case(device)).training("x", "down")
    with mock.patch.object(_layer, "WORK_FOR_PARTS", 0), Schedule() as schedule:
        checkpoint(case.forward, use_reentrant=False).backward(case.grad)
    assert len(schedule.under_way_at_layer) == 3 * PARTS and schedule.under_way == 0


class SlowLink(Link):
    """Its rows are NaN until they are waited for."""

    under_way: ClassVar[dict[int, torch.Tensor]] = {}

    def start(self, rows, leaving, arriving):
        arrived = super().wait(super().start(rows, leaving, arriving))
        arrivals = torch.full_like(arrived, torch.nan if rows.is_floating_point() else 255)
        self.under_way[arrivals.data_ptr()] = arrived
        return arrivals

    def wait(self, arrivals):
        if (arrived := self.under_way.pop(arrivals.data_ptr(), None)) is not None:
            arrivals.data.copy_(arrived)
        return arrivals


@pytest.mark.parametrize("work_for_parts", [0, 10**9], ids=["in_parts", "whole"])
@two_ranks
@on_every_rank
def test_anomaly_detection_reads_no_rows_that_are_under_way(device, work_for_parts):
    case = whole_case(device)
    slow = mock.patch.multiple(_layer, Link=SlowLink, WORK_FOR_PARTS=work_for_parts)
    with slow, torch.autograd.set_detect_anomaly(True):
        check_outcome(own_part(case).run(), case, case.tolerance)


@two_ranks
@on_every_rank
def test_anomaly_detection_finds_nan_in_a_shards_gradient(device):
    down = own_part(whole_case(device)).training("down")["down"]
    with torch.autograd.set_detect_anomaly(True), raises_naming("returned nan"):
        (down * torch.nan).sum().backward()


class Schedule(TorchDispatchMode):
    """Counts the all-to-alls that have been started and not waited for."""

    def __init__(self):
        super().__init__()
        self.under_way, self.under_way_at_layer = 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.name()
        self.under_way += name.endswith("all_to_all_single") - name.endswith("wait_tensor")
        if name.startswith("moefuse::_experts"):
            self.under_way_at_layer.append(self.under_way)
        return operator(*args, **kwargs or {})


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
    way_out = 128 * math.ceil((2 * hidden + 8 * TOP_K + 4) / 128)
    assert sum(rows.shape[1] * rows.itemsize for rows, _ in sent) == way_out + 6 * hidden + 4 * TOP_K


@on_every_rank
def test_ranks_may_differ_in_whether_their_tokens_need_gradients(device):
    case = whole_case(device)
    names = ["down"] if is_last() else ["x", "expert_weights", "down"]
    part = own_part(case).training(*names)
    part.forward().backward(part.grad)
    check_outcome({name: part[name].grad for name in names}, case, case.tolerance)


@pytest.mark.parametrize("first", ["x", "down"])
@on_every_rank
def test_a_second_derivative_is_refused_and_not_left_out(device, first):
    case = own_part(whole_case(device)).training("x", "down")
    loss = (case["x"] + case.forward()).square().sum()
    (slope,) = torch.autograd.grad(loss, case[first], create_graph=True)
    (plain,) = torch.autograd.grad(loss, case[first], retain_graph=True)
    torch.testing.assert_close(*(each.to_local() if first == "down" else each for each in (slope, plain)))
    penalty = (slope.to_local() if first == "down" else slope).square().sum() + case["x"].sum()
    with raises_naming("second derivative"):
        torch.autograd.grad(penalty, case["x"])


@two_ranks
@on_every_rank
def test_torch_func_is_refused_and_the_group_lives_on(device):
    whole = whole_case(device)
    case = own_part(whole)
    with raises_naming("torch.func", "sharded"):
        torch.func.grad(lambda x: case.but(x=x).forward().sum())(case["x"])
    check_outcome(case.run(), whole, whole.tolerance)


DISAGREEMENTS = {
    "top_k": lambda case: case.map(lambda each: each[:, 1:], "expert_ids", "expert_weights"),
    "hidden_size": lambda case: case.map(lambda x: x[:, 1:], "x"),
    "intermediate_size": lambda case: own_part(whole_case(case["x"].device, inner=8)),
    "num_experts": lambda case: own_part(experts_case(case["x"].device, torch.float32, experts=4, k=TOP_K)),
    "x_dtype": lambda case: case.map(torch.Tensor.bfloat16, "x"),
    "expert_weights_dtype": lambda case: case.map(torch.Tensor.half, "expert_weights"),
    "trainable_weights": lambda case: case.training("down"),
    "shape": lambda case: case.but(gate_up=own_part(whole_case(case["x"].device, hidden=8))["gate_up"]),
    "type": lambda case: case.map(torch.Tensor.half, "down"),
    "option": lambda case: case.but(activation="geglu"),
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
    with raises_naming("disagree", "requires_grad"):
        case.training("down" if is_last() else "gate_up").forward()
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


@cpu_worlds
@on_every_rank
def test_a_mesh_whose_ranks_descend_is_refused(device):
    mesh, case = DeviceMesh(device, list(reversed(range(dist.get_world_size())))), whole_case(device)
    with raises_naming("ascend"):
        case.map(lambda each: distribute_tensor(each, mesh, [Shard(0)]), "gate_up", "down").forward()
