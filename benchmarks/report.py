"""The memory and time of scoring a very large replay, and the size of its page. It needs Chromium, and no server.

The boxes are simulated, with uneven classes. The pictures are those in PHOTOS, in turns.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import machine
import numpy as np
from machine import in_fresh_process, peak_mib

from dalidet.client.comparison.procedure import compare
from dalidet.client.runs.thumbnails import make_thumbnail

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from tests.support.pages import chromium, opened
from tests.support.simulated import detected, run_of, scenes, write_replay


def replayed(out: Path, options: argparse.Namespace, seed: int) -> dict[str, Any]:
    """From the records in memory to the files, as `replay` does after its last answer."""
    photos, names = sorted(options.photos.iterdir()), {number: f"class {number}" for number in range(options.classes)}
    labelled = scenes(np.random.default_rng(0), options.samples, options.classes, objects=10)
    records = detected(np.random.default_rng(seed), labelled, options.classes, most=options.detections)
    began, run = time.monotonic(), run_of(records, names, max_detections=options.detections)
    write_replay(out, run, lambda image: make_thumbnail(photos[image % len(photos)].read_bytes()))
    return {"seconds": round(time.monotonic() - began), "peak_mib": peak_mib()}


def compared(folder: Path) -> dict[str, Any]:
    began = time.monotonic()
    compare(folder / "base", folder / "new", folder / "compared")
    return {"seconds": round(time.monotonic() - began), "peak_mib": peak_mib()}


def page_figures(path: Path) -> dict[str, Any]:
    """It has opened when its first picture is drawn."""
    wait = "await new Promise(requestAnimationFrame); await new Promise(setTimeout)"
    painted = f"async () => {{ {wait}; return performance.now() }}"
    opening_s = []
    with chromium() as browser:
        for _ in range(5):
            with opened(browser, path) as page:
                page.evaluate("document.querySelector('.photo img')?.decode()")
                opening_s.append(page.evaluate(painted) / 1000)
    return {"page_mb": round(path.stat().st_size / 1e6, 2), "opens_in_s": round(statistics.median(opening_s), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--classes", type=int, default=1203)
    parser.add_argument("--detections", type=int, default=100, help="of each image")
    options = parser.parse_args()
    report = {
        "machine": machine.describe(),
        **{name: vars(options)[name] for name in ("samples", "classes", "detections")},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        report["replay"] = in_fresh_process(replayed, folder / "base", options, 1) | page_figures(
            folder / "base/report.html"
        )
        in_fresh_process(replayed, folder / "new", options, 2)
        report["compare"] = in_fresh_process(compared, folder)
    (options.out / "report.json").write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
