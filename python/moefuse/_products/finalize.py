"""The grouped product with the routing finalised: the public function, and its primitives' autograd and fakes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moefuse._library import (
    Primitive,
    autocast_type,
    is_transposed,
    publish,
    refuse_second_derivative,
    require_one_device,
    require_tensors,
)
from moefuse._limits import cast_operands, require_small_operands
from moefuse.layouts import from_nz

_Factors = tuple[Tensor | None, Tensor | None]

_finalize = Primitive("_finalize")
_finalize_backward = Primitive("_finalize_backward")


def grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    shared_input: Tensor | None = None,
    logit: Tensor | None = None,
    row_index: Tensor | None = None,
    dtype: torch.dtype | None = None,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    output_bs: int = 0,
    group_list_type: int = 1,
    tuning_config: Sequence[int] | None = None,
) -> Tensor:
    """Multiplies rows by their experts' weights and adds them, weighted, onto their rows of the result, in one kernel.

        z[m] = pertoken_scale[m] * (x[m] @ W[e]) + bias[e]
        y[r] = sum of logit[m] * z[m] where row_index[m] = r
               + shared_input_weight * shared_input[r - shared_input_offset], where that row exists

        x            w           W                                         gradients
        float        x's type    w                                         all float tensors
        int8         int8, int4  w * scale + offset                        none
        bf16, fp16   int8, int4  (w + antiquant_offset) * antiquant_scale  all but the antiquant pair

    Args:
        x: [M, K], sorted by expert.
        w: [E, K, N], for int4 as `quant.pack_int4` gives it; or that in the NZ layout, or from `quant.prepack`.
        group_list: [E], int32 or int64. Rows past its total are ignored.
        scale: [E, N], or [E, G, N] with K / G a multiple of 32. In int64, the low 32 bits are those of a float32.
        bias: [E, N].
        offset: [E, N] or [E, G, N].
        antiquant_scale: [E, N] or [E, G, N].
        antiquant_offset: [E, N] or [E, G, N].
        pertoken_scale: [M]; 1 if absent.
        shared_input: [S, N].
        logit: [M], the routing weights; 1 if absent.
        row_index: [M], int32 or int64; m if absent. An index outside the result skips its row.
        dtype: of the result: float32, the default, bfloat16 or float16.
        shared_input_weight: the factor of `shared_input`.
        shared_input_offset: the result's row at which `shared_input` starts.
        output_bs: the result's rows, or 0 for M.
        group_list_type: 1 if `group_list` holds counts, 0 if running totals.
        tuning_config: its first element, the expected rows per expert, guides the choice of tiles.

    On CUDA the order of the additions may vary, unless `torch.use_deterministic_algorithms` is on.
    """
    require_tensors(x=x, w=w, group_list=group_list)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, but is {dtype}")
    if tuning_config and tuning_config[0] < 0:
        raise ValueError(f"tuning_config[0], the rows expected per expert, is negative: {tuning_config[0]}")
    if (autocast := autocast_type(x)) is not None:
        x, w = cast_operands(autocast, x=x, w=w)
    scale, offset = _factors_of_mode(x, w, (scale, offset), (antiquant_scale, antiquant_offset))
    width = _width(w, scale, offset, bias)
    if w.dim() == 5 and w.is_floating_point() and x.dim() == 2:
        w = _plain_floats(w, x.shape[1], width)
    order = None
    if isinstance(row_index, Tensor) and torch.are_deterministic_algorithms_enabled():
        require_small_operands(x=x, w=w)
        order = row_index.argsort(stable=True)
    tensors = (bias, pertoken_scale, shared_input, logit, row_index, order, scale, offset)
    options = (shared_input_weight, shared_input_offset, group_list_type, tuning_config[0] if tuning_config else 0)
    out: Tensor = _finalize(x, w, group_list, *tensors, width, *options, output_bs)[0]
    return out if dtype is None else out.to(dtype)


publish(
    grouped_matmul_finalize_routing,
    "(Tensor x, Tensor w, Tensor group_list, *, Tensor? scale=None, Tensor? bias=None, Tensor? offset=None, "
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? pertoken_scale=None, Tensor? shared_input=None, Tensor? logit=None, Tensor? row_index=None, "
    "ScalarType? dtype=None, float shared_input_weight=1.0, SymInt shared_input_offset=0, SymInt output_bs=0, "
    "int group_list_type=1, int[]? tuning_config=None) -> Tensor",
)


def _factors_of_mode(x: Tensor, w: Tensor, for_int8: _Factors, for_halves: _Factors) -> _Factors:
    """The scale and the offset that the types of x and w call for. The other pair must be absent."""
    x_type, w_type = (str(tensor.dtype).removeprefix("torch.") for tensor in (x, w))
    integer, weight_only = x.dtype == torch.int8, x.is_floating_point() and not w.is_floating_point()
    for prefix, factors, allowed, needs in (
        ("", for_int8, integer, "int8 x"),
        ("antiquant_", for_halves, weight_only, "float x and quantised w"),
    ):
        for name, factor in zip(("scale", "offset"), factors, strict=True):
            if factor is not None and not allowed:
                raise ValueError(f"{prefix}{name} needs {needs}, but x is {x_type} and w is {w_type}")
    scale, offset = for_int8 if integer else for_halves
    return (decode_scale(scale) if integer and isinstance(scale, Tensor) else scale), offset


def decode_scale(scale: Tensor) -> Tensor:
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale


def _width(w: Tensor, *by_column: Tensor | None) -> int:
    """N. The NZ layout hides it in its padding, unless another argument tells."""
    if w.dim() not in (3, 4, 5):
        raise ValueError(f"w must have shape [E, K, N], or be prepacked or in the NZ layout, but has {list(w.shape)}")
    panel = w.shape[-1] * (8 if w.dtype == torch.int32 else 1)
    padded = panel if w.dim() == 3 else panel * w.shape[1]
    for tensor in by_column if w.dim() == 5 else ():
        if isinstance(tensor, Tensor) and tensor.dim() > 1 and padded - panel < tensor.shape[-1] <= padded:
            return tensor.shape[-1]
    return padded


def _plain_floats(w: Tensor, depth: int, width: int) -> Tensor:
    if w.shape[2:] != ((depth + 15) // 16, 16, 16):
        raise ValueError(f"w must have shape [E, N/16, K/16, 16, 16], as NZ, with K = {depth}, but has {list(w.shape)}")
    return from_nz(w, (depth, width))


def _sum_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@_finalize.register_fake
def _fake_finalize(x: Tensor, w: Tensor, group_list: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    bias, pertoken_scale, shared_input, logit, row_index, _order, scale, offset, width, *_, output_bs = rest
    require_one_device(x=x, w=w, group_list=group_list, bias=bias, pertoken_scale=pertoken_scale)
    require_one_device(x=x, shared_input=shared_input, logit=logit, row_index=row_index, scale=scale, offset=offset)
    if x.dim() != 2:
        raise ValueError(f"x must have shape [M, K], but has {list(x.shape)}")
    out = x.new_empty((output_bs if output_bs > 0 else x.shape[0], width), dtype=_sum_type(x))
    return out, x.new_empty(w.shape[0], dtype=torch.int32)


@_finalize_backward.register_fake
def _fake_finalize_backward(grad: Tensor, x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, for_x, for_w, for_bias = rest
    d_w = x.new_empty(0)
    if for_w:
        d_w = x.new_empty(w.mT.shape).mT if is_transposed(w) else x.new_empty(w.shape)
    d_bias = x.new_empty((w.shape[0], grad.shape[1]) if for_bias else 0, dtype=_sum_type(x))
    return x.new_empty(x.shape if for_x else 0), d_w, d_bias


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, w, _list, bias, pertoken_scale, shared_input, logit, row_index, _order, scale, offset, *options = inputs
    _width, shared_weight, shared_offset, *_ = options
    out, ends = output
    if not x.is_floating_point():
        ctx.mark_non_differentiable(out)
    ctx.save_for_backward(x, w, ends, bias, pertoken_scale, logit, row_index, scale, offset)
    ctx.shared = (shared_weight, shared_offset, None if shared_input is None else shared_input.shape[0])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _ends: None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is None:
        return tuple(grads)
    x, w, ends, bias, pertoken_scale, logit, row_index, *factors = ctx.saved_tensors
    needs_x, needs_w, _, needs_bias, needs_scale, needs_shared, needs_logit = ctx.needs_input_grad[:7]

    # Rows that count for nothing may hold NaN, so they are masked out instead of multiplied by zero.
    rows = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
    experts = torch.searchsorted(ends, rows, right=True)
    sources = rows if row_index is None else row_index
    counts = (experts < len(ends)) & (sources >= 0) & (sources < grad.shape[0])
    sources = sources.where(counts, -1).int()
    ones = counts.to(grad.dtype)
    scale, logit = (
        ones if factor is None else factor.to(grad.dtype).where(counts, 0) for factor in (pertoken_scale, logit)
    )
    both = (scale * logit)[:, None]

    weighted_x = (x * both).to(x.dtype).where(counts[:, None], 0) if needs_w else x
    wanted = (needs_x or needs_scale or needs_logit, needs_w, needs_bias)
    back, d_w, d_bias = _finalize_backward(grad, weighted_x, w, ends, sources, logit, *factors, *wanted)
    if needs_x:
        grads[0] = (back * both).where(counts[:, None], 0)
    if needs_w:
        grads[1] = d_w
    if needs_bias:
        grads[3] = d_bias
    if needs_scale or needs_logit:
        # <grad, x W> = <grad W^T, x>, so the rows' products need not be kept.
        dots = (back.to(grad.dtype) * x).sum(1).where(counts, 0)
        grads[4] = logit * dots if needs_scale else None
        grads[6] = scale * dots + _bias_dots(grad, bias, sources, experts) if needs_logit else None
    if needs_shared:
        weight, offset, height = ctx.shared
        grads[5] = weight * grad.narrow(0, offset, height)
    return tuple(grads)


def _bias_dots(grad: Tensor, bias: Tensor | None, sources: Tensor, experts: Tensor) -> Tensor | int:
    """<grad[sources[m]], bias[experts[m]]>, and 0 where the source is -1."""
    if bias is None:
        return 0
    with torch.autocast("cuda" if grad.is_cuda else "cpu", enabled=False):
        table = grad @ bias.to(grad.dtype).T
    return F.pad(table, (0, 1, 1, 0))[sources + 1, experts]


_finalize.register_autograd(_differentiate, setup_context=_remember)
refuse_second_derivative(_finalize_backward, "grouped_matmul_finalize_routing")
