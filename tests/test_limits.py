"""A size past a stated limit is refused at once. The arguments are expanded, so any copy of one would show."""

import pytest
import torch

import moefuse
from moefuse import nn, quant
from support import Recorder
from support_compare import raises_naming

finalize = moefuse.grouped_matmul_finalize_routing
EXPERTS, TOP_K, HIDDEN, WIDTH, SLOTS = 4096, 64, 2**22 - 1, 2**30, 2**31 - 1


def layer(new, tokens=2**24, k=2, experts=4, hidden=64, inner=64, **options):
    routing = new(tokens, k, dtype=torch.int64), new(tokens, k)
    weights = new(experts, 2 * inner, hidden), new(experts, hidden, inner)
    return moefuse.moe_experts(new(tokens, hidden), *routing, *weights, **options)


def product(new, operator=moefuse.grouped_mm, groups=4, m=2**24, k=64, n=64):
    return operator(new(m, k), new(groups, k, n), offs=new(groups, dtype=torch.int64))


def addmm(new, **sizes):
    return product(new, lambda a, b, offs: moefuse.grouped_addmm(new(len(a), b.shape[2]), a, b, offs=offs), **sizes)


def finalized(new, **sizes):
    def call(a, b, offs):
        return finalize(a, b, offs, row_index=new(len(a), dtype=torch.int64))

    return product(new, call, **sizes)


def quantized(new, tokens, k):
    module = nn.QuantizedExperts(2, 32, 32, 8, device=new().device)
    return module(new(tokens, 32), new(tokens, k, dtype=torch.int64), new(tokens, k))


CALLS = {
    "layer_experts": (EXPERTS, lambda new: layer(new, experts=EXPERTS + 1)),
    "layer_top_k": (TOP_K, lambda new: layer(new, k=TOP_K + 1)),
    "layer_slots": (SLOTS, lambda new: layer(new, tokens=2**25, k=64)),
    "layer_hidden": (HIDDEN, lambda new: layer(new, hidden=HIDDEN + 1)),
    "layer_inner": (HIDDEN, lambda new: layer(new, inner=2**21)),
    "layer_rank": (2**16, lambda new: layer(new, down_lora_a=new(4, 2**20 + 1, 64), down_lora_b=new(4, 64, 2**20 + 1))),
    "quantized_top_k": (TOP_K, lambda new: quantized(new, 2**24, TOP_K + 1)),
    "quantized_slots": (SLOTS, lambda new: quantized(new, 2**25, 64)),
    **{
        f"{call.__name__}_{axis}": (limit, lambda new, call=call, sizes={axis: limit + 1}: call(new, **sizes))
        for call in (product, addmm, finalized)
        for axis, limit in {"groups": EXPERTS, "m": WIDTH, "k": WIDTH, "n": WIDTH}.items()
    },
    "output_rows": (WIDTH, lambda new: finalize(new(8, 8), new(1, 8, 8), new(1, dtype=torch.int64), output_bs=2**32)),
    "route_experts": (EXPERTS, lambda new: moefuse.route(new(2**24, EXPERTS + 1), 2)),
    "route_top_k": (TOP_K, lambda new: moefuse.route(new(2**24, 128), TOP_K + 1)),
    "route_slots": (SLOTS, lambda new: moefuse.route(new(2**25, 128), 64)),
    "balance_slots": (SLOTS, lambda new: moefuse.balance_loss(new(2**25, 64), new(2**25, 64, dtype=torch.int64))),
    "z_loss_tokens": (SLOTS, lambda new: moefuse.z_loss(new(2**31, 8), new(2**31, dtype=torch.int64))),
    "quantize_rows": (SLOTS, lambda new: quant.quantize_per_token(new(2**31, 8))),
}


@pytest.mark.parametrize("modes", [False, True], ids=["plain", "autocast_and_deterministic"])
@pytest.mark.parametrize("name", CALLS)
def test_a_size_past_its_limit_is_refused_before_anything_is_allocated(device, name, modes, request):
    def new(*shape, dtype=torch.float32):
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    class Thrifty(Recorder):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "aten" and not operator.is_view:
                assert all(each.numel() < 2**20 for each in args if torch.is_tensor(each)), f"{operator} would allocate"
            return super().__torch_dispatch__(operator, types, args, kwargs)

    if modes:
        request.getfixturevalue("deterministic")
    limit, call = CALLS[name]
    with torch.autocast(device, enabled=modes), Thrifty(), raises_naming(str(limit)):
        call(new)
