"""A picture of the benchmark's runs."""

from pathlib import Path
from typing import Any

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("--plot needs matplotlib; install it with pip install matplotlib") from error


def _seconds(run: dict[str, Any]) -> dict[str, float]:
    others = {name: figures["seconds"] for name, figures in run.get("baselines", {}).items()}
    return {"gnnscatter": run["seconds"]} | others


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    comparison, scaling = figure.subplots(1, 2)
    last = runs[-1]
    figure.suptitle(
        f"{last['case']} on {Path(last['graph']).name}: {last['nodes']:,} nodes, "
        f"{last['edges']:,} edges, width {last['width']}, {last['dtype']}, {last['backend']}"
    )
    times = _seconds(last)
    colours = [f"C{i}" for i in range(len(times))]
    bars = comparison.barh(list(times), [1e3 * t for t in times.values()], color=colours)
    comparison.bar_label(bars, fmt="%.1f", padding=3)
    comparison.invert_yaxis()
    comparison.margins(x=0.15)
    comparison.set(xlabel="ms per step (less is better)", title=f"ranks: {last['ranks']}")
    ranks = [run["ranks"] for run in runs]
    for name in times:
        speeds = [run["edges"] * run["batch"] / _seconds(run)[name] / 1e6 for run in runs]
        scaling.plot(ranks, speeds, marker="o", label=name)
    scaling.set(xlabel="ranks", ylabel="million edges per second", xticks=ranks, title="scaling")
    scaling.set_ylim(bottom=0)
    scaling.legend()
    figure.savefig(path, dpi=120)
