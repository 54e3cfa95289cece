"""The experts layer's public functions."""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer import autograd
from moefuse._layer.activations import ACTIVATIONS, number_of
from moefuse._layer.arguments import Layer, matrices
from moefuse._layer.padding import needs_padding, pad_rank, pad_widths
from moefuse._layer.sharding import accepts_sharded_weights
from moefuse._library import autocast_type, publish, require_tensors
from moefuse.formats.packed import is_sharded


@accepts_sharded_weights
def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.702,
    shared: Tensor | None = None,
    shared_weight: float = 1.0,
    gate_up_lora_a: Tensor | None = None,
    gate_up_lora_b: Tensor | None = None,
    down_lora_a: Tensor | None = None,
    down_lora_b: Tensor | None = None,
    accumulate_into_main_grad: bool = False,
    up: Tensor | None = None,
    scale_inputs: bool = False,
    precision: str | None = None,
    max_rows: int | None = None,
) -> Tensor:
    """Sends each token through its experts and sums their weighted outputs.

        h      = gate_up[e] @ x[t] + gate_up_bias[e]              e = expert_ids[t, j]
        out[t] = sum_j expert_weights[t, j] * (down[e] @ act(h) + down_bias[e]) + shared_weight * shared[t]

    Args:
        x: [..., H].
        expert_ids: [..., k], int32 or int64. An id outside [0, E) skips its slot.
        expert_weights: [..., k], of any float type.
        gate_up: [E, 2I, H], or [E, I, H] for an ungated activation. Pass weights stored as [E, H, 2I] as `.mT`.
            Any stack of weights may be `PackedWeights`.
        down: [E, H, I], in either storage order too.
        up: [E, I, H]. With it, gate_up holds the gates alone; its bias and its adapter still cover both.
        gate_up_bias: [E, 2I] or [E, I].
        down_bias: [E, H].
        activation: "swiglu", "geglu", "geglu_tanh", "reglu" or "swiglu_oai", which are gated, or "silu", "gelu",
            "gelu_tanh", "relu" or "relu2"; or the name of one from `jit.load`.
        interleaved: gates and up values alternate in h. Otherwise the gates are its first half.
        limit: clamps gates from above and up values from both sides, before a gated activation.
        alpha: the factor inside the sigmoid of "swiglu_oai".
        shared: like x; a shared expert's output.
        shared_weight: the factor of `shared`.
        gate_up_lora_a, gate_up_lora_b: [E, r, H] and [E, 2I or I, r], of any float type. With this low-rank adapter
            gate_up counts as `gate_up + gate_up_lora_b @ gate_up_lora_a`, which is never formed.
        down_lora_a, down_lora_b: [E, r, I] and [E, H, r]; the same for down.
        accumulate_into_main_grad: backward adds the gradients of the weights to their `main_grad` attributes,
            float32 buffers as in Megatron, instead of returning them.
        scale_inputs: the routing weight multiplies an expert's input and not its output, as in Llama 4.
        precision: "fp8" gives the large products E4M3 operands. All tensors keep their types.
        max_rows: a bound on the slots that are not skipped. Only so many take memory. More raise, or on a GPU give NaN.

    Returns:
        A tensor of the shape and type of x; under autocast, of the autocast type.
    """
    require_tensors(x=x, expert_ids=expert_ids, expert_weights=expert_weights, gate_up=gate_up, down=down)
    first = _projection(gate_up, gate_up_bias, gate_up_lora_a, gate_up_lora_b) + matrices(up)
    second = _projection(down, down_bias, down_lora_a, down_lora_b)
    options = (number_of(activation), interleaved, limit, alpha, scale_inputs, max_rows, *_types(x, precision))
    layer = Layer(x, None, expert_weights, *(first + second + options))
    return _run(layer, ACTIVATIONS[activation], expert_ids, shared, shared_weight, accumulate_into_main_grad)


def grouped_experts(
    x: Tensor,
    offs: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    row_weights: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.702,
    gate_up_lora_a: Tensor | None = None,
    gate_up_lora_b: Tensor | None = None,
    down_lora_a: Tensor | None = None,
    down_lora_b: Tensor | None = None,
    accumulate_into_main_grad: bool = False,
    up: Tensor | None = None,
    scale_inputs: bool = False,
    precision: str | None = None,
) -> Tensor:
    """The experts layer on rows that are already sorted by expert, as trainers and all-to-alls hand them over.

    Args:
        x: [M, H].
        offs: [E], int32 or int64: where each expert's rows end. Rows past the last give zeros, whatever they hold.
        row_weights: [M], of any float type: each row's routing weight.

    The others are those of `moe_experts`.

    Returns:
        [M, H], in the type of x; under autocast, in the autocast type.
    """
    require_tensors(x=x, offs=offs, gate_up=gate_up, down=down)
    if is_sharded(gate_up):
        raise ValueError(
            "grouped_experts takes this rank's own experts, but gate_up is a DTensor: pass its .to_local()"
        )
    first = _projection(gate_up, gate_up_bias, gate_up_lora_a, gate_up_lora_b) + matrices(up)
    second = _projection(down, down_bias, down_lora_a, down_lora_b)
    options = (number_of(activation), interleaved, limit, alpha, scale_inputs, None, *_types(x, precision))
    layer = Layer(x, offs, row_weights, *(first + second + options))
    return _run(layer, ACTIVATIONS[activation], None, None, 1.0, accumulate_into_main_grad)


def is_fp8(precision: object) -> bool:
    if precision not in (None, "fp8"):
        raise ValueError(f"precision must be None or 'fp8', but is {precision!r}")
    return precision is not None


def _types(x: Tensor, precision: object) -> tuple[bool, bool, torch.dtype | None]:
    return is_fp8(precision), x.dtype == torch.float32 and x.is_cuda and _allows_tf32(), autocast_type(x)


@torch.compiler.assume_constant_result
def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _projection(weights: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> tuple[Any, ...]:
    return *matrices(weights), bias, *pad_rank(a, b), None, None  # It has no casts yet.


def _run(
    layer: Layer, gated: bool, ids: Tensor | None, shared: Tensor | None, shared_weight: float, into_main_grad: bool
) -> Tensor:
    x = layer.x
    if layer.fp8 and layer.autocast is None and x.dtype == torch.float32:  # Between FP8 products, 16 bits are plenty.
        return autograd.run(layer._replace(autocast=torch.bfloat16), ids, shared, shared_weight, into_main_grad).float()
    fits = shared is None or (isinstance(shared, Tensor) and shared.shape == x.shape)
    if needs_padding(layer) and fits and not into_main_grad and (padded := pad_widths(layer, gated)) is not None:
        extra = padded.x.shape[-1] - x.shape[-1]
        shared = None if shared is None else torch.nn.functional.pad(shared, (0, extra))
        out = autograd.run(padded, ids, shared, shared_weight, False)
        return out[..., : x.shape[-1]].clone(memory_format=torch.contiguous_format) if extra else out
    return autograd.run(layer, ids, shared, shared_weight, into_main_grad)


_OPTIONS = (
    'Tensor? gate_up_bias=None, Tensor? down_bias=None, str activation="swiglu", bool interleaved=False, '
    "float? limit=None, float alpha=1.702, {}Tensor? gate_up_lora_a=None, Tensor? gate_up_lora_b=None, "
    "Tensor? down_lora_a=None, Tensor? down_lora_b=None, bool accumulate_into_main_grad=False, Tensor? up=None, "
    "bool scale_inputs=False, str? precision=None{}) -> Tensor"
)
publish(
    moe_experts,
    "(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down, *, "
    + _OPTIONS.format("Tensor? shared=None, float shared_weight=1.0, ", ", SymInt? max_rows=None"),
)
publish(
    grouped_experts,
    "(Tensor x, Tensor offs, Tensor gate_up, Tensor down, *, Tensor? row_weights=None, " + _OPTIONS.format("", ""),
)
