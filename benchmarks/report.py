"""Turns saved results into Markdown tables and a chart. It needs no GPU."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from .tables import Document, markdown

DEFAULT_DIRECTORY = Path("build/benchmarks")


def load(paths: Sequence[Path]) -> list[Document]:
    files = [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])]
    if not files:
        raise ValueError(f"no results in {', '.join(map(str, paths))}")
    documents = []
    for file in files:
        try:
            document = json.loads(file.read_text())
        except ValueError as error:
            raise ValueError(f"{file} is not JSON: {error}") from error
        if not isinstance(document, dict) or not {"suite", "columns", "results"} <= document.keys():
            raise ValueError(f"{file} does not hold a suite's results")
        documents.append(document)
    return documents


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks report", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[DEFAULT_DIRECTORY], help="JSON files, or their folders")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file: layer, sonic and fp8, else the last suite")
    args = parser.parse_args(argv)
    try:
        documents = load(args.paths)
        print(*map(markdown, documents), sep="\n", end="")
        if args.chart:
            from .chart import draw  # Only this needs matplotlib.

            draw(documents, args.chart)
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    return 0
