"""What a suite declares, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# One contender's figures on one case, as saved. The keys "skipped", "failed" and "wrong" hold a reason.
Record = dict[str, Any]


@dataclass(frozen=True)
class Options:
    device: torch.device
    contenders: tuple[str, ...]
    profiled: tuple[str, ...]
    rounds: int
    window_ms: float
    workers: int


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    format: str


TIME = Column("ms", "ms", ".3f")
RATE = Column("tflops", "TFLOP/s", ".0f")
SHARE_OF_BMM = Column("speed", "share of bmm", ".3f")
BANDWIDTH = Column("gb_per_s", "GB/s", ".0f")
SHARE_OF_COPY = Column("speed", "share of copy", ".3f")
KEPT = Column("kept_mb", "kept MB", ".0f")
PEAK = Column("peak_mb", "peak MB", ".0f")
ERROR = Column("error", "rel. error", ".1e")


@dataclass(frozen=True)
class Suite:
    summary: str
    cases: Mapping[str, Any]  # Each is a dataclass, and is saved with its results.
    toy_cases: Mapping[str, Any]
    # moefuse comes before its peers, whose right results, left in recycled memory, could hide a part it never wrote.
    contenders: tuple[str, ...]
    columns: tuple[Column, ...]
    measure: Callable[[Any, Options], dict[str, Record]]
    window_ms: float
    prepare: Callable[[Sequence[Any], Options], None] | None = None  # Runs once, before the first case.
