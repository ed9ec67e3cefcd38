"""A DALI step checks JPEGs itself, since a caller can skip `admit` and an earlier build's `admit` has no such check."""

import json

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from dalidet.admit.samples import stack_files
from dalidet.pipelines import Recipe, build_repository
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import END_OF_JPEG, NO_BOXES, as_pillow_shows, encode, jpeg, unfinished_jpegs
from tests.support.servers import editing, plain_call, started

SAMPLES = {"clip": {"clip": {"max_frames": 3}}, "pair": {"cameras": ["left", "right"]}}
STEPS = ["pair_decode_image", "pair_prepare_sample", "clip_prepare_sample"]

# It checks as on a GPU, and writes down how each file begins that DALI is given.
AS_ON_A_GPU = """
import json, numpy as np
from dalidet.server.backends import dali_adapter

dali_adapter.checks_scans = lambda device: True

class TritonPythonModel(dali_adapter.TritonPythonModel):
    def load(self):
        self.config["default_model_filename"] = "model.dali"
        super().load()
        run = self._pipeline.run

        def noting(**inputs):
            pictures = [one for name in sorted(inputs) if "IMAGE" in name or "FRAMES" in name for one in inputs[name]]
            starts = [file[:2].tobytes().hex() for one in pictures for file in np.atleast_2d(one)]
            (self.folder.resolve().parents[2] / "given.json").write_text(json.dumps(starts))
            return run(**inputs)

        self._pipeline.run = noting
"""
JPEG, BITMAP = "ffd8", b"BM".hex()


@pytest.fixture(scope="module")
def checking(tmp_path_factory):
    """A server of CPU builds, whose `admit` checks no scan, and a function that says what DALI was last given."""
    folder = tmp_path_factory.mktemp("steps")
    model, repository = str(save_onnx(folder / "yolo.onnx", "raw")), folder / "repository"
    for name, sample in SAMPLES.items():
        recipe = Recipe(name=name, model=model, sample=sample, engine="onnx", device="cpu", max_batch_size=8)
        build_repository(recipe, repository)
    for step in STEPS:
        with editing(repository / step) as config:
            config.backend = "python"
        (repository / step / "1/model.py").write_text(AS_ON_A_GPU)
    with started(repository, only=["pair_decode_image", "pair_sample", "clip_sample"]) as server:
        yield server, lambda: json.loads((folder / "given.json").read_text())


def decoded(server, step, *files):
    return plain_call(server, step, IMAGE_FILE=stack_files(files), SIZE=np.int32([[90, 120]] * len(files)))["PIXELS"]


@pytest.mark.slow
def test_a_direct_call_gives_dali_only_the_sound_jpegs(checking):
    (server, given), files = checking, [jpeg(), *unfinished_jpegs()]
    expected = decoded(server, "pair_decode_image", jpeg(), *map(as_pillow_shows, files[1:]))
    np.testing.assert_array_equal(decoded(server, "pair_decode_image", *files), expected)
    assert given() == [JPEG, *[BITMAP] * 4]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_that_was_admitted_without_the_check_gives_dali_only_the_sound_jpegs(checking, name):
    server, given = checking

    def prepared(*files):
        pictures = {"IMAGE_left": files[0], "IMAGE_right": files[1]}
        inputs = {"FRAMES": stack_files(files)[None]} if name == "clip" else pictures
        return plain_call(server, f"{name}_sample", LABELS=NO_BOXES, **inputs)

    unfinished = unfinished_jpegs()[0]
    expected = prepared(jpeg(), as_pillow_shows(unfinished))
    np.testing.assert_equal(prepared(jpeg(), unfinished), expected)
    assert given() == [JPEG, BITMAP]


@pytest.mark.slow
def test_a_direct_call_cannot_make_a_step_decode_a_huge_picture_on_the_cpu(checking):
    file = jpeg()
    size = file.index(b"\xff\xc0") + 5
    huge = file[:size] + (9000).to_bytes(2) * 2 + file[size + 4 : -99] + END_OF_JPEG
    with pytest.raises(InferenceServerException, match="IMAGE_FILE: the image has 9000 x 9000 pixels"):
        decoded(checking[0], "pair_decode_image", huge)


@pytest.mark.gpu
def test_a_direct_call_shows_nothing_of_an_earlier_picture(server):
    earlier = encode(Image.new("RGB", (120, 90), "magenta"), "JPEG", subsampling=0)
    for file in unfinished_jpegs():
        expected = decoded(server, "decode_image", as_pillow_shows(file))
        for _ in range(3):  # to reach every worker
            decoded(server, "decode_image", earlier)
        np.testing.assert_array_equal(decoded(server, "decode_image", file), expected)
