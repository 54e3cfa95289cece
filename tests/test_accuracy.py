"""Every result and gradient is at most twice as far from fp64 as eager PyTorch's in the same type.

Run as a script, this prints the table in docs/testing.md.
"""

import pytest
import torch

from moefuse import reference
from support import FLOAT_TYPES
from support_operators import OPERATORS, QUANTIZED, operator_case

# An error this small is two roundings to fp32. Below it the ratio is chance: eager's may be zero.
NEGLIGIBLE = torch.finfo(torch.float32).eps

CALLS = [
    (name, dtype)
    for name in [*OPERATORS, *QUANTIZED]
    for dtype in FLOAT_TYPES
    if not (name.endswith("a16") and dtype == torch.float32)
]

LABELS = {
    "lora": "`moe_experts` with adapters",
    **{f"ragged_{axis}": f"`grouped_mm`, {axis.upper()} split" for axis in "mkn"},
    "batched": "`grouped_mm`, batched",
    "addmm": "`grouped_addmm`",
    "finalize": "`grouped_matmul_finalize_routing`",
    "finalize_w8a16": "the finalising product, W8A16",
    "finalize_w4a16": "the finalising product, W4A16",
    "quantized_experts": "`QuantizedExperts`, int4",
    "sparse": "`block_sparse_matmul`",
    "sparse_first": "`block_sparse_matmul`, features first",
}


def eager_addmm(source, mat_a, mat_b, offs, alpha, beta):
    """The reference multiplies in fp32 whatever the type, and this in the operands' own."""
    product = reference.grouped_mm(mat_a, mat_b, offs=offs)
    return (alpha[:, None] * product + beta[:, None] * source).to(source.dtype)


def errors(name, device, dtype):
    """Our relative error and that of the reference on the same device, for the result and for each gradient."""
    torch.manual_seed(0)
    case = operator_case(name, device, dtype, rows=600, width=264)
    outcomes = case.run(), case.run(eager_addmm if name == "addmm" else case.reference)
    return {
        key: [((outcome[key].to(want) - want).norm() / want.norm()).item() for outcome in outcomes]
        for key, want in case.exact().items()
    }


def ratio(ours, eager):
    return ours / max(eager, NEGLIGIBLE)


@pytest.mark.parametrize(("name", "dtype"), CALLS, ids=str)
def test_error_is_at_most_twice_that_of_eager_pytorch(device, name, dtype):
    assert not {key: pair for key, pair in errors(name, device, dtype).items() if not ratio(*pair) <= 2}


def print_table(device):
    def cell(name, dtype):
        if (name, dtype) not in CALLS:
            return ""
        pairs = errors(name, device, dtype)
        result = pairs.pop("result")
        worst = max(pairs.values(), key=lambda pair: ratio(*pair))
        return " | ".join(f"{ours:.1e} ({ratio(ours, eager):.2f})" for ours, eager in (result, worst))

    print("| Operator | bf16 result | gradient | fp16 result | gradient | fp32 result | gradient |")
    print("|---" * 7 + "|")
    for name in [*OPERATORS, *QUANTIZED]:
        label = LABELS.get(name, f"`{name}`")
        print(f"| {label} | {' | '.join(cell(name, dtype) or '|' for dtype in FLOAT_TYPES)} |", flush=True)


if __name__ == "__main__":
    has_gpu = torch.cuda.is_available()
    print(f"{torch.cuda.get_device_name() if has_gpu else 'CPU'}, torch {torch.__version__}\n")
    print_table("cuda" if has_gpu else "cpu")
