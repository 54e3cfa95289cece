"""The operators around the all-to-alls, in one process, against loops in Python."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import moefuse
from moefuse._layer import late_wgrad
from moefuse.distributed._copies import read_message, spread_copies, sum_copies, write_message
from moefuse.distributed._exchange import IN_PARTS, WHOLE, Split, Traffic, exchange, parts_of
from support import Recorder, experts_case, with_up_apart
from support_compare import TOLERANCE, assert_close, assert_identical, raises_naming
from support_fp8 import in_fp8

RANKS, PER_RANK, OWN = 3, 2, 1
SPLITS = [WHOLE, IN_PARTS, Split((0.0, 0.5, 0.9))]
TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def random_ids(tokens, k):
    """With skipped slots, and an id that is in range only if it is cut to 32 bits."""
    ids = torch.randint(-1, RANKS * PER_RANK + 1, (tokens, k))
    ids[:1, :1] = 2**32
    return ids


def copies_by_part(ids, split):
    """For each part, the rank and token of each row."""
    parts = [[] for _ in range(split.parts)]
    for rank in range(RANKS):
        for token, choices in enumerate(ids.tolist()):
            if any(choice // PER_RANK == rank for choice in choices):
                part = sum(token >= int(share * len(ids)) for share in split.cuts)
                parts[-1 if split.own_apart and rank == OWN else part].append((rank, token))
    return [torch.tensor(part, dtype=torch.int64).view(-1, 2).unbind(1) for part in parts]


def check_round_trip(device, split, tokens, k, width, dtype, weights_dtype, as_codes):
    ids, x, weights = random_ids(tokens, k), torch.randn(tokens, width).to(dtype), torch.rand(tokens, k)
    weights = weights.to(weights_dtype)
    plan, counts = split.plan(ids.to(device), PER_RANK, OWN, RANKS)
    parts = copies_by_part(ids, split)
    assert counts[0].tolist() == [ranks.bincount(minlength=RANKS).tolist() for ranks, _ in parts]
    for (ranks, rows), slots in zip(parts, counts[1].tolist(), strict=True):
        assert slots == [(ids[rows[ranks == rank]] // PER_RANK == rank).sum() for rank in range(RANKS)]

    results, want = [], torch.zeros(tokens, width, dtype=torch.float64)
    for (ranks, rows), first in zip(parts, accumulate((len(rows) for _, rows in parts), initial=0), strict=False):
        where = plan, x.to(device), first, len(rows)
        assert torch.equal(spread_copies(*where).cpu(), x[rows])
        message = write_message(*where, ids.to(device), weights.to(device), PER_RANK, RANKS, as_codes)
        got = [each.cpu() for each in read_message(message, width, k, dtype, weights_dtype, as_codes)]
        local = ids[rows] - PER_RANK * ranks[:, None]
        assert torch.equal(got[0], (through_e4m3(x) if as_codes else x)[rows])
        assert torch.equal(got[1], local.where((local >= 0) & (local < PER_RANK), -1).int())
        assert torch.equal(got[2], weights[rows])
        padding = message.cpu()[:, -(-width * (1 if as_codes else dtype.itemsize) // 4) * 4 + 4 * k + 4 :]
        assert not padding[:, : padding.shape[1] - k * weights.itemsize].any()

        results.append(torch.randn(len(rows), width).to(dtype))
        want.index_add_(0, rows, results[-1].double())
    assert_close(sum_copies(plan, [each.to(device) for each in results]), want, TOLERANCE[dtype], floor=1.0)


def through_e4m3(x):
    seen = (x if x.itemsize == 2 else x.bfloat16()).float()
    scales = seen.abs().amax(1, keepdim=True) * torch.tensor(1.0).div(448)
    return ((seen * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("as_codes", [False, True], ids=["wide", "fp8"])
@pytest.mark.parametrize(("k", "width"), [(5, 264), (3, 37)])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_copies_are_planned_written_read_and_summed(device, dtype, k, width, as_codes):
    check_round_trip(device, IN_PARTS, 11, k, width, dtype, dtype, as_codes)


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (5, 0), (1, 1), (700, 8), (9, 64)])
def test_every_size_of_routing(device, split, tokens, k):
    check_round_trip(device, split, tokens, k, 16, torch.bfloat16, torch.float32, False)


@pytest.mark.sanitize
def test_rows_that_a_part_does_not_have_are_skipped(device):
    plan = torch.tensor([[0, 2**31 - 1], [-(2**31), 2], [3, 1]], dtype=torch.int32, device=device)
    x = torch.randn(3, 8, device=device)
    assert torch.equal(spread_copies(plan, x, 1, 2), x[[2, 1]])
    assert torch.equal(sum_copies(plan, [x[:1], x[1:]]), x[[0, 2, 1]])


def test_arguments_that_do_not_fit_are_named(device):
    plan, _ = WHOLE.plan(random_ids(4, 2).to(device), PER_RANK, OWN, RANKS)
    x = torch.randn(4, 8, device=device)
    with raises_naming("x", "shape"):
        spread_copies(plan, x[1:], 0, 1)
    with raises_naming("part", "width"):
        sum_copies(plan, [x, x[:, 1:]])
    with raises_naming("message", "bytes"):
        read_message(x.view(torch.uint8), 8, 2, x.dtype, x.dtype, False)


class Mirror:
    """A link that gives the rows back, as if from other ranks that have the same tokens."""

    def start(self, rows, _leaving, _arriving):
        return rows.clone()

    def wait(self, arrivals):
        return arrivals


def through_a_mirror(split, x, expert_ids, expert_weights, **options):
    """Each slot goes to some rank, and all ranks have the same experts."""
    per_rank = len(options["gate_up"])
    ranks = torch.arange(expert_ids.numel(), device=x.device).view_as(expert_ids) // 2 % RANKS
    ids = expert_ids + per_rank * ranks
    plan, counts = split.plan(ids, per_rank, OWN, RANKS)
    parts = parts_of(split, Mirror(), Traffic(counts[0].tolist(), counts[0].tolist(), counts[1].sum(1).tolist()))
    return exchange(partial(moefuse.moe_experts, **options), (x, ids, expert_weights), plan, parts, per_rank)


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_the_pipeline_gives_the_layers_outcome(device, split):
    case = experts_case(device, k=3)
    case.check(partial(through_a_mirror, split), tolerance=2 * case.tolerance)


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_h_has_no_rows_for_the_slots_of_other_ranks(device, split):
    case, kept = experts_case(device, k=3, inner=56), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        case.training().forward(partial(through_a_mirror, split))
    rows = sum(len(each) for each in kept if each.shape[1:] == (2 * 56,))
    assert rows == case["expert_ids"].numel()


FORMS = {
    "plain": lambda case: case,
    "up_apart": with_up_apart,
    "scaled_inputs": lambda case: case.but(scale_inputs=True),
    "fp8": in_fp8,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
def test_a_late_wgrad_changes_no_bit_and_repeats_no_product(device, dtype, form):
    case = FORMS[form](experts_case(device, dtype, hidden=48, inner=32, extras=True, ranks={"gate_up": 8, "down": 8}))
    early = []

    def in_two_calls(x, **arguments):
        out = case.operator(x=(x := x.clone()), **arguments)
        late_wgrad.call_before(out, x, lambda dx, dw: early.append({"x": dx.clone(), "expert_weights": dw.clone()}))
        return out

    with FlopCounterMode(display=False) as two:
        got = case.run(in_two_calls)
    with FlopCounterMode(display=False) as one:
        want = case.run()
    assert_identical(got, want)
    assert_identical(early[0], {name: want[name] for name in early[0]})
    assert two.get_total_flops() == one.get_total_flops()


def test_fake_kernels_describe_the_operators(device):
    with Recorder() as recorder:
        experts_case(device, k=3).run(partial(through_a_mirror, IN_PARTS))
    ours = [call for call in recorder.primitives if call[0].name().endswith(("_copies", "_message"))]
    assert len({operator for operator, *_ in ours}) == 5
    for operator, args, kwargs in ours:
        with torch.no_grad():
            torch.library.opcheck(operator, args, kwargs, test_utils="test_faketensor")
