"""Wild values in every index tensor of every primitive, backward's plans included.

On their own these tests see a crash, a hang or a changed input. Under memcheck and ASan they see any access out of
bounds. What the public functions return for such values is tested with each of them.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import moefuse
from support import Recorder, experts_case
from support_compare import assert_identical
from support_finalize import finalize_case, quantized_case
from support_operators import FP8, OPERATORS, QUANTIZED, operator_case
from support_router import route_case

pytestmark = pytest.mark.memcheck


def in_fixed_order(device):
    torch.use_deterministic_algorithms(True)
    try:
        return finalize_case(device, out_rows=50).run()
    finally:
        torch.use_deterministic_algorithms(False)


def into_main_grad(device):
    case = experts_case(device).training()
    case["down"].main_grad = torch.zeros_like(case["down"], dtype=torch.float32)
    case["gate_up"].requires_grad_(False)
    case.but(accumulate_into_main_grad=True).forward().backward(case.grad)


# The ways to an index tensor that the usual call of each operator does not take.
OTHER_CALLS = {
    "fixed_order": in_fixed_order,
    "into_main_grad": into_main_grad,
    "one_token": lambda device: experts_case(device, tokens=1, experts=16, k=4).run(),
    "w8a8": lambda device: quantized_case(device, torch.int8, 8).forward(),
    "totals": lambda device: finalize_case(device, sizes=(3, 70, 100)).but(group_list_type=0).run(),
    "replay": lambda device: route_case(device, expert_ids=torch.randint(24, (70, 3), device=device)).run(),
    "counts": lambda device: moefuse.nn.Router(8, 6, 2, bias_rate=0.1, device=device)(torch.ones(9, 8, device=device)),
    "in_place": lambda device: operator_case("addmm", device).forward(moefuse.grouped_addmm_),
}


def is_index(value):
    return torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64) and value.dim() < 3 and value.numel()


def spoiled(index, sizes):
    """Wrong everywhere, and wrong here and there, since a kernel may give up on what is wrong from the start."""
    limits, count = torch.iinfo(index.dtype), index.numel()
    edges = {size + step for size in [0, count, *sizes] for step in (-1, 0, 1)}
    huge = {value for value in (-(2**31), 2**24, 2**31 - 1, 2**32, 2**32 + 1) if value <= limits.max}
    values = index.cpu().flatten()
    yield from (torch.full_like(values, value) for value in (-1, limits.min, limits.max))
    yield values.flip(0)
    for pool in edges, huge | {limits.min, limits.max}:
        wild = torch.tensor(sorted(pool), dtype=index.dtype)[torch.randint(len(pool), (count,))]
        yield wild
        yield wild.sort().values
        yield wild.where(torch.rand(count) < 0.1, values)
        yield wild.where(torch.arange(count) >= count * 0.1, values)


def attack(call):
    with Recorder() as recorder:
        call()
    assert recorder.primitives
    for primitive, arguments, _ in recorder.primitives:
        inputs = {
            parameter.name: value.detach()
            for parameter, value in zip(primitive._schema.arguments, arguments, strict=False)
            if torch.is_tensor(value) and not parameter.is_write
        }
        before = {name: tensor.cpu().clone() for name, tensor in inputs.items()}
        sizes = [size for tensor in inputs.values() for size in tensor.shape]
        for position, index in enumerate(arguments):
            for values in spoiled(index, sizes) if is_index(index) else ():
                wild = values.view(index.shape).to(index.device)
                try:
                    with torch.no_grad():
                        results = primitive(*arguments[:position], wild, *arguments[position + 1 :])
                except ValueError:
                    assert index.is_cpu, "on CUDA, values are not read back"
                else:
                    assert all(result is None or result.device == index.device for result in tree_leaves(results))
        assert_identical({name: tensor.cpu() for name, tensor in inputs.items()}, before)


@pytest.mark.parametrize("name", [name for name in [*OPERATORS, *QUANTIZED, *FP8] if not name.startswith("softmax")])
def test_every_operator(device, name):
    case = operator_case(name, device, rows=150, width=32)
    want = case.run()
    attack(case.run)
    assert_identical(case.run(), want)


@pytest.mark.parametrize("name", ["lora", "ragged_m", "addmm", "finalize", "finalize_w4a16", "quantized_experts"])
def test_the_portable_kernels(cuda, force, name):
    force(portable=True)
    attack(operator_case(name, cuda, rows=150, width=32).run)


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls(device, name):
    attack(lambda: OTHER_CALLS[name](device))
