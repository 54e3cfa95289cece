"""Where a training step's memory and time go on the GPU."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from .suite import Record
from .timing import Step, no_collection, repeat

PROFILED_STEPS = 6


def requested_bytes(statistic: str) -> int:
    """What was asked of the allocator, without the slack of whichever cached block it found."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


@no_collection()
def step_memory(forward: Callable[[], Tensor], backward: Callable[[Tensor], object]) -> tuple[int, int]:
    """The bytes that forward leaves behind besides its result, and the most that both passes hold at once."""
    torch.cuda.reset_peak_memory_stats()
    before = requested_bytes("current")
    out = forward()
    kept = requested_bytes("current") - before - out.nbytes
    backward(out)
    return kept, requested_bytes("peak") - before


def parameter_gradient_bytes(results: Mapping[str, Tensor]) -> int:
    """Of a step's results, what a peak does not count."""
    return sum(each.nbytes for name, each in results.items() if name not in ("out", "d_x", "d_expert_weights"))


def kernel_times(step: Step, warm_up_calls: int) -> list[Record]:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        repeat(step, warm_up_calls + PROFILED_STEPS)
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    spans = sorted((kernel.time_range.start, kernel.time_range.end, kernel.name) for kernel in kernels)
    per_step = round(len(spans) / (warm_up_calls + PROFILED_STEPS))
    return attribute(spans[-per_step * PROFILED_STEPS :], per_step)


def attribute(spans: Sequence[tuple[float, float, str]], per_step: int) -> list[Record]:
    """Each kernel's median part of a step, from the (start, end, name) of several steps' kernels in launch order.

    Under programmatic dependent launch a kernel starts early and waits, so spans overlap. A kernel is charged with how
    far it moves the end of all the work so far; the parts then add up to the step, launch gaps included.
    """
    names = [name for _, _, name in spans]
    if not names or names[per_step:] != names[:-per_step]:
        raise RuntimeError("the profiler did not record the same kernels in every step")
    parts, finished = [], spans[0][0]
    for _, end, _ in spans:
        parts.append(max(end - finished, 0))
        finished = max(finished, end)
    return [
        # The first step is left out, since its first kernel has no predecessor.
        {"name": short_name(name), "us": statistics.median(parts[per_step + index :: per_step])}
        for index, name in enumerate(names[:per_step])
    ]


def short_name(signature: str) -> str:
    """A demangled kernel's name with its template arguments, less namespaces, return type and parameters."""
    name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", signature)
    return re.sub(r"(?<=\S)\([^()]*\)$", "", name)
