"""What `grouped_addmm` and `grouped_addmm_` compute, against the reference in fp64, and what they refuse."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from support import FLOAT_TYPES, FORMS, HALF_TYPES, LAYOUTS, addmm_case, random_cases, reordered, saved_bytes
from support_compare import TOLERANCE, assert_close, assert_identical, raises_naming

ADDMM_FORMS = [*FORMS, "plain"]
NUMBERS = {"alpha": -0.75, "beta": 1.5}

every_form = pytest.mark.parametrize("form", ADDMM_FORMS)
both_scales = pytest.mark.parametrize("scales", [NUMBERS, {}], ids=["numbers", "rows"])


def exact_result(case):
    return case.map(torch.Tensor.double, *case.differentiable).but(out_dtype=None).forward(case.reference)


@every_form
@pytest.mark.parametrize(
    "scales", [NUMBERS, {"alpha": 1}, {"beta": 1}, {}], ids=["numbers", "row_beta", "row_alpha", "rows"]
)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_numbers_and_row_scales(device, dtype, scales, form):
    assert addmm_case(device, form, dtype).but(**scales).check()["result"].dtype == torch.float32


@every_form
@pytest.mark.parametrize("source_type", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("out_type", [None, *FLOAT_TYPES], ids=str)
def test_the_result_is_rounded_once_to_its_own_type(device, out_type, source_type, form):
    case = addmm_case(device, form, source_type=source_type).but(out_dtype=out_type)
    result = case.forward()
    assert result.dtype == (out_type or source_type)
    assert_close(result, exact_result(case), TOLERANCE[result.dtype] / 4)


@every_form
@both_scales
@pytest.mark.parametrize(("source_type", "out_type"), [(torch.float64, None), (torch.bfloat16, torch.float64)], ids=str)
def test_fp64_keeps_its_precision_beside_narrow_operands(source_type, out_type, scales, form):
    torch.manual_seed(0)
    case = addmm_case("cpu", form, source_type=source_type).but(out_dtype=out_type, **scales)
    case["source"].div_(3)  # Fills the low bits.
    assert_close(case.forward(), exact_result(case), TOLERANCE[torch.float64])


@every_form
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout, form):
    # Expanded scales are equal, so their roundings do not average out.
    addmm_case(device, form).map(LAYOUTS[layout]).check(tolerance=TOLERANCE[torch.bfloat16])


@every_form
@pytest.mark.parametrize("alpha", [{"alpha": 0.5}, {}], ids=["number", "rows"])
def test_the_number_zero_keeps_the_source_unread(device, alpha, form):
    case = addmm_case(device, form).but(beta=0, **alpha)
    case["source"].fill_(torch.nan)
    want = exact_result(case)
    assert_close(case.forward(), want, TOLERANCE[torch.float32])
    assert not case.run()["source"].any()
    for layout in (torch.clone, reordered, LAYOUTS["every_other"]):
        assert_close(case.map(layout, "source").forward(moefuse.grouped_addmm_), want, TOLERANCE[torch.float32])


@every_form
@pytest.mark.parametrize(
    "empty", [{"m": 0}, {"k": 0}, {"n": 0}, {"sizes": [], "spare": 8}, {"sizes": [0, 0], "spare": 200}], ids=str
)
def test_empty_axes(device, empty, form):
    case = addmm_case(device, form, **empty)
    result = case.check()["result"]
    assert_identical({"source": case.forward(moefuse.grouped_addmm_)}, {"source": result})


def test_rows_of_no_group_keep_their_scaled_source(device):
    case = addmm_case(device, "ragged_m", sizes=[13, 0, 150], spare=141)
    case["mat_a"][163:] = torch.nan
    result = case.check()["result"]
    assert_identical({"rest": result[163:]}, {"rest": (case["beta"][:, None] * case["source"])[163:]})


@every_form
def test_gradcheck_to_second_order(form):
    torch.manual_seed(0)
    case = addmm_case("cpu", form, torch.float64, sizes=[2, 0, 1], spare=1, m=2, k=2, n=3).training()
    tensors = [case[name] for name in case.differentiable]

    def both_kinds_of_scale(a, b, source, alpha, beta):
        options = {"offs": case.arguments.get("offs"), "row_alpha": alpha, "row_beta": beta, **NUMBERS}
        return torch.ops.moefuse.grouped_addmm(source, a, b, **options)

    scaled = case.but(alpha=NUMBERS["alpha"] * case["alpha"], beta=NUMBERS["beta"] * case["beta"])
    assert_close(both_kinds_of_scale(*tensors), exact_result(scaled), TOLERANCE[torch.float64])
    assert torch.autograd.gradcheck(both_kinds_of_scale, tensors)
    assert torch.autograd.gradgradcheck(both_kinds_of_scale, tensors, fast_mode=True)


@pytest.mark.parametrize("form", ["ragged_m", "plain"])
@pytest.mark.parametrize("train", ["source", "mat_a", "mat_b", "alpha", "beta"])
def test_each_gradient_alone(device, train, form):
    addmm_case(device, form).check(train=[train])


def test_backward_keeps_nothing_but_the_arguments(device):
    assert saved_bytes(addmm_case(device, "ragged_m")) == 0


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_autocast_casts_the_operands_alone(device, dtype):
    case = addmm_case(device, "ragged_m", torch.float32)
    want = case.map(lambda tensor: tensor.to(dtype), "mat_a", "mat_b").forward()
    outcome = case.check(torch.autocast(device, dtype)(case.operator), tolerance=TOLERANCE[dtype])
    case.forward(torch.autocast(device, dtype)(moefuse.grouped_addmm_))
    assert_identical({"result": outcome["result"], "source": case["source"]}, {"result": want, "source": want})


@given(data=st.data())
def test_random_calls(device, data):
    options = {"form": st.sampled_from(ADDMM_FORMS), "spare": st.integers(0, 140)}
    case = data.draw(random_cases(partial(addmm_case, device), ["m", "k", "n"], **options))
    case = case.but(**{name: NUMBERS[name] for name in data.draw(st.sets(st.sampled_from(list(NUMBERS))))})
    assert_close(case.forward(), exact_result(case), TOLERANCE[torch.float32], floor=1.0)
    want = exact_result(case)
    assert_close(case.forward(moefuse.grouped_addmm_), want, TOLERANCE[torch.float32], floor=1.0)


@every_form
@both_scales
@pytest.mark.parametrize("source_type", [torch.bfloat16, torch.float32], ids=str)
def test_in_place_writes_the_source_and_nothing_around_it(device, source_type, scales, form):
    case = addmm_case(device, form, source_type=source_type).but(**scales)
    want = exact_result(case)
    for name, layout in {"contiguous": lambda tensor: tensor, **LAYOUTS}.items():
        if "expanded" not in name:
            source = layout(case["source"].clone())
            assert case.but(source=source).forward(moefuse.grouped_addmm_) is source
            assert_close(source, want, TOLERANCE[source_type] / 4, name)
            buffer = source.new_empty(0).set_(source.untyped_storage())
            assert (~buffer.isnan()).sum() == source.numel(), name


def test_the_reference_in_place():
    torch.manual_seed(0)
    case = addmm_case("cpu", "plain").but(**NUMBERS)
    want = torch.addmm(case["source"], case["mat_a"].float(), case["mat_b"].float(), **NUMBERS)
    case.forward(moefuse.reference.grouped_addmm_)
    assert_close(case["source"], want, TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("form", "layout"),
    [("ragged_m", torch.clone), ("ragged_k", torch.clone), ("ragged_k", reordered), ("ragged_n", reordered)],
)
def test_a_dense_source_is_updated_without_a_copy(cuda, form, layout):
    case = addmm_case(cuda, form, m=512, n=512).but(**NUMBERS).map(layout, "source")
    torch.cuda.reset_peak_memory_stats()
    case.forward(moefuse.grouped_addmm_)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < case["source"].nbytes / 8


def test_autograd_notices_the_write(device):
    case = addmm_case(device, "ragged_k")
    loss = (case["source"] * torch.ones((), device=device, requires_grad=True)).sum()
    case.forward(moefuse.grouped_addmm_)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["source", "mat_a", "mat_b", "alpha", "beta"])
def test_in_place_has_no_gradients(device, name):
    case = addmm_case(device, "ragged_m").training(name)
    want = case.forward()
    with raises_naming(name, "no_grad"):
        case.forward(moefuse.grouped_addmm_)
    with torch.no_grad():
        assert_identical({"source": case.forward(moefuse.grouped_addmm_)}, {"source": want})


def test_in_place_refuses_shared_memory(device):
    case = addmm_case(device, "batched", torch.float32, m=16, k=16, n=16)
    source, before = case["source"], case["source"].clone()
    for name, shared in {
        "source": source[:1].expand_as(source),
        "mat_a": source,
        "mat_b": source.mT,
        "alpha": source[..., -1],
        "beta": source[:, 0],
    }.items():
        with raises_naming("source", name, "overlap"):
            case.but(**{name: shared}).forward(moefuse.grouped_addmm_)
    with raises_naming("source", "overlap"):
        case.but(source=source.as_strided(source.shape, (256, 8, 1))).forward(moefuse.grouped_addmm_)
    assert_identical({"source": source}, {"source": before})

    neighbours = dict(
        zip(["mat_a", "source", "mat_b"], torch.stack([case["mat_a"], source, case["mat_b"]]), strict=True)
    )
    assert_identical({"source": case.but(**neighbours).forward(moefuse.grouped_addmm_)}, {"source": case.forward()})


@pytest.mark.parametrize("layout", [torch.clone, reordered], ids=["row_major", "column_major"])
def test_in_place_compiles_once_for_every_size(device, layout):
    torch.compiler.reset()
    compiled = torch.compile(moefuse.grouped_addmm_, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, spare in [("default", 5), ("fail_on_recompile", 77)]:
        case = addmm_case(device, "ragged_m", spare=spare).map(layout, "source")
        want, version = case.forward(), case["source"]._version
        with torch.compiler.set_stance(stance):
            case.forward(compiled)
        assert_identical({"source": case["source"]}, {"source": want})
        assert case["source"]._version > version


def test_opcheck_in_place(device):
    case = addmm_case(device, "ragged_k")
    tensors = case["source"], case["mat_a"], case["mat_b"]
    keywords = {"offs": case["offs"], "row_alpha": case["alpha"], "beta": 0.5}
    torch.library.opcheck(torch.ops.moefuse.grouped_addmm_, tensors, keywords)
    torch.library.opcheck(torch.ops.moefuse._grouped_addmm_, (*tensors, case["offs"], 1.0, case["alpha"], 0.5, None))


def test_a_graph_accumulates_on_every_replay(cuda):
    case = addmm_case(cuda, "ragged_k").but(alpha=1, beta=1)
    want, graph = exact_result(case.but(alpha=4)), torch.cuda.CUDAGraph()
    case.forward(moefuse.grouped_addmm_)
    with torch.cuda.graph(graph):
        case.forward(moefuse.grouped_addmm_)
    for _ in range(3):
        graph.replay()
    assert_close(case["source"], want, TOLERANCE[torch.float32])


# Each is a form, the wrong argument, how it is spoiled, and what else the message must hold.
WRONG = {
    "source_none": ("plain", "source", lambda t: None),
    "source_integer": ("plain", "source", torch.Tensor.int, "int32"),
    "source_width": ("ragged_m", "source", lambda t: t[:, :80], "80", "88"),
    "source_broadcast": ("ragged_k", "source", lambda t: t[0], "6", "40", "88"),
    "b_depth": ("plain", "mat_b", lambda t: t[:64], "64", "72"),
    "b_type": ("ragged_n", "mat_b", torch.Tensor.half, "float16", "bfloat16"),
    "offs_missing": ("ragged_m", "offs", lambda t: None),
    "alpha_type": ("ragged_m", "alpha", torch.Tensor.bfloat16, "float32", "bfloat16"),
    "alpha_length": ("ragged_n", "alpha", lambda t: t[:39], "39", "40"),
    "alpha_scalar_tensor": ("plain", "alpha", lambda t: t[0], "40"),
    "alpha_text": ("plain", "alpha", lambda t: "1"),
    "beta_groups": ("batched", "beta", lambda t: t[0], "6", "40"),
    "beta_column": ("ragged_m", "beta", lambda t: t[:, None], "240"),
}


@pytest.mark.parametrize("operator", [moefuse.grouped_addmm, moefuse.grouped_addmm_], ids=["new", "in_place"])
@pytest.mark.parametrize("wrong", WRONG.values(), ids=WRONG)
def test_a_wrong_argument_is_named_and_nothing_is_written(device, wrong, operator):
    form, name, spoil, *details = wrong
    case = addmm_case(device, form)
    before = case["source"].clone()
    with raises_naming(name, *details):
        case.map(spoil, name).forward(operator)
    assert_identical({"source": case["source"]}, {"source": before})


def test_a_wrong_result_type_is_named(device):
    for dtype in ["int32", "float64"][: 2 if device == "cuda" else 1]:
        with raises_naming("out_dtype", dtype):
            addmm_case(device, "plain").but(out_dtype=getattr(torch, dtype)).forward()


@pytest.mark.parametrize("name", ["source", "alpha"])
def test_fp64_is_for_the_cpu_alone(cuda, name):
    with raises_naming(name, "float64"):
        addmm_case(cuda, "plain").map(torch.Tensor.double, name).forward()


@pytest.mark.parametrize("form", FORMS[:3])
def test_malformed_offsets_are_loud(device, form):
    case = addmm_case(device, form).map(lambda offs: offs.flip(0), "offs")
    before = case["source"].clone()
    if device == "cuda":
        assert case.forward(moefuse.grouped_addmm_).isnan().all()
    else:
        with raises_naming("offs"):
            case.forward(moefuse.grouped_addmm_)
        assert_identical({"source": case["source"]}, {"source": before})


def test_the_separate_passes_are_announced_once_and_only_when_used(cuda):
    program = """
import sys
from support import FORMS, addmm_case

for form in FORMS:
    addmm_case("cuda", form).but(alpha=2, beta=3).forward()
print("now with rows", file=sys.stderr, flush=True)
for form in 2 * FORMS:
    addmm_case("cuda", form).forward()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-Walways", "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [part.count("slower passes") for part in done.stderr.split("now with rows")] == [0, 1], done.stderr
