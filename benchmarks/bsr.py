"""PyTorch's Triton kernel for BSR matrices, tuned.

PyTorch's own tuner compiles its candidates one after another and times each for 0.6 s, which takes minutes for one
product. This one tries a fixed grid of the same four parameters, compiled beforehand in parallel.
"""

import importlib.util
import itertools
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .contest import Unavailable, reported
from .suite import Options
from .timing import elapsed_ms

warnings.filterwarnings("ignore", "Sparse (BSR tensor support|invariant checks)")  # or each worker would say it

Parameters = dict[str, int]
SMALLEST_BLOCK = 16
MOST_WORKERS = 16  # Each has a CUDA context.


class Sizes(NamedTuple):
    block_size: int
    width: int
    blocks: int
    samples: int


def candidates(block_size: int, samples: int) -> list[Parameters]:
    """For a large batch, the tiles that give each thread 64 or 128 sums."""
    if samples < 128:
        shapes = list(itertools.product((16, 32), (1, 2, 4)))
    else:
        pairs = itertools.product((128, 256, 512), (1, 2, 4, 8))
        shapes = [(tile, warps) for tile, warps in pairs if block_size * tile // (32 * warps) in (64, 128)]
    return [
        {"SPLIT_N": samples // tile, "num_warps": warps, "num_stages": stages, "GROUP_SIZE_ROW": group}
        for (tile, warps), stages, group in itertools.product(shapes, (2, 5), (1, 8) if samples >= 128 else (1,))
    ]


def product(matrix: Tensor, x: Tensor, parameters: Parameters) -> Tensor:
    from torch.sparse._triton_ops import bsr_dense_addmm

    out = x.new_empty(matrix.shape[0], x.shape[1])
    return bsr_dense_addmm(out, matrix, x, beta=0, out=out, meta=parameters)


def require_kernel(block_size: int, device: torch.device) -> None:
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        raise Unavailable("needs a GPU and Triton")
    if block_size < SMALLEST_BLOCK:
        raise Unavailable(f"needs blocks of at least {SMALLEST_BLOCK}")


def tune(matrix: Tensor, x: Tensor, capture: Callable[[Callable[[], Tensor]], Callable[[], object]]) -> Parameters:
    """The fastest parameters for matrix @ x. A launch takes the host longer than some kernels take, hence `capture`."""
    timed, failure = [], {}
    for parameters in candidates(matrix.values().shape[-1], x.shape[1]):
        with reported(failure):  # Some need more shared memory than there is.
            step = capture(partial(product, matrix, x, parameters))
            step()
            timed.append((elapsed_ms(step, 4, x.device), parameters))
    if not timed:
        raise RuntimeError(f"none of its configurations runs; the last gave {failure.get('failed')}")
    return min(timed, key=lambda pair: pair[0])[1]


def compile_one(sizes: Sizes, parameters: Parameters) -> None:
    """Triton specialises on strides, one of which is the number of blocks, so the stand-in has the real sizes."""
    block_size, width, blocks, samples = sizes
    side, like = width // block_size, {"device": "cuda", "dtype": torch.bfloat16}
    starts, columns = (torch.arange(side + 1) * side).clamp(max=blocks), torch.arange(blocks) % side
    values = torch.empty(blocks, block_size, block_size, **like)
    with reported({}):
        matrix = torch.sparse_bsr_tensor(starts, columns, values, (width, width), check_invariants=False, **like)
        product(matrix, torch.empty(width, samples, **like), parameters)


def precompile(products: Iterable[Sizes], options: Options) -> None:
    """Fills Triton's cache on disk."""
    if options.device.type != "cuda" or options.workers < 2:
        return
    began = time.monotonic()
    with ProcessPoolExecutor(min(options.workers, MOST_WORKERS), multiprocessing.get_context("spawn")) as pool:
        for sizes in products:
            for parameters in candidates(sizes.block_size, sizes.samples) if sizes.block_size >= SMALLEST_BLOCK else ():
                pool.submit(compile_one, sizes, parameters)
    print(f"Compiled BSR's candidates in {time.monotonic() - began:.0f} s", flush=True)
