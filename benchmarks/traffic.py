"""One build on the kinds of file that users send, each beside the rate of its decoders alone.

    python benchmarks/traffic.py SHARDS REPOSITORY

SHARDS is a folder from `dalidet pack`, and REPOSITORY is a build for the compiled engine.
"""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import contenders
import machine
import numpy as np
from load import load_generator, read_files
from photos import Photos
from PIL import Image

from dalidet.admit.images import admit_image
from dalidet.builds.inventory import cards_in, read_configs
from dalidet.client.frames import as_file

_LARGE_FILES = 16
_MIX = ["coco"] * 7 + ["progressive", "png", "webp"]


def write_kinds(photos: Photos, scratch: Path) -> dict[str, Path]:
    def saved_as(kind: str, **options: object) -> Callable[[int, Path], object]:
        return lambda index, path: Image.open(photos.paths[index]).convert("RGB").save(path, kind, **options)

    count, folders = len(photos.paths), dict(photos.folders)
    writers = {
        "4k": (_LARGE_FILES, lambda index, path: photos.mosaic(index, 3840, 2160).save(path, "JPEG", quality=90)),
        "progressive": (count, saved_as("JPEG", quality=90, progressive=True)),
        "png": (count, saved_as("PNG")),
        "webp": (count, saved_as("WEBP", quality=80)),
        "mixed": (count, lambda index, path: shutil.copy(next(folders[_MIX[index % 10]].glob(f"{path.name}*")), path)),
        "arrays": (_LARGE_FILES, lambda index, path: path.write_bytes(as_file(photos.mosaic(index, 1920, 1080)))),
    }
    with ThreadPoolExecutor() as threads:
        for kind, (files, write) in writers.items():
            folders[kind] = scratch / kind
            folders[kind].mkdir()
            list(threads.map(write, range(files), (folders[kind] / f"{index:06d}" for index in range(files))))
    return folders


def decoders_alone(repository: Path, folders: dict[str, Path], seconds: float) -> dict[str, int]:
    """Images a second for all the decoders of the build's engine together, on files that are admitted already."""
    from dalidet.server.engines.decoder import Decoder
    from dalidet.server.engines.lanes import lane_tasks
    from dalidet.server.link import EngineTask

    card = cards_in(repository)[""]
    size = card.scheduling.max_batch_size
    threads = int(read_configs(repository)["detector"].parameters["num_threads"].string_value)
    task = EngineTask(str(repository / "detector/1"), 0 if card.device == "gpu" else None, size, threads, [], {})
    decoders = [Decoder(own) for lane in lane_tasks(task) for own in lane]

    def rate_on(folder: Path) -> int:
        images = [admit_image(file, max_file_bytes=2**27, max_pixels=2**27) for file in read_files(folder)]
        began = time.monotonic()

        def decode(decoder: Decoder) -> int:
            waiting, done = itertools.cycle(images), 0
            while time.monotonic() - began < seconds:
                batch = list(itertools.islice(waiting, size))
                decoder.decode([np.frombuffer(one.data, np.uint8) for one in batch], [one.size_hw for one in batch])
                done += size
            return done

        with ThreadPoolExecutor(len(decoders)) as pool:
            return round(sum(pool.map(decode, decoders)) / (time.monotonic() - began))

    # The first run of each kind makes the decoders' buffers grow.
    return {kind: [rate_on(folder) for _ in range(2)][-1] for kind, folder in folders.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("repository", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "traffic.json")
    parser.add_argument("--only", action="append", help="send this kind of file, not all")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--saturation", type=int, default=256, help="requests in flight; a quarter for large files")
    parser.add_argument("--rate", type=float, default=3000, help="of the requests that arrive at random")
    parser.add_argument("--p99-ms", type=float, default=50, help="that run is given up if many take longer")
    options = parser.parse_args()
    times = {"warm_up_s": options.seconds / 10, "seconds": options.seconds}
    with tempfile.TemporaryDirectory() as scratch:
        every = write_kinds(Photos(options.shards, Path(scratch), options.images), Path(scratch))
        folders, kinds = {kind: every[kind] for kind in options.only or every}, {}
        with load_generator() as load, contenders.triton(options.repository) as started:
            for kind, folder in folders.items():
                kilobytes = round(np.mean([len(file) for file in read_files(folder)]) / 1000)
                in_flight = max(1, options.saturation // (4 if kilobytes > 2000 else 1))
                kinds[kind] = {"kilobytes": kilobytes, **load.measure(*started, folder, in_flight, **times)}
                print(kind, kinds[kind], flush=True)
            eight = load.measure(*started, every["coco"], 8, **times)
            random = load.at_random(started[0], every["coco"], options.rate, options.p99_ms, options.seconds)
        limits = machine.in_fresh_process(decoders_alone, options.repository, folders, options.seconds / 5)
    print("eight in flight", eight, "\nat random", random, "\ndecoders alone", limits)
    report = {"machine": machine.describe(), "seconds": options.seconds, "eight_in_flight": eight, "at_random": random}
    report["kinds"] = {kind: result | {"decoders_alone": limits[kind]} for kind, result in kinds.items()}
    options.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
