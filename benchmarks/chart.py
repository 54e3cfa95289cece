"""A suite's relative speeds as a bar chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .tables import Document, trusted

OUR_COLOUR = "#d1491f"
PEER_COLOURS = ("#31597f", "#7fa6c9", "#8c8c8c", "#c4c4c4")


def draw(document: Document, path: Path) -> None:
    """One group of bars for each case. The yardstick, whose speed is 1 throughout, is a line."""
    speeds = {name: by_case for name, by_case in trusted(document, "speed").items() if set(by_case.values()) != {1}}
    if not speeds:
        raise ValueError(f"the {document['suite']} results compare no contender with the yardstick: nothing to draw")
    names = sorted(speeds, key=lambda name: name != "moefuse")
    cases = [result["case"] for result in document["results"]]
    peer_colours = iter(PEER_COLOURS)
    width = 0.84 / len(names)

    figure = Figure(figsize=(max(7.0, 1 + len(cases) * (0.2 + 0.3 * len(names))), 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="#555555", linewidth=0.8, linestyle="--", zorder=0)
    for index, name in enumerate(names):
        positions = [cases.index(case) + (index - (len(names) - 1) / 2) * width for case in speeds[name]]
        colour = OUR_COLOUR if name == "moefuse" else next(peer_colours, None)
        bars = axes.bar(positions, list(speeds[name].values()), width * 0.94, label=name, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=7.5, padding=2)
    crowded = len(cases) > 8
    axes.set_xticks(range(len(cases)), cases, rotation=40 if crowded else 0, ha="right" if crowded else "center")
    notes = {f"{name}: {note}" for name, by_case in trusted(document, "note").items() for note in by_case.values()}
    axes.set_xlabel("\n".join(sorted(notes)), loc="left", fontsize=8)
    axes.set_ylabel(next(column["heading"] for column in document["columns"] if column["key"] == "speed"))
    axes.set_title(f"{document['summary']}\n{document['device']}; higher is faster", loc="left", fontsize=10)
    axes.margins(x=0.02, y=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "moefuse"}):  # The same results give the same file.
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
