"""Saved results as text: lines for the terminal while a suite runs, and Markdown afterwards."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .suite import Record

Document = dict[str, Any]  # One run of one suite, as in its JSON file.

REMARKS = ("skipped", "failed", "wrong", "note", "no_profile")


def setting(document: Document) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in document["versions"].items())
    method = f"median of {document['rounds']} rounds of {document['window_ms']:g} ms"
    return f"{document['device']}, {document['date'][:10]}; {versions}; {method}."


def cell(record: Record, column: dict[str, str]) -> str:
    return format(record[column["key"]], column["format"]) if column["key"] in record else ""


def remarks(record: Record) -> list[str]:
    return [f"{key.replace('_', ' ')}: {record[key]}" for key in REMARKS if key in record]


def aligned(document: Document, case: str, contender: str, cells: Iterable[str]) -> str:
    widths = [max(len(column["heading"]), 7) for column in document["columns"]]
    figures = " ".join(text.rjust(width + 1) for text, width in zip(cells, widths, strict=True))
    return f"{case:<21} {contender:<12}{figures}".rstrip()


def heading_line(document: Document) -> str:
    return aligned(document, "case", "contender", (column["heading"] for column in document["columns"]))


def result_lines(document: Document, result: dict[str, Any]) -> Iterator[str]:
    for name, record in result["contenders"].items():
        figures = aligned(document, result["case"], name, (cell(record, column) for column in document["columns"]))
        yield "  ".join([figures, *remarks(record)])
    for name, record in result["contenders"].items():
        for kernel in record.get("kernels", ()):
            yield f"    {name} {kernel['us']:8.1f} µs  {kernel['name'][:100]}"


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *rows])


def trusted(document: Document, key: str) -> dict[str, dict[str, Any]]:
    """One figure, by contender and then by case. A wrong result's figures are left out."""
    figures: dict[str, dict[str, Any]] = {}
    for result in document["results"]:
        for name, record in result["contenders"].items():
            if key in record and "wrong" not in record:
                figures.setdefault(name, {})[result["case"]] = record[key]
    return figures


def markdown(document: Document) -> str:
    """A table for each figure, with a row for each case and a column for each contender."""
    cases = [result["case"] for result in document["results"]]
    blocks = [f"## {document['summary']}", setting(document)]
    for column in document["columns"]:
        if figures := trusted(document, column["key"]):
            rows = [
                [case, *(format(each[case], column["format"]) if case in each else "–" for each in figures.values())]
                for case in cases
            ]
            blocks.append(markdown_table([column["heading"], *figures], rows))

    cases_of_remark: dict[str, list[str]] = {}
    for result in document["results"]:
        for name, record in result["contenders"].items():
            for remark in remarks(record):
                cases_of_remark.setdefault(f"{name}, {remark}", []).append(result["case"])
    if cases_of_remark:
        where = {remark: "every case" if some == cases else ", ".join(some) for remark, some in cases_of_remark.items()}
        blocks.append("\n".join(f"- {remark} ({where[remark]})" for remark in where))

    for name, by_case in trusted(document, "kernels").items():
        for case, kernels in by_case.items():
            rows = [[f"`{kernel['name']}`", f"{kernel['us']:.1f}"] for kernel in kernels]
            blocks.append(markdown_table([f"kernels of {name} on {case}", "µs"], rows))
    return "\n\n".join(blocks) + "\n"
