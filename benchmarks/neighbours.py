"""What one caller of 48-megapixel files costs the others.

    python benchmarks/neighbours.py SHARDS --model yolov8n.onnx

Measures the rate on the shards' JPEGs alone, and beside a caller who sends one large file after another.
"""

import argparse
import io
import itertools
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import machine
from load import Target, load_generator
from photos import Photos
from PIL import Image

from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository
from dalidet.server import serve

KINDS = {
    "PNG": {"format": "PNG", "compress_level": 1},
    "JPEG": {"format": "JPEG", "quality": 90},
    "progressive JPEG": {"format": "JPEG", "quality": 90, "progressive": True},
}


def large_files(photos: list[Path]) -> dict[str, bytes]:
    """Photos side by side, 8000 x 6000."""
    mosaic, tiles = Image.new("RGB", (8000, 6000)), itertools.cycle(photos)
    for top, left in itertools.product(range(0, 6000, 400), range(0, 8000, 500)):
        mosaic.paste(Image.open(next(tiles)).convert("RGB"), (left, top))

    def encode(options: dict[str, object]) -> bytes:
        mosaic.copy().save(file := io.BytesIO(), **options)
        return file.getvalue()

    with ThreadPoolExecutor() as threads:
        return dict(zip(KINDS, threads.map(encode, KINDS.values()), strict=True))


def send_until(url: str, file: bytes, end: float) -> float:
    """The mean seconds for one file."""
    began, count = time.monotonic(), 0
    with Detector(url) as detector:
        while time.monotonic() < end or not count:
            detector.detect(file)
            count += 1
    return (time.monotonic() - began) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--model", required=True)
    parser.add_argument("--engine")
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "neighbours.json")
    options = parser.parse_args()
    report = {"machine": machine.describe(), "model": Path(options.model).name, "seconds": options.seconds}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as neighbour:
        photos = Photos(options.shards, Path(scratch), 200)
        files, folder = neighbour.submit(large_files, photos.paths), photos.folders["coco"]
        repository = build_repository(Recipe(model=options.model, engine=options.engine), Path(scratch) / "repository")
        with serve(repository, grpc_port=0, http_port=0, metrics_port=0) as server, load_generator() as load:

            def rate() -> float:
                where = (Target("grpc", server.grpc_url), server.pid, folder, options.concurrency)
                return load.measure(*where, warm_up_s=1.5, seconds=options.seconds)["images_per_s"]

            large = files.result()
            report["alone"] = rate()
            for kind, file in large.items():
                sending = neighbour.submit(send_until, server.grpc_url, file, time.monotonic() + 1.5 + options.seconds)
                report[kind] = {
                    "megabytes": round(len(file) / 1e6),
                    "others": rate(),
                    "own_s": round(sending.result(), 2),
                }
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
