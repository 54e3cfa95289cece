"""Block-sparse products with a random layout, against cuBLAS on the dense weight and PyTorch's tuned BSR product.

    forward, train   y alone; y with the gradients of x and w
    first            y with the features on the first axis
    gated            half of the gates are closed; `open` has them all open, and `pruned` lacks those blocks
    few              a batch of 32. One graph holds so many weights that none is still in L2 when its turn comes.
    even, even-train the density at which moefuse is as fast as dense, between the two nearest that were timed

Every contender is timed in a CUDA graph. `--contenders moefuse dense` leaves out BSR, whose tuning takes longest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import moefuse

from .. import bsr
from ..contest import Entry, add_speed, check, contest
from ..suite import ERROR, Column, Options, Record, Suite
from .decode import Calls, cache_defeating_bytes, host_us

DTYPE = torch.bfloat16
DENSITIES = {128: 0.25, 64: 0.25, 32: 0.1, 16: 0.1, 8: 0.1}
SWEPT_DENSITIES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Product:
    block_size: int
    density: float | None  # None sweeps it.
    width: int
    batch: int
    backward: bool = False
    feature_axis: int = -1
    closed: float | None = None  # the share of the gates, if there are any
    cold: bool = False

    @property
    def gated(self) -> bool:
        return self.closed is not None

    @property
    def blocks(self) -> int:
        return max(round(self.density * (self.width // self.block_size) ** 2), 2)

    @property
    def suits_bsr(self) -> bool:
        return self.density is not None and not (self.backward or self.gated)


def products(width: int, batch: int, few_width: int, block_sizes: Sequence[int]) -> dict[str, Product]:
    kinds = {
        "forward": {},
        "train": {"backward": True},
        "first": {"feature_axis": 0},
        "gated": {"closed": 0.5, "density": 0.5},
        "even": {"density": None},
        "even-train": {"density": None, "backward": True},
    }
    return {
        f"{kind}/{size}": replace(Product(size, DENSITIES[size], width, batch), **changes)
        for kind, changes in kinds.items()
        for size in block_sizes
    } | {"few/32": Product(32, 0.1, few_width, 32, cold=True)}


class Operands:
    """One product's tensors, and each contender's way to compute it."""

    def __init__(self, case: Product, device: torch.device) -> None:
        self.case, self.device = case, device
        side = case.width // case.block_size
        mask = torch.randperm(side * side).view(side, side) < case.blocks
        self.layout = moefuse.BlockSparseLayout(mask, case.block_size)
        self.w = torch.randn(self.layout.w_shape, device=device, dtype=DTYPE)
        shape = (case.width, case.batch) if case.feature_axis == 0 else (case.batch, case.width)
        self.x, self.grad = torch.randn(2, *shape, device=device, dtype=DTYPE)
        self.gate = None
        if case.gated:
            is_open = torch.randperm(case.blocks, device=device) >= case.closed * case.blocks
            self.gate = is_open * (0.5 + torch.rand(case.blocks, device=device))

    def dense(self, dtype: torch.dtype) -> Tensor:
        """[K, C], as `nn.Linear` stores it."""
        w = self.w if self.gate is None else self.gate[:, None, None] * self.w
        return self.layout.to_dense(w.to(dtype)).T.contiguous()

    def times_dense(self, x: Tensor, weight: Tensor) -> Tensor:
        return weight @ x if self.case.feature_axis == 0 else F.linear(x, weight)

    def run(self, multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Results:
        if not self.case.backward:
            return {"y": multiply(x, weight)}
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = multiply(x, weight)
        d_x, d_w = torch.autograd.grad(y, (x, weight), self.grad.to(y.dtype))
        return {"y": y.detach(), "d_x": d_x, "d_w": d_w}

    def as_blocks(self, results: Results) -> Results:
        return results | ({"d_w": self.layout.from_dense(results["d_w"].T)} if "d_w" in results else {})

    @cached_property
    def expected(self) -> Results:
        return self.as_blocks(self.run(self.times_dense, self.x.float(), self.dense(torch.float32)))

    def enter(self, name: str) -> Entry:
        step, weight, figures = self.way_of(name)
        size = (weight.values() if name == "bsr" else weight).nbytes
        copies = -(-cache_defeating_bytes(self.device) // size) if self.case.cold else 1
        calls = Calls([partial(step, weight.clone()) for _ in range(copies)], self.device)
        results = self.as_blocks(calls()[-1]) if name == "dense" else calls()[-1]
        if self.case.cold:
            figures["host_us"] = host_us(partial(step, weight), self.device)
        return Entry(calls, check(results, self.expected, DTYPE) | figures | {"calls": copies})

    def way_of(self, name: str) -> tuple[Callable[[Tensor], Results], Tensor, Record]:
        """A function of the weight, that weight, and what else there is to report."""
        if name == "dense":
            return partial(self.run, self.times_dense, self.x), self.dense(DTYPE), {}
        if name == "bsr":
            return self.way_of_bsr()
        layout, w, gate = self.layout, self.w, self.gate
        if name == "pruned":
            (layout, w), gate = layout.prune(w, gate), None
        multiply = partial(moefuse.block_sparse_matmul, layout=layout, gate=gate, feature_axis=self.case.feature_axis)
        return partial(self.run, multiply, self.x), w, {}

    def way_of_bsr(self) -> tuple[Callable[[Tensor], Results], Tensor, Record]:
        """It gets its features on the first axis in every case, which is the form that its kernel is written for."""
        size, is_first = self.case.block_size, self.case.feature_axis == 0
        bsr.require_kernel(size, self.device)
        matrix, x = self.dense(DTYPE).to_sparse_bsr((size, size)), self.x if is_first else self.x.T.contiguous()
        parameters = bsr.tune(matrix, x, lambda call: Calls([call], self.device))

        def step(weight: Tensor) -> Results:
            y = bsr.product(weight, x, parameters)
            return {"y": y if is_first else y.T}

        return step, matrix, {"parameters": parameters}


def timed(enter: Callable[[str], Entry], names: Sequence[str], options: Options) -> dict[str, Record]:
    records = contest(enter, replace(options, contenders=tuple(names)))
    for record in records.values():
        if "ms" in record:
            record["ms"] /= record["calls"]
            record["us"] = record["ms"] * 1e3
    add_speed(records, "dense")
    return records


def break_even(speeds: Mapping[float, float]) -> float:
    """The density at which the time, taken as linear between the densities, last equals that of dense."""
    times = [(0.0, 0.0), *((density, 1 / speed) for density, speed in speeds.items())]
    last = max(index for index, (_, time) in enumerate(times) if time <= 1)
    if last + 1 == len(times):
        return times[last][0]
    (low, low_time), (high, high_time) = times[last : last + 2]
    return low + (high - low) * (1 - low_time) / (high_time - low_time)


def sweep(case: Product, options: Options) -> dict[str, Record]:
    densities = {f"{density:.0%}": density for density in SWEPT_DENSITIES}

    def enter(name: str) -> Entry:
        operands = Operands(replace(case, density=densities.get(name, 1.0)), options.device)
        return operands.enter("moefuse" if name in densities else name)

    points = timed(enter, [*densities, "dense"], options)
    dense = points.pop("dense")
    if faulty := next((record for record in points.values() if "speed" not in record or "wrong" in record), None):
        return {"moefuse": faulty, "dense": dense}
    ours = {
        "break_even": break_even({densities[name]: record["speed"] for name, record in points.items()}),
        "error": max(record["error"] for record in points.values()),
        "note": ", ".join(f"{record['speed']:.2f} at {name}" for name, record in points.items()),
    }
    return {"moefuse": ours, "dense": dense}


def measure(case: Product, options: Options) -> dict[str, Record]:
    if case.density is None:
        return sweep(case, options)
    operands = Operands(case, options.device)

    def enter(name: str) -> Entry:
        return (Operands(replace(case, closed=0), options.device) if name == "open" else operands).enter(name)

    takes_part = {"open": case.gated, "pruned": case.gated, "bsr": case.suits_bsr}
    return timed(enter, [name for name in options.contenders if takes_part.get(name, True)], options)


def prepare(cases: Sequence[Product], options: Options) -> None:
    sizes = [bsr.Sizes(case.block_size, case.width, case.blocks, case.batch) for case in cases if case.suits_bsr]
    if sizes and "bsr" in options.contenders:
        bsr.precompile(dict.fromkeys(sizes), options)


SUITE = Suite(
    summary="Block-sparse products in bf16, by the size of a block",
    cases=products(4096, 8192, 12288, list(DENSITIES)),
    toy_cases=products(128, 64, 256, [16]),
    contenders=("moefuse", "open", "pruned", "dense", "bsr"),
    columns=(
        Column("us", "µs", ".1f"),
        Column("speed", "times dense", ".2f"),
        Column("break_even", "break-even density", ".0%"),
        Column("host_us", "eager host µs", ".1f"),
        ERROR,
    ),
    measure=measure,
    window_ms=20,
    prepare=prepare,
)
