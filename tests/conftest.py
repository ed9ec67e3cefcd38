import functools
import gc
import itertools
import os
from pathlib import Path

import pytest

from dalidet.client import Detector, replay
from dalidet.machine import gpu_count
from dalidet.pipelines import Recipe, build_repository
from tests.support.models.detectors import save_tiny_detr
from tests.support.models.onnx_models import save_onnx
from tests.support.sample_cases import SAMPLES
from tests.support.samples import members_of, model_labelled, write_tar
from tests.support.servers import started

# The order lets the workers end together, and spares a GPU's memory. A worker can hold three things there: a test's own
# server, the shared one and a CUDA context. It keeps the last two to the end, and should seldom have all three.
FIRST = [  # the longest, and those with most servers of their own
    "server/engines/test_fp16.py",
    "pipelines/test_samples.py",
    "pipelines/models/test_ultralytics.py",
    "pipelines/models/test_importer.py",
    "pipelines/models/test_families.py",
    "server/test_healing.py",
    "pipelines/test_build.py",
    "server/test_pauses.py",
    "pipelines/models/test_own_sizes.py",
    "server/test_serving.py",
    "releases/test_releases.py",
    "server/test_isolation.py",
    "test_columns.py",
    "client/verification/test_real_weights.py",
    "client/verification/test_verify.py",
    "test_install.py",
]
LAST = [  # those that use CUDA in the worker itself, longest first
    "loader/test_loader.py",
    "pipelines/models/test_portable.py",
    "loader",
    "server/engines",
    "data/video/test_video_pieces.py",
    "data/video/test_video_decoding.py",
    "client/test_large_images.py",
    "pipelines/models/test_batched_nms.py",
]

pytest_plugins = ["tests.support.skips"]

os.environ.setdefault("DALIDET_INDUCTOR", "0")  # a minute for each model; the tests of compiling turn it on
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "2")  # with more, the servers would use up the GPU's queues
gc.set_threshold(100_000)  # with PyTorch loaded, every full collection is slow


@functools.cache
def turn_of(path):
    turns = [*enumerate(FIRST, -len(FIRST)), *enumerate(LAST, 1)]
    return next((turn for turn, name in turns if path.is_relative_to(Path(__file__).parent / name)), 0)


def pytest_collection_modifyitems(items):
    gc.freeze()
    items.sort(key=lambda item: turn_of(item.path))
    for item in items:
        if item.get_closest_marker("gpu") and not gpu_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("slow") and not os.environ.get("DALIDET_TEST_SLOW"):
            item.add_marker(pytest.mark.skip(reason="DALIDET_TEST_SLOW is not set"))
        if item.get_closest_marker("no_gpu") and gpu_count():
            item.add_marker(pytest.mark.skip(reason="needs a machine without a GPU"))


@pytest.fixture(scope="session")
def data():
    """The folder of real data: coco, yolo, voc, shards and formats."""
    if not os.environ.get("DALIDET_TEST_DATA"):
        pytest.skip("DALIDET_TEST_DATA does not name the folder of real data")
    return Path(os.environ["DALIDET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_tiny_detr(tmp_path_factory.mktemp("tiny-detr"))


@pytest.fixture(scope="session")
def recipe(checkpoint):
    """A 128x128 letterbox, on the GPU where there is one. In fp32, so that one tolerance serves both."""
    return Recipe(
        model=str(checkpoint),
        resize="letterbox",
        precision="fp32",
        max_batch_size=8,
        engine=os.environ.get("DALIDET_TEST_ENGINE"),
    )


@pytest.fixture(scope="session")
def repository(recipe, tmp_path_factory):
    return build_repository(recipe, tmp_path_factory.mktemp("build") / "repository")


@pytest.fixture(scope="session")
def server(repository):
    with started(repository, as_built=True) as running:
        yield running


@pytest.fixture(scope="session")
def detector(server):
    with Detector(server.grpc_url) as client:
        yield client


@pytest.fixture(scope="session")
def labelled(detector):
    return model_labelled(detector, 40)


@pytest.fixture(scope="session")
def shards(labelled, tmp_path_factory):
    """The labelled samples in a folder of five uneven shards."""
    folder, samples = tmp_path_factory.mktemp("shards"), list(labelled.items())
    for start, end in itertools.pairwise([0, 9, 20, 23, 33, 40]):
        write_tar(folder / f"val-{start:02d}.tar", members_of(dict(samples[start:end])))
    return folder


@pytest.fixture(scope="session")
def baseline(server, shards, tmp_path_factory):
    """The metrics of an undisturbed replay."""
    return replay(shards, tmp_path_factory.mktemp("baseline"), url=server.grpc_url)


@pytest.fixture(scope="session")
def sample_repository(tmp_path_factory):
    """A build for each recipe in `sample_cases`, around a small YOLO."""
    folder = tmp_path_factory.mktemp("samples")
    shared = {"model": str(save_onnx(folder / "yolo.onnx", "raw")), "label_format": "xyxy_normalised"}
    for name, settings in SAMPLES.items():
        recipe = Recipe(name=name, sample=settings, onnx={"antialias": True}, max_batch_size=8, **shared)
        build_repository(recipe, folder / "repository")
    return folder / "repository"


@pytest.fixture(scope="session")
def large_video(tmp_path_factory):
    from tests.support.data.large_videos import write_large_video  # only the tests of video need PyAV

    folder = tmp_path_factory.mktemp("videos")
    return functools.cache(
        lambda codec, ending="mp4": write_large_video(folder / f"{codec}.{ending}", codec, movflags="faststart")
    )
