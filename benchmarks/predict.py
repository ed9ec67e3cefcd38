"""`dalidet predict` beside Ultralytics' `predict`, on a folder of JPEGs and on one 1080p H.264 file; and its memory.

    python benchmarks/predict.py IMAGES WEIGHTS

IMAGES is a folder of JPEGs, which are linked over and over, and WEIGHTS holds yolov8n.onnx. dalidet's rate is that of
the whole command, from its start to its exit, against a warm server. Ultralytics' leaves out its start and a
warm-up, and is the better of one image at a time and batches. Both keep the detections that score 0.25 or more.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import contenders
import machine
import numpy as np
import psutil
from models import MODELS, prepare
from PIL import Image

from dalidet.data.video import VideoWriter
from dalidet.machine import gpu_count
from dalidet.pipelines import Recipe, build_repository

_MIN_SCORE = 0.25
_BATCH_SIZES = (1, 32)


def linked(photos: list[Path], count: int, folder: Path) -> Path:
    """Hard links, since `predict` reads a file only once however many symbolic ones name it."""
    folder.mkdir()
    paths = [folder / f"{index:07d}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index < len(photos):
            shutil.copy(photos[index], path)
        else:
            path.hardlink_to(paths[index % len(photos)])
    return folder


def write_video(photos: list[Path], count: int, path: Path) -> Path:
    """A pan over photos at their own resolution: an enlarged photo would have no detail, and decode too fast."""
    wall, tiles = Image.new("RGB", (3840, 1080)), itertools.cycle(photos)
    for top, left in itertools.product(range(0, 1080, 360), range(0, 3840, 480)):
        wall.paste(Image.open(next(tiles)).convert("RGB"), (left, top))
    with VideoWriter(path) as video:
        for number in range(count):
            left = 4 * number % 1920
            video.write(np.asarray(wall.crop((left, 0, left + 1920, 1080))), number / 30)
    return path


def by_dalidet(source: Path, url: str, out: Path) -> dict[str, float]:
    """The memory is the largest sum over the command's processes, sampled ten times a second."""
    command = [Path(sys.executable).with_name("dalidet"), "predict", source, "--out", out, "--url", url]
    began, peak_bytes = time.monotonic(), 0
    with subprocess.Popen([*command, "--min-score", str(_MIN_SCORE)]) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, sum(one.memory_info().rss for one in machine.family(process.pid)))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
    seconds = time.monotonic() - began
    if process.returncode:
        raise RuntimeError(f"dalidet predict exited with {process.returncode}")
    summary = json.loads((out / "predict.json").read_text())
    with (out / "predictions.jsonl").open() as lines:
        detections = sum(len(json.loads(line)["detections"]) for line in lines)
    return {
        "items": summary["items"],
        "per_s": round(summary["items"] / seconds, 1),
        "per_s_while_sending": summary["items_per_s"],
        "detections_per_item": round(detections / summary["items"], 2),
        "peak_mib": round(peak_bytes / 2**20),
    }


def by_ultralytics(source: Path, checkpoint: str, batch_size: int, most: int) -> dict[str, float]:
    from tests.support.models.yolo_models import ultralytics

    model = ultralytics.YOLO(checkpoint)
    options = {"stream": True, "conf": _MIN_SCORE, "batch": batch_size, "verbose": False}
    options |= {"device": 0, "quantize": 16} if gpu_count() else {"device": "cpu"}
    for count in (most // 4, most):  # the first pass warms up
        began = time.monotonic()
        results = model.predict(str(source), **options)
        found = [len(result.boxes.data.cpu()) for result in itertools.islice(results, count)]
        seconds = time.monotonic() - began
        results.close()
    return {
        "items": len(found),
        "per_s": round(len(found) / seconds, 1),
        "detections_per_item": round(np.mean(found), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--items", type=int, nargs=2, default=[10_000, 100_000], help="the two folders' sizes")
    parser.add_argument("--frames", type=int, default=3000)
    parser.add_argument("--ultralytics-items", type=int, default=2000, help="of each source, since it is slower")
    parser.add_argument("--only", action="append", choices=["folder", "video"], help="run this source, not both")
    options = parser.parse_args()
    photos, wanted = sorted(options.images.glob("*.jpg")), options.only or ["folder", "video"]
    report = {"machine": machine.describe()}
    with tempfile.TemporaryDirectory() as name:
        scratch, sources = Path(name), {}
        model, checkpoint = prepare(MODELS["YOLOv8n"], options.weights, scratch / "model")
        with contenders.triton(build_repository(Recipe(model=model), scratch / "repository")) as (target, _):
            small = linked(photos, options.items[0], scratch / "small")
            by_dalidet(small, target.address, scratch / "out")  # warms the server up
            if "folder" in wanted:
                sources["folder"], large = small, linked(photos, options.items[1], scratch / "large")
                runs = [by_dalidet(folder, target.address, scratch / "out") for folder in (small, large)]
                report["folder"] = {"dalidet, small": runs[0], "dalidet": runs[1]}
            if "video" in wanted:
                sources["video"] = write_video(photos, options.frames, scratch / "1080p.mp4")
                by_dalidet(sources["video"], target.address, scratch / "out")  # and its video decoders
                report["video"] = {"dalidet": by_dalidet(sources["video"], target.address, scratch / "out")}
        for kind, source in sources.items():
            theirs = {
                f"Ultralytics, batches of {size}": by_ultralytics(source, checkpoint, size, options.ultralytics_items)
                for size in _BATCH_SIZES
            }
            best = max(one["per_s"] for one in theirs.values())
            report[kind] |= theirs | {"ratio": round(report[kind]["dalidet"]["per_s"] / best, 2)}
    (options.out / "predict.json").write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
