"""Checks moefuse and its peers against higher precision, then times them in turns."""

import argparse
import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from .report import DEFAULT_DIRECTORY
from .runner import run_suite
from .suite import Options, Suite
from .suites import discover


def make_parser(suites: Mapping[str, Suite]) -> argparse.ArgumentParser:
    listing = [f"  {name:<10}{suite.summary} ({', '.join(suite.contenders)})" for name, suite in suites.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites:", *listing, "", "`python -m benchmarks report` makes tables and a chart of them."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="+", choices=[*suites, "all"], metavar="suite", help="which to run, or `all`")
    add("--cases", "--shapes", nargs="+", metavar="NAME", help="as in `olmoe`, `olmoe/dx` or `fine-*` (default: all)")
    add("--contenders", nargs="+", metavar="NAME", help="(default: all)")
    add("--profile", nargs="*", default=["moefuse"], metavar="NAME", help="whose kernels `layer` lists (moefuse)")
    add("--rounds", type=int, default=5, help="turns for each contender (5)")
    add("--window", type=float, metavar="MS", help="a turn's untimed part, and its timed part (default: by suite)")
    add("--workers", type=int, default=os.cpu_count() or 1, help="processes that compile beforehand (one per core)")
    add("--compile-only", action="store_true", help="fill the compilers' caches and stop, for a run with --workers 1")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--toy", action="store_true", help="tiny sizes, to try the suites out")
    add("--out", type=Path, default=DEFAULT_DIRECTORY, help=f"the folder for JSON files ({DEFAULT_DIRECTORY})")
    return parser


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")


def chosen(names: Sequence[str], patterns: Sequence[str] | None) -> list[str]:
    return [name for name in names if patterns is None or any(matches(name, pattern) for pattern in patterns)]


def main(argv: Sequence[str]) -> int:
    known = discover()
    parser = make_parser(known)
    args = parser.parse_args(argv)
    suites = known if "all" in args.suites else {name: known[name] for name in args.suites}
    cases: dict[str, Mapping[str, Any]] = {
        name: suite.toy_cases if args.toy else suite.cases for name, suite in suites.items()
    }

    if args.rounds < 1 or (args.window is not None and not args.window > 0):
        parser.error("--rounds and --window must be positive")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if args.device == "cpu" and not args.toy:
        parser.error("the full sizes need a GPU; on a CPU, pass --toy")
    for option, patterns, names in [
        ("--cases", args.cases, [case for each in cases.values() for case in each]),
        ("--contenders", args.contenders, [name for suite in suites.values() for name in suite.contenders]),
    ]:
        for pattern in patterns or ():
            if not chosen(names, [pattern]):
                parser.error(f"{option}: {pattern!r} is none of {', '.join(dict.fromkeys(names))}")

    passed = True
    for name, suite in suites.items():
        selection = {case: cases[name][case] for case in chosen(list(cases[name]), args.cases)}
        options = Options(
            device=torch.device(args.device),
            contenders=tuple(chosen(suite.contenders, args.contenders)),
            profiled=tuple(args.profile),
            rounds=args.rounds,
            window_ms=args.window or suite.window_ms,
            workers=args.workers,
        )
        if args.compile_only:
            if suite.prepare:
                suite.prepare(list(selection.values()), options)
        elif selection and options.contenders:
            passed &= run_suite(name, suite, selection, options, args.out)
        else:
            print(f"\nLeft out {name}: it has none of the chosen {'contenders' if selection else 'cases'}")
    return 0 if passed else 1
