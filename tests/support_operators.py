"""A call of every operator, by name, for the tests of the rules that they all keep."""

import torch

from support import FORMS, addmm_case, experts_case, grouped_case, on_sorted_rows, reordered
from support_finalize import finalize_case, quantized_case, quantized_layer
from support_fp8 import in_fp8
from support_router import ROUTER_OPERATORS, router_case
from support_sparse import sparse_case

OPERATORS = ["moe_experts", "lora", "grouped_experts", *FORMS, "addmm", "finalize", *ROUTER_OPERATORS]
OPERATORS += ["sparse", "sparse_first"]

#: These have FP8's error, and widths that are multiples of 16.
FP8 = ["fp8_moe_experts", "fp8_grouped_experts"]

#: These have frozen weights that are no arguments of the call, and widths that are multiples of 32.
QUANTIZED = ["finalize_w8a16", "finalize_w4a16", "quantized_experts"]


def operator_case(name, device, dtype=torch.bfloat16, rows=232, width=72, inner=40):
    """Calls with the same `rows` differ in values and groups, not in shapes."""
    if name in FP8:
        return in_fp8(operator_case(name.removeprefix("fp8_"), device, dtype, rows, width + -width % 16, 48))
    if name in ROUTER_OPERATORS:
        return router_case(device, name, dtype, rows, width)
    if name in ("moe_experts", "lora"):
        ranks = {"gate_up": 12, "down": 16} if name == "lora" else None
        case = experts_case(device, dtype, tokens=rows, hidden=width, inner=inner, k=3, extras=True, ranks=ranks)
        case["expert_ids"][: torch.randint(rows // 2, ()), 0] = -1
        return case.map(reordered, "down")
    if name == "grouped_experts":
        case = experts_case(device, dtype, tokens=rows, hidden=width, inner=inner, k=1, extras=True)
        case["expert_ids"][: torch.randint(rows // 2, ())] = -1
        return on_sorted_rows(case)
    if name.startswith("sparse"):
        return sparse_case(device, dtype, samples=rows, **({"size": 64, "axis": 0} if name == "sparse_first" else {}))
    *sizes, spare = torch.tensor([0, *sorted(torch.randint(rows, (5,)).tolist()), rows]).diff().tolist()
    if name in QUANTIZED:
        width += -width % 32
        if name == "quantized_experts":
            return quantized_layer(device, dtype, hidden=width, sizes=sizes)[1]
        bits, scales = (8, 1) if name == "finalize_w8a16" else (4, width // 32)
        return quantized_case(device, dtype, bits, scales=scales, sizes=sizes, spare=spare, k=width, out_rows=None)
    if name == "addmm":
        return addmm_case(device, "ragged_m", dtype, source_type=dtype, sizes=sizes, spare=spare, k=width)
    if name == "finalize":
        return finalize_case(device, dtype, sizes=sizes, spare=spare, k=width)
    m = rows if name == "batched" else 40
    return grouped_case(device, name, dtype, sizes=sizes, spare=spare, m=m, k=width, bias=True)
