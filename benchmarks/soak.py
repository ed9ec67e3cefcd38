"""Endurance, with a tiny detector so that the plumbing is what works.

    python benchmarks/soak.py

Replays mixed sizes with corrupt and huge files through kills of workers and of the server, and checks every answer.
Also measures what one huge file costs, and compares the replay's memory at two lengths.
"""

import argparse
import io
import json
import os
import signal
import sys
import tempfile
import threading
import time
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import machine
import numpy as np
import psutil
from machine import in_fresh_process, peak_mib
from PIL import Image

from dalidet import InputError
from dalidet.client import Detector, replay
from dalidet.client.runs.finished import Run
from dalidet.pipelines import Recipe, build_repository
from dalidet.server import Server, serve

sys.path.insert(1, str(Path(__file__).parents[1]))
from tests.support.samples import UNDECODABLE, boxes, jpeg, npy, picture, png, raw_png, write_tar

Sample = tuple[bytes, bytes]
DISTINCT = 1000
VICTIMS = ["detector", "tritonserver", "decode_image", "admit"]  # a fifth in quick succession would end the server


def blank_png(side: int) -> bytes:
    return raw_png(side, side, 1, 0, zlib.compress(bytes((side // 8 + 1) * side), 9))


def make_samples() -> list[Sample]:
    """Every twentieth is corrupt or over the limit, in one of five ways. One has 16 megapixels."""
    random, samples, too_large = np.random.default_rng(0), [], blank_png(20000)
    for index in range(DISTINCT):
        height, width = np.exp(random.uniform(np.log(16), np.log(900), 2)).astype(int)
        image = (png if index % 7 == 0 else jpeg)(height, width, index)
        labels = npy(boxes(index % 12, height, width, index))
        faults = [(file, labels) for file in (image[:-40], UNDECODABLE, b"not an image", too_large)]
        samples.append([*faults, (image, labels[:-3])][index // 20 % 5] if index % 20 == 19 else (image, labels))
    samples[500] = blank_png(4096), samples[500][1]
    return samples


def write_shards(folder: Path, samples: list[Sample], count: int) -> list[Path]:
    folder.mkdir()
    members = {}
    for index in range(DISTINCT):
        members[f"{index}.jpg"], members[f"{index}.npy"] = samples[index % len(samples)]
    first = write_tar(folder / "0.tar", members)
    for number in range(1, count // DISTINCT):
        os.link(first, folder / f"{number}.tar")
    return sorted(folder.iterdir())


def resident_mib(pid: int, *, children: bool) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in machine.family(pid) if children else [psutil.Process(pid)]:
            total += process.memory_info().rss
    return round(total / 2**20)


def kill(server: Server, victim: str) -> dict[str, Any]:
    """The seconds until readiness is off, and until the server is ready again."""

    def wait_until(*, ready: bool) -> float:
        while time.monotonic() < began + 120:
            is_ready = False
            with suppress(OSError):
                is_ready = bool(urllib.request.urlopen(f"http://{server.http_url}/v2/health/ready", timeout=5))
            if is_ready == ready:
                return round(time.monotonic() - began, 1)
            time.sleep(0.05)
        raise TimeoutError(f"readiness did not become {ready} after {victim} was killed")

    triton, *workers = machine.family(server.pid)
    named = [one for one in workers if f"{victim}_0_0" in one.cmdline()]
    began = time.monotonic()
    os.kill((named or [triton])[0].pid, signal.SIGKILL)
    return {
        "victim": victim if named else "tritonserver",
        "off_s": wait_until(ready=False),
        "back_s": wait_until(ready=True),
    }


def soak(server: Server, samples: list[Sample], count: int, scratch: Path) -> dict[str, Any]:
    memory, kills = [], []
    with Detector(server.grpc_url) as detector:
        expected = {index: detector.evaluate(*sample) for index, sample in enumerate(samples) if index % 20 != 19}
    # The first half is undisturbed, so that a restart cannot hide a leak.
    due = {count // 2 + 100 + turn * count // (2 * len(VICTIMS)): victim for turn, victim in enumerate(VICTIMS)}

    def watch(done: int, total: int) -> None:
        if done in due:
            kills.append(killer.submit(kill, server, due.pop(done)))
        if done % (count // 10) == 0:
            client, serving = resident_mib(os.getpid(), children=False), resident_mib(server.pid, children=True)
            memory.append({"done": done, "client_mib": client, "server_mib": serving})

    shards = write_shards(scratch / "soak", samples, count)
    with ThreadPoolExecutor(1) as killer:
        metrics = replay(shards, scratch / "out", url=server.grpc_url, concurrency=32, on_progress=watch)
    tally = {"right": 0, "wrong": 0, "good but failed": 0, "corrupt and refused": 0, "corrupt but answered": 0}
    for record in Run.load(scratch / "out").records:
        truth = expected.get(int(record.key))
        if truth is None:
            tally["corrupt and refused" if record.error else "corrupt but answered"] += 1
        elif record.error:
            tally["good but failed"] += 1
        else:
            same = np.array_equal(record.targets, truth.targets)
            same &= np.allclose(record.detections.scores, truth.detections.scores, atol=1e-4)
            boxes_apart = np.abs(record.detections.boxes_xyxy[:, None] - truth.detections.boxes_xyxy).max(-1)
            tally["right" if same and boxes_apart.min(0).max() < 0.1 else "wrong"] += 1
    figures = {key: metrics[key] for key in ("samples", "retries", "seconds")}
    return figures | tally | {"kills": [one.result() for one in kills], "memory": memory}


def huge_files() -> dict[str, tuple[bytes, int]]:
    """Each with its pixels."""
    files, photo = {"one-bit PNG, 16384 x 16384": (blank_png(16384), 2**28)}, picture(600, 800).resize((8000, 6000))
    for kind, options in (("PNG", {"compress_level": 1}), ("JPEG", {})):
        photo.save(file := io.BytesIO(), kind, **options)
        files[f"{kind}, 8000 x 6000"] = file.getvalue(), 8000 * 6000
    return files | {"one-bit PNG, 20000 x 20000": (blank_png(20000), 20000**2)}


def cost_of(server: Server, file: bytes, pixels: int) -> dict[str, Any]:
    """In memory, and for a caller of small files meanwhile."""
    before, peak, waits_ms, done = resident_mib(server.pid, children=True), [0], [0.0], threading.Event()

    def watch_memory() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], resident_mib(server.pid, children=True) - before)

    def call_beside(small: bytes) -> None:
        while not done.wait(0.02):
            began = time.monotonic()
            detector.detect(small)
            waits_ms.append(1000 * (time.monotonic() - began))

    with Detector(server.grpc_url) as detector, ThreadPoolExecutor() as threads:
        jobs, began = [threads.submit(watch_memory), threads.submit(call_beside, jpeg())], time.monotonic()
        [answer] = detector.detect_many([file])
        seconds = time.monotonic() - began
        done.set()
        [job.result() for job in jobs]
    time.sleep(10)
    return {
        "refused": isinstance(answer, InputError),
        "seconds": round(seconds, 3),
        "decoded_mib": round(3 * pixels / 2**20),
        "peak_rise_mib": peak[0],
        "held_after_10_s_mib": resident_mib(server.pid, children=True) - before,
        "slowest_small_request_ms": round(max(waits_ms)),
    }


def replay_memory(shards: list[Path], out: Path, url: str) -> dict[str, int]:
    """Runs in a fresh process. Scoring, which holds every result, comes after the last answer."""
    sending = [0]

    def watch(done: int, total: int) -> None:
        if done % 500 == 0:
            sending.append(resident_mib(os.getpid(), children=False))

    samples = replay(shards, out, url=url, concurrency=16, on_progress=watch)["samples"]
    return {"samples": samples, "peak_while_sending_mib": max(sending), "peak_while_scoring_mib": peak_mib()}


def build(scratch: Path) -> Path:
    from tests.support.models.detectors import save_tiny_detr

    recipe = Recipe(model=str(save_tiny_detr(scratch / "tiny")), canvas=(64, 64), max_batch_size=8)
    return build_repository(recipe, scratch / "repository")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--requests", type=int, default=200_000, help="a multiple of 1,000")
    parser.add_argument("--lengths", type=int, nargs="*", default=[5_000, 50_000], help="of the memory comparison")
    options = parser.parse_args()
    Image.MAX_IMAGE_PIXELS = None
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        repository = in_fresh_process(build, scratch)
        began = time.monotonic()
        with serve(repository, grpc_port=0, http_port=0, metrics_port=0) as server:
            report = {"machine": machine.describe(), "start_s": round(time.monotonic() - began, 1)}
            report["huge_files"] = {name: cost_of(server, *file) for name, file in huge_files().items()}
            report["soak"] = soak(server, make_samples(), options.requests, scratch)
            small = [(jpeg(48, 64, index), npy(boxes(index % 12, 48, 64, index))) for index in range(200)]
            report["replay_memory"] = [
                in_fresh_process(
                    replay_memory, write_shards(scratch / str(n), small, n), scratch / f"out{n}", server.grpc_url
                )
                for n in options.lengths
            ]
    (options.out / "soak.json").write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
