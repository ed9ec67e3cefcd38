"""The default build of each task beside Ultralytics behind a server: one GPU, the same weights, the same JPEGs.

    python benchmarks/tasks.py PHOTOS TILES WEIGHTS

PHOTOS and TILES are folders of JPEGs; the oriented model gets the tiles. WEIGHTS holds yolov8n-seg, yolov8n-pose and
yolo26n-obb, each as .onnx and as .pt. Our servers start side by side, and then one server is timed at a time.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import contenders
import machine
from load import load_generator

from dalidet.pipelines import Recipe, build_repository

MODELS = {"masks": "yolov8n-seg", "keypoints": "yolov8n-pose", "oriented": "yolo26n-obb"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("photos", "tiles", "weights"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "tasks.json")
    parser.add_argument("--seconds", type=float, default=10.0, help="of a run; Ultralytics' is half as long")
    parser.add_argument("--saturation", type=int, default=256, help="requests in flight")
    parser.add_argument("--instances", type=int, default=14, help="of Ultralytics")
    parser.add_argument("--wait", action="store_true", help="once our servers are ready, wait for a line on stdin")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    folders = dict.fromkeys(MODELS, options.photos) | {"oriented": options.tiles}
    report = {"machine": machine.describe(), "seconds": options.seconds, "tasks": {task: {} for task in MODELS}}

    with tempfile.TemporaryDirectory() as name, load_generator() as load:
        scratch = Path(name)

        def measure(task: str, server: str, started: tuple, **times: float) -> None:
            result = report["tasks"][task][server] = load.measure(*started, folders[task], options.saturation, **times)
            print(task, server, result, flush=True)
            options.out.write_text(json.dumps(report, indent=1) + "\n")

        for task, model in MODELS.items():
            build_repository(Recipe(model=str(options.weights / f"{model}.onnx")), scratch / task)
        with ExitStack() as servers, ThreadPoolExecutor() as threads:
            ours = list(threads.map(lambda task: servers.enter_context(contenders.triton(scratch / task)), MODELS))
            if options.wait:
                input("ready\n")
            for task, started in zip(MODELS, ours, strict=True):
                measure(task, "dalidet", started, warm_up_s=options.seconds / 10, seconds=options.seconds)
        for task, model in MODELS.items():
            checkpoint, tuning = (
                str(options.weights / f"{model}.pt"),
                {"instances": options.instances, "batch_size": 16},
            )
            with contenders.triton_eager(scratch / task, checkpoint, scratch / f"{task}-theirs", **tuning) as started:
                measure(task, "Ultralytics", started, warm_up_s=options.seconds / 2, seconds=options.seconds / 2)


if __name__ == "__main__":
    main()
