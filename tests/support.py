"""Calls of the operators for the tests to share, and ways to vary and watch them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import note
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moefuse
from moefuse import _native, reference
from moefuse._layer import running_sums
from support_compare import (
    TOLERANCE,
    assert_close,
    assert_zero,
)

HALF_TYPES = [torch.bfloat16, torch.float16]
FLOAT_TYPES = [*HALF_TYPES, torch.float32]
GATED = ["swiglu", "geglu", "geglu_tanh", "reglu", "swiglu_oai"]
UNGATED = ["silu", "gelu", "relu", "relu2", "gelu_tanh"]
FORMS = ["ragged_m", "ragged_k", "ragged_n", "batched"]


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    """One call of an operator, forward and backward.

    Its outcome is a dictionary: "result", and each float argument's gradient under that argument's name. As
    "grad" stands for the incoming gradient, an argument of that name is called "grad_".
    """

    operator: Callable
    reference: Callable
    arguments: dict
    grad: torch.Tensor
    tolerance: float

    def __getitem__(self, name):
        return self.grad if name == "grad" else self.arguments[name]

    @property
    def tensors(self):
        return [name for name, value in self.arguments.items() if torch.is_tensor(value)]

    @property
    def keywords(self):
        return {name.removesuffix("_"): value for name, value in self.arguments.items()}

    @property
    def differentiable(self):
        return [name for name in self.tensors if self[name].is_floating_point()]

    def but(self, grad=None, **arguments):
        """The same call with other arguments, or another incoming gradient."""
        return dataclasses.replace(self, arguments=self.arguments | arguments, grad=self.grad if grad is None else grad)

    def map(self, function, *names):
        """The same call with `function` applied to the named tensors, or to all, the incoming gradient included."""
        return self.but(**{name: function(self[name]) for name in names or [*self.tensors, "grad"]})

    def training(self, *names):
        """The same call with fresh leaves for the named arguments, or for all that can have a gradient."""
        return self.map(lambda tensor: tensor.detach().requires_grad_(), *names or self.differentiable)

    def forward(self, operator=None):
        return tree_leaves((operator or self.operator)(**self.keywords))[0]

    def run(self, operator=None, train=None):
        train = train or self.differentiable
        case = self.training(*train)
        result = case.forward(operator)
        gradients = torch.autograd.grad(result, [case[name] for name in train], self.grad.to(result.dtype))
        return {"result": result.detach(), **dict(zip(train, gradients, strict=True))}

    def exact(self):
        """The reference's outcome in fp64. It comes from the CPU, unless that would take long."""
        large = sum(self[name].numel() for name in [*self.tensors, "grad"]) > 3_000_000
        case = self.map(lambda tensor: tensor if large else tensor.cpu())
        case = case.map(torch.Tensor.double, *self.differentiable, "grad")

        def connected(**arguments):
            # Empty sums give a gradient of zero to the arguments that the reference had no use for.
            nothing = sum(arguments[name.removesuffix("_")].flatten()[:0].sum() for name in self.differentiable)
            return self.reference(**arguments | ({"out_dtype": None} if "out_dtype" in arguments else {})) + nothing

        return case.run(connected)

    def check(self, operator=None, *, train=None, tolerance=None, floor=0.0):
        """Runs the call and holds its whole outcome to the reference's. Reports every tensor that is off."""
        got, want = self.run(operator, train), self.exact()
        faults = []
        for key, tensor in got.items():
            name = key if key == "result" else f"gradient of {key}"
            try:
                tensor = tensor.to(want[key].device)
                assert_close(tensor, want[key], tolerance or self.tolerance, name, floor=floor)
                zero = torch.atleast_2d(want[key] == 0)
                assert_zero(tensor, zero.all(-1, keepdim=True) | zero.all(-2, keepdim=True), name)
            except AssertionError as fault:
                faults.append(str(fault))
        if faults:
            pytest.fail("\n".join([*faults, f"({len(faults)} of {', '.join(got)} are off)"]), pytrace=False)
        return got


def check_forward(case, operator=None):
    want = case.map(torch.Tensor.cpu).map(torch.Tensor.double, *case.differentiable).forward(case.reference)
    assert_close(case.forward(operator), want, case.tolerance)


def in_parts(x, expert_ids, expert_weights, summing=True, **options):
    """`moe_experts` as three calls, whose wgrads are `summing` or are left for autograd to add."""
    options = running_sums.for_several_calls(options) if summing else options
    parts = zip(*(each.tensor_split(3) for each in (x, expert_ids, expert_weights)), strict=True)
    return torch.cat([moefuse.moe_experts(*part, **options) for part in parts])


def has_hopper_kernels():
    return torch.cuda.get_device_capability() == (9, 0) and "9.0a" in _native.cuda_architectures


def normal(*shape, device, dtype, depth=1):
    """Noise whose products over `depth` have unit scale. Drawn on the CPU, so every device sees the same values."""
    return torch.randn(shape).mul_(max(depth, 1) ** -0.5).to(dtype).to(device)


def experts_case(
    device,
    dtype=torch.bfloat16,
    *,
    tokens=150,
    hidden=72,
    inner=40,
    experts=5,
    k=2,
    sizes=None,
    extras=False,
    ranks=None,
    **options,
):
    """A call of `moe_experts`. `sizes` sets each expert's number of rows; `extras` adds biases and a shared input.

    `ranks` adds adapters, as in {"gate_up": 8, "down": 16}.
    """
    if sizes is None:
        ids = torch.randint(max(experts, 1), (tokens, k))
    else:
        experts, tokens = len(sizes), sum(sizes) // k + 1
        ids = torch.full((tokens * k,), -1)
        ids[: sum(sizes)] = torch.repeat_interleave(torch.tensor(sizes))
        ids = ids[torch.randperm(tokens * k)].view(tokens, k)

    width = inner if options.get("activation") in UNGATED else 2 * inner
    like = {"device": device, "dtype": dtype}
    arguments = {
        "x": normal(tokens, hidden, **like),
        "expert_ids": ids.to(device),
        "expert_weights": normal(tokens, k, device=device, dtype=torch.promote_types(dtype, torch.float32), depth=k),
        "gate_up": normal(experts, width, hidden, depth=hidden, **like),
        "down": normal(experts, hidden, inner, depth=inner, **like),
    }
    if extras:
        arguments |= {
            "gate_up_bias": normal(experts, width, **like),
            "down_bias": normal(experts, hidden, **like),
            "shared": normal(tokens, hidden, **like),
            "shared_weight": -0.6,
        }
    for name, rank in (ranks or {}).items():
        _, outputs, inputs = arguments[name].shape
        arguments[f"{name}_lora_a"] = normal(experts, rank, inputs, depth=inputs, **like)
        arguments[f"{name}_lora_b"] = normal(experts, outputs, rank, depth=2 * rank, **like)
    grad = normal(tokens, hidden, **like)
    return Case(moefuse.moe_experts, reference.moe_experts, arguments | options, grad, TOLERANCE[dtype])


def with_up_apart(case):
    """The same call with the gates and the up values in two tensors."""
    gate, up = (half.contiguous() for half in case["gate_up"].chunk(2, 1))
    return case.but(gate_up=gate, up=up)


def on_sorted_rows(case, *, weighted=True):
    """A call of `grouped_experts` with as many rows for each expert, on a case of k = 1 without a shared input."""
    ids = case["expert_ids"].flatten()
    offs = torch.bincount(ids[ids >= 0], minlength=len(case["down"])).cumsum(0).int()
    arguments = {name: value for name, value in case.arguments.items() if not name.startswith(("expert_", "shared"))}
    arguments |= {"offs": offs} | ({"row_weights": case["expert_weights"].flatten()} if weighted else {})
    return Case(moefuse.grouped_experts, reference.grouped_experts, arguments, case.grad, case.tolerance)


def on_packed(case, quantize):
    """The same call on the frozen weights that `quantize(stack, parts)` gives. The reference has their values."""
    stacks = [name for name in ("gate_up", "up", "down") if name in case.arguments]
    halves = (
        "up" not in stacks and case.arguments.get("activation") not in UNGATED and not case.arguments.get("interleaved")
    )
    packed = {name: quantize(case[name], 1 + (halves and name == "gate_up")) for name in stacks}

    def exact(**arguments):
        values = {name: each.dequantize(case["x"].dtype).to(arguments["x"]) for name, each in packed.items()}
        return case.reference(**arguments, **values)

    rest = {name: value for name, value in case.arguments.items() if name not in stacks}
    return Case(partial(case.operator, **packed), exact, rest, case.grad, case.tolerance)


def floor_for(x, ids):
    """The scale of a routing weight's gradient, a sum over H, where there are so few that all may cancel."""
    return x.shape[1] ** 0.5 if (ids >= 0).sum() < 32 else 0.0


def grouped_case(
    device, form, dtype=torch.bfloat16, *, sizes=(3, 0, 70, 141, 0, 21), spare=5, m=40, k=72, n=88, bias=False
):
    """A call of `grouped_mm`. The ragged axis holds groups of `sizes`, then `spare` places that belong to none."""
    groups, ragged = len(sizes), sum(sizes) + spare
    a, b, result, depth = {
        "ragged_m": ((ragged, k), (groups, k, n), (ragged, n), k),
        "ragged_k": ((m, ragged), (ragged, n), (groups, m, n), max(sizes, default=1)),
        "ragged_n": ((groups, m, k), (k, ragged), (m, ragged), k),
        "batched": ((groups, m, k), (groups, k, n), (groups, m, n), k),
    }[form]
    like = {"device": device, "dtype": dtype}
    arguments = {"mat_a": normal(*a, **like), "mat_b": normal(*b, depth=depth, **like)}
    if form != "batched":
        arguments["offs"] = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device)
    if bias and form != "ragged_n":
        arguments["bias"] = normal(groups, n, **like)
    # A product is rounded once, where the layer rounds four or five times.
    tolerance = TOLERANCE[dtype] / 2 if dtype in HALF_TYPES else TOLERANCE[dtype]
    return Case(moefuse.grouped_mm, reference.grouped_mm, arguments, normal(*result, **like), tolerance)


def addmm_case(device, form, dtype=torch.bfloat16, *, source_type=None, **sizes):
    """A call of `grouped_addmm` with row scales, by default onto fp32. "plain" is the form with just two matrices."""
    if form == "plain":
        product = grouped_case(device, "batched", dtype, **sizes | {"sizes": [1]}).map(lambda tensor: tensor[0])
    else:
        product = grouped_case(device, form, dtype, **sizes)
    shape, real = product.grad.shape, torch.promote_types(dtype, torch.float32)
    source = normal(*shape, device=device, dtype=source_type or real)
    scales = {name: normal(*shape[:-1], device=device, dtype=real) for name in ("alpha", "beta")}
    arguments = {**product.arguments, "source": source, **scales}
    return Case(moefuse.grouped_addmm, reference.grouped_addmm, arguments, product.grad, product.tolerance)


def reordered(tensor, first=-2, second=-1):
    """The same values, stored with two axes swapped."""
    return tensor.transpose(first, second).contiguous().transpose(first, second) if tensor.dim() > 1 else tensor


def embedded(tensor, *, offset=0, padding=0, step=1):
    """The same values as a view into a larger buffer, whose other elements spoil any result that reads them."""
    *outer, width = tensor.shape
    shape = torch.Size([*outer, width * step + padding])
    buffer = tensor.new_full((offset + shape.numel() + 64,), torch.nan if tensor.is_floating_point() else -1)
    return buffer[offset:-64].view(shape)[..., : width * step : step].copy_(tensor)


LAYOUTS = {
    "column_major": reordered,
    "outer_axes_swapped": lambda tensor: reordered(tensor, 0, 1),
    "first_axis_contiguous": lambda tensor: reordered(tensor, 0, -1),
    "padded": lambda tensor: embedded(tensor, offset=8, padding=24),
    "padded_column_major": lambda tensor: embedded(tensor.mT, padding=8).mT if tensor.dim() > 1 else tensor,
    "odd_stride": lambda tensor: embedded(tensor, padding=3),
    "odd_offset": lambda tensor: embedded(tensor, offset=1),
    "every_other": lambda tensor: embedded(tensor, step=2),
    "first_axis_expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "last_axis_expanded": lambda tensor: tensor[..., :1].expand_as(tensor),
}


@st.composite
def random_calls(draw, build, **options):
    """Cases from `build`, of any type, with `options` drawn from their strategies and tensors in random layouts."""
    seed = draw(st.integers(0, 2**16))
    options = draw(st.fixed_dictionaries({"dtype": st.sampled_from(FLOAT_TYPES)} | options))
    torch.manual_seed(seed)
    case = build(**options)
    # Nothing is expanded here: equal values have equal rounding errors, which add up instead of averaging out.
    names = st.sampled_from([name for name in LAYOUTS if "expanded" not in name])
    tensors = [name for name in [*case.tensors, "grad"] if case[name].dim() > 0]
    layouts = draw(st.dictionaries(st.sampled_from(tensors), names))
    for name, layout in layouts.items():
        case = case.map(LAYOUTS[layout], name)
    note(f"{seed=}, {options=}, {layouts=}")
    return case


def random_cases(build, widths, **options):
    """The same for products, with random group sizes and `widths`."""
    sizes = st.lists(st.integers(0, 3) | st.integers(0, 270), min_size=1, max_size=6)
    width = st.integers(1, 40).map(lambda n: 8 * n) | st.integers(1, 70)
    return random_calls(build, **options, sizes=sizes, **dict.fromkeys(widths, width))


class Recorder(TorchDispatchMode):
    """Notes the primitive operators that run inside it, and the size of every tensor that any operator makes."""

    def __init__(self):
        super().__init__()
        self.primitives, self.sizes = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "moefuse":
            self.primitives.append((operator, args, kwargs))
        if not operator.is_view:
            self.sizes |= {leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)}
        return result


def saved_bytes(case, operator=None):
    """The memory that the call keeps for backward, beyond the caller's own tensors."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        case.training().forward(operator)
    assert kept, "backward's tensors bypass save_for_backward"
    own = {case[name].untyped_storage().data_ptr() for name in case.tensors}
    return sum(size for address, size in kept.items() if address not in own)
