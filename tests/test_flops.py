"""What PyTorch's tools see of the GEMMs: FLOP counts, and the operators that a selective checkpoint saves."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import moefuse
from support import Recorder, experts_case
from support_compare import assert_identical

T, K, E, H, INNER, RANK = 24, 2, 4, 32, 16, 8
MATRIX = 2 * T * K * H * INNER  # FLOPs of one product with one [I, H] matrix of each expert


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def layer(device, **options):
    return experts_case(device, tokens=T, k=K, experts=E, hidden=H, inner=INNER, **options)


@pytest.mark.parametrize(
    ("options", "trained", "forward", "backward"),
    [
        ({}, ["x", "gate_up", "down"], 3, 6),
        ({}, ["x"], 3, 3),
        ({}, ["down"], 3, 1),
        ({}, ["gate_up"], 3, 3),
        ({"activation": "relu"}, ["x", "gate_up", "down"], 2, 4),
    ],
)
def test_the_layer_counts_the_products_that_run(device, options, trained, forward, backward):
    arguments = layer(device, **options).arguments
    arguments = {name: each.detach() if torch.is_tensor(each) else each for name, each in arguments.items()}
    for name in trained:
        arguments[name].requires_grad_()
    assert flops(lambda: moefuse.moe_experts(**arguments)) == forward * MATRIX
    assert flops(moefuse.moe_experts(**arguments).sum().backward) == backward * MATRIX


@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"ranks": {"gate_up": RANK, "down": RANK}}], ids=str)
def test_other_forms_of_the_layer(options):
    factors = 2 * T * K * RANK * (2 * H + 3 * INNER) * ("ranks" in options)
    arguments = layer("cpu", **options).training().arguments
    assert flops(lambda: moefuse.moe_experts(**arguments).sum().backward()) == 3 * (3 * MATRIX + factors)


def test_the_grouped_products(device):
    a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in [(T * K, H), (E, H, INNER)])
    ends = torch.tensor([5, 5, 30, T * K], dtype=torch.int32, device=device)
    assert flops(lambda: moefuse.grouped_mm(a, b, offs=ends).sum().backward()) == 3 * MATRIX
    source = torch.randn(T * K, INNER, device=device)
    assert flops(lambda: moefuse.grouped_addmm(source, a, b, offs=ends).sum().backward()) == 3 * MATRIX
    with torch.no_grad():
        assert flops(lambda: moefuse.grouped_addmm_(source, a, b, offs=ends)) == MATRIX


def test_a_sparse_product_counts_its_blocks(device):
    module = moefuse.nn.BlockSparseLinear(moefuse.BlockSparseLayout(torch.ones(3, 3).tril().bool(), 16), device=device)
    x = torch.randn(T, 48, device=device, requires_grad=True)
    assert flops(lambda: module(x).sum().backward()) == 3 * 2 * T * 6 * 16 * 16


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("saves", "forwards"), [(True, 1), (False, 2)])
def test_a_selective_checkpoint_saves_the_named_operators(device, saves, forwards, compiles):
    case, recorder = layer(device), Recorder()
    policy = partial(create_selective_checkpoint_contexts, moefuse.GEMM_OPERATORS if saves else [])

    def model(**arguments):
        return checkpoint(lambda: moefuse.moe_experts(**arguments).tanh(), use_reentrant=False, context_fn=policy)

    def record(graph, _inputs):
        recorder.primitives += [(node.target,) for node in graph.graph.nodes]
        return graph

    want = case.run(lambda **arguments: moefuse.moe_experts(**arguments).tanh())
    if compiles:
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        torch.compiler.reset()
        backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
        got = case.run(torch.compile(model, fullgraph=True, backend=backend))
    else:
        with recorder:
            got = case.run(model)
    assert_identical(got, want)
    assert sum(call[0] in moefuse.GEMM_OPERATORS for call in recorder.primitives) == forwards
