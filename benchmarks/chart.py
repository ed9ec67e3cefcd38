"""Draws the serving benchmark's result: `python benchmarks/chart.py RESULT.json CHART.svg`."""

import json
import sys
from pathlib import Path
from typing import Any


def draw_chart(report: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, models = figure.subplots(), report["models"]
    bars = {"dalidet": (-0.2, "#2f6fde"), "its own library behind a server": (0.2, "#8b93a1")}
    for label, (shift, colour) in bars.items():
        rates = [_best(model["servers"], ours=label == "dalidet") for model in models.values()]
        if not any(rates):
            continue
        places = [place + shift for place in range(len(models))]
        axes.bar_label(axes.barh(places, rates, 0.38, color=colour, label=label), fmt="{:,.0f}", padding=3, fontsize=9)
    axes.set(xticks=[], yticks=range(len(models)), yticklabels=list(models), ylim=(len(models) - 0.5, -0.5))
    axes.margins(x=0.08)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False)
    axes.legend(loc="lower right", frameon=False)
    axes.set_title(f"COCO JPEGs to boxes, images a second: {report['machine']['gpu'] or 'CPU'}", fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dalidet"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _best(servers: list[dict[str, Any]], *, ours: bool) -> float:
    wanted = [one for one in servers if (one["server"] == "dalidet" if ours else "dalidet" not in one["server"])]
    return max((one["coco"]["images_per_s"] for one in wanted), default=0)


if __name__ == "__main__":
    draw_chart(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
