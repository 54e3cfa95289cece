"""The rules that every operator keeps: accuracy, registration, compilation, graphs, streams and reproducibility."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import (
    FORMS,
    HALF_TYPES,
    TOLERANCE,
    Recorder,
    addmm_case,
    assert_close,
    assert_identical,
    experts_case,
    grouped_case,
    raises_naming,
    reordered,
)
from support_finalize import finalize_case
from support_router import ROUTER_OPERATORS, router_case


@pytest.fixture(params=["moe_experts", "lora", *FORMS, "addmm", "finalize", *ROUTER_OPERATORS])
def build(request):
    """Makes a call of each operator in turn. Calls with the same `rows` differ in values and groups, not in shapes."""

    def build(device, dtype=torch.bfloat16, rows=232, width=72):
        if request.param in ROUTER_OPERATORS:
            return router_case(device, request.param, dtype, rows, width)
        if request.param in ("moe_experts", "lora"):
            ranks = {"gate_up": 12, "down": 16} if request.param == "lora" else None
            case = experts_case(device, dtype, tokens=rows, hidden=width, k=3, extras=True, ranks=ranks)
            case = case.map(reordered, "down")
            case["expert_ids"][: torch.randint(rows // 2, ()), 0] = -1
            return case
        *sizes, spare = torch.tensor([0, *sorted(torch.randint(rows, (5,)).tolist()), rows]).diff().tolist()
        if request.param == "addmm":
            return addmm_case(device, "ragged_m", dtype, source_type=dtype, sizes=sizes, spare=spare, k=width)
        if request.param == "finalize":
            return finalize_case(device, dtype, sizes=sizes, spare=spare, k=width)
        m = rows if request.param == "batched" else 40
        return grouped_case(device, request.param, dtype, sizes=sizes, spare=spare, m=m, k=width, bias=True)

    return build


def registered(case):
    return getattr(torch.ops.moefuse, case.operator.__name__)


def as_in_schema(arguments):
    """A schema takes a scale that is a tensor under a name of its own."""
    rows = {name for name in ("alpha", "beta") if torch.is_tensor(arguments.get(name))}
    return {f"row_{name}" if name in rows else name: value for name, value in arguments.items()}


@pytest.mark.parametrize("build", ["moe_experts", *FORMS, "addmm", "softmax_grad", "softmax_grad_front"], indirect=True)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_error_is_at_most_twice_that_of_eager_pytorch(device, build, dtype):
    case = build(device, dtype, rows=600, width=264)
    ours, eager, exact = case.run(), case.map(torch.Tensor.cpu).run(case.reference), case.exact()
    for name, want in exact.items():
        error = ((eager[name] - want).norm() / want.norm()).item()
        assert_close(ours[name], want, max(2 * error, TOLERANCE[torch.float32]), name)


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


def test_opcheck(device, build):
    case = build(device).training()
    operator = registered(case).default
    positional = [argument.name for argument in operator._schema.arguments if not argument.kwarg_only]
    keywords = {name: value for name, value in as_in_schema(case.keywords).items() if name not in positional}
    torch.library.opcheck(operator, tuple(case.keywords[name] for name in positional), keywords)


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
