"""Endurance of `dalidet cameras` on the CPU, with a tiny detector and small, slow cameras.

    python benchmarks/cameras_soak.py --minutes 60

A square crosses each camera's line at known times. Meanwhile the service, the server and the cameras are killed, and
the model is rolled out and back. The service is killed only in the first third, so that no restart hides a leak.
With --packets the server decodes, as on a GPU, but with FFmpeg. It exits with 1 unless every check passes.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import machine
import psutil
from cameras import requests_to
from machine import in_fresh_process

from dalidet.client.rpc.connection import STREAM_ENSEMBLE
from dalidet.machine import free_ports

ROOT = Path(__file__).parents[1]
DALIDET = str(Path(sys.executable).with_name("dalidet"))
PERIOD_S = 6.0  # of the crossings, each of which comes at a quarter of it
MAX_GROWTH = 0.05  # of the service's memory, between the two halves of its last life
Line = dict[str, Any]


class Program:
    """One that is killed with all its processes, or alone, and started again."""

    def __init__(self, log: Path, *command: object) -> None:
        self._log, self._command = log, list(map(str, command))
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, cwd=ROOT, stdout=log, stderr=log)

    def kill(self, *, alone: bool = False) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in machine.family(self.process.pid)[: 1 if alone else None]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()


class WrittenLines:
    """Notes every whole line as soon as it is in a file, to see later that it is still there."""

    def __init__(self, out: Path) -> None:
        self._out, self._read = out, Counter[Path]()
        self._hashes = defaultdict(hashlib.sha256)

    def look(self) -> None:
        for path in self._out.glob("*/*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._read[path])
                new = file.read()
            whole = new[: new.rfind(b"\n") + 1]
            self._hashes[path].update(whole)
            self._read[path] += len(whole)

    def changed_files(self) -> int:
        return sum(
            not path.exists() or hashlib.sha256(path.read_bytes()[:size]).digest() != self._hashes[path].digest()
            for path, size in self._read.items()
        )


def build(scratch: Path, engine: str) -> Path:
    """Two versions, which can be told apart by their scores."""
    sys.path.insert(1, str(ROOT))
    from tests.support.models.onnx_models import BrightBox, save_onnx
    from tests.support.servers import dalidet

    for score, flags in ((0.9, ["--device", "cpu", "--engine", engine]), (0.8, ["--new-version"])):
        model = save_onnx(scratch / f"{score}.onnx", "end_to_end", model=BrightBox(score))
        done = dalidet("build", "--model", model, "--out", scratch / "repository", *flags)
        assert done.status == 0, done.err
    return scratch / "repository"


def usage(program: Program) -> dict[str, float]:
    family = machine.family(program.process.pid)
    return {
        "mib": round(sum(one.memory_info().rss for one in family) / 2**20, 1),
        "threads": sum(one.num_threads() for one in family),
        "files": sum(one.num_fds() for one in family),
    }


def seconds_of(line: Line) -> float:
    return datetime.fromisoformat(line["time"]).timestamp()


def lines_in(out: Path, kind: str, camera: str) -> list[Line]:
    paths = sorted((out / kind).glob(f"*.{camera}.jsonl"))
    return [json.loads(text) for path in paths for text in path.read_text().splitlines()]


def check_camera(out: Path, camera: str, rate: int, starts_s: list[float]) -> Counter[str]:
    frames, events, gaps = (lines_in(out, kind, camera) for kind in ("frames", "events", "gaps"))
    tally = Counter(frames=len(frames), events=len(events), gaps=len(gaps))
    dropped = {n for one in gaps if "frames" in one for n in range(one["first_frame"], one["last_frame"] + 1)}
    ups, lives = {one["since"] for one in gaps if one["gap"] == "up"}, defaultdict(set)
    seen = defaultdict(list)  # the times of the frames in each period's first half
    for before, line in itertools.pairwise(frames):
        first_s, last_s = seconds_of(before), seconds_of(line)
        tally["frames out of order"] += line["frame"] <= before["frame"] or last_s <= first_s
        skipped = set(range(before["frame"] + 1, line["frame"]))
        if not any(first_s < start < last_s + 5 for start in starts_s):  # a kill loses its last second's report
            tally["drops not on record"] += len(skipped - dropped)
        if last_s - first_s > 5 + len(skipped) / rate:
            tally["gaps not on record"] += before["time"] not in ups
        for found in line["detections"]:
            tally["frames of the wrong version"] += found["score"] != {1: 0.9, 2: 0.8}[line["model_version"]]
            lives[found["track_id"]].add(sum(start <= last_s for start in starts_s))
            seen[int(last_s // PERIOD_S)].append((last_s, found["track_id"]))
    tally["track ids reused"] = sum(len(among) > 1 for among in lives.values())
    crossings = Counter(int(seconds_of(line) // PERIOD_S) for line in events if "line" in line)
    tally["crossings repeated"] = sum(count - 1 for count in crossings.values())
    tally["crossings the wrong way"] = sum(line["direction"] != "right" for line in events if "line" in line)
    named = Counter((line["track_id"], line.get("line", line.get("zone")), line["direction"]) for line in events)
    tally["events repeated"] = sum(count - 1 for count in named.values())
    visits = Counter(line["direction"] for line in events if "zone" in line)
    tally["entries and exits that differ"] = abs(visits["enter"] - visits["exit"])
    whole = [period for period, own in seen.items() if len(own) >= rate * PERIOD_S / 2 - 1]
    tally["crossings seen whole"], tally["crossings missed"] = len(whole), sum(not crossings[one] for one in whole)
    tally["versions"] = len({line["model_version"] for line in frames})
    tally["cameras silent at the end"] = not frames or seconds_of(frames[-1]) < time.time() - 60
    return tally


def soak(scratch: Path, minutes: float, count: int, rate: int, engine: str) -> dict[str, Any]:
    repository, out, chance = in_fresh_process(build, scratch, engine), scratch / "seen", random.Random(0)
    grpc, *ports = free_ports("127.0.0.1", count + 1)
    regions = "[defaults]\nlines.middle = [[48, 0], [48, 64]]\nzones.bay = [[30, 0], [70, 0], [70, 64], [30, 64]]\n"
    tables = (f'[cameras.c{index}]\nurl = "tcp://127.0.0.1:{port}"\n' for index, port in enumerate(ports))
    (scratch / "cameras.toml").write_text(regions + "".join(tables))
    where, url = ["--model-repository", repository], f"127.0.0.1:{grpc}"
    serving = ["serve", *where, "--watch", "--grpc-port", grpc, "--http-port", 0, "--metrics-port", 0]
    watching = ["cameras", scratch / "cameras.toml", "--out", out, "--url", url, "--metrics-port", 0, "--processes", 2]
    scene = [sys.executable, "-m", "tests.support.data.scenes"]
    server = Program(scratch / "server.log", DALIDET, *serving)
    cameras = [Program(scratch / "cameras.log", *scene, port, rate, PERIOD_S) for port in ports]
    service, written = Program(scratch / "service.log", DALIDET, *watching), WrittenLines(out)
    done, starts_s, usages, versions = Counter[str](), [time.time()], [], itertools.cycle([2, 1])

    def pass_time(seconds: float) -> None:
        until_s = time.monotonic() + seconds
        while time.monotonic() < until_s:
            written.look()
            with suppress(psutil.NoSuchProcess):
                usages.append((time.time(), usage(service)))
            time.sleep(1)

    def wait_for_lines() -> None:
        """From every camera, so that one fault does not hide the next."""
        began_s = time.time()
        while not all(
            any(path.stat().st_mtime > began_s for path in out.glob(f"frames/*.c{n}.*")) for n in range(count)
        ):
            if time.time() > began_s + 600:
                raise TimeoutError(f"the lines did not come again; see the logs in {scratch}")
            pass_time(1)

    def disturb(what: str) -> None:
        done[what] += 1
        if what == "rollout":
            subprocess.run(
                [DALIDET, "rollout", str(next(versions)), *where, "--url", url], capture_output=True, check=True
            )
            return
        program = {"service": service, "server": server, "camera": chance.choice(cameras)}[what]
        written.look()
        program.kill(alone=program is service)  # whose workers must end by themselves
        pass_time(chance.uniform(1, 12 if program is not service else 3))
        starts_s.extend([time.time()] * (program is service))
        program.start()

    try:
        wait_for_lines()
        began_s, seconds = time.monotonic(), 60 * minutes
        for what in itertools.cycle(["service", "camera", "rollout", "service", "server", "camera"]):
            if (left_s := began_s + seconds - time.monotonic()) <= 0:
                break
            if what != "service" or left_s > 2 / 3 * seconds:
                pass_time(min(seconds / 60 * chance.uniform(0.5, 1.5) + 2, left_s))
                disturb(what)
                wait_for_lines()
        pass_time(PERIOD_S)
        asked, status = requests_to(url), service.stop()
    finally:
        for program in (service, *cameras):
            program.kill()
        server.stop()
    tally = Counter[str]()
    for index in range(count):
        tally.update(check_camera(out, f"c{index}", rate, starts_s))
    life = [one for when, one in usages if when > starts_s[-1]]
    life = life[len(life) // 5 :]  # once it is warm
    halves = life[: len(life) // 2], life[len(life) // 2 :]
    levels = {key: [statistics.median(one[key] for one in half) for half in halves] for key in life[0]}
    totals = {key: tally.pop(key) for key in ("frames", "events", "gaps", "crossings seen whole", "versions")}
    totals["requests since the server's last start"] = {"packets": asked[STREAM_ENSEMBLE], "bitmaps": asked["detect"]}
    faults = dict(tally) | {
        "files that lost a line": written.changed_files(),
        "cameras that missed a version": 2 * count - totals.pop("versions"),
        "memory that grew": int(levels["mib"][1] > levels["mib"][0] * (1 + MAX_GROWTH)),
        "tracebacks": len(re.findall("Traceback", (scratch / "service.log").read_text())),
        "exit status": status,
    }
    settings = {"minutes": minutes, "cameras": count, "rate": rate, "engine": engine, "kills and rollouts": done}
    return settings | totals | {"in each half": levels, "faults": faults, "passed": not any(faults.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--cameras", type=int, default=3)
    parser.add_argument("--rate", type=int, default=5, help="frames a second of each camera")
    parser.add_argument("--packets", action="store_true", help="let the server decode")
    parser.add_argument("--keep", type=Path, help="a new folder in which the lines and logs stay")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DALIDET_DECODERS": str(4 * options.cameras), "DALIDET_INDUCTOR": "0"}
    engine, name = ("compiled", "cameras_soak_packets") if options.packets else ("onnx", "cameras_soak")
    with tempfile.TemporaryDirectory() as folder:
        scratch = options.keep.resolve() if options.keep else Path(folder)
        scratch.mkdir(parents=True, exist_ok=not options.keep)
        report = soak(scratch, options.minutes, options.cameras, options.rate, engine)
    report = {"machine": machine.describe()} | report
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / f"{name}.json").write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
