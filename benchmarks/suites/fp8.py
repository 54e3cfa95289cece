"""The whole layer in FP8, forward and backward and with all its casts, on the shapes of real models."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import moefuse

from .. import deepgemm, rowwise, scaled
from ..contest import Entry, Unavailable
from ..layers import compile_for, moefuse_layer
from ..precompile import in_processes
from ..suite import ERROR, KEPT, PEAK, RATE, SHARE_OF_BMM, TIME, Column, Options, Record, Suite
from ..training import Training
from ..workload import SHAPES, TOY, Forward, Layer, arguments
from .layer import against_bmm

#: Each peer's package.
PEERS = {"scaled": "torch", "deepgemm": "deep_gemm", "torchao": "torchao"}
JOBS_FOR_VARIANTS = 4


def compiled_around(product: Callable[[Tensor, Tensor, Tensor], Tensor], training: Training) -> Forward:
    from torch._functorch import config

    config.autograd_cache_allow_custom_autograd_functions = True
    return partial(compile_for(training.grad_out.device, scaled.moe_experts), product, **training.inputs.tensors())


def enter(training: Training, name: str) -> Entry:
    layer, device = training.layer, training.grad_out.device
    if name in PEERS and device.type != "cuda":
        raise Unavailable("needs a GPU")
    if name == "deepgemm":
        return deepgemm.bare_products(layer, device)
    if name in PEERS:
        product = rowwise.product() if name == "torchao" else scaled.product
        return training.entry(compiled_around(product, training), torch.float8_e4m3fn)
    if name == "bf16":
        return training.entry(moefuse_layer(layer, training.inputs), torch.bfloat16)

    forward = partial(moefuse.moe_experts, **arguments(layer, training.inputs), precision="fp8")
    if name == "fp8":
        return training.entry(forward, torch.float8_e4m3fn)
    with moefuse.fp8.cached_weights():  # The check makes the casts, so neither the kept nor the peak bytes count them.
        entry = training.entry(forward, torch.float8_e4m3fn)
        if device.type == "cuda":
            held = torch.cuda.memory_allocated()
    if device.type == "cuda":
        entry.figures["casts_mb"] = (held - torch.cuda.memory_allocated()) / 1e6
    return replace(entry, around=moefuse.fp8.cached_weights)


def measure(layer: Layer, options: Options) -> dict[str, Record]:
    """Each peer takes turns with the bmm alone, afterwards: a fault in its kernels would end all timing in progress."""
    training, records = Training(layer, options.device), {}
    ours = [name for name in options.contenders if name not in PEERS]
    yardstick = [name for name in ours if name == "bmm"]
    for names in ours, *([*yardstick, name] for name in options.contenders if name in PEERS):
        theirs = against_bmm(training, partial(enter, training), replace(options, contenders=tuple(names)))
        records |= {name: record for name, record in theirs.items() if name not in records}
    return records


def compile_peer(name: str, layer: Layer, device: torch.device) -> None:
    """It gives memory back before each wait for a compiler, since all the jobs share one GPU."""
    if name == "deepgemm":
        for _, product in deepgemm.products(layer, device):
            torch.cuda.empty_cache()
            product.step()
    else:
        training = Training(layer, device)
        out = compiled_around(rowwise.product(slice(1)) if name == "torchao" else scaled.product, training)()
        torch.cuda.empty_cache()
        training.backward(out)
    torch.cuda.synchronize()


def compile_variants(variants: slice, layers: Sequence[Layer], device: torch.device) -> None:
    """Triton compiles anew for a size that is no multiple of 16, which only the number of experts may be."""
    product = rowwise.product(variants)
    for experts in {layer.experts for layer in layers}:
        training = Training(Layer(256, 256, 256, experts, 2), device)
        training.backward(scaled.moe_experts(product, **training.inputs.tensors()))


def prepare(layers: Sequence[Layer], options: Options) -> None:
    """A job that fails is tried again, and reported, when its case is measured."""
    names = [name for name in options.contenders if name in PEERS and importlib.util.find_spec(PEERS[name])]
    jobs = [partial(compile_peer, name, layer, options.device) for name in names for layer in layers]
    if "torchao" in names:
        shares = [slice(first, None, JOBS_FOR_VARIANTS) for first in range(JOBS_FOR_VARIANTS)]
        jobs += [partial(compile_variants, share, layers, options.device) for share in shares]
    if options.device.type == "cuda" and min(options.workers, len(jobs)) > 1:
        in_processes(jobs, min(options.workers, len(jobs)), options)


SUITE = Suite(
    summary="The experts layer in FP8, forward plus backward",
    cases=SHAPES,
    toy_cases={"toy": TOY},
    contenders=("bmm", "bf16", "fp8", "fp8-cached", *PEERS),
    columns=(
        TIME,
        RATE,
        SHARE_OF_BMM,
        KEPT,
        PEAK,
        Column("casts_mb", "casts MB", ".0f"),
        ERROR,
    ),
    measure=measure,
    window_ms=40,
    prepare=prepare,
)
