"""The compiled engine as the `production` image lays it out, with the Triton from pip in the place of NVIDIA's."""

import re
import shlex
import shutil
import sys
import time
import urllib.request

import numpy as np
import pytest
from PIL import Image

from dalidet import ServerError
from dalidet.pipelines import Recipe, build_repository
from dalidet.server.launching.runtime import find_runtime
from tests.support.data.large_videos import SERVED, write_large_video
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import NO_BOXES, as_pillow_shows, encode, jpeg, unfinished_jpegs
from tests.support.servers import ROOT, descendants, plain_call, proc_text, started, wait_for


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    model = str(save_onnx(folder / "yolo.onnx", "raw"))
    settings = {"precision": "fp32", "max_batch_size": 1, "onnx": {"antialias": True}, "sample": {}}
    return build_repository(Recipe(model=model, engine="compiled", **settings), folder / "repository")


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """The compiled engine's folder in a stand-in for /opt/tritonserver, which is on PATH."""
    from_pip, home = find_runtime({"dalidet_compiled"}), tmp_path / "tritonserver"
    shutil.copytree(from_pip.backends, home / "backends", ignore=shutil.ignore_patterns("dalidet_*"))
    for source, folder in re.findall(r"COPY (\S+) /opt/tritonserver/(\S+)", (ROOT / "Dockerfile").read_text()):
        (home / folder).mkdir()
        shutil.copy(ROOT / source, home / folder)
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


@pytest.mark.slow
def test_a_step_shows_no_earlier_picture_and_needs_neither_nvidias_backend_nor_pytorch(compiled, backend):
    nvidias = backend.with_name("dali")
    (nvidias / "model.py").unlink()
    (nvidias / "libtriton_dali.so").touch()
    (nvidias / "wheel/dali").mkdir(parents=True)
    (nvidias / "wheel/dali/torch.py").write_text("raise ImportError('the image has no PyTorch')")

    def pixels_of(file):
        decoded = plain_call(server, "decode_image", IMAGE_FILE=file, SIZE=size)
        prepared = plain_call(server, "prepare_sample", ADMITTED_IMAGE=file, SIZE=size, LABELS_FILE=NO_BOXES)
        np.testing.assert_array_equal(decoded["PIXELS"], prepared["PIXELS"])
        return decoded["PIXELS"]

    size, earlier = np.int32([[90, 120]]), encode(Image.new("RGB", (120, 90), "magenta"), "JPEG", subsampling=0)
    with started(compiled, only=["decode_image", "prepare_sample"]) as server:
        for file in unfinished_jpegs():
            expected = pixels_of(as_pillow_shows(file))
            assert (pixels_of(earlier) != expected).any()
            np.testing.assert_array_equal(pixels_of(file), expected)


def test_the_engines_environment_gets_pyav_with_which_it_checks_h265():
    [install] = re.findall(r"\$ENGINE_VENV/bin/python3 .* /tmp/wheel/.*", (ROOT / "Dockerfile").read_text())
    assert "$VIDEO" in install.split()


def test_the_engines_own_dali_is_checked(compiled, backend):
    package = backend / "venv/lib/python3.12/site-packages/nvidia_dali_cuda120-3.0.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: nvidia-dali-cuda120\nVersion: 3.0.0\n")
    with pytest.raises(ServerError, match=r"this server has DALI 3\.0\.0"), started(compiled, only=["detect"]):
        pass
