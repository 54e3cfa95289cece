"""Runs a suite case by case, printing and saving as it goes."""

import importlib.metadata
import json
import multiprocessing
import platform
import time
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from .contest import reported
from .suite import Options, Record, Suite
from .tables import Document, heading_line, result_lines, setting
from .timing import synchronize

PACKAGES = ("moefuse", "triton", "transformers", "peft", "liger-kernel", "sonic-moe", "torchao", "sgl-deep-gemm")


def environment(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in PACKAGES:
        with reported({}):  # Most are optional.
            versions[package] = importlib.metadata.version(package)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
    }


def unused_path(directory: Path, name: str) -> Path:
    """layer-001.json, layer-002.json and so on, so that no run replaces another."""
    directory.mkdir(parents=True, exist_ok=True)
    number = 1
    while (path := directory / f"{name}-{number:03}.json").exists():
        number += 1
    return path


def save(document: Document, path: Path) -> None:
    """Replaces the file in one step, so that a run which is killed leaves a whole one."""
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(document, indent=1, default=str) + "\n")
    draft.replace(path)


def device_is_lost(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return True
    return False


def run_cases(suite: Suite, cases: Mapping[str, Any], options: Options, path: Path) -> None:
    """Appends the cases' results to the file."""
    document = json.loads(path.read_text())
    for name, case in cases.items():
        began = time.monotonic()
        failure: Record = {}
        with reported(failure):
            torch.manual_seed(0)
            records = suite.measure(case, options)
        if failure:
            records = dict.fromkeys(options.contenders, failure)
        result = {"case": name, "sizes": asdict(case), "seconds": time.monotonic() - began, "contenders": records}
        document["results"].append(result)
        save(document, path)
        print(*result_lines(document, result), sep="\n", flush=True)
        if device_is_lost(options.device):
            done = {result["case"] for result in document["results"]}
            return run_in_new_process(suite, {name: cases[name] for name in cases if name not in done}, options, path)
    return None


def run_in_new_process(suite: Suite, cases: Mapping[str, Any], options: Options, path: Path) -> None:
    """A kernel's fault spoils its process's CUDA context for good."""
    if cases:
        process = multiprocessing.get_context("spawn").Process(target=run_cases, args=(suite, cases, options, path))
        process.start()
        process.join()


def run_suite(name: str, suite: Suite, cases: Mapping[str, Any], options: Options, directory: Path) -> bool:
    """Returns whether every case ran, with no contender failing or wrong."""
    began = time.monotonic()
    document = {
        "suite": name,
        "summary": suite.summary,
        **environment(options.device),
        "rounds": options.rounds,
        "window_ms": options.window_ms,
        "columns": [asdict(column) for column in suite.columns],
        "results": [],
    }
    path = unused_path(directory, name)
    save(document, path)
    print(f"\n{suite.summary}\n{setting(document)}", flush=True)
    lost = device_is_lost(options.device)
    if suite.prepare and not lost:
        suite.prepare(list(cases.values()), options)
    print(heading_line(document), flush=True)
    (run_in_new_process if lost else run_cases)(suite, cases, options, path)
    print(f"Saved {path} after {time.monotonic() - began:.0f} s", flush=True)

    results = json.loads(path.read_text())["results"]
    records = [record for result in results for record in result["contenders"].values()]
    return len(results) == len(cases) and not any("failed" in record or "wrong" in record for record in records)
