"""The ONNX engine on a GPU, at 1, 8 and 128 requests in flight.

    python benchmarks/portable.py SHARDS WEIGHTS [--out benchmarks/results]

SHARDS and WEIGHTS are those of serving.py. YOLOv8n is exported again, with a free batch size and in fp16.
Where the `tritonserver` on PATH has NVIDIA's native backends, it runs those and writes portable_native.json.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import contenders
import machine
from load import Target, caller, load_generator
from models import MODELS, prepare
from photos import Photos

from dalidet.builds.inventory import cards_in
from dalidet.client.rpc.connection import Connection
from dalidet.client.rpc.statistics import read_totals, steps_between
from dalidet.machine import gpu_count
from dalidet.pipelines import Recipe, build_repository
from dalidet.server.launching.runtime import find_runtime

NAMES = ["YOLOv8n", "RT-DETRv2-R50", "DETR-R50"]


def build(name: str, weights: Path, scratch: Path, photos: list[Path]) -> Path:
    repository = scratch / name / "repository"
    if repository.exists():
        return repository
    model, _ = prepare(MODELS[name], weights, scratch / name, photos)
    if MODELS[name].kind == "yolo":
        from tests.support.models.yolo_models import export, trained_yolo

        options = {"dynamic": True, "quantize": 16, "device": 0 if gpu_count() else "cpu"}
        model = str(export(trained_yolo(model), scratch / name / "dynamic.onnx", **options))
    return build_repository(Recipe(model=model, engine="onnx"), repository)


def with_steps(target: Target, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    before = read_totals(server := [Connection(target.address)], "detect")
    return measure() | {"steps": [*map(asdict, steps_between(before, read_totals(server, "detect")))]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--only", action="append", choices=NAMES, help="run this model, not all")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=5.0, help="the length of a run")
    parser.add_argument("--scratch", type=Path, help="keep the builds in this folder, and reuse those that it has")
    options = parser.parse_args()
    report = {"machine": machine.describe(), "seconds": options.seconds, "models": {}}
    out = options.out / ("portable_native.json" if find_runtime({"dali", "onnxruntime"}).native else "portable.json")
    with tempfile.TemporaryDirectory() as folder:
        photos, scratch = Photos(options.shards, Path(folder), options.images), options.scratch or Path(folder)
        with ProcessPoolExecutor(len(NAMES), get_context("spawn")) as builders:
            builds = {
                name: builders.submit(build, name, options.weights, scratch, photos.paths)
                for name in options.only or NAMES
            }
        with load_generator() as load:
            for name, built in builds.items():
                began, card = time.monotonic(), cards_in(built.result())[""]
                with contenders.triton(built.result()) as (target, pid):
                    result = {"start_s": round(time.monotonic() - began, 1)}
                    times = {"warm_up_s": options.seconds / 5, "seconds": options.seconds}
                    result["runs"] = [
                        with_steps(target, partial(load.measure, target, pid, photos.folders["coco"], lanes, **times))
                        for lanes in (1, 8, min(128, card.scheduling.max_queue_size))
                    ]
                    if MODELS[name].trained:
                        result["ap"] = photos.ap(lambda file: caller(target)(file), card.class_names, 11)
                    report["models"][name] = result | {"gpu_mib": machine.gpu_mib(pid)}
                print(name, json.dumps(report["models"][name]), flush=True)
                out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
