"""Default CPU builds beside their own libraries, one image at a time, turn by turn.

    python benchmarks/cpu.py SHARDS WEIGHTS

DETR runs beside a plain PyTorch loop, and WEIGHTS/yolov8n.onnx beside Ultralytics' `predict` on that same file.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import contenders
import machine
import numpy as np
from alternatives.eager import EagerDetector
from load import caller
from models import MODELS
from photos import Photos

from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository

_WARM_UP_TURNS = 2  # the server has two workers for each step, which take requests in turn


def in_turns(calls: dict[str, Callable[[bytes], object]], files: list[bytes]) -> dict[str, float]:
    """The mean seconds for an image."""
    seconds = dict.fromkeys(calls, 0.0)
    for turn, file in enumerate([files[0]] * _WARM_UP_TURNS + files):
        for name, call in calls.items():
            time.sleep(0.3)  # lets the other's threads stop spinning
            began = time.monotonic()
            call(file)
            seconds[name] += time.monotonic() - began if turn >= _WARM_UP_TURNS else 0
    return {name: round(total / len(files), 4) for name, total in seconds.items()}


def as_streams(url: str, calls: dict[str, Callable[[bytes], object]], files: list[bytes]) -> dict[str, float]:
    """The same without pauses, over three rounds. dalidet gets the files as its own client sends a folder."""
    with Detector(url) as detector:
        streams = {name: partial(map, call) for name, call in calls.items()} | {"dalidet": detector.detect_many}
        rounds = {name: lambda _, stream=stream: list(stream(files)) for name, stream in streams.items()}
        return {name: round(seconds / len(files), 4) for name, seconds in in_turns(rounds, files[:3]).items()}


def four_at_once(call: Callable[[bytes], object], files: list[bytes]) -> float:
    """The mean seconds until four callers, who start together, all have their answers."""
    with ThreadPoolExecutor(4) as callers:
        return in_turns({"": lambda file: list(callers.map(call, [file] * 4))}, files)[""]


def by_ultralytics(path: str) -> dict[str, Callable[[bytes], object]]:
    import cv2

    from tests.support.models.yolo_models import ultralytics

    model = ultralytics.YOLO(path, task="detect")

    def predict(file: bytes, **options: float) -> object:
        return model.predict(cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR), verbose=False, **options)

    return {
        "Ultralytics, with dalidet's threshold": partial(predict, conf=0.001, max_det=300),
        "Ultralytics, with its own": partial(predict, conf=0.25, max_det=300),
    }


def by_pytorch(model: str) -> dict[str, Callable[[bytes], object]]:
    eager = EagerDetector(model, "cpu")
    return {"PyTorch loop": lambda file: eager([file])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--only", action="append", choices=["YOLOv8n", "DETR-R50"], help="run this model, not both")
    parser.add_argument("--images", type=int, default=60)
    options = parser.parse_args()
    models = {
        "YOLOv8n": (str(options.weights / "yolov8n.onnx"), by_ultralytics),
        "DETR-R50": (MODELS["DETR-R50"].source, by_pytorch),
    }
    report = {"machine": machine.describe(), "images": options.images, "seconds_per_image": {}}
    with tempfile.TemporaryDirectory() as scratch:
        files = [path.read_bytes() for path in Photos(options.shards, Path(scratch), options.images).paths]
        for name in options.only or models:
            model, alternatives = models[name]
            repository = build_repository(Recipe(model=model, device="cpu"), Path(scratch) / name)
            with contenders.triton(repository) as (target, _):
                calls = {"dalidet": caller(target)} | alternatives(model)
                report["seconds_per_image"][name] = in_turns(calls, files)
                if name == "YOLOv8n":
                    report["seconds_per_image"][f"{name}, a stream"] = as_streams(target.address, calls, files)
                    report["seconds_for_four_at_once"] = four_at_once(calls["dalidet"], files)
    (options.out / "cpu.json").write_text(json.dumps(report, indent=1) + "\n")
    print(report)


if __name__ == "__main__":
    main()
