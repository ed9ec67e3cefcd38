"""A server that finds its own faults and starts again."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tritonclient.utils import InferenceServerException

from dalidet import ServerError
from dalidet.admit.pulse import PULSES, Pulse
from dalidet.builds.dali_pipeline import open_pipeline, start_with_full_batch
from dalidet.builds.inventory import cards_in
from dalidet.client import Detector, replay
from dalidet.machine import free_ports
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.tracing import export_program, finish
from dalidet.server import serve
from dalidet.server.engines.waiting import Activity, WaitingRoom
from dalidet.server.supervising import supervisor
from dalidet.server.supervising.snapshot import Snapshot
from dalidet.server.supervising.watchdog import Watchdog
from tests.support import references
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import encode, jpeg
from tests.support.servers import (
    ANY_PORTS,
    COMPILED,
    DALIDET,
    ONLY_DETECT,
    ROOT,
    copy_of,
    dalidet,
    descendants,
    editing,
    is_running,
    plain_call,
    proc_text,
    run,
    started,
    wait_for,
)


def is_ready(http_url):
    try:
        return urllib.request.urlopen(f"http://{http_url}/v2/health/ready", timeout=2).status == 200
    except OSError:
        return False


def process_of(pid, text):
    return next(one for one in descendants(pid) if text in proc_text(one, "cmdline"))


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolo")
    recipe = Recipe(model=str(save_onnx(folder / "a.onnx", "raw")), engine="onnx", instances=2, device="cpu")
    return build_repository(recipe, folder / "r")


@pytest.mark.slow
def test_a_replay_runs_through_a_dead_worker_a_stopped_one_and_a_crash(repository, shards, baseline, tmp_path):
    faults = {
        5: lambda pid: os.kill(process_of(pid, "/detector/"), signal.SIGKILL),
        15: lambda pid: os.kill(process_of(pid, "/detector/"), signal.SIGSTOP),
        25: lambda pid: os.kill(pid, signal.SIGSEGV),
    }
    with started(repository, only=["evaluate"], as_built=True) as server:
        families, regions = [], set()

        def strike(done, _):
            if done in faults:
                families.append([server.pid, *descendants(server.pid)])
                regions.update(re.findall(r"/dev/shm/triton\S+", Path(f"/proc/{server.pid}/maps").read_text()))
                faults[done](server.pid)
                wait_for(lambda: not is_ready(server.http_url))

        metrics = replay(shards, tmp_path, url=server.grpc_url, concurrency=4, on_progress=strike)
        assert is_ready(server.http_url)
    assert (metrics["failed"], metrics["ap"]) == (0, pytest.approx(baseline["ap"], abs=1e-6))
    assert len({family[0] for family in families}) == 3
    assert not any(is_running(pid) for family in families for pid in family)
    assert regions
    assert not any(map(os.path.exists, regions))


@pytest.mark.slow
def test_requests_wait_out_a_killed_engine(recipe, tmp_path):
    repository = build_repository(recipe.model_copy(update=COMPILED), tmp_path / "r")
    with started(repository, only=["detect"], as_built=True) as server, Detector(server.grpc_url) as detector:
        before = detector.detect(jpeg())
        os.kill(process_of(server.pid, "engines.service"), signal.SIGKILL)
        references.assert_same_detections(detector.detect(jpeg()), before, pixels=1e-3, score=1e-5)
        processes = descendants(server.pid)
    wait_for(lambda: not any(map(is_running, processes)))


@pytest.mark.parametrize(
    ("work", "verdict"),
    [
        ("with pulse: time.sleep(60)", "is stuck"),
        ("with pulse:\n while True: pass", None),
        ("time.sleep(60)", None),
        ("os._exit(0)", "died"),
    ],
    ids=["stuck", "slow", "idle", "dead"],
)
def test_the_watchdog_tells_stuck_from_slow_and_idle(work, verdict, tmp_path):
    program = (
        f"import os, time\nfrom dalidet.admit.pulse import Pulse\npulse = Pulse('worker')\nprint(flush=True)\n{work}"
    )
    command, environment = [sys.executable, "-c", program], os.environ | {PULSES: str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        watchdog = Watchdog(worker.pid, tmp_path)
        found = next(filter(None, (time.sleep(0.1) or watchdog.look() for _ in range(20))), None)
        worker.kill()
    assert found == (verdict and f"tritonserver (process {worker.pid}) {verdict}")


@pytest.mark.parametrize("script", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["serve", "images"])
def test_a_command_reports_a_dead_worker_and_recovers(yolo, script):
    ports = dict(zip(("grpc", "http", "metrics"), free_ports("127.0.0.1", 3), strict=True))
    flags = [f"--model-repository={yolo}", *(f"--{name}-port={port}" for name, port in ports.items())]
    http_url = f"127.0.0.1:{ports['http']}"
    command = [ROOT / "scripts/tritonserver", *flags] if script else [DALIDET, "serve", *flags, "--"]
    command += ONLY_DETECT
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: is_ready(http_url))
            assert "a server is serving" in dalidet("serialize", "--model-repository", yolo).err
            os.kill(process_of(process.pid, "/detector/"), signal.SIGKILL)
            assert any(re.search(r"detector.* died; starting the server again", line) for line in process.stderr)
            assert not is_ready(http_url)
            assert any("the server is back" in line for line in process.stderr)
            assert run(sys.executable, "-m", "dalidet.server.probe", http_url).status == 0
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize("instance", [pytest.param("detector_0_0", marks=pytest.mark.slow), "detector_0_1"])
def test_the_probe_sees_a_dead_worker_behind_a_ready_triton(yolo, instance):
    """With its log in a file, Triton has no supervisor over it."""
    [port] = free_ports("127.0.0.1", 1)
    flags = [f"--model-repository={yolo}", f"--http-port={port}", "--allow-grpc=0", "--allow-metrics=0"]
    with subprocess.Popen([ROOT / "scripts/tritonserver", *flags, *ONLY_DETECT, f"--log-file={os.devnull}"]) as process:
        try:
            wait_for(lambda: is_ready(f"127.0.0.1:{port}"))
            os.kill(process_of(process.pid, instance), signal.SIGKILL)
            done = run(sys.executable, "-m", "dalidet.server.probe", f"127.0.0.1:{port}")
            assert (done.status, "is not healthy" in done.err, is_ready(f"127.0.0.1:{port}")) == (1, True, True)
        finally:
            process.kill()


def test_repeated_failure_ends_with_an_error(yolo, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_FAILURES", 3)
    mine, sign, starts = copy_of(yolo, tmp_path), tmp_path / "broken", []
    with (mine / "admit/1/model.py").open("a") as step:
        step.write(f"import os\nassert not os.path.exists({str(sign)!r})\n")
    options = {"grpc_port": 0, "http_port": 0, "metrics_port": 0}
    flags = ["--model-control-mode=explicit", "--load-model=admit"]
    with serve(mine, triton_flags=flags, on_log=starts.append, **options) as server:
        sign.touch()
        os.kill(server.pid, signal.SIGKILL)
        assert server.wait() != 0
    assert sum("loading: admit" in line for line in starts) == 3


def test_a_worker_that_dies_while_loading_ends_the_start(yolo, tmp_path):
    mine = copy_of(yolo, tmp_path)
    (mine / "admit/1/model.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    with pytest.raises(ServerError, match="died while loading"), started(mine, only=["admit"]):
        pass


def test_a_served_repository_is_not_built_into_and_a_restart_takes_up_no_change(yolo, tmp_path):
    mine, other = copy_of(yolo, tmp_path), save_onnx(tmp_path / "b.onnx", "objectness")
    with started(mine, only=["detect"], as_built=True) as server:

        def answer_after_a_crash():
            os.kill(pid := server.pid, signal.SIGKILL)
            wait_for(lambda: server.pid != pid and is_ready(server.http_url))
            return plain_call(server, "detect", IMAGE=jpeg())

        before, build = (
            plain_call(server, "detect", IMAGE=jpeg()),
            ["build", "--model", other, "--device", "cpu", "--out", mine],
        )
        for command in (build, [*build, "--name", "more"], ["serialize", "--model-repository", mine]):
            done = dalidet(*command)
            assert (done.status, f"a server is serving {mine}" in done.err) == (2, True), done.err
        assert dalidet(*build, "--new-version").status == dalidet("rollout", 2, "--model-repository", mine).status == 0
        assert dalidet("rollout", 1, "--remove", "--model-repository", mine).status == 0
        np.testing.assert_equal(answer_after_a_crash(), before)


def test_a_snapshot_keeps_large_files_that_are_replaced_and_refuses_those_that_are_overwritten(tmp_path):
    weights, first = tmp_path / "models/detector/1/weights", b"1" * 2**20
    weights.parent.mkdir(parents=True)
    weights.write_bytes(first)
    with ExitStack() as stack:
        snapshot = Snapshot(tmp_path / "models", tmp_path / "one", stack)
        assert snapshot.copy_if_changed() is None
        weights.unlink()
        weights.write_bytes(2 * first)
        assert (snapshot.copy_if_changed() / "detector/1/weights").read_bytes() == first

        snapshot = Snapshot(tmp_path / "models", tmp_path / "two", stack)
        weights.write_bytes(first)
        with pytest.raises(ServerError, match=r"weights cannot be served as it was \(it was overwritten"):
            snapshot.copy_if_changed()


def test_a_server_outlives_the_thread_that_started_it(yolo):
    with ExitStack() as stack:
        servers = []
        thread = threading.Thread(target=lambda: servers.append(stack.enter_context(started(yolo, only=["detect"]))))
        thread.start()
        thread.join()
        pid = servers[0].pid
        time.sleep(0.5)
        assert plain_call(servers[0], "detect", IMAGE=jpeg())["COUNT"] > 0
        assert servers[0].pid == pid


def test_paths_with_spaces_and_brackets_work(yolo, tmp_path, monkeypatch):
    folder = tmp_path / "my models (it's $new)"
    folder.mkdir()
    for variable in ("DALIDET_CACHE", "TMPDIR"):
        monkeypatch.setenv(variable, str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    with started(copy_of(yolo, folder), only=["detect"], as_built=True) as server:
        assert plain_call(server, "detect", IMAGE=jpeg())["COUNT"] > 0


def test_a_misspelt_model_and_a_stray_folder_are_named(yolo, tmp_path):
    command = ["serve", "--model-repository", mine := copy_of(yolo, tmp_path), *ANY_PORTS]
    done = dalidet(*command, "--", "--model-control-mode=explicit", "--load-model", "detcet")
    assert (done.status, "detcet, which the repository lacks; did you mean detect?" in done.err) == (2, True)
    (mine / "notes").mkdir()
    assert f"{mine / 'notes'} is not a model" in dalidet(*command).err
    (mine / "notes/config.pbtxt").write_text('name: "other"')
    done = dalidet(*command, "--", "--model-control-mode=explicit", "--load-model=notes")
    assert (done.status, "notes" in done.err, "Cuda" in done.err) == (2, True, False), done.err


@pytest.mark.slow
def test_a_version_whose_warm_up_fails_never_reaches_the_live_server(yolo, tmp_path):
    repository, apart = copy_of(yolo, tmp_path), Path(shutil.copytree(yolo, tmp_path / "apart"))
    build_repository(
        Recipe(model=str(save_onnx(tmp_path / "b.onnx", "objectness")), device="cpu"), apart, new_version=True
    )
    with editing(apart / "v2_decode_image") as config:
        warm_up = config.model_warmup.add(name="no image", batch_size=1)
        for tensor, dims in zip(config.input, ([9], [2]), strict=True):
            warm_up.inputs[tensor.name].data_type, warm_up.inputs[tensor.name].zero_data = tensor.data_type, True
            warm_up.inputs[tensor.name].dims.extend(dims)
    command = [DALIDET, "serve", "--watch", "--model-repository", repository, *ANY_PORTS]
    for arrives_later in (True, False):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = re.search(r"gRPC ([^,]+)", process.stdout.readline())[1]
                triton = process_of(process.pid, "bin/tritonserver")
                for model in apart.glob("v[12]_*") if arrives_later else ():
                    model.rename(repository / model.name)
                assert any(re.search("version 2 .* was not loaded", line) for line in process.stderr)
                assert dalidet("rollout", 2, "--model-repository", repository).status == 0
                time.sleep(3)  # for the server to look
                with Detector(url) as detector:
                    assert len(detector.detect(jpeg())) > 0
                assert process_of(process.pid, "bin/tritonserver") == triton
                assert dalidet("rollout", 1, "--model-repository", repository).status == 0
            finally:
                process.terminate()
                process.communicate()


@pytest.mark.gpu
def test_a_broken_cuda_context_is_replaced(tmp_path):
    """A white picture makes this model read past the end of a tensor, which CUDA never forgives."""

    class Fragile(torch.nn.Module):
        def forward(self, pixels, geometry):
            scores = pixels.float().mean(3)[:, 0].gather(1, 10**6 * (pixels.amin((1, 2, 3)) > 0.99).long()[:, None])
            return finish(geometry[:, None, :4], scores, 0 * scores, geometry, card.max_detections)

    repository = build_repository(Recipe(model=str(save_onnx(tmp_path / "a.onnx", "raw"))), tmp_path / "r")
    card = cards_in(repository)[""]
    torch.export.save(export_program(Fragile(), card), repository / "detector/1/model.pt2")
    with started(tmp_path / "r", only=["detect"]) as server, Detector(server.grpc_url) as detector:
        pid, before = server.pid, detector.detect(jpeg())
        with pytest.raises(InferenceServerException):
            plain_call(server, "detect", IMAGE=encode(Image.new("RGB", (96, 64), "white")))
        references.assert_same_detections(detector.detect(jpeg()), before)
        assert server.pid != pid


def test_a_jpeg_decoder_without_memory_stops_a_start_and_ends_a_running_server(yolo, tmp_path):
    """The lines are those of an H100 whose memory is full. Here the admit step says one, while a file is there."""
    at_start, later = (
        f"[ERROR] [nvjpeg_hw_decoder] Could not {what}nvjpeg error #5 (allocator failure) when running"
        for what in ("create nvjpeg decoder:", "decode jpeg code stream - ")
    )
    mine, sign = copy_of(yolo, tmp_path), tmp_path / "spent"
    with (mine / "admit/1/model.py").open("a") as step:
        step.write(f"import os\nif os.path.exists({str(sign)!r}): print({at_start!r}, flush=True)\n")
    with started(mine, only=["detect"]) as server:
        pid = server.pid
        Path(f"/proc/{pid}/fd/2").write_text(later + "\n")
        wait_for(lambda: server.pid != pid and is_ready(server.http_url))
    sign.touch()
    with pytest.raises(ServerError, match="too little free memory"), started(mine, only=["detect"]):
        pass


def test_a_pipeline_whose_jpegs_come_out_wrong_is_refused(yolo):
    class Spent:
        """Leaves the last picture of a full batch black."""

        max_batch_size = 4

        def run(self, IMAGE_FILE, SIZE):
            return sound.run(IMAGE_FILE=[*IMAGE_FILE[:3], black][: len(SIZE)], SIZE=SIZE)

    black = np.frombuffer(encode(Image.new("RGB", (64, 64)), "JPEG"), np.uint8)
    sound = open_pipeline((yolo / "decode_image/1/model.dali").read_bytes(), batch_size=4, threads=1, device_id=None)
    start_with_full_batch(sound)
    with pytest.raises(ServerError, match="too little free memory"):
        start_with_full_batch(Spent())


def test_a_batch_of_the_engine_stays_within_its_pixels():
    room = WaitingRoom({"shape": [1, 2, 4, 8]}, 9, Activity(Pulse("engine")), lambda megapixels: megapixels * 10**6)
    room.add(("shape", megapixels) for megapixels in (200, 48, 48, 48, 1, 1))
    batches = []
    while sum(map(len, batches)) < 6:
        batches.append(room.take()[1])
        room.finish()
    assert batches == [[200], [48, 48], [48, 1, 1]]
