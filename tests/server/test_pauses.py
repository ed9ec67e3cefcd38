"""A server that is held up: by a pause of its processes, or by whoever reads its log."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dalidet.client import Detector
from dalidet.machine import free_ports
from dalidet.server import serve
from tests.support.samples import jpeg
from tests.support.servers import (
    DALIDET,
    ROOT,
    descendants,
    is_listening,
    paused,
    plain_call,
    proc_text,
    started,
    wait_for,
)


def test_a_busy_server_comes_through_pauses_with_every_answer_right(repository):
    """Triton goes on first, which is the order in which it would take its workers for dead."""
    files, ended = [jpeg(300 + 50 * seed, 400, seed) for seed in range(6)], threading.Event()

    def call(file):
        found = []
        while not ended.is_set():
            found.append(plain_call(server, "detect", IMAGE=file)["BOXES"])
        return found

    with started(repository, only=["detect"], as_built=True) as server, ThreadPoolExecutor(len(files)) as callers:
        expected = [plain_call(server, "detect", IMAGE=file)["BOXES"] for file in files]
        family = [server.pid, *descendants(server.pid)]
        calls = [callers.submit(call, file) for file in files]
        try:
            for _ in range(3):
                time.sleep(0.4)
                with paused(family):
                    time.sleep(1.5)
        finally:
            ended.set()
        for boxes, one in zip(expected, calls, strict=True):
            assert np.abs(np.sort(one.result(), axis=2) - np.sort(boxes, axis=1)).max() < 0.1
        assert server.pid == family[0]


def test_lines_that_a_stalled_reader_misses_are_counted(repository):
    lines, reading = [], threading.Event()
    reading.set()

    def read(line):
        reading.wait()
        lines.append(line)

    flags = ["--model-control-mode=explicit", "--load-model=decode_npy"]
    with serve(repository, grpc_port=0, http_port=0, metrics_port=0, triton_flags=flags, on_log=read) as server:
        wait_for(lambda: "Started Metrics" in lines[-1])
        reading.clear()
        lines.clear()
        Path(f"/proc/{server.pid}/fd/2").write_text("".join(f"{number:0999}\n" for number in range(10_000)))
        reading.set()
        wait_for(lambda: any("dropped" in line for line in lines))
    dropped = [int(line.split()[1]) for line in lines if "lines of the log were dropped" in line]
    kept = [int(line) for line in lines if line.isdigit()]
    assert kept == sorted(kept)
    assert len(kept) + sum(dropped) == 10_000 > len(kept) > 1000


@pytest.mark.parametrize("script", [pytest.param(False, marks=pytest.mark.slow), True], ids=["serve", "images"])
def test_a_log_that_no_one_reads_stops_no_answer_no_restart_and_no_exit(repository, script):
    ports = dict(zip(("grpc", "http", "metrics"), free_ports("127.0.0.1", 3), strict=True))
    flags = [f"--model-repository={repository}", *(f"--{name}-port={port}" for name, port in ports.items())]
    command = [ROOT / "scripts/tritonserver", *flags] if script else [DALIDET, "serve", "--verbose", *flags, "--"]
    command += ["--log-verbose=1", "--model-control-mode=explicit", "--load-model=detect"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            wait_for(lambda: is_listening(ports["metrics"]))
            with Detector(f"127.0.0.1:{ports['grpc']}") as detector:
                assert [len(detector.detect(jpeg())) for _ in range(30)] == [20] * 30
                [triton] = [pid for pid in descendants(process.pid) if proc_text(pid, "comm") == "tritonserver\n"]
                os.kill(triton, signal.SIGKILL)
                assert len(detector.detect(jpeg())) == 20
            process.terminate()
            assert process.wait(60) == 0
            assert len(process.stderr.read()) > 50_000  # the pipe was full
        finally:
            process.kill()
