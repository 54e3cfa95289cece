"""FP8 gives the same bits under checkpoints, Inductor and CUDA graphs as in a plain call."""

import contextlib
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moefuse
from support import experts_case
from support_compare import assert_identical
from support_fp8 import in_fp8

either_way = pytest.mark.parametrize("casts", [contextlib.nullcontext, moefuse.fp8.cached_weights])


@pytest.fixture
def case(device, choose):
    choose(fp8_wgrad=1)
    case = in_fp8(experts_case(device, hidden=144, inner=48))
    return case.map(torch.nn.Parameter, *case.differentiable)


def step(case, operator=moefuse.moe_experts):
    out = operator(*[case[name] for name in case.tensors], precision="fp8")
    out.backward(case.grad)
    outcome = {"result": out.detach()}
    for name in case.differentiable:
        outcome[name], case[name].grad = case[name].grad, None
    return outcome


def selective(policy):
    def choose(_context, operator, *_arguments, **_options):
        return policy if operator.namespace == "moefuse" else CheckpointPolicy.PREFER_RECOMPUTE

    return {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, choose)}


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective_saving": selective(CheckpointPolicy.MUST_SAVE),
    "selective_recomputing": selective(CheckpointPolicy.MUST_RECOMPUTE),
}


@either_way
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints(case, kind, casts):
    def recomputed(*tensors, **options):
        return checkpoint(partial(moefuse.moe_experts, **options), *tensors, **CHECKPOINTS[kind])

    want = step(case)
    with casts():
        for _ in range(2):
            assert_identical(step(case, recomputed), want)


def test_inductor_follows_an_update_inside_cached_weights(case):
    torch.compiler.reset()
    compiled = torch.compile(moefuse.moe_experts, fullgraph=True)
    assert_identical(step(case, compiled), step(case))
    with moefuse.fp8.cached_weights():
        step(case, compiled)
        with torch.no_grad():
            case["down"].neg_()
        got = step(case, compiled)
    assert_identical(got, step(case))


@either_way
def test_a_graph_casts_the_weights_in_every_replay(cuda, force, casts):
    force(fp8_wgrad=1)
    case, other = (in_fp8(experts_case(cuda, tokens=1000, hidden=272, inner=144)) for _ in range(2))
    case, graph = case.map(torch.nn.Parameter, *case.differentiable), torch.cuda.CUDAGraph()
    with casts():
        step(case)
        with torch.cuda.graph(graph):
            captured = step(case)
    for name in [*case.tensors, "grad"]:
        case[name].data.copy_(other[name])
    graph.replay()
    assert_identical(captured, other.run())
