"""Draws the held-out losses that `train_fp8.py` wrote, and how far FP8's are from bf16's on the same seed."""

import argparse
import json
from pathlib import Path

STYLES = {"bf16": {"color": "#555555", "linewidth": 2.5}, "FP8": {"color": "#d55e00", "linewidth": 1.25}}
DASHES = ("-", "--", ":", "-.")


def main(argv: list[str] | None = None) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", type=Path, help="the JSON file")
    parser.add_argument("chart", type=Path, help="an SVG or PNG file to write")
    args = parser.parse_args(argv)
    try:
        runs = {(run["precision"], run["seed"]): run for run in json.loads(args.losses.read_bytes())["runs"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read the runs in {args.losses}: {error!r}")

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    for (precision, seed), run in runs.items():
        style = STYLES[precision] | {"linestyle": DASHES[seed % len(DASHES)], "label": f"{precision}, seed {seed}"}
        curves.plot(run["steps"], run["held_out_loss"], **style)
        if precision == "FP8":
            pairs = zip(run["held_out_loss"], runs["bf16", seed]["held_out_loss"], strict=True)
            gaps.plot(run["steps"], [100 * (fp8 / bf16 - 1) for fp8, bf16 in pairs], **style)
    gaps.axhline(0, color=STYLES["bf16"]["color"], linewidth=0.75)
    for axes, label in (curves, "held-out loss, nats a byte"), (gaps, "FP8 over bf16, %"):
        axes.set(xlabel="step", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    curves.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.chart)


if __name__ == "__main__":
    main()
