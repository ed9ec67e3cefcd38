"""Starting and stopping the server."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from dalidet import ServerError
from dalidet.builds.card import Card
from dalidet.client import Detector
from dalidet.machine import free_ports, listen
from dalidet.server.launching.launch import prepare
from dalidet.server.launching.runtime import ADAPTERS
from tests.support.models.detectors import CLASS_NAMES
from tests.support.samples import jpeg
from tests.support.servers import (
    ANY_PORTS,
    DALIDET,
    ONLY_DETECT,
    ROOT,
    copy_of,
    dalidet,
    descendants,
    editing,
    is_listening,
    is_running,
    run,
    started,
    wait_for,
)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_serve_answers_and_leaves_no_process(repository, stop):
    command = [DALIDET, "serve", "--model-repository", repository, *ANY_PORTS, "--", *ONLY_DETECT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"gRPC (127\.0\.0\.1:\d+)", process.stdout.readline())[1]
            with Detector(url) as detector:
                assert len(detector.detect(jpeg())) == 20
            family = descendants(process.pid)
        finally:
            process.send_signal(stop)
    assert process.returncode == (0 if stop == signal.SIGINT else -stop)
    assert len(family) > 3
    wait_for(lambda: not any(map(is_running, family)))


def test_the_tritonserver_script_takes_tritons_flags(repository):
    [port] = free_ports("127.0.0.1", 1)
    flags = [f"--http-port={port}", "--allow-grpc=0", "--allow-metrics=0", "--model-control-mode=explicit"]
    command = [ROOT / "scripts/tritonserver", "--model-repository", repository, *flags, "--load-model=decode_npy"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(f"Started HTTPService at 127.0.0.1:{port}" in line for line in process.stderr)
            wait_for(lambda: is_listening(port))
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/v2/models/decode_npy", timeout=10) as answer:
                assert json.load(answer)["platform"] == "dali"
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0


def refusal(*arguments):
    done = dalidet("serve", *ANY_PORTS, *arguments)
    assert (done.status, done.err.count("\n")) == (2, 1), done.err
    return done.err


def test_a_port_that_was_picked_is_held_before_triton_binds_it(repository, monkeypatch):
    def prepare(flags, _gpus):
        ports = [int(flag.partition("=")[2]) for flag in flags if "-port=" in flag]
        assert len(ports) == 3
        for port in ports:
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(("127.0.0.1", port))
        raise InterruptedError

    monkeypatch.setattr("dalidet.server.process.prepare", prepare)
    with pytest.raises(InterruptedError), started(repository):
        pass


def test_a_busy_port_is_named(repository):
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        message = refusal("--model-repository", repository, "--http-port", port)
    assert f"port {port} (address already in use); choose another with --http-port" in message


@pytest.mark.parametrize(
    ("ignored", "cause"),
    [("admit/1/*.py", "has no code (model.py is missing)"), ("detector/1/model.[op]*", "has no weights")],
)
def test_what_a_clone_lacks_is_named(repository, tmp_path, ignored, cause):
    bare = shutil.copytree(repository, tmp_path / "bare")
    next(bare.glob(ignored)).unlink()
    message = refusal("--model-repository", bare)
    assert cause in message and "run: dalidet build" in message


def test_a_clone_is_not_served_until_it_is_built(tmp_path):
    bare = shutil.copytree(ROOT / "model_repository", tmp_path / "bare", ignore=shutil.ignore_patterns("*.onnx"))
    assert "is missing); run: dalidet build" in refusal("--model-repository", bare)
    done = run(ROOT / "scripts/tritonserver", "--model-repository", bare)
    assert (done.status, "run: dalidet build" in done.err) == (2, True)


def test_a_missing_or_empty_repository_is_named(tmp_path):
    assert "there is no model repository" in refusal("--model-repository", tmp_path / "absent")
    assert "holds no models" in refusal("--model-repository", tmp_path)


@pytest.mark.no_gpu
def test_a_gpu_build_without_a_gpu_is_named(repository, tmp_path):
    mine = copy_of(repository, tmp_path)
    with editing(mine / "detector") as config:
        config.instance_group[0].kind = ModelInstanceGroup.KIND_GPU
    assert "built for a GPU, and CUDA finds none here" in refusal("--model-repository", mine)


def test_a_model_that_fails_to_load_gives_its_cause(repository, tmp_path):
    mine = copy_of(repository, tmp_path)
    with editing(mine / "decode_npy") as config:
        config.input[0].name = "OTHER"
    with pytest.raises(ServerError, match=r"decode_npy.*the pipeline uses"), started(mine, only=["decode_npy"]):
        pass


def test_another_dali_is_refused_before_any_traffic(repository, tmp_path):
    mine = copy_of(repository, tmp_path)
    with editing(mine / "admit") as config:  # what a tritonserver started by other means relies on
        rules = config.parameters["rules"]
        rules.string_value = json.dumps(json.loads(rules.string_value) | {"dali": "1.53.0"})
    both = rf"built with DALI 1\.53\.0, but this server has DALI {sys.modules['nvidia.dali'].__version__}"
    with pytest.raises(ServerError, match=f"failed to load 'admit'.*{both}"), started(mine, only=["admit"]):
        pass
    with editing(mine / "detect") as config:
        card = Card.parse(config.parameters["dalidet"].string_value)
        assert card.class_names == CLASS_NAMES
        older = card.model_copy(update={"libraries": {"dali": "1.53.0"}})
        config.parameters["dalidet"].string_value = older.model_dump_json()
    with pytest.raises(ServerError, match=f"^the pipelines were {both}"), started(mine):
        pass


@pytest.mark.no_gpu
def test_a_tritonserver_with_native_backends_is_preferred(repository, tmp_path, monkeypatch):
    """Only the choice is tested: these are empty files, laid out as in NVIDIA's image."""
    for name in ("python", *ADAPTERS):
        (tmp_path / "backends" / name).mkdir(parents=True)
        (tmp_path / "backends" / name / f"libtriton_{name}.so").touch()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tritonserver").touch(0o755)
    (tmp_path / "bin/tritonserver").write_text("#!/bin/sh\n")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    flags = [f"--model-repository={repository}", *ANY_PORTS]
    assert prepare(flags).runtime.binary == tmp_path / "bin/tritonserver"
    (tmp_path / "backends/dali/libtriton_dali.so").unlink()
    assert "pytriton" in str(prepare(flags).runtime.binary)


@pytest.mark.parametrize(("help_text", "limits"), [("--http-max-input-size", [2 * 2**27 + 2**20]), ("--http-port", [])])
def test_a_native_server_that_limits_http_bodies_gets_our_limit(help_text, limits, repository, tmp_path, monkeypatch):
    for backend in ("python", *ADAPTERS):
        (tmp_path / "backends" / backend).mkdir(parents=True)
        (tmp_path / "backends" / backend / f"libtriton_{backend}.so").touch()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tritonserver").write_text(f"#!/bin/sh\necho {help_text} >&2; exit 1\n")
    (tmp_path / "bin/tritonserver").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    flags = prepare([f"--model-repository={repository}", "--allow-http=0", "--allow-grpc=0", "--allow-metrics=0"]).flags
    assert [int(flag.partition("=")[2]) for flag in flags if "max-input-size" in flag] == limits
