"""block_sparse_matmul and its gradients. test_every_operator.py holds it to the general rules."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

import moefuse
from moefuse import BlockSparseLayout
from support import FLOAT_TYPES, LAYOUTS, Recorder, saved_bytes
from support_compare import assert_close, assert_identical, assert_zero
from support_sparse import BLOCK_SIZES, RAGGED, random_mask, sparse_case

AXES = pytest.mark.parametrize("axis", [-1, 0])
SIZES = pytest.mark.parametrize("size", BLOCK_SIZES)


@pytest.mark.memcheck
@SIZES
@AXES
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_the_product_and_its_gradients(device, dtype, axis, size):
    sparse_case(device, dtype, size=size, axis=axis, samples=139).check()


@SIZES
@AXES
def test_without_gates_or_bias(device, axis, size):
    sparse_case(device, size=size, axis=axis, samples=264, gated=False, bias=False).check()


@SIZES
@AXES
@pytest.mark.parametrize("samples", [0, 1, 32])
def test_few_samples(device, samples, axis, size):
    sparse_case(device, size=size, axis=axis, samples=samples).check(floor=1.0)


@AXES
@pytest.mark.parametrize("grid", [(3, 2), (0, 2), (3, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_a_layout_without_blocks(device, bias, grid, axis):
    sparse_case(device, mask=torch.zeros(grid), axis=axis, bias=bias).check()


@SIZES
@AXES
def test_one_long_row_and_one_long_column(device, axis, size):
    side = (4096 if device == "cuda" else 512) // size + 1
    mask = random_mask(side, side + 2, 0.02)
    mask[side // 2], mask[:, 1] = True, True
    sparse_case(device, size=size, mask=mask, axis=axis, samples=530).check()


@SIZES
@AXES
@pytest.mark.parametrize("samples", [24, 4100])
def test_more_work_than_the_gpu_takes_at_once(cuda, samples, axis, size):
    case = sparse_case(cuda, size=size, mask=random_mask(2048 // size, 2560 // size, 0.3), axis=axis, samples=samples)
    assert_identical(case.check(), case.run())


@given(data=st.data())
def test_random_calls(device, data):
    size = data.draw(st.sampled_from(BLOCK_SIZES))
    sides = st.integers(1, (1024 if device == "cuda" else 256) // size)
    torch.manual_seed(seed := data.draw(st.integers(0, 2**16)))
    mask = random_mask(data.draw(sides), data.draw(sides), data.draw(st.sampled_from([0.05, 0.3, 0.7, 1.0])))
    options = {
        "dtype": st.sampled_from(FLOAT_TYPES),
        "samples": st.integers(0, 40) | st.integers(0, 700),
        "axis": st.sampled_from([-1, 0]),
        "gated": st.booleans(),
        "bias": st.booleans(),
    }
    case = sparse_case(device, size=size, mask=mask, **data.draw(st.fixed_dictionaries(options)))
    shuffled = case["layout"].coords[torch.randperm(case["layout"].blocks)]
    case = case.but(layout=BlockSparseLayout.from_coords(shuffled, case["layout"].shape, size))
    names = st.sampled_from([name for name in LAYOUTS if "expanded" not in name])
    for name, storage in data.draw(st.dictionaries(st.sampled_from([*case.tensors, "grad"]), names)).items():
        case = case.map(LAYOUTS[storage], name)
    note(f"{seed=}")
    case.check(floor=1.0)


@AXES
@pytest.mark.parametrize("storage", LAYOUTS)
def test_any_strides(device, storage, axis):
    case = sparse_case(device, axis=axis, samples=43)
    case.map(LAYOUTS[storage], "x", "w", "gate", "bias", "grad").check(tolerance=1e-2)


@pytest.mark.parametrize("leading", [(), (2, 3, 5), (2, 0, 3)], ids=str)
def test_any_leading_axes(device, leading):
    case = sparse_case(device, samples=torch.Size(leading).numel())
    case.map(lambda rows: rows.view(*leading, rows.shape[1]), "x", "grad").check(floor=1.0)


@SIZES
@AXES
@pytest.mark.parametrize("samples", [5, 200])
def test_a_closed_block_is_not_read(device, samples, axis, size):
    case = sparse_case(device, size=size, axis=axis, samples=samples)
    closed = (case["gate"] == 0)[:, None, None]
    got = case.but(w=case["w"].masked_fill(closed, torch.nan)).run(train=["x", "w"])
    assert_identical(got, case.check(train=["x", "w"]))
    assert_zero(got["w"], closed)


@SIZES
@AXES
@pytest.mark.parametrize("samples", [5, 200])
def test_features_that_no_open_block_reads_may_hold_nan(device, samples, axis, size):
    case = sparse_case(device, size=size, axis=axis, samples=samples)
    c, k = case["layout"].coords.to(device).T
    case = case.but(gate=case["gate"].abs().add(0.5) * ((c != 0) & (k != 1)))
    x, grad = case["x"].clone(), case.grad.clone()
    x.narrow(axis, 0, 2 * size).fill_(torch.nan)  # a closed row and an empty one
    grad.narrow(axis, size, size).fill_(torch.nan)
    grad.narrow(axis, 4 * size, size).fill_(torch.nan)
    assert_identical(case.but(x=x, grad=grad).run(train=["x", "w"]), case.check(train=["x", "w"]))


@SIZES
def test_with_every_gate_closed_the_gates_still_learn(device, size):
    case = sparse_case(device, size=size).map(torch.zeros_like, "gate")
    assert case.check()["gate"].all()


@SIZES
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_gates_beyond_the_range_of_fp16(device, scale, size):
    case = sparse_case(device, torch.float16, size=size, bias=False)
    case = case.map(lambda tensor: tensor * scale**-0.5, "x", "w").map(lambda gate: gate * scale, "gate")
    assert_close(case.forward(), case.exact()["result"], case.tolerance)


@pytest.mark.parametrize("name", ["x", "w", "gate", "bias"])
def test_only_the_gradients_that_are_needed_are_computed(device, name):
    with Recorder() as recorder:
        sparse_case(device).check(train=[name])
    backward = [primitive.name().partition("::")[2] for primitive, _, _ in recorder.primitives[1:]]
    assert backward == {"x": ["_block_sparse_matmul"], "bias": []}.get(name, ["_block_sparse_grads"])


def test_backward_keeps_only_the_tables(device):
    case = sparse_case(device)
    assert saved_bytes(case) == case["layout"].tables(device).nbytes


@AXES
def test_first_and_second_derivatives(axis):
    case = sparse_case("cpu", torch.float64, size=8, samples=3, axis=axis).training()

    def product(x, w, gate, bias):
        return case.but(x=x, w=w, gate=gate, bias=bias).forward()

    inputs = [case[name] for name in ("x", "w", "gate", "bias")]
    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


@pytest.mark.parametrize("train", [("x", "w", "gate"), ("x", "w"), ("x", "gate")], ids="+".join)
def test_a_penalty_on_the_gradients(device, train):
    def second(case, operator):
        case = case.training(*train)
        leaves = [case[name] for name in train]
        first = torch.autograd.grad(case.forward(operator).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    case = sparse_case(device, torch.float32)
    exact = second(case.map(torch.Tensor.double), case.reference)
    for name, got, want in zip(train, second(case, case.operator), exact, strict=True):
        assert_close(got, want, 3 * case.tolerance, name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    case = sparse_case(device, torch.float32)
    got = case.run(torch.autocast(device, dtype)(case.operator))
    assert [tensor.dtype for tensor in got.values()] == [dtype] + 4 * [torch.float32]
    want = case.map(lambda tensor: tensor.to(dtype), "x", "w", "bias").run()
    assert_close(got.pop("bias"), want.pop("bias"), 1e-2)
    assert_identical(got, {name: tensor.to(got[name].dtype) for name, tensor in want.items()})


def test_compiled_code_follows_the_layout_that_it_is_given(device):
    torch.compiler.reset()
    compiled = torch.compile(moefuse.block_sparse_matmul, fullgraph=True, backend="aot_eager")
    for mask in RAGGED, RAGGED.flip(0), torch.ones(2, 3):
        case = sparse_case(device, mask=mask)
        assert_identical(case.run(compiled), case.check())


@pytest.mark.parametrize("where", ["meta", "cuda"] if torch.cuda.is_available() else ["meta"])
def test_a_layout_that_is_new_to_a_device_needs_no_new_compilation(where):
    torch.compiler.reset()
    compiled = torch.compile(moefuse.block_sparse_matmul, fullgraph=True, backend="eager")
    for mask, stance in (RAGGED, "default"), (RAGGED.flip(0), "fail_on_recompile"):
        case = sparse_case(where, mask=mask)
        with torch.compiler.set_stance(stance):
            y = case.forward(compiled)
        assert y.shape == case.grad.shape if y.is_meta else torch.equal(y, case.forward())


def test_a_layout_can_first_be_used_inside_a_capture(cuda):
    case = sparse_case(cuda)
    want = case.check()
    fresh = case.but(layout=BlockSparseLayout(RAGGED, 16))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fresh.run()
    assert_identical(fresh.run(), want)  # before any replay
    graph.replay()
    assert_identical(captured, want)


def test_a_layout_from_inference_mode_can_train(device):
    case = sparse_case(device)
    with torch.inference_mode():
        case = case.but(layout=BlockSparseLayout(RAGGED, 16))
        case.forward()
    case.check()


@AXES
@pytest.mark.parametrize("size", [16, 128])
def test_offsets_past_32_bits(cuda, size, axis):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB")
    width, samples, last = 1 << 14, (1 << 17) + 256, 300
    layout = BlockSparseLayout.from_coords([[width // size - 1] * 2], (width, width), size)
    x = torch.zeros((width, samples) if axis == 0 else (samples, width), device=cuda, dtype=torch.bfloat16)

    def corner(tensor):
        return (tensor.T if axis == 0 else tensor)[-last:, -size:]

    corner(x).normal_()
    w = torch.randn(layout.w_shape, device=cuda, dtype=torch.bfloat16)
    y = moefuse.block_sparse_matmul(x, w, layout, feature_axis=axis)
    assert_close(corner(y), corner(x).double() @ w[0].double(), 5e-3)
    d_w = moefuse.block_sparse_weight_grad(x, y, layout, feature_axis=axis)
    assert_close(d_w[0], corner(x).double().T @ corner(y).double(), 5e-3)
