"""The layer's backward adds its weight gradients to `main_grad` buffers, by Megatron's convention."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moefuse
from support import FLOAT_TYPES, Recorder, embedded, experts_case, reordered
from support_compare import TOLERANCE, assert_close, assert_identical, raises_naming

WEIGHTS = ("gate_up", "down")


def accumulating(device, dtype=torch.bfloat16, *, layout=torch.clone, **options):
    """A call whose weights have buffers full of noise, and what those should hold after one backward pass."""
    case = experts_case(device, dtype, **{"sizes": [130, 0, 50, 260, 1], "extras": True} | options)
    exact = case.exact()
    case = case.training().but(accumulate_into_main_grad=True)
    for name in WEIGHTS:
        noise = torch.randn(case[name].shape, dtype=torch.promote_types(dtype, torch.float32)).to(device)
        case[name].main_grad = layout(noise)
    return case, {name: case[name].main_grad.double() + exact[name].to(device) for name in WEIGHTS}


def buffers(case):
    return {name: case[name].main_grad for name in WEIGHTS}


def assert_added(got, want, tolerance=TOLERANCE[torch.bfloat16]):
    for name in want:
        assert_close(got[name], want[name], tolerance, f"{name}.main_grad")


def passing_transposes(case):
    """The same call on `.mT` views of parameters that are stored the other way round, and those parameters."""
    parameters = {name: torch.nn.Parameter(case[name].detach().mT.contiguous()) for name in WEIGHTS}
    for name, parameter in parameters.items():
        parameter.main_grad = case[name].main_grad.mT
    return case.but(**{name: parameter.mT for name, parameter in parameters.items()}), parameters


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("layout", [torch.clone, reordered], ids=["row_major", "column_major"])
@pytest.mark.parametrize("transposes", [False, True], ids=["parameters", "transposes"])
def test_gradients_are_added_in_either_storage_order(device, transposes, layout, dtype):
    case, want = accumulating(device, dtype, layout=layout)
    got, idle = buffers(case), case["down"].main_grad[1].clone()
    ordinary = case.but(accumulate_into_main_grad=False).run()
    case, parameters = passing_transposes(case) if transposes else (case, {name: case[name] for name in WEIGHTS})
    case.forward().backward(case.grad)

    assert_added(got, want, TOLERANCE[dtype])
    assert_identical({"idle expert": got["down"][1]}, {"idle expert": idle})
    assert all(parameter.grad is None for parameter in parameters.values())
    for name in set(case.differentiable) - set(WEIGHTS):
        assert_close(case[name].grad, ordinary[name], TOLERANCE[dtype], name)


def test_wide_experts(cuda):
    case, want = accumulating(cuda, hidden=24, inner=8200)
    case.forward().backward(case.grad)
    assert_added(buffers(case), want)


def test_fp64_on_the_cpu():
    torch.manual_seed(0)
    case, want = accumulating("cpu", torch.float64, ranks={"gate_up": 8, "down": 8})
    case.forward().backward(case.grad)
    assert_added(buffers(case), want, TOLERANCE[torch.float64])


def test_the_sums_are_not_rounded_to_the_weights_type(device):
    case, _ = accumulating(device, layout=torch.zeros_like)
    # Under autocast, fp32 weights get the same products' unrounded sums.
    wide = case.but(accumulate_into_main_grad=False).map(torch.Tensor.float, *WEIGHTS)
    once = wide.run(torch.autocast(device, torch.bfloat16)(case.operator))
    for _ in range(3):
        case.forward().backward(case.grad)
    assert_added(buffers(case), {name: 3 * once[name] for name in WEIGHTS}, TOLERANCE[torch.float32])


@pytest.mark.parametrize("tokens", [0, 1])
def test_few_tokens(device, tokens):
    case, want = accumulating(device, sizes=None, tokens=tokens)
    case.forward().backward(case.grad)
    assert_added(buffers(case), want)


@pytest.mark.parametrize("transposes", [False, True], ids=["parameters", "transposes"])
@pytest.mark.parametrize("hook_adds", [False, True], ids=["hook_trusts_the_flag", "hook_adds_anyway"])
def test_hooks_like_megatrons_find_a_gradient_and_a_flag(device, hook_adds, transposes):
    case, want = accumulating(device)
    got = buffers(case)
    case, parameters = passing_transposes(case) if transposes else (case, {name: case[name] for name in WEIGHTS})
    seen = {}

    def watch(name, parameter):
        def hook(*_):
            seen[name] = parameter.grad_added_to_main_grad, parameter.grad.is_sparse and parameter.grad._nnz() == 0
            if hook_adds:
                parameter.main_grad.add_(parameter.grad.data)
            parameter.grad = None

        parameter.grad_added_to_main_grad = False
        accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
        accumulator.register_hook(hook)
        return accumulator

    accumulators = [watch(name, parameter) for name, parameter in parameters.items()]  # noqa: F841 - They hold the hooks.
    (case.forward() + case.forward()).backward(case.grad / 2)
    assert seen == dict.fromkeys(WEIGHTS, (True, True))
    assert_added(got, want)


def test_another_use_of_a_weight_keeps_its_gradient(device):
    case, want = accumulating(device)
    case["down"].grad_added_to_main_grad = False
    ((case.forward() * case.grad).sum() + case["down"].sum()).backward()
    assert_added(buffers(case), want)
    assert (case["down"].grad == 1).all()


def test_nothing_of_a_weights_size_is_allocated(cuda):
    case, _ = accumulating(cuda, sizes=[1] * 16, hidden=256, inner=128)
    for name in WEIGHTS:
        case[name].grad_added_to_main_grad = False
    result = case.forward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result.backward(case.grad)
    assert torch.cuda.max_memory_allocated() - before < case["down"].nbytes / 2


def test_the_fake_kernel_describes_the_primitive(device):
    case, _ = accumulating(device)
    result = case.forward()
    with Recorder() as recorder:
        result.backward(case.grad)
    ((primitive, args, kwargs),) = recorder.primitives
    with torch.no_grad():
        torch.library.opcheck(primitive, args, kwargs, test_utils=("test_schema", "test_faketensor"))


def test_a_frozen_weight_and_inference_need_no_buffer(device):
    case, want = accumulating(device)
    case = case.map(torch.Tensor.detach, "gate_up")
    case.forward().backward(case.grad)
    assert_added({"down": case["down"].main_grad}, {"down": want["down"]})
    with torch.no_grad():
        assert_identical({"result": case.training().forward()}, {"result": case.forward()})


def test_the_buffer_may_be_replaced_before_backward(device):
    case, want = accumulating(device)
    result = case.forward()
    case["down"].main_grad = case["down"].main_grad.clone()
    version = case["down"].main_grad._version
    result.backward(case.grad)
    assert_added(buffers(case), want)
    assert case["down"].main_grad._version > version


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_missing_buffer_is_named_by_forward(device, name):
    case, _ = accumulating(device)
    for stranger in (case[name] * 1, case[name].detach().requires_grad_()):
        with raises_naming(name, "main_grad"):
            case.but(**{name: stranger}).forward()


WRONG = {
    "type": (torch.Tensor.bfloat16, "float32", "bfloat16"),
    "shape": (lambda buffer: buffer[:4], "4", "5"),
    "flat": (torch.flatten, "shape"),
    "padded": (lambda buffer: embedded(buffer, padding=8), "contiguous"),
    "misaligned": (lambda buffer: embedded(buffer, offset=1), "16", "4"),
    "expanded": (lambda buffer: buffer[:1].expand_as(buffer), "contiguous"),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("wrong", WRONG.values(), ids=WRONG)
def test_a_wrong_buffer_is_named_and_nothing_is_added(device, wrong, name):
    spoil, *details = wrong
    case, _ = accumulating(device)
    case[name].main_grad = spoil(case[name].main_grad)
    before = {key: buffer.clone() for key, buffer in buffers(case).items()}
    with raises_naming(name, "main_grad", *details):
        case.forward().backward(case.grad)
    assert_identical(buffers(case), before)


def test_a_buffer_on_another_device_is_named(device):
    case, _ = accumulating(device)
    case["down"].main_grad = case["down"].main_grad.to("cpu" if device == "cuda" else "meta")
    with raises_naming("down", "main_grad", "device"):
        case.forward().backward(case.grad)


def test_the_two_buffers_must_be_two(device):
    case, _ = accumulating(device, activation="relu", hidden=40, inner=40)
    case["down"].main_grad = case["gate_up"].main_grad
    with raises_naming("gate_up", "down", "overlap"):
        case.forward().backward(case.grad)


def test_no_second_derivative(device):
    case, _ = accumulating(device)
    with raises_naming("create_graph"):
        torch.autograd.grad(case.forward(), case["x"], case.grad, create_graph=True)


CALLERS = {
    "torch_ops": lambda **kw: torch.ops.moefuse.moe_experts(**kw),
    "checkpoint": lambda **kw: checkpoint(moefuse.moe_experts, use_reentrant=False, **kw),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_other_ways_to_call(device, caller):
    case, want = accumulating(device)
    case.forward(caller).backward(case.grad)
    assert_added(buffers(case), want)


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("caller", [moefuse.moe_experts, CALLERS["checkpoint"]], ids=["plain", "checkpoint"])
def test_one_compiled_graph_serves_each_layers_buffers(device, caller, backend):
    def model(arguments, parameters):
        return -caller(**arguments | {name: each.mT for name, each in parameters.items()})

    torch.compiler.reset()
    compiled, layers, total = torch.compile(model, fullgraph=True, backend=backend), [], 0
    for _ in range(2):
        case, want = accumulating(device)
        _, parameters = passing_transposes(case)
        total = total - (compiled(case.arguments, parameters) * case.grad).sum()
        layers.append((case, want, parameters))
    total.backward()
    for case, want, parameters in layers:
        assert_added(buffers(case), want)
        assert all(parameter.grad is None for parameter in parameters.values())


def test_a_compiled_graph_takes_views_and_two_passes(device):
    case, want = accumulating(device)
    viewing, parameters = passing_transposes(case)
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):
        out = torch.compile(moefuse.moe_experts, fullgraph=True, backend="aot_eager")(**viewing.arguments)
        out.backward(case.grad, inputs=[case["x"]], retain_graph=True)
        out.backward(case.grad, inputs=list(parameters.values()))
    assert_added(buffers(case), want)
    assert all(parameter.grad is None for parameter in parameters.values())


def test_a_graph_adds_on_every_replay(cuda):
    case, want = accumulating(cuda)
    for name in WEIGHTS:
        case[name].grad_added_to_main_grad = False

    def quarter_step():
        torch.autograd.grad(case.forward(), [case[name] for name in WEIGHTS], case.grad / 4)

    quarter_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quarter_step()
    for _ in range(3):
        graph.replay()
    assert_added(buffers(case), want)


def test_the_module_has_the_option(device):
    experts = moefuse.nn.Experts(5, 72, 40, accumulate_into_main_grad=True, device=device)
    case = experts_case(device, torch.float32).but(gate_up=experts.gate_up_proj, down=experts.down_proj)
    for name in WEIGHTS:
        case[name].main_grad = torch.zeros_like(case[name])
    with torch.autocast(device, torch.bfloat16):
        result = experts(case["x"], case["expert_ids"], case["expert_weights"])
    result.backward(case.grad.bfloat16())
    exact = case.exact()
    assert_added(buffers(case), {name: exact[name] for name in WEIGHTS})
