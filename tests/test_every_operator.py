"""The rules that every operator keeps: derivatives, registration, compilation, graphs, streams and reproducibility."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from support import Recorder, experts_case, reordered
from support_compare import assert_close, assert_identical, raises_naming
from support_operators import FP8, OPERATORS, operator_case
from support_sparse import with_tables


@pytest.fixture(params=[*OPERATORS, FP8[0]])
def build(request):
    return partial(operator_case, request.param)


def registered(case):
    return getattr(torch.ops.moefuse, case.operator.__name__)


def as_in_schema(arguments):
    """A schema takes a scale that is a tensor under a name of its own, and a layout as its tables and sizes."""
    arguments = with_tables(arguments)
    rows = {name for name in ("alpha", "beta") if torch.is_tensor(arguments.get(name))}
    return {f"row_{name}" if name in rows else name: value for name, value in arguments.items()}


def test_gradient_of_a_sum(device, build):
    case = build(device)
    case.but(grad=case.grad.new_ones(()).expand_as(case.grad)).check()


def test_inputs_are_left_alone(device, build):
    case = build(device)
    before = {name: case[name].clone() for name in [*case.tensors, "grad"]}
    case.run()
    assert_identical({name: case[name] for name in before}, before)


def test_backward_can_be_repeated(device, build):
    def after_one_backward(**arguments):
        result = case.operator(**arguments)
        result.backward(-case.grad, retain_graph=True)
        return result

    case = build(device)
    assert_identical(case.run(after_one_backward), case.run())


def test_a_second_derivative_is_right_or_refused(device, build):
    case = build(device, torch.float32, rows=20, width=16)

    def curvature(operator):
        leaves = case.training()
        inputs = [leaves[name] for name in case.differentiable]
        loss = leaves.forward(operator).square().sum()
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        # With the loss in the sum, a gradient that merely lost its history would pass for a constant.
        return torch.autograd.grad(loss + sum(gradient.square().sum() for gradient in gradients), inputs)

    try:
        got = curvature(case.operator)
    except RuntimeError as error:
        assert "has no second derivative" in str(error)
    else:
        for name, ours, want in zip(case.differentiable, got, curvature(case.reference), strict=True):
            assert_close(ours, want, 1e-4, name)


def test_forward_mode_is_refused(build):
    case = build("cpu", torch.float32, rows=20, width=16)
    name, want = case.differentiable[0], case.forward()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda tensor: case.but(**{name: tensor}).forward(), (case[name],), (case[name],))
    with forward_ad.dual_level():
        assert torch.equal(case.forward(), want)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            case.but(**{name: forward_ad.make_dual(case[name], case[name])}).forward()


def test_the_result_may_be_changed_in_place(device, build):
    case = build(device)
    outcome = case.run(lambda **arguments: case.operator(**arguments).neg_())
    assert_identical({name: -tensor for name, tensor in outcome.items()}, case.run())


def test_activation_checkpointing(device, build):
    case = build(device)
    assert_identical(case.run(lambda **kw: checkpoint(case.operator, use_reentrant=False, **kw)), case.run())


def test_backward_ignores_the_autocast_around_it(device, build):
    case = build(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        got = case.run(torch.autocast(device, enabled=False)(case.operator))
    assert_identical(got, case.run())


def test_a_tensor_on_another_device_is_named(device, build):
    case = build(device)
    elsewhere = "cpu" if device == "cuda" else "meta"
    for name in case.tensors if len(case.tensors) > 1 else ():
        with raises_naming(name.removesuffix("_"), device, elsewhere):
            case.but(**{name: case[name].to(elsewhere)}).forward()
    case.check()


def test_fp64_is_for_the_cpu_alone(cuda, build):
    case = build(cuda, torch.float64)
    with raises_naming(next(iter(case.keywords)), "float64"):
        case.forward()


def test_torch_ops_has_the_same_operator(device, build):
    case = build(device)
    assert_identical(case.run(lambda **kw: registered(case)(**as_in_schema(kw))), case.run())


def test_meta_tensors_give_shapes_and_types(build):
    case = build("cpu")
    meta = case.map(lambda tensor: tensor.to("meta")).run()
    for name, real in case.run().items():
        assert (meta[name].shape, meta[name].dtype) == (real.shape, real.dtype), name


@pytest.mark.parametrize("build", [*OPERATORS, *FP8], indirect=True)
def test_opcheck(device, build):
    case = build(device).training()
    operator = registered(case).default
    positional = [argument.name for argument in operator._schema.arguments if not argument.kwarg_only]
    keywords = as_in_schema(case.keywords)
    torch.library.opcheck(operator, tuple(keywords.pop(name) for name in positional), keywords)


@pytest.mark.parametrize("build", [*OPERATORS, *FP8], indirect=True)
def test_fake_kernels_describe_the_primitives(device, build):
    with Recorder() as recorder:
        build(device).run()
    assert recorder.primitives
    for primitive, args, kwargs in recorder.primitives:
        with torch.no_grad():
            torch.library.opcheck(primitive, args, kwargs, test_utils="test_faketensor")


def test_one_compilation_serves_every_size(device, build):
    torch.compiler.reset()
    first, *others = (build(device, rows=rows) for rows in (232, 2, 17, 1001))
    compiled = torch.compile(first.operator, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(first.run(compiled), first.run())
    with torch.compiler.set_stance("fail_on_recompile"):
        for case in others:
            assert_identical(case.run(compiled), case.run())


@pytest.mark.parametrize("build", ["moe_experts", "ragged_m"], indirect=True)
def test_compilation_under_autocast(device, build):
    torch.compiler.reset()
    case = build(device, torch.float32)
    autocast = torch.autocast(device, torch.bfloat16)
    compiled = torch.compile(case.operator, fullgraph=True, backend="aot_eager")
    assert_identical(case.run(autocast(compiled)), case.run(autocast(case.operator)))


def test_inductor(device):
    torch.compiler.reset()
    case = experts_case(device).map(reordered, "down")
    case.check(torch.compile(case.operator, fullgraph=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_graph_replays_on_other_groups(cuda, build, dtype):
    case = build(cuda, dtype, rows=1000)
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = case.run()
    for _ in range(3):
        other = build(cuda, dtype, rows=1000)
        want = other.run()
        for name in [*case.tensors, "grad"]:
            case[name].copy_(other[name])
        graph.replay()
        assert_identical(captured, want)


def test_work_runs_on_the_current_stream(cuda, build):
    case = build(cuda)
    want, late = case.run(), case.map(torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The inputs arrive tens of milliseconds from now: a kernel on another stream would read zeros.
        torch.cuda._sleep(50_000_000)
        for name in [*case.tensors, "grad"]:
            late[name].copy_(case[name])
        got = late.run()
    torch.cuda.synchronize()
    assert_identical(got, want)


def test_streams_share_nothing(cuda, build):
    cases = [build(cuda, rows=rows, width=264) for rows in (4000, 1500, 100)]
    wanted, streams = [case.run() for case in cases], [torch.cuda.Stream() for _ in cases]
    # The streams queue up behind one event, so that their kernels do meet on the GPU.
    torch.cuda._sleep(50_000_000)
    outcomes = []
    for case, stream in zip(cases, streams, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outcomes.append([case.run() for _ in range(4)])
    torch.cuda.synchronize()
    for repeats, want in zip(outcomes, wanted, strict=True):
        for got in repeats:
            assert_identical(got, want)


def test_work_runs_on_the_tensors_own_gpu(cuda, build):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    build("cuda:0").check()
    build("cuda:1").check()
    assert torch.cuda.current_device() == 0


def test_the_first_call_of_a_thread(device, build):
    # A new thread has no CUDA context yet, and with a warm allocator nothing else gives it one.
    case = build(device)
    want = case.run()
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(case.run).result(), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_same_inputs_give_the_same_bits(device, build, dtype):
    case = build(device, dtype, rows=5000 if device == "cuda" else 232)
    first = case.run()
    for _ in range(4):
        assert_identical(case.run(), first)
