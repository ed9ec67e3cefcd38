"""The compiled engine as the `production` image lays it out, with the Triton from pip in the place of NVIDIA's."""

import re
import shlex
import shutil
import sys
import time
import urllib.request

import numpy as np
import pytest

from dalidet import ServerError
from dalidet.pipelines import Recipe, build_repository
from dalidet.server.launching.runtime import find_runtime
from tests.support.data.large_videos import SERVED, write_large_video
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import jpeg
from tests.support.servers import ROOT, descendants, plain_call, proc_text, started, wait_for


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    model = str(save_onnx(folder / "yolo.onnx", "raw"))
    recipe = Recipe(model=model, engine="compiled", precision="fp32", max_batch_size=1, onnx={"antialias": True})
    return build_repository(recipe, folder / "repository")


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """The compiled engine's folder in a stand-in for /opt/tritonserver, which is on PATH."""
    from_pip, home = find_runtime({"dalidet_compiled"}), tmp_path / "tritonserver"
    shutil.copytree(from_pip.backends, home / "backends", ignore=shutil.ignore_patterns("dalidet_compiled"))
    shutil.copytree(ROOT / "deploy/dalidet_compiled", home / "backends/dalidet_compiled")
    (home / "bin").mkdir()
    settings = [f"{name}={value}" for name, value in from_pip.environment.items()]
    (home / "bin/tritonserver").write_text(f'#!/bin/sh\nexec env {shlex.join([*settings, str(from_pip.binary)])} "$@"')
    (home / "bin/tritonserver").chmod(0o755)
    (home / "torch.py").write_text("raise ImportError('the engine has used the packages of the image')")
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(home))
    return home / "backends/dalidet_compiled"


def seconds_spent_in(server, model):
    text = urllib.request.urlopen(f"http://{server.metrics_url}/metrics").read().decode()
    return int(re.search(rf'nv_inference_request_duration_us{{model="{model}",.*}} (\d+)', text)[1]) / 1e6


@pytest.mark.slow
def test_the_engine_runs_in_its_own_environment_and_answers_as_on_the_pip_route(compiled, backend, tmp_path):
    (backend / "venv").symlink_to(sys.prefix)
    video = write_large_video(tmp_path / "a.mkv", SERVED[0], 20).read_bytes()
    with started(compiled, only=["detect", "detect_video"]) as server:
        [engine] = [pid for pid in descendants(server.pid) if "engines.service" in proc_text(pid, "cmdline")]
        assert proc_text(engine, "cmdline").startswith(f"{backend}/venv/bin/python3")
        assert "/usr/local/nvidia/lib64" in proc_text(engine, "environ")
        found = plain_call(server, "detect", IMAGE=jpeg())

        began = time.monotonic()
        assert plain_call(server, "detect_video", VIDEO=video, FRAMES=np.int32([[0, 19]]))["FRAME_COUNT"].all()
        assert 0 < wait_for(lambda: seconds_spent_in(server, "detect_video")) < time.monotonic() - began
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH")
        shutil.rmtree(backend)
        with started(compiled, only=["detect"]) as server:
            for name, expected in plain_call(server, "detect", IMAGE=jpeg()).items():
                np.testing.assert_allclose(found[name], expected, atol=1e-3)


def test_the_engines_environment_gets_pyav_with_which_it_checks_h265():
    [install] = re.findall(r"\$ENGINE_VENV/bin/python3 .* /tmp/wheel/.*", (ROOT / "Dockerfile").read_text())
    assert "$VIDEO" in install.split()


def test_the_engines_own_dali_is_checked(compiled, backend):
    package = backend / "venv/lib/python3.12/site-packages/nvidia_dali_cuda120-3.0.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: nvidia-dali-cuda120\nVersion: 3.0.0\n")
    with pytest.raises(ServerError, match=r"this server has DALI 3\.0\.0"), started(compiled, only=["detect"]):
        pass
