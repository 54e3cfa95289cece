"""Relative speeds as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .tables import Document, trusted

#: The suites that share a yardstick and so a chart, each with the labels of its bars. `layer` shows its other
#: contenders too. The others' repeat those, or time no whole layer.
LAYER_SUITES = {
    "layer": {"moefuse": "moefuse bf16"},
    "sonic": {"moefuse": "moefuse bf16", "sonic": "SonicMoE"},
    "fp8": {
        "bf16": "moefuse bf16",
        "fp8": "moefuse FP8",
        "fp8-cached": "moefuse FP8, casts cached",
        "torchao": "torchao FP8",
        "scaled": "compiled FP8",
    },
}
OUR_COLOURS = ("#d1491f", "#f08c2e", "#f7c173")
PEER_COLOURS = ("#1f3b57", "#4a7aa8", "#9dbcd8", "#6b6b6b", "#a3a3a3", "#d0d0d0")

Speeds = dict[str, dict[str, float]]  # by contender, then by case


def compared(document: Document) -> Speeds:
    """Without the yardstick, whose speed is 1 throughout."""
    return {name: by_case for name, by_case in trusted(document, "speed").items() if set(by_case.values()) != {1}}


def chosen(documents: Sequence[Document]) -> tuple[list[Document], Speeds]:
    """The last run of each of the layer's suites, or else the last run of all, and their bars."""
    last = {document["suite"]: document for document in documents}
    if not (runs := [last[suite] for suite in LAYER_SUITES if suite in last]):
        return [documents[-1]], compared(documents[-1])
    if len(devices := sorted({run["device"] for run in runs})) > 1:
        raise ValueError(f"one chart cannot compare results from {' and '.join(devices)}")
    speeds: Speeds = {}
    for run in runs:
        labels = LAYER_SUITES[run["suite"]]
        for name, by_case in compared(run).items():
            if name in labels or run["suite"] == "layer":
                speeds.setdefault(labels.get(name, name), by_case)
    return runs, speeds


def draw(documents: Sequence[Document], path: Path) -> None:
    """One group of bars for each case. The yardstick is a line."""
    runs, speeds = chosen(documents)
    document = runs[0]
    if not speeds:
        raise ValueError(f"the {document['suite']} results compare no contender with the yardstick: nothing to draw")
    names = sorted(speeds, key=lambda name: not name.startswith("moefuse"))
    cases = list(dict.fromkeys(result["case"] for run in runs for result in run["results"]))
    our_colours, peer_colours = iter(OUR_COLOURS), iter(PEER_COLOURS)
    width = 0.84 / len(names)

    figure = Figure(figsize=(max(7.0, 1 + len(cases) * min(0.2 + 0.3 * len(names), 1.6)), 4.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="#555555", linewidth=0.8, linestyle="--", zorder=0)
    for index, name in enumerate(names):
        positions = [cases.index(case) + (index - (len(names) - 1) / 2) * width for case in speeds[name]]
        colour = next(our_colours if name.startswith("moefuse") else peer_colours, None)
        bars = axes.bar(positions, list(speeds[name].values()), width * 0.94, label=name, color=colour)
        over_the_line = {"facecolor": "white", "linewidth": 0, "pad": 0}
        axes.bar_label(bars, fmt="%.2f", fontsize=7.5, padding=2, rotation=90 * (len(names) > 5), bbox=over_the_line)
    crowded = len(cases) > 8
    axes.set_xticks(range(len(cases)), cases, rotation=40 if crowded else 0, ha="right" if crowded else "center")
    notes = {f"{name}: {note}" for name, by_case in trusted(document, "note").items() for note in by_case.values()}
    axes.set_xlabel("\n".join(sorted(notes)), loc="left", fontsize=8)
    axes.set_ylabel(next(column["heading"] for column in document["columns"] if column["key"] == "speed"))
    axes.set_title(f"{document['summary']}\n{document['device']}; higher is faster", loc="left", fontsize=10)
    axes.margins(x=0.02, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(len(names), 5), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "moefuse"}):  # The same results give the same file.
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
