"""Checks `dalidet capacity` against queueing theory, and against the Poisson mode of NVIDIA's perf_analyzer.

    PYTHONPATH=. python benchmarks/capacity.py

The server is Triton with one Python model that sleeps for each request, which makes it an M/D/1 queue. Its service
time is the sleep and what Triton adds, by Triton's own statistics. Exits 1 if a check is off by more than 15%.
"""

import argparse
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import contenders
import machine
import numpy as np
from tritonclient.grpc.model_config_pb2 import TYPE_INT32, TYPE_UINT8, ModelConfig, ModelInstanceGroup

from dalidet.builds.card import CARD_PARAMETER
from dalidet.builds.inventory import read_configs
from dalidet.cli.console import show_library_messages
from dalidet.client import capacity
from dalidet.client.rpc.connection import Connection
from dalidet.pipelines.ensembles.configs import Model
from tests.support.queues import rate_in_theory
from tests.support.samples import jpeg

TOLERANCE = 0.15
SLEEPER = """
import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        time.sleep({seconds})
        return [pb_utils.InferenceResponse([pb_utils.Tensor("COUNT", np.zeros((1, 1), np.int32))]) for _ in requests]
"""


def write_sleeper(repository: Path, seconds: float) -> None:
    """It has the card of the committed build, by which the client takes it for a detector."""
    committed = read_configs(Path(__file__).parents[1] / "model_repository", "detect")["detect"]
    config = ModelConfig(name="detect", backend="python", max_batch_size=1)
    config.input.add(name="IMAGE", data_type=TYPE_UINT8, dims=[-1])
    config.output.add(name="COUNT", data_type=TYPE_INT32, dims=[1])
    config.instance_group.add(kind=ModelInstanceGroup.KIND_CPU, count=1)
    config.parameters[CARD_PARAMETER].CopyFrom(committed.parameters[CARD_PARAMETER])
    Model(config, {"1/model.py": SLEEPER.format(seconds=seconds).encode()}).write(repository)


def service_s(url: str) -> float:
    with closing(Connection(url)) as connection:
        times = connection.statistics()[0].inference_stats
    return (times.compute_input.ns + times.compute_infer.ns + times.compute_output.ns) / times.success.count / 1e9


def p99_by_perf_analyzer(url: str, file_bytes: int, rate: float, requests: int) -> float:
    command = ["perf_analyzer", "-m", "detect", "-i", "grpc", "-u", url, "--async", "--shape", f"IMAGE:{file_bytes}"]
    command += ["--request-distribution", "poisson", "--request-rate-range", f"{rate:.3f}"]
    command += ["--request-count", str(requests), "--percentile", "99"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60 + 3 * requests / rate)
    if not (found := re.search(r"p99 latency: (\d+) usec", printed.stdout)):
        raise RuntimeError(f"perf_analyzer gave no p99: {(printed.stdout + printed.stderr)[-400:]}")
    print(f"perf_analyzer at {rate:.1f} a second: p99 {int(found[1]) / 1000} ms", file=sys.stderr)
    return int(found[1]) / 1000


def crossing(p99_ms_by_rate: dict[float, float], target_ms: float) -> float | None:
    """The rate at which the p99 first passes the target, between the two measured rates around it."""
    for (low, low_ms), (high, high_ms) in itertools.pairwise(p99_ms_by_rate.items()):
        if low_ms <= target_ms < high_ms:
            return float(np.interp(math.log(target_ms), np.log([low_ms, high_ms]), [low, high]))
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sleep-ms", type=float, default=20)
    parser.add_argument("--p99-ms", type=float, default=150)
    parser.add_argument("--requests", type=int, default=3000, help="of perf_analyzer, at each of three rates")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "capacity.json")
    options = parser.parse_args()
    show_library_messages()
    report = {"machine": machine.describe(), "sleep_ms": options.sleep_ms, "p99_ms": options.p99_ms}
    loads = [os.getloadavg()[0]]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_sleeper(scratch / "repository", options.sleep_ms / 1000)
        (scratch / "photo.jpg").write_bytes(file := jpeg())
        with contenders.triton(scratch / "repository") as (target, _):
            found = capacity(scratch / "photo.jpg", scratch / "out", p99_ms=options.p99_ms, url=target.address)
            loads.append(os.getloadavg()[0])
            service = service_s(target.address)
            theory = rate_in_theory(options.p99_ms / 1000, service)
            rates = [round(share * theory, 1) for share in (0.8, 1, 1.2)]
            peer = {rate: p99_by_perf_analyzer(target.address, len(file), rate, options.requests) for rate in rates}
    references = {"theory": theory, "perf_analyzer": crossing(peer, options.p99_ms)}
    errors = {name: rate and round(found["images_per_s"] / rate - 1, 3) for name, rate in references.items()}
    report |= {"load_averages": [round(load, 1) for load in (*loads, os.getloadavg()[0])]}
    report |= {"service_ms": round(1000 * service, 2), "capacity_images_per_s": found["images_per_s"]}
    report |= {f"{name}_images_per_s": rate and round(rate, 1) for name, rate in references.items()}
    report |= {"differences": errors, "perf_analyzer_p99_ms": peer}
    report["capacity_p99_ms"] = {point["images_per_s"]: point["p99_ms"] for point in found["curve"]}
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))
    sys.exit(0 if all(error is not None and abs(error) <= TOLERANCE for error in errors.values()) else 1)


if __name__ == "__main__":
    main()
