"""A server whose GPU lacks memory gives right answers or errors."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from dalidet import ServerError
from dalidet.pipelines import build_repository
from tests.support import references
from tests.support.programs.full_gpu import filled, jpegs
from tests.support.samples import NO_BOXES, jpeg
from tests.support.servers import copy_of, editing, plain_call, started

# The real adapter, on a DALI that prints as nvImageCodec does for one size of picture. The supervisor hears it later.
COMPLAINS = """
import ctypes
from nvidia.dali import Pipeline
from dalidet.server.backends import dali_adapter

class TritonPythonModel(dali_adapter.TritonPythonModel):
    def load(self):
        self.config["default_model_filename"] = "model.dali"
        super().load()

program, sound = ctypes.CDLL(None), Pipeline.run

def run(self, **inputs):
    if inputs["SIZE"][0][0] == 77:
        program._ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc(
            ctypes.byref(ctypes.c_char.in_dll(program, "_ZSt4cerr")), b"[nvjpeg_hw_decoder] (allocator failure)"
        )
    return sound(self, **inputs)

Pipeline.run = run
"""


def test_a_batch_for_which_the_decoder_lacked_memory_is_not_answered(repository, tmp_path):
    mine = copy_of(repository, tmp_path)
    with editing(mine / "decode_image") as config:
        config.backend, config.instance_group[0].count = "python", 1
        config.parameters["on_demand"].string_value = ""
    (mine / "decode_image/1/model.py").write_text(COMPLAINS)
    with started(mine, only=["decode_image"]) as server:
        assert plain_call(server, "decode_image", IMAGE_FILE=jpeg(78, 90), SIZE=np.int32([[78, 90]]))["PIXELS"].any()
        with pytest.raises(InferenceServerException, match="most likely for lack of memory"):
            plain_call(server, "decode_image", IMAGE_FILE=jpeg(77, 90), SIZE=np.int32([[77, 90]]))


def answers(server, files):
    """For each file, its scores and its pixels. An error is None."""

    def ask(model, output, **inputs):
        with suppress(InferenceServerException):
            return plain_call(server, model, **inputs)[output][0]

    with ThreadPoolExecutor(12) as callers:
        scores = list(callers.map(lambda file: ask("detect", "SCORES", IMAGE=file), files))
        pixels = list(callers.map(lambda file: ask("preprocess", "PIXELS", IMAGE=file, LABELS=NO_BOXES), files))
    return list(zip(scores, pixels, strict=True))


@pytest.fixture(scope="module", params=["compiled", "onnx"])
def undisturbed(request, recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full") / "repository"
    repository, files = build_repository(recipe.model_copy(update={"engine": request.param}), folder), jpegs() * 4
    with started(repository, only=["detect", "preprocess"], as_built=True) as server:
        expected = answers(server, files)
    assert all(output is not None for answer in expected for output in answer)
    return repository, files, expected


@pytest.mark.gpu
@pytest.mark.skipif(not os.environ.get("DALIDET_TEST_FILL_GPU"), reason="DALIDET_TEST_FILL_GPU is not set")
@pytest.mark.parametrize(
    ("when", "free_mib"), [*(("before", mib) for mib in (700, 1200, 1600, 2200, 3000)), ("after", 8), ("after", 700)]
)
def test_on_a_full_gpu_each_answer_is_right_or_an_error(undisturbed, when, free_mib):
    repository, files, expected = undisturbed
    with ExitStack() as stack:
        if when == "before":
            stack.enter_context(filled(free_mib))
        try:
            server = stack.enter_context(started(repository, only=["detect", "preprocess"], as_built=True))
        except ServerError:
            assert when == "before"
            return
        if when == "after":
            stack.enter_context(filled(free_mib))
        found = answers(server, files)
    for (scores, pixels), (right_scores, right_pixels) in zip(found, expected, strict=True):
        assert scores is None or np.abs(scores - right_scores).max() < 0.01
        assert pixels is None or references.levels_apart(pixels, right_pixels).mean() < 1
