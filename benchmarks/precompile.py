"""Fills the compilers' caches on disk in parallel, since compiling case after case takes far longer than timing."""

import importlib.util
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from .contest import reported
from .layers import TRANSFORMERS_MODULE
from .suite import Options
from .timing import synchronize
from .training import Training
from .workload import Layer

CUDA_CONTEXT_BYTES = 1 << 30


def footprint(layer: Layer) -> int:
    """A generous guess at the GPU memory of a process that takes one step."""
    row_bytes = layer.slots * layer.hidden * layer.dtype.itemsize
    return CUDA_CONTEXT_BYTES + 2 * layer.experts * layer.expert_bytes + 3 * row_bytes + 3 * layer.h_bytes


def workers_that_fit(layers: Sequence[Layer], device: torch.device) -> int:
    if device.type != "cuda":
        return len(layers)
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return sum(total <= free for total in itertools.accumulate(sorted(map(footprint, layers), reverse=True)))


def compile_case(layer: Layer, names: Sequence[str], device: torch.device) -> None:
    training = Training(layer, device)
    for name in names:
        with reported({}):  # Whatever fails here is tried again, and reported, when the case is measured.
            training.step(name)()
            synchronize(device)
    del training
    torch.cuda.empty_cache()


def import_slow_modules(contenders: Sequence[str]) -> None:
    """These take seconds each, which cost nothing while the workers are busy."""
    modules = dict.fromkeys(["compiled", "scaled", "torchao"], "torch._inductor.compile_fx")
    for name, module in (modules | {"transformers": TRANSFORMERS_MODULE}).items():
        if name in contenders:
            with reported({}):
                importlib.import_module(module)


def precompile(layers: Sequence[Layer], options: Options) -> None:
    compiling = {"compiled": "torch", "liger": "liger_kernel"}
    names = [name for name in options.contenders if name in compiling and importlib.util.find_spec(compiling[name])]
    distinct = list(dict.fromkeys(replace(layer, routing="natural") for layer in layers))
    workers = min(options.workers, workers_that_fit(distinct, options.device))
    if not names or workers < 2:
        return

    in_processes([partial(compile_case, layer, names, options.device) for layer in distinct], workers, options)


def in_own_process(job: Callable[[], None]) -> None:
    """Its memory on the GPU goes with it, and a crash takes no other job along."""
    process = multiprocessing.get_context("spawn").Process(target=job)
    process.start()
    process.join()


def in_processes(jobs: Sequence[Callable[[], None]], workers: int, options: Options) -> None:
    began = time.monotonic()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Or each worker starts a pool of its own.
    with ThreadPoolExecutor(workers) as pool:
        for job in jobs:
            pool.submit(in_own_process, job)
        import_slow_modules(options.contenders)
    print(f"Ran {len(jobs)} compile jobs in {workers} processes in {time.monotonic() - began:.0f} s", flush=True)
