"""`grouped_matmul_finalize_routing` on quantised weights.

The Hopper kernel has tiles of 256 columns by 16, 32, 48, 64 or 128 rows, and blocks of 128 int8 or 64 16-bit depths in
a ring of 4 to 12 stages. A pair of CTAs shares its weights or not by the parity of a group's row tiles.
"""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from moefuse import compat, layouts, quant
from support import LAYOUTS, Recorder, has_hopper_kernels, reordered
from support_compare import assert_close, raises_naming
from support_finalize import STORED, check, integers, quantized_case

finalize = moefuse.grouped_matmul_finalize_routing
INPUT_TYPES = [torch.int8, torch.bfloat16, torch.float16]
modes = pytest.mark.parametrize(("dtype", "bits"), [(dtype, bits) for dtype in INPUT_TYPES for bits in (8, 4)], ids=str)
AROUND_TILES = [1, 16, 17, 32, 33, 48, 49, 0, 64, 65, 128, 129, 257]


@pytest.mark.memcheck
@modes
@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(("scales", "offsets"), [(1, 0), (6, 2)])
def test_modes_and_layouts(device, dtype, bits, stored, scales, offsets):
    check(quantized_case(device, dtype, bits, stored=stored, scales=scales, offsets=offsets, k=192, n=256))


@modes
@pytest.mark.parametrize(("stored", "hint"), [("plain", 1), ("nz", 1000), ("prepacked", 1000)])
def test_the_edges_of_tiles_and_spans(cuda, dtype, bits, stored, hint):
    for k, n, scales, offsets in (
        (1680, 264, 1, 0),
        (40, 8, 1, 1),
        (512, 768, 4, 0),
        (480, 264, 5, 15),
        (576, 136, 0, 6),
        (768, 264, 3, 3),
        (384, 264, 6, 0),
    ):
        case = quantized_case(
            cuda, dtype, bits, stored=stored, scales=scales, offsets=offsets, k=k, n=n, sizes=AROUND_TILES, out_rows=300
        )
        with warnings.catch_warnings():
            if has_hopper_kernels():
                warnings.filterwarnings("error", "moefuse is using its slower")
            check(case.but(tuning_config=[hint]))


@pytest.mark.parametrize("bits", [8, 4])
def test_fp16_keeps_scales_that_are_subnormal_in_it(device, bits):
    q, x = integers(bits, 1, 128, 64).to(device), torch.randn(40, 128, device=device).half()
    scale = (torch.rand(1, 2, 64, device=device) + 0.5) * 2.0 ** (-12 - bits)
    got = finalize(x, quant.pack_int4(q) if bits == 4 else q, torch.tensor([40], device=device), antiquant_scale=scale)
    assert_close(got, x.double() @ (q[0] * scale[0].repeat_interleave(64, 0)).double(), 6e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("power", [-60, 0, 30])
def test_every_integer_is_decoded_exactly(device, bits, power):
    q = ((torch.arange(256)[:, None] + torch.arange(248)) % 256 - 128 >> 8 - bits)[None].to(device)
    w = quant.pack_int4(q.char()) if bits == 4 else q.char()
    x, counts = torch.eye(256, device=device).bfloat16(), torch.tensor([256], device=device)
    scale = (torch.rand(1, 2, 248, device=device) + 0.5).bfloat16().float() * 2.0**power
    want = q[0] * scale[0].repeat_interleave(128, 0)
    assert torch.equal(finalize(x, w, counts, antiquant_scale=scale).bfloat16(), want.bfloat16())


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_an_output_of_several_stripes(cuda, dtype):
    check(quantized_case(cuda, dtype, 4, stored="prepacked", n=1280, sizes=[700, 0, 900, 129] * 5, out_rows=8000))


@pytest.mark.memcheck
@pytest.mark.alone
def test_tiles_arrive_intact_under_a_flood_of_atomics(cuda):
    """Quick tiles onto a large output keep a multiprocessor's loads queued behind its additions."""
    like = {"device": cuda, "dtype": torch.int8}
    x, w = torch.randint(-2, 3, (32768, 2048), **like), torch.randint(-2, 3, (32, 2048, 7168), **like)
    counts = torch.randint(32, (len(x),), device=cuda).bincount()
    routing = {"row_index": torch.randint(4096, (len(x),), device=cuda), "output_bs": 4096}
    want = moefuse.reference.grouped_matmul_finalize_routing(x, w, counts, **routing)  # These sums are exact.
    w = quant.prepack(w)
    assert not sum((finalize(x, w, counts, **routing) != want).any() for _ in range(300))


@modes
def test_the_portable_kernel(cuda, force, dtype, bits):
    force(portable=True)
    check(quantized_case(cuda, dtype, bits, stored="nz", scales=2, offsets=4, n=136))


@given(data=st.data())
def test_random_shapes(device, data):
    bits, spans = data.draw(st.sampled_from([8, 4])), data.draw(st.integers(1, 4))
    options = {
        "dtype": st.sampled_from(INPUT_TYPES),
        "stored": st.sampled_from(list(STORED)),
        "scales": st.sampled_from([1, spans]),
        "offsets": st.sampled_from([0, 1, spans]),
        "k": st.integers(8, 200) if spans == 1 else st.integers(1, 3).map(lambda n: 32 * spans * n),
        "n": st.integers(8, 70) if bits == 8 else st.integers(1, 40).map(lambda n: 8 * n),
        "sizes": st.lists(st.integers(20, 140), min_size=1, max_size=4),
    }
    torch.manual_seed(0)
    case = quantized_case(device, bits=bits, **data.draw(st.fixed_dictionaries(options)))
    layout = data.draw(st.sampled_from([name for name in LAYOUTS if "expanded" not in name]), "layout")
    check(case.map(LAYOUTS[layout]))


@pytest.mark.parametrize("bits", [8, 4])
def test_integer_products_are_exact_up_to_the_longest_sum(device, bits):
    depth = 2**17 - 1
    x, q = integers(8, 3, depth).clamp(min=0), integers(bits, 1, depth, 16).clamp(min=0)
    x[0], q[..., 0] = -128, -(2 ** (bits - 1))
    w, counts = (quant.pack_int4(q) if bits == 4 else q).to(device), torch.tensor([3], device=device)
    assert torch.equal(finalize(x.to(device), w, counts).cpu(), (x.double() @ q[0].double()).float())
    with raises_naming("x", str(depth)):
        finalize(torch.cat([x, x], 1).to(device), torch.cat([w, w], 1), counts)


def test_other_spellings_of_the_same_operands(device):
    x, w, counts = (
        integers(8, 40, 64).to(device),
        integers(8, 2, 64, 32).to(device),
        torch.tensor([15, 25], device=device),
    )
    scale = torch.rand(2, 32, device=device).bfloat16()
    want = finalize(x, w, counts, scale=scale.float())
    assert want.any()
    for other in scale, scale[:, None].double(), scale.float().view(torch.int32).long() | 1 << 46:
        assert torch.equal(finalize(reordered(x), reordered(w), counts, scale=other), want)


def test_int8_activations_have_no_gradients(device):
    assert not quantized_case(device, torch.int8, 8).training().forward().requires_grad


def test_backward_makes_no_float_weights(device):
    case = quantized_case(device, torch.bfloat16, 4, stored="prepacked", sizes=(9, 0, 7), k=2048, n=1024).training()
    w = quant.prepack(quant.pack_int4(integers(4, 3, 2048, 1024))).to(device)
    if device == "cuda":
        case.but(w=w).run()  # cuBLAS takes its workspace.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with Recorder() as recorder:
        case.but(w=w).run()
    assert max(recorder.sizes) < 2048 * 1024
    assert device == "cpu" or torch.cuda.max_memory_allocated() - before < w.nbytes


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_registration_and_compilation(device, dtype):
    w, scale = quant.quantize_weight(torch.randn(3, 64, 256, device=device), 4, 32)
    frozen = {"scale" if dtype == torch.int8 else "antiquant_scale": scale}

    def arguments(rows):
        x = integers(8, rows, 64).to(device, dtype).requires_grad_(dtype != torch.int8)
        return x, quant.prepack(w), torch.tensor([1, 0, rows - 1], device=device)

    torch.library.opcheck(torch.ops.moefuse.grouped_matmul_finalize_routing.default, arguments(20), frozen)
    torch.compiler.reset()
    compiled = torch.compile(finalize, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in (20, "default"), (2, "fail_on_recompile"), (150, "fail_on_recompile"):
        operands = arguments(rows)
        with torch.compiler.set_stance(stance):
            assert torch.equal(
                compiled(*operands, **frozen, output_bs=rows + 5), finalize(*operands, **frozen, output_bs=rows + 5)
            )


@pytest.mark.parametrize(
    ("dtype", "name", "value"),
    [
        (torch.int8, "w", torch.ones(6, 128, 96)),
        (torch.int8, "w", torch.ones(6, 128, 96, dtype=torch.uint8)),
        (torch.int8, "w", torch.ones(6, 96, 96, dtype=torch.int8)),
        (torch.int8, "w", layouts.to_nz(torch.ones(6, 96, 96, dtype=torch.int8))),
        (torch.int8, "antiquant_scale", torch.ones(6, 96)),
        (torch.int8, "antiquant_offset", torch.ones(6, 96)),
        (torch.int8, "scale", torch.ones(6, 95)),
        (torch.int8, "scale", torch.ones(6, 8, 96)),
        (torch.int8, "scale", torch.ones(6, 96, dtype=torch.int32)),
        (torch.int8, "offset", torch.ones(96)),
        (torch.bfloat16, "scale", torch.ones(6, 96)),
        (torch.bfloat16, "antiquant_offset", torch.ones(6, 3, 96)),
        (torch.bfloat16, "x", torch.ones(240, 128)),
    ],
)
def test_a_wrong_combination_is_named(device, dtype, name, value):
    with raises_naming(name):
        quantized_case(device, dtype, 8).but(**{name: value.to(device)}).forward()


@pytest.mark.parametrize("with_logit", [False, True])
def test_torch_npu_shifts_x_and_scales_the_bias_for_w4a8(device, with_logit):
    x, q, counts = integers(8, 30, 64), integers(4, 2, 64, 32), torch.tensor([10, 20])
    coded = (torch.rand(2, 1, 32) / 50).view(torch.int32)
    scale, offset, per_token = (
        (coded & -0x2000).view(torch.float32).double(),
        torch.randn(2, 1, 32) / 50,
        torch.rand(30),
    )
    bias, logit, e = 8 * (q * scale).sum(1) + 1, torch.rand(30) if with_logit else None, torch.repeat_interleave(counts)
    z = torch.einsum("mk,mkn->mn", x.double() - 8, (q * scale)[e]) + bias[e] + offset[e, 0] * x.sum(1, keepdim=True)
    want = z * (per_token * logit if with_logit else per_token)[:, None]

    tensors = {"x": x, "w": quant.pack_int4(q), "group_list": counts, "scale": coded.long(), "offset": offset}
    tensors |= {"bias": bias.float(), "pertoken_scale": per_token} | ({"logit": logit} if with_logit else {})
    got = compat.npu_grouped_matmul_finalize_routing(**{name: tensor.to(device) for name, tensor in tensors.items()})
    assert_close(got, want, 1e-5)


def test_torch_npu_is_the_same_call_for_w8a8(device):
    case = quantized_case(device, torch.int8, 8, scales=0, out_rows=None).but(w=integers(8, 6, 128, 96).to(device))
    assert torch.equal(case.forward(compat.npu_grouped_matmul_finalize_routing), case.forward())
