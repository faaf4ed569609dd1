"""Draws docs/images/speed.svg from the first table of docs/reference/performance.md.

python ci/plot_speed.py
"""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
BASELINES = "a row per edge", "distinct rows", "PyG in one process"


def headline_rows() -> dict[str, list[float]]:
    """For each case on the uniform graph, its speed over each baseline that it has."""
    table = (DOCS / "reference/performance.md").read_text().split("\n| Case")[1].split("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return {
        case: [float(ratio.removesuffix("x")) for ratio in ratios if ratio]
        for case, graph, _, *ratios in rows
        if graph == "uniform"
    }


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 11})
    figure, rows = Figure(figsize=(7.5, 2.8), layout="constrained"), headline_rows()
    axes = figure.subplots()
    for column, name in enumerate(BASELINES):
        found = {i: ratios[column] for i, ratios in enumerate(rows.values()) if ratios[column:]}
        places = [i + 0.27 * column for i in found]
        bars = axes.barh(places, list(found.values()), 0.25, label=name)
        axes.bar_label(bars, fmt="%gx", padding=3)
    axes.set_yticks([i + 0.2 for i in range(len(rows))], list(rows))
    axes.set_xlabel("times as fast as the baseline, on two CPU cores")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="baseline", frameon=False, loc="upper right")
    figure.savefig(DOCS / "images/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
