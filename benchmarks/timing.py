"""The clock.

A GPU throttles on power, so a burst flatters whoever runs first. Contenders therefore take turns: each runs untimed
for one window and then timed for another, and the median over the rounds counts. After a contender that draws little
power, the clock swings for longer than a turn, so each round has another order.
"""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Step = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def no_collection() -> Iterator[None]:
    """Keeps Python's collector from stalling a measurement, or from freeing older tensors in the middle of one."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def repeat(step: Step, calls: int) -> None:
    for _ in range(calls):
        step()


@no_collection()
def elapsed_ms(step: Step, calls: int, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        repeat(step, calls)
        return (time.perf_counter() - began) * 1e3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    repeat(step, calls)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def calls_per_window(step: Step, window_ms: float, device: torch.device) -> int:
    step()  # The first call may have to grow the allocator's pool.
    calls = 1
    while (ms := elapsed_ms(step, calls, device)) < window_ms / 20:
        calls *= 2
    return math.ceil(calls * window_ms / ms)


def turn_ms(step: Step, calls: int, device: torch.device) -> float:
    """One turn's time per call. Nothing waits between the two windows, so the device never rests."""
    repeat(step, calls)
    return elapsed_ms(step, calls, device) / calls
