"""Checks each contender, then times them in turns. One that fails is reported, and the rest go on."""

import math
import random
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .suite import Options, Record
from .timing import Step, calls_per_window, synchronize, turn_ms

# A chain of a few roundings errs by less than one epsilon of its type; a wrong tile or row errs by far more.
TOLERANCE_IN_EPSILONS = 3
# Each E4M3 operand is off by 0.027, and a gradient passes through five or six.
FP8_TOLERANCE = 0.1


class Unavailable(Exception):
    """A contender cannot run here, or not on this case, through no fault of its own."""


@dataclass(frozen=True)
class Entry:
    step: Step
    figures: Record = field(default_factory=dict)
    around: Callable[[], AbstractContextManager] = nullcontext  # Each turn runs inside it.


def check(results: Mapping[str, Tensor], expected: Mapping[str, Tensor], dtype: torch.dtype) -> Record:
    """Compares results that were computed in `dtype` with those of higher precision, by ‖got − want‖ / ‖want‖."""
    errors = {}
    for name, want in expected.items():
        error = ((results[name].detach().reshape_as(want) - want).norm() / want.norm()).item()
        errors[name] = error if math.isfinite(error) else None  # JSON has no NaN.
    tolerance = FP8_TOLERANCE if dtype == torch.float8_e4m3fn else TOLERANCE_IN_EPSILONS * torch.finfo(dtype).eps
    faults = [
        f"{name} is not finite" if error is None else f"{name} is off by {error:.1e}"
        for name, error in errors.items()
        if error is None or error > tolerance
    ]
    if faults:
        return {"errors": errors, "wrong": ", ".join(faults)}
    return {"errors": errors, "error": max(filter(None, errors.values()), default=0.0)}


@contextmanager
def reported(record: Record, key: str = "failed") -> Iterator[None]:
    """Turns an exception into a reason in the record."""
    try:
        yield
    except Unavailable as reason:
        record["skipped"] = str(reason)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        record[key] = f"{type(error).__name__}: {first_line}"
        record["traceback"] = traceback.format_exc()


def contest(enter: Callable[[str], Entry], options: Options) -> dict[str, Record]:
    """Each contender's record: the figures of `enter(name)`, which sets it up and checks it, and its time."""
    records: dict[str, Record] = {name: {} for name in options.contenders}
    running = {}
    for name, record in records.items():
        with reported(record):
            entry = enter(name)
            record.update(entry.figures)
            synchronize(options.device)
            with entry.around():
                running[name] = entry, calls_per_window(entry.step, options.window_ms, options.device)

    orders = random.Random(0)
    for _ in range(options.rounds):
        for name, (entry, calls) in orders.sample(list(running.items()), len(running)):
            if "failed" not in records[name]:
                with reported(records[name]), entry.around():
                    records[name].setdefault("rounds_ms", []).append(turn_ms(entry.step, calls, options.device))

    for name in running:
        if "failed" not in records[name]:
            records[name]["ms"] = statistics.median(records[name]["rounds_ms"])
    return records


def add_rates(records: Mapping[str, Record], flops: int, yardstick: str) -> None:
    """Adds TFLOP/s, and the speed relative to the yardstick if that ran and was right."""
    for record in records.values():
        if "ms" in record:
            record["tflops"] = flops / record["ms"] / 1e9
    add_speed(records, yardstick)


def add_speed(records: Mapping[str, Record], yardstick: str) -> None:
    base = records.get(yardstick, {})
    for record in records.values():
        if "ms" in record and "ms" in base and "wrong" not in base:
            record["speed"] = base["ms"] / record["ms"]


def add_bandwidths(records: Mapping[str, Record]) -> None:
    """Adds GB/s from each record's "bytes", and its share of the contender "copy"'s."""
    timed = {name: record for name, record in records.items() if "ms" in record}
    for record in timed.values():
        record["gb_per_s"] = record["bytes"] / record["ms"] / 1e6
    for record in timed.values() if "copy" in timed else ():
        record["speed"] = record["gb_per_s"] / timed["copy"]["gb_per_s"]
