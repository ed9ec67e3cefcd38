"""Many cameras over real RTSP on loopback, through `dalidet cameras` with tracks and a counting line.

    python benchmarks/cameras.py clip.mp4 --repository model_repository --cameras 60 --seconds 60
    python benchmarks/cameras.py clip.mp4 --url 127.0.0.1:8001

Each camera replays the clip's packets from another key frame on, to mediamtx (conda-forge has it), and nothing is
encoded meanwhile. The clip is H.264 or H.265 in MP4. To make one like a camera's:

    ffmpeg -i road.mp4 -r 30 -t 10 -an -vf scale=1920:1080,noise=alls=4:allf=t -c:v libx264 -preset veryfast \\
        -bf 0 -g 60 -sc_threshold 0 -b:v 4M -maxrate 6M -bufsize 4M clip.mp4

The measured time begins when every camera has given lines for `--warm-up` seconds. What was dropped before that is
reported apart.
"""

import argparse
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import av
import machine
import numpy as np
import psutil

from dalidet.client.rpc.connection import STREAM_ENSEMBLE, Connection
from dalidet.machine import free_ports
from dalidet.server import serve

_CAMERAS_A_PUBLISHER = 15
_STARTING_S = 90.0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clip", type=Path)
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("--repository", type=Path, help="to serve")
    server.add_argument("--url", help="of a server that is running")
    parser.add_argument("--server-pid", type=int, help="of that server, to count its cores")
    parser.add_argument("--cameras", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--warm-up", type=float, default=5.0, help="in seconds")
    parser.add_argument("--min-score", type=float, default=0.5, help="from which a box is kept, and starts a track")
    parser.add_argument("--processes", type=int, help="of dalidet cameras")
    parser.add_argument("--mediamtx", default="mediamtx", help="its path")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "cameras.json")
    parser.add_argument("--label", help="of this run in --out, where other runs are kept")
    return parser.parse_args()


def publish(clip: Path, port: int, numbers: range, cameras: int, zero_s: float) -> None:
    """Without end. The cameras' frames and key frames are spread evenly over time."""
    with av.open(str(clip)) as source:
        stream = source.streams.video[0]
        packets = [one for one in source.demux(stream) if one.size]
        keys = [place for place, one in enumerate(packets) if one.is_keyframe]
        rate, length = float(stream.average_rate), round(len(packets) / stream.average_rate / stream.time_base)
        options, tracks = {"rtsp_transport": "tcp"}, {}
        for number in numbers:
            output = av.open(f"rtsp://127.0.0.1:{port}/{number}", "w", "rtsp", container_options=options)
            tracks[number] = output.add_stream_from_template(stream, opaque=True)
        stored = [(bytes(one), one.pts, one.dts, one.is_keyframe) for one in packets]
        for tick, (number, track) in ((tick, one) for tick in itertools.count() for one in tracks.items()):
            time.sleep(max(0, zero_s + (tick + number / cameras) / rate - time.monotonic()))
            if (own := tick - number * len(packets) // len(keys) // cameras) >= 0:
                lap, place = divmod(own + keys[number % len(keys)], len(packets))
                data, pts, dts, is_key = stored[place]
                packet = av.Packet(data)
                packet.pts, packet.dts, packet.is_keyframe = pts + lap * length, dts + lap * length, is_key
                packet.stream, packet.time_base = track, stream.time_base
                track.container.mux(packet)


@contextmanager
def running(*command: object, log: Path) -> Iterator[int]:
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        try:
            yield process.pid
        finally:
            process.terminate()
    print(log.read_text()[-3000:], end="", file=sys.stderr)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline_s = time.monotonic() + _STARTING_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.1)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_cameras(stack: ExitStack, options: argparse.Namespace, folder: Path, port: int) -> dict[str, list[int]]:
    """Returns the processes of each part."""
    settings = {"logLevel": "error", "rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"]}
    settings |= {"writeQueueSize": 4096, "paths": {"all_others": {}}}
    settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"], False)
    (folder / "mediamtx.yml").write_text(json.dumps(settings))
    relay = stack.enter_context(running(options.mediamtx, folder / "mediamtx.yml", log=folder / "mediamtx.log"))
    wait_until(lambda: is_listening(port), "mediamtx")
    count, publishers = -(-options.cameras // _CAMERAS_A_PUBLISHER), []
    for first in range(count):
        arguments = options.clip, port, range(first, options.cameras, count), options.cameras, time.monotonic() + 1
        (process := get_context("spawn").Process(target=publish, args=arguments, daemon=True)).start()
        stack.callback(process.kill)
        publishers.append(process.pid)
    return {"rtsp_server": [relay], "publishers": publishers}


def cpu_seconds(parts: dict[str, list[int]]) -> dict[str, float]:
    spent = {name: sum(map(machine.cpu_seconds, pids)) for name, pids in parts.items()}
    spent["of_which_the_writer"] = sum(psutil.Process(parts["client"][0]).cpu_times()[:2])
    family = [one for pid in parts.get("server", ()) for one in machine.family(pid)]
    engines = [one for one in family if "dalidet.server.engines.service" in one.cmdline()]
    return spent | ({"of_which_the_engine": sum(sum(one.cpu_times()[:2]) for one in engines)} if engines else {})


def requests_to(url: str) -> Counter[str]:
    connection = Connection(url)
    counts = Counter({model.name: model.inference_stats.success.count for model in connection.statistics()})
    connection.close()
    return counts


def lines_in(path: Path) -> Iterator[dict[str, Any]]:
    with path.open() as file:
        for line in map(json.loads, file):
            yield line | {"time": datetime.fromisoformat(line["time"]).timestamp()}


def summary(out: Path, cameras: int, rate: float, began_s: float, ended_s: float) -> dict[str, object]:
    """A frame's number counts those without a line too, so the numbers tell what was dropped."""
    delays_ms, detections, arrived, dropped_before = [], 0, 0, 0
    for camera in range(cameras):
        before = last = -1
        for line in (line for path in sorted(out.glob(f"frames/*.c{camera}.jsonl")) for line in lines_in(path)):
            if line["time"] < began_s:
                dropped_before, before = dropped_before + line["frame"] - before - 1, line["frame"]
            elif line["time"] < ended_s:
                delays_ms.append(line["delay_ms"])
                detections, last = detections + len(line["detections"]), line["frame"]
            else:
                last = line["frame"] - 1
                break
        else:  # it gave no more lines
            last = max(last, before + round(rate * (ended_s - began_s)))
        arrived += last - before
    events, gaps = ([one for path in out.glob(f"{kind}/*") for one in lines_in(path)] for kind in ("events", "gaps"))
    causes = Counter(f"{one['gap']}: {one.get('detail')}" for one in gaps if began_s <= one["time"] < ended_s)
    p50, p95, p99 = np.percentile(delays_ms or [np.nan], [50, 95, 99]).round(1).tolist()
    return {
        "frames_published": round(cameras * rate * (ended_s - began_s)),
        "frames_arrived": arrived,
        "lines": len(delays_ms),
        "dropped_share": round(1 - len(delays_ms) / arrived, 6),
        "dropped_while_starting": dropped_before,
        "delay_ms": {"p50": p50, "p95": p95, "p99": p99, "max": max(delays_ms, default=None)},
        "detections_a_frame": round(detections / max(len(delays_ms), 1), 1),
        "crossings": sum(began_s <= one["time"] < ended_s for one in events),
        "gaps": dict(causes),
    }


def measure(options: argparse.Namespace, url: str, server_pid: int | None, folder: Path) -> dict[str, object]:
    with av.open(str(options.clip)) as source:
        stream, megabits = source.streams.video[0], round(source.bit_rate / 1e6, 1)
        rate, width, height = float(stream.average_rate), stream.width, stream.height
        clip = f"{stream.codec_context.name} {width}x{height}, {rate:g} frames/s, {megabits} Mbit/s"
    [port], out = free_ports("127.0.0.1", 1), folder / "seen"
    tables = [f'cameras.c{number}.url = "rtsp://127.0.0.1:{port}/{number}"' for number in range(options.cameras)]
    line = f"defaults.lines.middle = [[0, {height * 2 // 3}], [{width}, {height * 2 // 3}]]"
    (folder / "cameras.toml").write_text("\n".join([line, f"defaults.min_score = {options.min_score}", *tables]))
    command = [Path(sys.executable).with_name("dalidet"), "cameras", folder / "cameras.toml", "--out", out]
    command += ["--url", url, "--metrics-port", 0, *(["--processes", options.processes] if options.processes else [])]
    with ExitStack() as stack:
        parts = start_cameras(stack, options, folder, port) | ({"server": [server_pid]} if server_pid else {})
        time.sleep(2)  # most cameras are on by the time that the client has started
        started_s = time.time()
        parts["client"] = [stack.enter_context(running(*command, log=folder / "cameras.log"))]
        wait_until(lambda: len({one.suffixes[0] for one in out.glob("frames/*")}) == options.cameras, "every camera")
        starting_s = time.time() - started_s
        time.sleep(options.warm_up)
        asked, spent, began_s = requests_to(url), cpu_seconds(parts), time.time()
        time.sleep(options.seconds)
        ended_s = time.time()
        cores = {name: round((now - spent[name]) / options.seconds, 2) for name, now in cpu_seconds(parts).items()}
        asked = requests_to(url) - asked
        time.sleep(1.5)  # for the last frames' lines, and the one after them
    result = {"clip": clip, "cameras": options.cameras, "seconds": options.seconds, "starting_s": round(starting_s, 1)}
    result |= {"min_score": options.min_score} | summary(out, options.cameras, rate, began_s, ended_s)
    return result | {"requests": {"packets": asked[STREAM_ENSEMBLE], "bitmaps": asked["detect"]}, "cores": cores}


def main() -> None:
    options = parse_options()
    with ExitStack() as stack:
        folder, url, pid = Path(stack.enter_context(tempfile.TemporaryDirectory())), options.url, options.server_pid
        if options.repository:
            server = stack.enter_context(serve(options.repository, grpc_port=0, http_port=0, metrics_port=0))
            url, pid = server.grpc_url, server.pid
        result = measure(options, url, pid, folder)
    print(json.dumps(result, indent=1))
    runs = json.loads(options.out.read_text())["runs"] if options.out.exists() else {}
    runs[options.label or f"{options.cameras} of {options.clip.name}"] = result
    options.out.write_text(json.dumps({"machine": machine.describe(), "runs": runs}, indent=1) + "\n")


if __name__ == "__main__":
    main()
