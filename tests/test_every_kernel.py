"""Tiny ragged calls that between them launch every kernel. scripts/check_gpu.py fails if one is left out.

They are tiny because racecheck follows every access to shared memory, on the host.
"""

from functools import partial
from itertools import product

import pytest
import torch

from moefuse import grouped_addmm_, quant
from support import (
    FLOAT_TYPES,
    HALF_TYPES,
    addmm_case,
    check_forward,
    experts_case,
    grouped_case,
    in_parts,
    on_packed,
    on_sorted_rows,
    reordered,
    with_up_apart,
)
from support_compare import TOLERANCE, assert_close, assert_identical
from support_finalize import check, finalize_case, quantized_case, quantized_layer
from support_fp8 import in_fp8
from support_packed import DECODERS, FORMATS, packed
from support_router import loss_case, route_case, softmax_case

pytestmark = pytest.mark.sanitize
every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)

# The last group ends where the tensors do, so a read past it is a read past an allocation.
GROUPS = {"sizes": [3, 0, 21], "spare": 0}
DEEP = 584  # more blocks than any pipeline has stages


@pytest.fixture(params=[*product(["tuned", "portable", "geforce"], HALF_TYPES), ("geforce", torch.float32)], ids=str)
def path_type(request, force):
    """Each type on each path that takes it."""
    path, dtype = request.param
    force(portable=path != "tuned", geforce=path == "geforce")
    return dtype


@pytest.mark.parametrize(("k", "swapped"), [(2, ["grad"]), (5, ["gate_up", "down"])], ids=["by_rows", "by_columns"])
def test_the_layer(cuda, path_type, k, swapped):
    case = experts_case(cuda, path_type, sizes=[3, 0, 21], k=k, hidden=24, inner=16, extras=True)
    case.map(reordered, *swapped).check(floor=1.0)


@every_type
@pytest.mark.parametrize("k", [2, 5])
def test_the_layer_with_odd_widths(cuda, dtype, k):
    experts_case(cuda, dtype, sizes=[24], k=k, hidden=9, inner=5, extras=True).check(floor=1.0)


def test_rows_that_are_sorted_for_a_wide_product(cuda):
    experts_case(cuda, sizes=[5], hidden=8, inner=4096).check(train=["gate_up"], floor=1.0)


def test_a_sort_in_many_blocks(cuda):
    case = experts_case(cuda, tokens=600, k=8, experts=2, hidden=8, inner=8)
    case["expert_ids"][5:-5] = -1
    check_forward(case)


@pytest.mark.parametrize("swapped", [["grad"], ["mat_a"], ["mat_b"], ["mat_a", "mat_b"]], ids="+".join)
def test_products(cuda, path_type, swapped):
    check_forward(grouped_case(cuda, "ragged_m", path_type, k=24, n=24, bias=True, **GROUPS).map(reordered, *swapped))
    case = addmm_case(cuda, "ragged_k", path_type, m=24, n=24, **GROUPS).map(reordered, *swapped)
    check_forward(case, grouped_addmm_)


@pytest.mark.parametrize("tickets", [0, 1])
def test_a_pipeline_that_wraps_around(cuda, force, tickets):
    force(slabs=2 + 2 * tickets, tickets=tickets)
    check_forward(experts_case(cuda, sizes=[140], k=1, hidden=DEEP, inner=8))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_fp32_weight_gradients(cuda, dtype):
    case = experts_case(cuda, torch.float32, sizes=[24], hidden=24, inner=16)
    case.check(torch.autocast(cuda, dtype)(case.operator), tolerance=2 * TOLERANCE[dtype])


def test_wgrads_that_accumulate(cuda, path_type):
    case = experts_case(cuda, path_type, sizes=[3, 0, 21], hidden=32, inner=16)
    case.check(in_parts, tolerance=2 * case.tolerance, floor=1.0)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_fp8_wgrads_that_accumulate(cuda, force, dtype):
    force(fp8_wgrad=1)
    in_fp8(experts_case(cuda, dtype, sizes=[3, 0, 21], hidden=32, inner=16)).check(in_parts, floor=1.0)


@every_type
def test_a_wgrad_of_odd_widths_that_accumulates(cuda, dtype):
    case = experts_case(cuda, dtype, sizes=[24], hidden=9, inner=5)
    case = case.but(gate_up=packed(case["gate_up"], 2, bits=8))  # so that the layer cannot pad them
    assert_identical(case.run(in_parts, ["down"]), case.run(partial(in_parts, summing=False), ["down"]))


@pytest.mark.parametrize("layout", [torch.clone, reordered], ids=["by_rows", "by_columns"])
def test_the_finalising_product(cuda, path_type, layout):
    check_forward(finalize_case(cuda, path_type, k=24, n=24, out_rows=9, **GROUPS).map(layout, "w"))


def test_fp32_products_with_odd_widths(cuda):
    check_forward(addmm_case(cuda, "ragged_k", torch.float32, m=9, n=9, **GROUPS), grouped_addmm_)
    check_forward(finalize_case(cuda, torch.float32, k=8, n=9, out_rows=9, **GROUPS))


def test_the_finalising_product_in_a_fixed_order(cuda, deterministic):
    check_forward(finalize_case(cuda, k=8, n=9, out_rows=9, **GROUPS))


@pytest.mark.parametrize("portable", [False, True], ids=["tuned", "portable"])
@pytest.mark.parametrize("dtype", [torch.int8, *HALF_TYPES], ids=str)
@pytest.mark.parametrize(
    ("bits", "stored", "k", "scales", "offsets"), [(8, "plain", 64, 1, 0), (4, "nz", 64, 2, 1), (4, "plain", 256, 2, 0)]
)
def test_quantised_products(cuda, force, portable, dtype, bits, stored, k, scales, offsets):
    force(portable=portable)
    options = {"stored": stored, "scales": scales, "offsets": offsets}
    check(quantized_case(cuda, dtype, bits, k=k, n=32, sizes=[24], spare=0, **options))


def test_int8_activations_with_odd_widths(cuda):
    check(quantized_case(cuda, torch.int8, 8, k=9, n=9, **GROUPS))


@pytest.mark.parametrize(("inner", "activation_bits"), [(5, 16), (32, 8)])
def test_skipped_rows_of_the_quantised_layer_without_gradients(cuda, inner, activation_bits):
    case = quantized_layer(cuda, form=(8, None, activation_bits), hidden=32, inner=inner, sizes=[24])[1]
    assert_close(case.forward(), case.exact()["result"], 2e-2)


def test_the_quantised_layer(cuda, path_type):
    quantized_layer(cuda, path_type, hidden=32, inner=32, sizes=[24])[1].check(floor=1.0)


@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32], ids=str)
@pytest.mark.parametrize("inner", [5, 32])
@pytest.mark.parametrize("portable", [False, True], ids=["tuned", "portable"])
def test_the_layer_on_int8_inputs(cuda, force, portable, dtype, inner):
    force(portable=portable)
    case = quantized_layer(cuda, dtype, form=(8, None, 8), hidden=inner + 16, inner=inner, sizes=[24])[1]
    assert_close(case.forward(), case.exact()["result"], 3e-2)


@every_type
@pytest.mark.parametrize(("bits", "hidden"), [*product([4, 8], [6, 16, 192])])
def test_decoding_to_scratch(cuda, force, dtype, bits, hidden):
    force(decoder=DECODERS["scratch"], window=2)
    case = experts_case(cuda, dtype, sizes=[3, 0, 21], hidden=hidden, inner=min(hidden, 96))
    on_packed(case, partial(packed, bits=bits, group_size=96 if hidden > 96 else None)).check(floor=1.0)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("decoder", "format"),
    [
        *product(["hopper"], ["mxfp4", "nvfp4", "fp8_block"]),
        *product(["thin"], ["mxfp4", "int8", "int4_zeros", "int8_zeros"]),
    ],
)
def test_decoding_in_a_gemm(cuda, force, dtype, decoder, format):
    force(decoder=DECODERS[decoder])
    case = experts_case(
        cuda, dtype, sizes=[3, 0, 0, 21], hidden=576 if format == "nvfp4" else 64, inner=64, ranks={"down": 8}
    )
    case = on_packed(case, FORMATS[format])
    check_forward(case) if decoder == "thin" else case.check(floor=1.0)


@pytest.mark.parametrize(("slabs", "rows"), [(2, 66), (4, 132), (4, 9)], ids=["small_shared", "shared", "apart"])
def test_how_a_cluster_divides_its_decoding(cuda, force, slabs, rows):
    force(decoder=DECODERS["hopper"], slabs=slabs)
    case = experts_case(cuda, sizes=[rows], k=1, hidden=576, inner=128, ranks={"gate_up": 8})
    on_packed(case, FORMATS["mxfp4"]).check(train=["x"], floor=1.0)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_block", "int8"])
def test_few_tokens_on_packed_weights(cuda, dtype, format):
    check_forward(on_packed(experts_case(cuda, dtype, tokens=2, experts=8, hidden=96, inner=32), FORMATS[format]))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_thin_products(cuda, dtype):
    case = experts_case(cuda, dtype, sizes=[3, 0, 390], hidden=24, inner=16, ranks={"gate_up": 24, "down": 8})
    case.check(floor=1.0)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("weights", ["alike", "float32", "stored"])
def test_fp8(cuda, force, dtype, weights):
    force(fp8_wgrad=1)
    case = in_fp8(experts_case(cuda, dtype, sizes=[3, 0, 37], hidden=144, inner=32, ranks={"down": 8}))
    if weights == "float32":
        case = case.map(torch.Tensor.float, "gate_up", "down")
    case = on_packed(case, FORMATS["fp8_block"]) if weights == "stored" else case
    case.check(torch.autocast(cuda, dtype)(case.operator), floor=1.0)


@every_type
@pytest.mark.parametrize("hidden", [16, 9])
def test_weights_on_the_inputs_of_sorted_rows(cuda, dtype, hidden):
    case = experts_case(cuda, dtype, sizes=[3, 0, 21], k=1, hidden=hidden, inner=8, scale_inputs=True)
    with_up_apart(on_sorted_rows(case)).check(floor=1.0)


@every_type
def test_widths_that_cannot_be_padded(cuda, dtype):
    case = experts_case(cuda, dtype, sizes=[24], k=5, hidden=9, inner=5, extras=True, scale_inputs=True)
    on_packed(case, partial(packed, bits=8)).check(floor=1.0)


@every_type
@pytest.mark.parametrize("experts", [24, 513], ids=["packs_in_a_warp", "elements_in_a_block"])
def test_the_router(cuda, dtype, experts):
    route_case(cuda, dtype, 9, experts).check()
    route_case(cuda, dtype, 9, experts, groups=3, top_groups=3 if dtype in HALF_TYPES else 2).check()
    loss_case(cuda, "balance_loss", dtype, 9, experts).check()


@every_type
@pytest.mark.parametrize("shape", [(5, 7), (3, 1001), (1, 140_001)], ids=["short", "long", "in_parts"])
def test_the_softmax_gradient(cuda, dtype, shape):
    check_forward(softmax_case(cuda, "softmax_grad", dtype, shape))


@every_type
@pytest.mark.parametrize("width", [37, 1032])
def test_the_quantisers(cuda, dtype, width):
    x = torch.randn(5, width).to(dtype)
    for got, want in zip(quant.quantize_per_token(x.to(cuda)), quant.quantize_per_token(x), strict=True):
        assert torch.equal(got.cpu(), want)
    tallies = [torch.ops.moefuse._measure(each, 2.0, 0.125, 2).sum(0)[:4] for each in (x.to(cuda), x)]
    assert_close(*tallies, 1e-6)
