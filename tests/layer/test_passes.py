"""What backward computes and keeps, the range of fp16, and the layer under `torch.func`."""

import ctypes
import gc
import platform
from functools import partial

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

import moefuse
from moefuse._layer.arguments import LEAVES, Kept, Layer
from support import Case, Recorder, experts_case, grouped_case, reordered, with_up_apart
from support_compare import assert_close


def asked_for(run):
    with Recorder() as recorder:
        run()
    ((_, arguments, _),) = recorder.primitives
    wanted = arguments[len(Layer._fields) + 1 + len(Kept._fields) :]
    return {name for name, wants in zip(LEAVES, wanted, strict=False) if wants}


def test_a_pass_computes_only_what_it_asks_for(device):
    case = experts_case(device, extras=True).training()
    out = case.but(x=case["x"] * 1, down=case["down"] * 1).forward()
    assert asked_for(lambda: torch.autograd.grad(out, case["x"], case.grad, retain_graph=True)) == {"x"}
    stacks = [case["gate_up"], case["down"]]
    assert asked_for(lambda: torch.autograd.grad(out, stacks, case.grad, retain_graph=True)) == {"gate_up", "down"}
    assert asked_for(lambda: out.backward(case.grad, retain_graph=True, inputs=[case["down_bias"]])) == {"down_bias"}
    assert asked_for(lambda: out.backward(case.grad)) == set(case.differentiable) - {"shared"}


def test_pytorchs_zero_bubble_passes_add_to_main_grad_once(device):
    case = experts_case(device)
    want, case = case.exact(), case.but(accumulate_into_main_grad=True).training("x", "gate_up", "down")
    stacks = [case["gate_up"], case["down"]]
    for stack in stacks:
        stack.main_grad, stack.grad_added_to_main_grad = torch.zeros_like(stack, dtype=torch.float32), False
    out = case.forward()  # Held, since the passes of PyTorch 2.11 keep no `autograd.Function`'s node alive.
    _, groups = stage_backward_input([out.clone()], [case.grad], [case["x"]], iter(stacks))
    assert not any(stack.main_grad.any() for stack in stacks)
    stage_backward_weight(iter(stacks), groups)
    for name in "gate_up", "down":
        assert_close(case[name].main_grad.cpu(), want[name], case.tolerance, name)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_pass_tells_apart_the_leaves_that_it_asks_for(device, mode):
    case = experts_case(device, extras=True).training()
    out = case.forward()
    with mode():
        for name in set(case.differentiable) - {"shared"}:
            assert asked_for(partial(torch.autograd.grad, out, case[name], case.grad, retain_graph=True)) == {name}
        case["down"].requires_grad_(False)
        assert asked_for(lambda: torch.autograd.grad(out, case["x"], case.grad)) == {"x"}


def test_a_split_backward_adds_to_main_grad_once(device):
    case = experts_case(device, accumulate_into_main_grad=True).training()
    for name in "gate_up", "down":
        case[name].main_grad = torch.zeros_like(case[name], dtype=torch.float32)
    out = case.forward()
    out.backward(case.grad, retain_graph=True, inputs=[case["x"]])
    assert not case["down"].main_grad.any()
    out.backward(case.grad, inputs=[case["gate_up"], case["down"]])
    want = experts_case(device).but(case.grad, **{name: case[name].detach() for name in case.tensors}).exact()
    for name in "gate_up", "down":
        assert_close(case[name].main_grad, want[name], case.tolerance, name)


def test_a_retained_graph_keeps_h(device):
    case = experts_case(device).training()
    out = case.forward()
    first, second = (
        torch.autograd.grad(out, case["gate_up"], case.grad, retain_graph=keep)[0] for keep in (True, False)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize(("gradient", "routing"), [(4e4, 0.02), (1e3, 1e-4), (1e3, 0.0)])
def test_fp16_has_the_range_of_a_layer_that_weighs_the_gradient_first(device, gradient, routing):
    case = experts_case(device, torch.float16, hidden=256, inner=128, ranks={"down": 8})
    case = case.but(case.grad.clamp(-1.5, 1.5) * gradient, expert_weights=case["expert_weights"] * routing)
    if routing < 1e-3:
        case = case.map(lambda weights: weights / 8, "gate_up", "down")
    got, want = case.run(), case.exact()
    for name in "expert_weights", "down", *(["x"] if routing > 1e-3 else []):
        assert_close(got[name], want[name], 3e-3, name)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_grad_and_vmap(device):
    case = experts_case(device, torch.float32, tokens=12)

    def loss(x, down):
        return (case.but(x=x, down=down).forward() * case.grad).sum()

    samples = torch.stack([case["x"], case["x"].flip(0)])
    by_sample = torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(samples, case["down"])
    for x, d_x, d_down in zip(samples, *by_sample, strict=True):
        want = case.but(x=x).exact()
        assert_close(d_x, want["x"], case.tolerance)
        assert_close(d_down, want["down"], case.tolerance)

    down = case["down"].clone().requires_grad_()
    torch.vmap(loss, (0, None))(samples, down).sum().backward()
    assert_close(down.grad, by_sample[1].sum(0).double(), case.tolerance)


def test_grad_of_a_product(device):
    case = grouped_case(device, "ragged_m", torch.float32)
    got = torch.func.grad(lambda b: (case.but(mat_b=b).forward() * case.grad).sum())(case["mat_b"])
    assert_close(got, case.exact()["mat_b"], case.tolerance)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc for the size of the heap")
def test_calls_leak_no_host_memory():
    class Heap(ctypes.Structure):
        _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]

    measure = ctypes.CDLL(None).mallinfo2
    measure.restype = Heap
    case = experts_case("cpu", tokens=1, hidden=8, inner=8, experts=1, k=1)

    def in_use_after(calls):
        for _ in range(calls):
            case.run()
        gc.collect()
        return measure().in_use

    before = in_use_after(200)
    assert in_use_after(2000) - before < 2000 * 16


def test_a_failed_allocation_raises_quietly(device, capfd):
    a, b = (torch.zeros(shape, device=device, dtype=torch.bfloat16) for shape in ((2**24, 0), (1, 0, 2**24)))
    error, words = (
        (torch.OutOfMemoryError, "CUDA out of memory") if device == "cuda" else (RuntimeError, "can't allocate")
    )
    with pytest.raises(error, match=words):
        moefuse.grouped_mm(a, b, offs=torch.tensor([0], device=device))
    assert not capfd.readouterr().err


def test_a_green_context_stays_current(cuda):
    green = pytest.importorskip("torch.cuda.green_contexts")
    case = experts_case(cuda)
    want = case.forward()
    context = green.GreenContext.create(num_sms=32, device_id=torch.cuda.current_device())
    context.set_context()
    got = case.forward()
    context.pop_context()
    assert torch.equal(got, want)


@pytest.mark.parametrize("layout", [torch.clone, reordered], ids=["by_rows", "by_columns"])
@pytest.mark.parametrize("form", [Case.but, with_up_apart], ids=["joined", "apart"])
def test_a_wide_wgrad_sorts_its_tokens_in_halves(cuda, layout, form):
    form(experts_case(cuda, sizes=[40, 0, 90], hidden=328, inner=4096).map(layout, "gate_up", "down")).check()
