"""Starts each way of serving the detector. Every one listens on loopback and is stopped by its process id."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from load import Target
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import CARD_PARAMETER
from dalidet.builds.engines import PROGRESS_MARK
from dalidet.builds.inventory import cards_in, read_configs
from dalidet.machine import free_ports
from dalidet.pipelines.ensembles.configs import Model
from dalidet.server import serve

Started = Iterator[tuple[Target, int]]  # where to send requests, and the process that owns the rest

ALTERNATIVES = Path(__file__).with_name("alternatives")


@contextmanager
def triton(repository: Path, *flags: str) -> Started:
    with serve(
        repository,
        grpc_port=0,
        http_port=0,
        metrics_port=0,
        triton_flags=flags,
        ready_timeout_s=600,
        on_log=_show_errors,
    ) as server:
        yield Target("grpc", server.grpc_url), server.pid


@contextmanager
def triton_eager(ours: Path, checkpoint: str, scratch: Path, *, instances: int, batch_size: int) -> Started:
    configs = read_configs(ours)
    config = ModelConfig(name="detect", backend="python", max_batch_size=batch_size)
    config.input.extend(configs["detect"].input)
    config.input[0].allow_ragged_batch = True
    config.output.extend(one for one in configs["detect"].output if one.name in ("BOXES", "SCORES", "CLASSES", "COUNT"))
    config.dynamic_batching.SetInParent()
    config.instance_group.add(kind=configs["detector"].instance_group[0].kind, count=instances)
    config.parameters[CARD_PARAMETER].CopyFrom(configs["detect"].parameters[CARD_PARAMETER])  # for the client
    config.parameters["checkpoint"].string_value = checkpoint
    sources = {
        "1/model.py": "triton_eager.py",
        "1/eager.py": "eager.py",
        "1/ultralytics_predict.py": "ultralytics_predict.py",
    }
    Model(config, {name: (ALTERNATIVES / source).read_bytes() for name, source in sources.items()}).write(scratch)
    with triton(scratch) as started:
        yield started


@contextmanager
def cpu_preprocessing(ours: Path, checkpoint: str, scratch: Path, *, threads: int) -> Started:
    repository = Path(shutil.copytree(ours, scratch / "repository"))
    config = read_configs(ours)["detector"]
    config.backend = "python"
    settings = [f"THREADS={threads}", f"PREPROCESSING={cards_in(ours)[''].preprocessing.model_dump_json()}"]
    command = ["env", *settings, sys.executable, str(ALTERNATIVES / "cpu_preprocessing.py")]
    entry = "from dalidet.server.backends.compiled_adapter import TritonPythonModel\n"
    Model(config, {"1/model.py": f"{entry}TritonPythonModel.command = {command!r}\n".encode()}).write(repository)
    with triton(repository, "--model-control-mode=explicit", "--load-model=detect") as started:
        yield started


@contextmanager
def litserve(ours: Path, checkpoint: str, scratch: Path, *, workers: int, batch_size: int, wait_ms: int) -> Started:
    [port] = free_ports("127.0.0.1", 1)
    card = cards_in(ours)[""]
    accelerator = "cuda" if card.device == "gpu" else "cpu"
    arguments = [ALTERNATIVES / "litserve_eager.py", checkpoint, accelerator, port, workers, batch_size, wait_ms]
    with (scratch / "log").open("w") as log:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=scratch, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + 180
        while not _healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("LitServe did not start")
            time.sleep(0.2)
        yield Target("http", f"127.0.0.1:{port}"), process.pid
    except Exception:
        print((scratch / "log").read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _show_errors(line: str) -> None:
    """And the engine's own lines, which say if it fell back to slower kernels."""
    if PROGRESS_MARK in line or (re.match(r"E\d{4} ", line) and "CUDA driver" not in line):
        print(line[:600], file=sys.stderr)


def _healthy(port: int) -> bool:
    try:
        return bool(urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2).status == 200)
    except OSError:
        return False
