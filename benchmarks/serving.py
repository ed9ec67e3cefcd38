"""Each model's default build beside its alternatives: one GPU, the same weights, the same JPEGs.

    python benchmarks/serving.py SHARDS WEIGHTS [--out benchmarks/results]

SHARDS is a folder from `dalidet pack`. WEIGHTS holds Ultralytics' exports yolov8n.onnx and yolo26n.onnx. All models
are built, compiled and started side by side; then one server at a time is under load.
"""

import argparse
import base64
import functools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import contenders
import machine
from chart import draw_chart
from load import Load, Target, caller, load_generator, read_files
from models import MODELS, prepare
from photos import Photos

from dalidet.builds.inventory import cards_in
from dalidet.client import capacity, replay
from dalidet.client.runs.journal import stored_journal, unfinished_journal
from dalidet.data.store import find_shards
from dalidet.machine import core_count
from dalidet.pipelines import Recipe, build_repository

Start = Callable[..., AbstractContextManager[tuple[Target, int]]]
Result = dict[str, Any]

HEADLINE = "YOLOv8n"
STARTS: dict[str, Start] = {
    "Triton Python model": contenders.triton_eager,
    "LitServe": contenders.litserve,
    "dalidet without DALI": contenders.cpu_preprocessing,
}
# The model's own library behind a server, with the tunings to try.
ALTERNATIVES: list[tuple[str, str, dict[str, int]]] = [
    ("YOLOv8n", "Triton Python model", {"instances": 14, "batch_size": 16}),
    ("YOLO11m", "Triton Python model", {"instances": 14, "batch_size": 16}),
    ("RT-DETRv2-R50", "Triton Python model", {"instances": 10, "batch_size": 16}),
    ("YOLO26n", "Triton Python model", {"instances": 14, "batch_size": 16}),
    ("D-FINE-X", "Triton Python model", {"instances": 10, "batch_size": 16}),
    ("DETR-R50", "LitServe", {"workers": 12, "batch_size": 4, "wait_ms": 10}),
    ("YOLOv8n", "dalidet without DALI", {"threads": 12}),
]


@dataclass(frozen=True)
class Built:
    repository: Path
    checkpoint: str  # for the alternatives
    seconds: dict[str, float]


def build(name: str, weights: Path, scratch: Path, photos: list[Path]) -> Built:
    """As `dalidet build --model X` with no other flag, and then the first start, which compiles."""
    model, checkpoint = prepare(MODELS[name], weights, scratch / name, photos)
    began = time.monotonic()
    repository = build_repository(Recipe(model=model), scratch / name / "repository")
    built = time.monotonic()
    with contenders.triton(repository):
        seconds = {"build_s": round(built - began, 1), "first_start_s": round(time.monotonic() - built, 1)}
    print(name, seconds, flush=True)
    return Built(repository, checkpoint, seconds)


@dataclass(frozen=True)
class Bench:
    options: argparse.Namespace
    photos: Photos
    load: Load

    def alternative(self, name: str, built: Built, server: str, tuning: dict[str, int]) -> Result:
        with (
            tempfile.TemporaryDirectory() as scratch,
            STARTS[server](built.repository, built.checkpoint, Path(scratch), **tuning) as started,
        ):
            return self.served(name, built, started, server) | {"tuning": tuning}

    def served(self, name: str, built: Built, started: tuple[Target, int], server: str = "dalidet") -> Result:
        seconds, measure = self.options.seconds, functools.partial(self.load.measure, *started)
        # Eager PyTorch is slow on each new shape in each process, and DETR's processor gives too many to list.
        warm_up_s, coco = seconds * (4 if server == "LitServe" else 0.1), self.photos.folders["coco"]
        result: Result = {"server": server}
        result["coco"] = measure(coco, self.options.saturation, warm_up_s=warm_up_s, seconds=seconds)
        result["alone"] = measure(coco, 1, warm_up_s=seconds / 50, seconds=seconds / 10)
        if MODELS[name].trained and server == "dalidet":
            names = cards_in(built.repository)[""].class_names
            result["ap"] = self.photos.ap(lambda file: caller(started[0])(file), names, self.options.saturation // 4)
        return result | {"gpu_mib": machine.gpu_mib(started[1])}

    def by_other_clients(self, target: Target, saturation: float) -> Result:
        with tempfile.TemporaryDirectory() as name:
            return {
                "perf_analyzer": self._by_perf_analyzer(target, Path(name)),
                "capacity": self._at_random_times(target, saturation, Path(name)),
                "replay": self._replayed(target, saturation, Path(name)),
            }

    def _replayed(self, target: Target, images_per_s: float, out: Path) -> Result:
        """Copies of the shard, because `repeat` would spare the client its journal. It stops before it scores."""
        count = round(0.7 * self.options.seconds * images_per_s)
        shard = Path(find_shards(self.options.shards)[0]).resolve()
        for number in range(count // len(self.photos.paths) + 2):
            (out / f"{number:04d}.tar").symlink_to(shard)

        def stop_at_the_end(done: int, _: int) -> None:
            if done == count:
                raise InterruptedError

        with suppress(InterruptedError):
            replay(out, out / "results", url=target.address, on_progress=stop_at_the_end)
        with stored_journal(unfinished_journal(out / "results", "replay")) as journal:
            traffic, samples = journal.traffic(), len(journal)
        answered = len(traffic.latencies_ms)
        return {"answered": answered, "failed": samples - answered, "images_per_s": round(answered / traffic.seconds)}

    def _at_random_times(self, target: Target, saturation: float, scratch: Path) -> Result:
        """A slow server gets the time for 2,000 requests."""
        seconds = max(2 * self.options.seconds, 2000 / saturation)
        limits = {"p99_ms": self.options.p99_ms, "max_seconds": seconds}
        found = capacity(self.photos.folders["coco"], scratch / "capacity", url=target.address, **limits)
        return {key: found[key] for key in ("p99_ms", "images_per_s", "client_limited", "out_of_time", "curve")}

    def _by_perf_analyzer(self, target: Target, scratch: Path) -> float:
        files = read_files(self.photos.folders["coco"])
        data = [
            {"IMAGE": {"content": {"b64": base64.b64encode(file).decode()}, "shape": [len(file)]}} for file in files
        ]
        (scratch / "data.json").write_text(json.dumps({"data": data}))
        command = ["perf_analyzer", "-m", "detect", "-i", "grpc", "-u", target.address, "--async"]
        command += ["--input-data", str(scratch / "data.json"), "--concurrency-range", str(self.options.saturation)]
        command += ["--measurement-interval", str(round(self.options.seconds * 200)), "--stability-percentage", "90"]
        printed = subprocess.run(command, capture_output=True, text=True, timeout=60 + 5 * self.options.seconds)
        if not (found := re.search(r"Throughput: ([\d.]+)", printed.stdout)):
            raise RuntimeError(f"perf_analyzer gave no throughput: {(printed.stdout + printed.stderr)[-400:]}")
        return float(found[1])


def engines_alone(builds: dict[str, Built], seconds: float) -> Iterator[tuple[str, dict[str, int]]]:
    script, pipes = Path(__file__).with_name("engine_alone.py"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, script, built.repository, str(seconds)], **pipes)
            )
            for name, built in builds.items()
        }
        for process in processes.values():
            process.stdout.readline()
        for name, process in processes.items():
            yield name, json.loads(process.communicate(b"\n", timeout=60 + seconds)[0])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--only", action="append", choices=MODELS, help="run this model, not all")
    parser.add_argument("--images", type=int, default=200, help="how many of the first shard's images to use")
    parser.add_argument("--seconds", type=float, default=10.0, help="the length of a run at saturation")
    parser.add_argument("--saturation", type=int, default=256, help="requests in flight at saturation")
    parser.add_argument("--p99-ms", type=float, default=15, help="the target of dalidet capacity")
    parser.add_argument("--scratch", type=Path, help="keep the models and their builds in this folder")
    return parser.parse_args()


def build_all(
    names: list[str], weights: Path, scratch: Path, photos: list[Path], failures: list[str]
) -> dict[str, Built]:
    with ProcessPoolExecutor(max(1, core_count() // 2), get_context("spawn")) as builders:
        futures = {name: builders.submit(build, name, weights.resolve(), scratch, photos) for name in names}
    failures += [f"{name} was not built: {one.exception()!r}" for name, one in futures.items() if one.exception()]
    return {name: future.result() for name, future in futures.items() if not future.exception()}


def measure_all(bench: Bench, builds: dict[str, Built], report: Result) -> None:
    """Saves the report after each step. One server's failure does not cost the others' results."""
    options, results = bench.options, report["models"]
    for name, built in builds.items():
        card = cards_in(built.repository)[""]
        results[name] = {"trained": MODELS[name].trained, "engine": card.engine, "precision": card.precision}
        results[name] |= {"max_batch_size": card.scheduling.max_batch_size, **built.seconds, "servers": []}
    compiled = {name: built for name, built in builds.items() if results[name]["engine"] == "compiled"}
    for name, rates in engines_alone(compiled, options.seconds / 5):
        results[name]["engine_alone"] = rates

    def note(name: str, what: str, measure: Callable[[], Result]) -> None:
        try:
            results[name]["servers"].append(result := measure())
            print(name, json.dumps(result), flush=True)
        except Exception as error:
            report["failures"].append(f"{name} on {what} failed: {error!r}")
            print(report["failures"][-1], file=sys.stderr)
        (options.out / "serving.json").write_text(json.dumps(report, indent=1) + "\n")

    def ours(name: str, started: tuple[Target, int]) -> Result:
        result = bench.served(name, builds[name], started)
        return result | (bench.by_other_clients(started[0], result["coco"]["images_per_s"]) if name == HEADLINE else {})

    with ExitStack() as servers, ThreadPoolExecutor() as threads:
        every = threads.map(lambda built: servers.enter_context(contenders.triton(built.repository)), builds.values())
        for name, started in zip(builds, list(every), strict=True):
            note(name, "dalidet", functools.partial(ours, name, started))
    for name, server, tuning in ALTERNATIVES:
        if name in builds:
            note(name, server, functools.partial(bench.alternative, name, builds[name], server, tuning))


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        photos = Photos(options.shards, Path(folder), options.images)
        report = {"machine": machine.describe(), "images": len(photos.paths), "seconds": options.seconds}
        report |= {"mean_kilobytes": photos.mean_kilobytes(), "models": {}, "failures": []}
        builds = build_all(
            options.only or list(MODELS),
            options.weights,
            options.scratch or Path(folder),
            photos.paths,
            report["failures"],
        )
        with load_generator() as load:
            measure_all(Bench(options, photos, load), builds, report)
    draw_chart(report, options.out / "serving.svg")
    sys.exit(1 if report["failures"] else 0)


if __name__ == "__main__":
    main()
