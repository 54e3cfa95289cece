"""Calls of `grouped_matmul_finalize_routing`, with float and with quantised weights, and of `QuantizedExperts`."""

import dataclasses

import torch

import moefuse
from moefuse import layouts, nn, quant, reference
from support import Case, experts_case, normal
from support_compare import TOLERANCE, assert_close

SIZES = (3, 0, 70, 141, 0, 21)
STORED = {"plain": lambda w: w, "nz": layouts.to_nz, "prepacked": quant.prepack}


def finalize_case(device, dtype=torch.bfloat16, *, sizes=SIZES, spare=5, k=72, n=88, out_rows=None):
    """A call with every float argument. Without `out_rows`, no two rows meet, so results are reproducible."""
    rows, like = sum(sizes) + spare, {"device": device, "dtype": dtype}
    real = {"device": device, "dtype": torch.promote_types(dtype, torch.float32)}
    height = out_rows or rows
    arguments = {
        "x": normal(rows, k, **like),
        "w": normal(len(sizes), k, n, depth=k, **like),
        "group_list": torch.tensor(sizes, dtype=torch.int64, device=device),
        "bias": normal(len(sizes), n, **like),
        "pertoken_scale": normal(rows, **real),
        "shared_input": normal(height, n, **like),
        "logit": normal(rows, **real),
        "row_index": (torch.randint(-1, height + 1, (rows,)) if out_rows else torch.randperm(rows)).to(device),
        "shared_input_weight": -0.6,
    } | ({"output_bs": out_rows} if out_rows else {})
    operators = moefuse.grouped_matmul_finalize_routing, reference.grouped_matmul_finalize_routing
    return Case(*operators, arguments, normal(height, n, **real), TOLERANCE[dtype])


def integers(bits, *shape):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def quantized_case(device, dtype, bits, *, stored="plain", scales=1, offsets=0, k=128, n=96, out_rows=50, **sizes):
    """`dtype` is that of x. `scales` and `offsets` say how many each column has, perhaps none."""
    integer = dtype == torch.int8
    case = finalize_case(device, torch.float32 if integer else dtype, k=k, n=n, out_rows=out_rows, **sizes)
    experts, prefix = len(case["w"]), "" if integer else "antiquant_"
    q = integers(bits, experts, k, n)
    plain, step = quant.pack_int4(q) if bits == 4 else q, 2 ** (2 - bits) * max(k, 1) ** -0.5 / (74 if integer else 1)
    frozen = {}
    if scales:
        frozen[prefix + "scale"] = (torch.rand(experts, scales, n) + 0.5) * step
    if offsets:
        frozen[prefix + "offset"] = torch.randn(experts, offsets, n) * 2 ** (bits - 2) * (step if integer else 1)

    def bound(function, w):
        def call(x, **arguments):
            tensors = {name: tensor.to(x.device) for name, tensor in (frozen | {"w": w}).items()}
            return function(x=x, **tensors | arguments)

        return call

    arguments = {name: value for name, value in case.arguments.items() if name != "w"}
    if integer:
        arguments["x"] = integers(8, *case["x"].shape).to(device)
    operator = bound(case.operator, STORED[stored](plain.to(device)))
    return dataclasses.replace(case, operator=operator, reference=bound(case.reference, plain), arguments=arguments)


def check(case):
    """Holds a call to its reference: the result alone for int8 x, and otherwise the gradients too."""
    if case["x"].is_floating_point():
        return case.check()["result"]
    got = case.forward()
    assert_close(got, case.map(torch.Tensor.double, *case.differentiable).forward(case.reference), case.tolerance)
    return got


def quantized_layer(
    device, dtype=torch.bfloat16, *, form=(4, 32), hidden=128, inner=64, sizes=(3, 0, 70, 141, 21), **options
):
    """A module, and a call of it whose reference is the float layer on its decoded weights.

    `form` is a format's name, or the arguments that describe integers.
    """
    experts = nn.Experts(len(sizes), hidden, inner, bias=True, device=device, dtype=dtype, **options)
    convert = nn.QuantizedExperts.from_float
    module = convert(experts, format=form) if isinstance(form, str) else convert(experts, *form)
    stacks = [each.dequantize(torch.float64) for each in (module.gate_up_proj, module.down_proj)]
    biases = {"gate_up_bias": experts.gate_up_proj_bias.detach(), "down_bias": experts.down_proj_bias.detach()}
    case = experts_case(device, dtype, hidden=hidden, inner=8, sizes=list(sizes), extras=True)
    arguments = {"x": case["x"], "ids": case["expert_ids"], "weights": case["expert_weights"], "shared": case["shared"]}

    def exact(x, ids, weights, **shared):
        like_x = {name: bias.to(x) for name, bias in biases.items()}
        return reference.moe_experts(x, ids, weights, *(each.to(x) for each in stacks), **like_x, **shared, **options)

    return module, dataclasses.replace(
        case, operator=module, reference=exact, arguments=arguments | {"shared_weight": -0.6}
    )
