"""Draws the serving benchmark's result: `python benchmarks/chart.py RESULT.json CHART.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

_SIZES = {"coco": "COCO JPEGs", "1080p": "1920 x 1080 JPEGs"}


def draw_chart(report: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.9), layout="constrained")
    names = list(report["contenders"])
    colours = [
        "#2f6fde" if name.startswith("dalidet") else "#d5d9e0" if "alone" in name else "#8b93a1" for name in names
    ]
    for axes, (size, title) in zip(figure.subplots(1, 2, sharex=True, sharey=True), _SIZES.items(), strict=True):
        rates = [max(run[size][-1]["images_per_s"] for run in report["contenders"][name]) for name in names]
        axes.bar_label(axes.barh(names, rates, color=colours), fmt="{:,.0f}", padding=3)
        axes.set(title=title, xticks=[], ylim=(len(names) - 0.5, -0.5))
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    figure.suptitle(
        f"Images a second at saturation: {report['model']}, {report['machine']['gpu'] or 'CPU'}", fontsize=11
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dalidet"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    draw_chart(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
