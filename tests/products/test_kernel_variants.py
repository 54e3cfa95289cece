"""Each CUDA kernel in each of its variants, at the edges of its tiles, its pipeline and its schedule.

The Hopper kernel works on tiles of 128 rows, in halves of 64, by up to four slabs of 64 columns, and walks the depth
in blocks of 64 through four stages. Two CTAs form a pair, which shares its weights or not by the parity of a group's
row tiles. Row tiles come in bands of about 16, groups are walked 32 at a time, and a tile's epilogue runs in 4 to 16
steps during the next tile's main loop.
"""

import os
import subprocess
import sys
from itertools import product
from operator import itemgetter

import pytest
import torch
import torch.nn.functional as F

from moefuse import grouped_addmm_
from support import (
    FLOAT_TYPES,
    FORMS,
    HALF_TYPES,
    LAYOUTS,
    addmm_case,
    experts_case,
    grouped_case,
    has_hopper_kernels,
    reordered,
)
from support_compare import TOLERANCE, assert_close, assert_identical

VARIANTS = {
    "portable": {"portable": True, "geforce": False},
    "geforce": {"portable": True},
    "narrow_fixed": {"slabs": 2, "tickets": 0},
    "narrow_first_come": {"slabs": 2, "tickets": 1},
    "wide_fixed": {"slabs": 4, "tickets": 0},
    "wide_first_come": {"slabs": 4, "tickets": 1},
}

GROUP_SIZES = {
    "around_tiles": [1, 63, 64, 65, 0, 127, 128, 129, 191, 192, 193, 255, 256, 257, 0, 383, 385, 513],
    "around_bands": [15 * 128, 16 * 128, 16 * 128 + 1, 3, 33 * 128 - 60],
    "around_32_groups": [5] * 31 + [130, 140] + [0] * 63 + [260] + [0] * 33,
}

# Between them: every number of slabs, with whole and partial last slabs, and 1 to 10 blocks of depth.
WIDTHS = [(8, 520), (64, 256), (120, 200), (136, 128), (192, 72), (256, 64), (264, 8), (584, 328)]

# Options of the layer, and the weights that it stores column by column.
LAYERS = {
    "halves": ({}, []),
    "halves_column_major_fp16": ({"dtype": torch.float16}, ["gate_up", "down"]),
    "pairs_column_major": ({"interleaved": True}, ["gate_up", "down"]),
    "ungated_fp16": ({"activation": "silu", "dtype": torch.float16}, []),
}

# More tiles than a GPU has multiprocessors, with main loops shorter and longer than the epilogue that they hide.
CROWDED_LAYERS = {
    "shallow": {"tokens": 13000, "hidden": 64, "inner": 64, "experts": 7},
    "deep_up": {"tokens": 5000, "hidden": 1160, "inner": 136, "experts": 11, "activation": "gelu"},
    "deep_down": {"tokens": 5000, "hidden": 136, "inner": 1160, "experts": 11, "interleaved": True},
    "deep_everywhere": {"tokens": 1500, "hidden": 1096, "inner": 1096, "experts": 5},
    "small_experts": {"tokens": 1500, "hidden": 328, "inner": 264, "experts": 40},
}


@pytest.fixture(params=VARIANTS)
def variant(request, force):
    force(**VARIANTS[request.param])


two_widths = pytest.mark.parametrize("slabs", [2, 4], ids=["narrow", "wide"])


def redrawn(case):
    """The call on other values, so that what an earlier call left in freed memory is wrong for this one."""
    return case.map(torch.randn_like, "mat_a", "grad")


def ragged_layer(kind, **changes):
    options, swapped = LAYERS[kind]
    case = experts_case("cuda", sizes=[130, 0, 50, 260, 1], extras=True, **options | changes)
    return case.but(**{name: reordered(case[name]) for name in swapped})


@pytest.mark.parametrize("sizes", GROUP_SIZES.values(), ids=GROUP_SIZES)
def test_experts_on_edge_sizes(cuda, variant, sizes):
    experts_case(cuda, sizes=sizes, k=4, hidden=72, inner=136 if len(sizes) < 100 else 24, extras=True).check()


@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize("sizes", GROUP_SIZES.values(), ids=GROUP_SIZES)
def test_products_on_edge_sizes(cuda, variant, sizes, form):
    # The ragged axis is a multiple of 8 long, so that it may be the contiguous one without a copy.
    case = grouped_case(cuda, form, sizes=sizes, spare=136 - sum(sizes) % 8, m=24, k=24, n=136, bias=True)
    case.check()
    redrawn(case).map(reordered).check()


@two_widths
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("hidden", "inner"), WIDTHS)
def test_experts_on_edge_widths(cuda, force, hidden, inner, kind, slabs):
    force(slabs=slabs)
    ragged_layer(kind, hidden=hidden, inner=inner).check()


@two_widths
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("k", "n"), WIDTHS[1::2])
def test_products_on_edge_widths(cuda, force, k, n, form, slabs):
    force(slabs=slabs)
    case = grouped_case(cuda, form, sizes=[131, 0, 50, 267], spare=8, m=k, k=k, n=n, bias=True)
    case.check()
    redrawn(case).map(reordered).but(out_dtype=torch.float32).check()


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(72, 4104), (1096, 8200)])
@pytest.mark.parametrize("ranks", [None, {"gate_up": 8, "down": 16}], ids=["plain", "adapted"])
def test_experts_so_wide_that_their_rows_are_sorted_first(cuda, dtype, hidden, inner, ranks):
    case = experts_case(cuda, dtype, sizes=[130, 0, 50, 1], k=3, hidden=hidden, inner=inner, extras=True, ranks=ranks)
    case.map(LAYOUTS["padded"], "x", "grad").check()


def check_crowded(case, force, slabs):
    """Right in the fixed order of tiles, and the same to the bit in whichever order they are handed out."""
    force(slabs=slabs, tickets=0)
    first = case.check()
    poison = case.map(lambda tensor: torch.full_like(tensor, torch.nan), *case.differentiable, "grad")
    for tickets in (0, 1, 1, 1):
        poison.run()  # Or a missed tile would find the last run's right values in its memory.
        force(slabs=slabs, tickets=tickets)
        assert_identical(case.run(), first)


@two_widths
@pytest.mark.parametrize("shape", CROWDED_LAYERS.values(), ids=CROWDED_LAYERS)
def test_experts_with_many_tiles_per_multiprocessor(cuda, force, shape, slabs):
    case = experts_case(cuda, k=4, extras=True, **shape)
    case["expert_ids"][::7, 1] = -1
    check_crowded(case, force, slabs)


@two_widths
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("k", "layout"),
    [(56, torch.Tensor.contiguous), (328, reordered), (1096, torch.Tensor.contiguous)],
    ids=["shallow", "column_major", "deep"],
)
def test_products_with_many_tiles_per_multiprocessor(cuda, force, k, layout, form, slabs):
    case = grouped_case(cuda, form, sizes=[2301, 0, 1, 1153, 64, 0, 700, 2125], spare=200, m=776, k=k, n=776, bias=True)
    check_crowded(case.map(layout), force, slabs)


def check_addmm(case, out_types=FLOAT_TYPES):
    """Into each type, and then in place, to within the result's one rounding."""
    want = case.map(torch.Tensor.double, *case.differentiable).forward(case.reference)
    results = [case.but(out_dtype=dtype).forward() for dtype in out_types]
    for result in [*results, case.map(torch.clone, "source").forward(grouped_addmm_)]:
        tolerance = TOLERANCE[result.dtype] / (2 if result.dtype in HALF_TYPES else 1)
        assert_close(result, want, tolerance, f"{result.dtype} from {case['source'].dtype}")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_addmm_in_every_layout_and_type(cuda, variant, dtype, form):
    layouts = [["grad"], ["mat_a"], ["mat_b"], ["mat_a", "mat_b", "source"]]
    for swapped, source_type in product(layouts, FLOAT_TYPES):
        case = addmm_case(cuda, form, dtype, source_type=source_type, sizes=[131, 0, 50, 267], spare=8, m=136, n=200)
        check_addmm(case.map(reordered, *swapped))
        check_addmm(case.map(reordered, *swapped).but(alpha=-0.5, beta=2.0), [])


@pytest.mark.parametrize("sizes", GROUP_SIZES.values(), ids=GROUP_SIZES)
def test_addmm_on_edge_sizes(cuda, variant, sizes):
    case = addmm_case(cuda, "ragged_m", sizes=sizes, spare=136 - sum(sizes) % 8, k=24, n=136)
    check_addmm(case)
    check_addmm(case.map(reordered, "mat_a"))


@two_widths
@pytest.mark.parametrize("form", ["ragged_m", "ragged_k"])
def test_addmm_on_edge_widths(cuda, force, form, slabs):
    force(slabs=slabs)
    for k, n in WIDTHS:
        check_addmm(addmm_case(cuda, form, sizes=[131, 0, 50, 267], spare=8, m=k, k=k, n=n), [torch.bfloat16])


@pytest.mark.parametrize("form", ["ragged_m", "ragged_k"])
@pytest.mark.parametrize("k", [56, 1096], ids=["shallow", "deep"])
def test_addmm_with_many_tiles_per_multiprocessor(cuda, variant, k, form):
    case = addmm_case(cuda, form, sizes=[2301, 0, 1, 1153, 64, 0, 700, 2125], spare=200, m=776, k=k, n=776)
    check_addmm(case, [torch.bfloat16])
    check_addmm(case.map(torch.Tensor.bfloat16, "source"), [torch.float32])


def test_a_graph_restarts_the_tile_order(cuda, variant):
    case = experts_case(cuda, tokens=9000, k=4)
    want, graph = case.run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = case.run()
    for _ in range(3):
        for tensor in captured.values():
            tensor.fill_(torch.nan)
        graph.replay()
        assert_identical(captured, want)


def test_the_slower_kernel_is_announced_once_and_only_when_used(cuda):
    if not has_hopper_kernels():
        pytest.skip("needs a Hopper GPU, and a build for it")
    program = """
import sys, torch
from support import FORMS, HALF_TYPES, LAYOUTS, experts_case, grouped_case

for dtype in HALF_TYPES:
    for layout in LAYOUTS.values():
        for case in [experts_case("cuda", dtype), *(grouped_case("cuda", form, dtype) for form in FORMS)]:
            case.map(layout).run()
experts_case("cuda", torch.float32).run()
print("now odd widths", file=sys.stderr, flush=True)
for _ in range(3):
    grouped_case("cuda", "ragged_m", k=9, n=9).forward()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MOEFUSE_PORTABLE": "0"}
    done = subprocess.run([sys.executable, "-Walways", "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [part.count("portable kernel") for part in done.stderr.split("now odd widths")] == [0, 1], done.stderr


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("hidden", [520, 67])
def test_a_token_does_not_depend_on_its_batch(cuda, deterministic, hidden, dtype):
    case = experts_case(cuda, dtype, tokens=4000, hidden=hidden, inner=264, experts=6, k=4, extras=True)
    whole = case.forward()
    for count in (1, 2, 17, 130, 1000, 4000):
        chosen = torch.randperm(4000)[:count].to(cuda)
        part = case.map(itemgetter(chosen), "x", "expert_ids", "expert_weights", "shared").forward()
        assert_identical({f"batch of {count}": part}, {f"batch of {count}": whole[chosen]})


@pytest.mark.parametrize("portable", [False, True], ids=["automatic", "portable"])
def test_inputs_that_span_more_than_32_bits(cuda, force, portable):
    force(portable=portable)
    case = experts_case(cuda, tokens=257, experts=3)
    # Three tensors take turns in one buffer, each with its last slice at element 2³¹ or beyond.
    buffer = torch.empty(2**31 + 2**17, dtype=torch.bfloat16, device=cuda)
    spread = {}
    for offset, name in [(0, "x"), (2**14, "grad"), (2**15, "gate_up"), (2**16, "down")]:
        strides = (2**31 // (len(case[name]) - 1), *case[name].stride()[1:])
        spread[name] = buffer.as_strided(case[name].shape, strides, offset).copy_(case[name])
    assert_identical(case.but(**spread).run(), case.run())


@pytest.mark.parametrize("portable", [False, True], ids=["automatic", "portable"])
def test_a_result_that_spans_more_than_32_bits(cuda, force, portable):
    force(portable=portable)
    case = grouped_case(cuda, "ragged_m", sizes=[0, 300], spare=20, k=8, n=4096)
    extra = 2**31 // 4096
    result = case.but(mat_a=F.pad(case["mat_a"], (0, 0, extra, 0)), offs=case["offs"] + extra).forward()
    assert_close(result[extra:], case.exact()["result"], case.tolerance)
    assert not result[:320].any()


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", LAYERS)
def test_ragged_experts(cuda, variant, kind):
    ragged_layer(kind, hidden=136, inner=72).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("hidden", [67, 72])
def test_ragged_experts_of_odd_width(cuda, hidden, dtype):
    ragged_layer("halves", dtype=dtype, hidden=hidden, inner=33).check()


@pytest.mark.memcheck
@two_widths
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_ragged_experts_with_fp32_weight_gradients(cuda, force, dtype, slabs):
    force(slabs=slabs)
    case = ragged_layer("halves", dtype=dtype, hidden=200, inner=136).map(torch.Tensor.float, "gate_up", "down")
    case.check(torch.autocast(cuda, dtype)(case.operator))


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", [torch.clone, reordered], ids=["row_major", "column_major"])
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_ragged_experts_adding_to_main_grad(cuda, variant, dtype, layout):
    case = ragged_layer("halves", dtype=dtype, hidden=200, inner=136).training()
    exact, before = case.exact(), {}
    for name in ("gate_up", "down"):
        before[name] = torch.randn_like(case[name], dtype=torch.float32)
        case[name].main_grad = layout(before[name])
    case.but(accumulate_into_main_grad=True).forward().backward(case.grad)
    for name, noise in before.items():
        assert_close(case[name].main_grad - noise, exact[name], case.tolerance, name)


@pytest.mark.memcheck
def test_ragged_experts_sorted_in_many_blocks(cuda):
    experts_case(cuda, sizes=[2000, 0, 3, 2500], k=8, hidden=8, inner=8).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_ragged_products(cuda, dtype, form):
    # The last group ends where the tensors do, so a read past a group is a read past an allocation.
    case = grouped_case(cuda, form, dtype, sizes=[3, 0, 141, 24], spare=0, bias=True)
    for swapped in (["grad"], ["mat_a"], ["mat_b"], ["mat_a", "mat_b"]):
        redrawn(case).map(reordered, *swapped).check()
        redrawn(case).map(reordered, *swapped).but(out_dtype=torch.float32).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_ragged_products_of_odd_width(cuda, dtype, form):
    grouped_case(cuda, form, dtype, spare=2, m=37, k=67, n=33, bias=True).but(out_dtype=torch.float32).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("form", ["ragged_m", "ragged_k"])
@pytest.mark.parametrize("source_type", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("n", [33, 88])
def test_ragged_addmm(cuda, n, source_type, form):
    check_addmm(addmm_case(cuda, form, source_type=source_type, sizes=[3, 0, 141, 24], spare=0, m=37, n=n))


@pytest.mark.memcheck
@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_ragged_products_with_wild_offsets(cuda, dtype, form):
    case = grouped_case(cuda, form, dtype, sizes=[70, 70, 60], spare=0, bias=True)
    outcome = case.but(offs=torch.tensor([-(2**30), 2**31 - 1, 2**40], device=cuda)).run()
    assert outcome["result"].isnan().all()
