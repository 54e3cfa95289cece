"""The kernels for GPUs other than Hopper, and the switch that makes a Hopper GPU take them.

A tile has 128 columns and up to 128 rows, and takes the main loop for 16, 32, 64 or 128 rows that holds its own. The
depth goes in blocks of 64 or 128 through 2 to 8 stages; the first and the last block are copied with more care.
"""

import os
import subprocess
import sys

import pytest
import torch

from moefuse import grouped_addmm_
from support import FORMS, HALF_TYPES, addmm_case, check_forward, embedded, experts_case, grouped_case, reordered
from support_compare import assert_identical
from support_finalize import STORED, check, finalize_case, quantized_case, quantized_layer

AROUND_FORMS = [1, 16, 17, 0, 32, 33, 64, 65, 128, 129, 161]
DEPTHS = [8, 16, 61, 64, 72, 80, 128, 131, 176, 264, 400, 648]  # up to more blocks than there are stages
INPUT_TYPES = [torch.int8, *HALF_TYPES]
modes = pytest.mark.parametrize(("dtype", "bits"), [(dtype, bits) for dtype in INPUT_TYPES for bits in (8, 4)], ids=str)
layouts = pytest.mark.parametrize("swapped", [["grad"], ["mat_a"], ["mat_b"], ["mat_a", "mat_b"]], ids="+".join)
on_tensor_cores = pytest.mark.filterwarnings("error:moefuse is using its slower")


@pytest.fixture(params=[False, True], ids=["roomy", "lean"])
def high_tiles(request, force):
    force(portable=True, geforce=request.param, slabs=4)


@pytest.fixture(params=[2, 4], ids=["low", "high"])
def either_tiles(request, force):
    force(portable=True, slabs=request.param)


def among_nans(matrices):
    """With aligned lines, so that it is read in place, and NaN between them."""
    return embedded(matrices, offset=8, padding=8 - matrices.shape[-1] % 8)


def run_python(program, portable):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MOEFUSE_PORTABLE": portable}
    done = subprocess.run([sys.executable, "-Walways", "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(("value", "forced"), [("1", True), ("0", False)])
def test_the_environment_sets_what_force_restores(value, forced):
    program = """
from moefuse._library import native
print(native().portable_is_forced())
for arguments in {"portable": True}, {}, {"portable": False}, {"slabs": 2}:
    native().force(**arguments)
    print(native().portable_is_forced())
"""
    assert run_python(program, value).stdout.split() == [str(each) for each in (forced, True, forced, False, forced)]


def test_only_the_plain_kernel_is_announced_and_the_self_check_names_the_path(cuda):
    program = """
import sys, torch
from moefuse.__main__ import main
from support import experts_case, grouped_case

assert main() == 0
experts_case("cuda", torch.float32).run()
print("now odd widths", file=sys.stderr, flush=True)
for _ in range(3):
    grouped_case("cuda", "ragged_m", torch.float32, k=9, n=9).forward()
"""
    done = run_python(program, "1")
    assert [part.count("slower") for part in done.stderr.split("now odd widths")] == [0, 1], done.stderr
    assert "portable kernels, without FP8" in done.stdout


@on_tensor_cores
@layouts
@pytest.mark.parametrize("form", ["ragged_m", "ragged_k", "batched"])
def test_every_depth_with_nan_around_the_operands(cuda, high_tiles, form, swapped):
    for depth in DEPTHS:
        sizes = [3, depth, 0, 5] if form == "ragged_k" else [33, 0, 150, 17]
        case = grouped_case(cuda, form, sizes=sizes, spare=3, m=131, k=depth, n=136, bias=True)
        case = case.map(among_nans, "mat_a", "mat_b")
        check_forward(case.map(lambda tensor: among_nans(tensor.mT).mT, *swapped))


@layouts
def test_a_group_of_the_depth_ignores_its_neighbours(cuda, high_tiles, swapped):
    case = grouped_case(cuda, "ragged_k", sizes=[13, 3, 5, 200, 11], spare=0, m=24, n=24).map(reordered, *swapped)
    want = case.forward()
    for outside in slice(0, 13), slice(16, 21), slice(221, None):
        case["mat_a"][:, outside] = case["mat_b"][outside] = torch.nan
    assert want[1::2].any()
    assert_identical({"groups": case.forward()[1::2]}, {"groups": want[1::2]})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_products_around_each_form(cuda, either_tiles, dtype, form):
    case = grouped_case(cuda, form, dtype, sizes=AROUND_FORMS, spare=2, m=168, k=200, n=264, bias=True)
    case.check()
    case.map(reordered).but(out_dtype=torch.float32).check()


@on_tensor_cores
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"activation": "gelu"}], ids=str)
def test_the_layer_has_the_same_bits_in_any_tiles(cuda, force, options):
    case = experts_case(cuda, sizes=AROUND_FORMS, hidden=328, inner=200, extras=True, ranks={"down": 8}, **options)
    force(portable=True, slabs=4)
    want = case.check()
    force(portable=True, slabs=2)
    assert_identical(case.run(), want)


@on_tensor_cores
def test_ctas_that_take_several_tiles(cuda, high_tiles):
    grouped_case(cuda, "ragged_k", sizes=[1, 0, 9, 2] * 1024, m=8, n=392).check()


@on_tensor_cores
@modes
@pytest.mark.parametrize("stored", STORED)
def test_quantised_products_around_each_form_and_span(cuda, high_tiles, dtype, bits, stored):
    for k, scales, offsets in (1064, 1, 0), (40, 1, 1), (480, 5, 15), (576, 0, 6):
        options = {"stored": stored, "scales": scales, "offsets": offsets, "sizes": AROUND_FORMS}
        check(quantized_case(cuda, dtype, bits, k=k, n=264, out_rows=300, **options))


@on_tensor_cores
@pytest.mark.parametrize("form", [(8,), (4, 32)], ids=str)
def test_the_quantised_layer_around_each_form(cuda, either_tiles, form):
    quantized_layer(cuda, form=form, hidden=288, inner=160, sizes=AROUND_FORMS)[1].check()


@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [5, 40, 70])
def test_each_float_form_through_its_ring(cuda, high_tiles, rows):
    case = grouped_case(cuda, "ragged_m", sizes=[rows], spare=0, k=331, n=8)
    check_forward(case.map(reordered, "mat_b"))


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "rows"), [(torch.int8, 5), (torch.bfloat16, 70)], ids=str)
def test_quantised_forms_through_their_rings(cuda, high_tiles, dtype, rows):
    check(quantized_case(cuda, dtype, 8, sizes=[rows], spare=0, scales=3, offsets=3, k=480, n=16))


@pytest.mark.memcheck
@layouts
@pytest.mark.parametrize("form", ["ragged_m", "ragged_k"])
def test_operands_that_end_inside_a_chunk(cuda, high_tiles, form, swapped):
    case = grouped_case(cuda, form, sizes=[3, 0, 202], spare=0, m=37, k=203, n=24)
    check_forward(case.map(reordered, *swapped))


@pytest.mark.memcheck
@modes
def test_quantised_weights_that_end_inside_a_chunk(cuda, high_tiles, dtype, bits):
    check(quantized_case(cuda, dtype, bits, sizes=[3, 70], spare=0, offsets=1, k=200, n=136))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_odd_widths_on_the_plain_kernel(cuda, dtype):
    groups = {"sizes": [3, 0, 21], "spare": 0}
    check_forward(addmm_case(cuda, "ragged_m", dtype, k=9, n=9, **groups), grouped_addmm_)
    check_forward(finalize_case(cuda, dtype, k=9, n=9, out_rows=9, **groups))
    check(quantized_case(cuda, dtype, 8, k=9, n=9, **groups))
    quantized_layer(cuda, dtype, form=(8,), hidden=9, inner=5, sizes=[24])[1].check(floor=1.0)
