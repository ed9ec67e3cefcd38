"""Our repository under the DALI and ONNX Runtime of NVIDIA's image. DALIDET_TEST_NVIDIA_PYTHON has those."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from dalidet.client import Detector, replay
from tests.support.sample_cases import SAMPLES, assert_sample, members_for
from tests.support.samples import boxes, encode, npy, picture
from tests.support.servers import ANY_PORTS, copy_of, run


@pytest.fixture(scope="module")
def python():
    if not (path := os.environ.get("DALIDET_TEST_NVIDIA_PYTHON")):
        pytest.skip("DALIDET_TEST_NVIDIA_PYTHON does not name a Python with an older DALI and ONNX Runtime 1.24.4")
    found = run(path, "-c", "import nvidia.dali as d, onnxruntime as o; print(d.__version__, o.__version__)")
    assert re.fullmatch(r"2\.[123]\.\d+ 1\.24\.4\n", found.out), found.err
    return Path(path)


@pytest.fixture(scope="module", params=["serialized by our DALI", "serialized by theirs"])
def url(request, python, repository, sample_repository, tmp_path_factory):
    folders = [repository, sample_repository]
    if request.param.endswith("theirs"):
        folders = [copy_of(folder, tmp_path_factory.mktemp("theirs")) for folder in folders]
        for folder in folders:
            done = run(python.with_name("dalidet"), "serialize", "--model-repository", folder)
            assert (done.status, "with DALI 2.4" in done.out) == (0, False), done.err
    ensembles = ["detect", "evaluate", "preprocess", *(f"{name}_sample" for name in SAMPLES)]
    flags = [f"--model-repository={folder}" for folder in folders[1:]] + [f"--load-model={name}" for name in ensembles]
    command = [python.with_name("dalidet"), "serve", "--model-repository", folders[0], *ANY_PORTS]
    with subprocess.Popen(
        [*command, "--", "--model-control-mode=explicit", *flags], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield re.search(r"gRPC ([^,]+)", server.stdout.readline())[1]
        finally:
            server.terminate()


def test_the_exported_model_scores_the_same(url, shards, baseline, tmp_path):
    metrics = replay(shards, tmp_path, url=url)
    assert (metrics["failed"], metrics["ap"]) == (0, pytest.approx(baseline["ap"], abs=1e-4))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_gives_the_same_tensors(url, detector, kind):
    with Detector(url) as theirs:
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            files = encode(picture(), kind, exif=exif), npy(boxes(orientation - 1))
            np.testing.assert_equal(theirs.preprocess(*files), detector.preprocess(*files))


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_options_match_numpy_and_pillow(url, name):
    with Detector(url, name=name) as theirs:
        for seed, count in enumerate([0, 7, 300]):
            members = members_for(name, count, seed=seed)
            assert_sample(theirs.sample(members, seed=seed), name, members)
