"""The compiled engine in fp16 through the live server: every family and head, and verify's planted faults.

On a GPU these are default builds. A CPU runs the same programs in fp16 too, which `build` does not offer.
"""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch

from dalidet.builds.inventory import cards_in
from dalidet.client import verify
from dalidet.machine import core_count, gpu_count
from dalidet.pipelines import Recipe
from dalidet.pipelines.engines import export_detector
from dalidet.pipelines.models import open_source
from dalidet.pipelines.plan import plan
from dalidet.pipelines.repository import install
from tests.support import references
from tests.support.models.detectors import save_tiny, save_tiny_detr
from tests.support.models.onnx_models import CASES, expected_detections, save_onnx
from tests.support.samples import jpeg, png, write_tar
from tests.support.servers import ROOT, editing, plain_call, run, started

pytestmark = pytest.mark.slow

FAMILIES = ["detr", "conditional_detr", "rt_detr", "rt_detr_v2", "d_fine", "yolos"]
FAMILIES += ["rf_detr", "lw_detr", "deimv2", "deformable_detr", "dab_detr", "table_transformer"]
HEADS = [form for form in CASES if form != "torchvision"]  # whose number of rows depends on the image
SIZES = [(90, 120), (203, 151), (70, 333)]
INDUCTOR = os.environ.get("DALIDET_TEST_INDUCTOR", "1" if gpu_count() else "0")
STEPS = ["detector", "decode_image"]
LOADERS = f"--model-load-thread-count={core_count()}"


def card_and_weights(**options):
    recipe = Recipe(**options, max_batch_size=4, engine=None if gpu_count() else "compiled")
    source = open_source(recipe)
    card = plan(recipe, source)
    if not gpu_count():
        card = card.model_copy(update={"precision": "fp16", "pixel_precision": source.own_precision})
    assert (card.engine, card.precision) == ("compiled", "fp16")
    return card, export_detector(source, card)


class InTurns:
    """Serves a few builds at a time: they load side by side, and too many would exhaust a GPU."""

    def __init__(self, stack, folder, names, build, roles, inductor="0"):
        self.stack, self.folder, self.build, self.roles, self.inductor = stack, folder, build, roles, inductor
        self.groups, self.group = [names[start : start + 6] for start in range(0, len(names), 6)], []

    def server_for(self, name):
        if name not in self.group:
            self.stack.close()
            group = next(group for group in self.groups if name in group)
            for one in group:
                install(*self.build(one, self.folder), self.folder / "repository")
            if "nan" in group:
                with editing(self.folder / "repository/nan_detector") as config:
                    config.ClearField("model_warmup")  # on a GPU it would refuse the model before verify can
            wanted = [f"{one}_{role}" for one in group for role in self.roles]
            with mock.patch.dict(os.environ, DALIDET_INDUCTOR=self.inductor):
                serving = started(self.folder / "repository", only=wanted, flags=[LOADERS])
                self.server, self.group = self.stack.enter_context(serving), group
            self.stack.callback(setattr, self, "group", [])
        return self.server


def build_head(name, folder):
    export, options = CASES[name]
    return card_and_weights(model=str(save_onnx(folder / f"{name}.onnx", name, **export)), name=name, **options)


def build_family(name, folder):
    model = save_tiny_detr(folder / name) if name == "detr" else save_tiny(name, folder / name, steady=True)
    options = {"resize": "stretch", "canvas": (96, 160)} if name == "yolos" else {}
    return card_and_weights(model=str(model), name=name, **options)


@pytest.fixture(scope="module")
def stack():
    with ExitStack() as servers:
        yield servers


@pytest.fixture(scope="module")
def families(stack, tmp_path_factory):
    return InTurns(stack, tmp_path_factory.mktemp("families"), FAMILIES, build_family, STEPS, inductor=INDUCTOR)


@pytest.fixture(scope="module")
def heads(stack, tmp_path_factory):
    return InTurns(stack, tmp_path_factory.mktemp("heads"), HEADS, build_head, STEPS, inductor=INDUCTOR)


def pixels_and_answer(server, name, size_hw):
    step = plain_call(server, f"{name}_decode_image", IMAGE_FILE=png(*size_hw), SIZE=np.int32([size_hw]))
    outputs = plain_call(server, f"{name}_detector", IMAGE_FILE=png(*size_hw))
    found = [outputs[tensor][0, : outputs["COUNT"].item()] for tensor in ("BOXES", "SCORES", "CLASSES")]
    return step["PIXELS"][0].astype(np.float32), step["GEOMETRY"][0], found


def assert_nearly_same(found, expected, size_hw):
    """Rounding may swap near ties in a top-k or in NMS, so one of the ten best may lack its twin."""
    boxes, scores, classes = (values[:10, None] for values in expected)
    twins = (np.abs(boxes - found[0]).max(axis=2) <= 0.005 * max(size_hw)) & (np.abs(scores - found[1]) <= 0.01)
    assert (twins & (classes == found[2])).any(axis=1).mean() >= 0.9


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_its_library(families, name):
    server, folder = families.server_for(name), families.folder
    card = cards_in(folder / "repository")[name]
    for size_hw in SIZES:
        pixels, geometry, found = pixels_and_answer(server, name, size_hw)
        inputs, frame_hw = {"pixel_values": pixels}, None
        height, width = round(size_hw[0] * geometry[3]), round(size_hw[1] * geometry[2])
        if card.preprocessing.hides_padding:
            inputs = {"pixel_values": pixels[:, :height, :width]}
        if name == "lw_detr":
            inputs["pixel_mask"] = np.zeros(pixels.shape[1:], int)
            inputs["pixel_mask"][:height, :width] = 1
        if name in ("rt_detr_v2", "lw_detr"):  # trained with padding, they measure boxes against the padded image
            frame_hw = (pixels.shape[1] / geometry[3], pixels.shape[2] / geometry[2])
        assert_nearly_same(found, references.library_detections(folder / name, size_hw, frame_hw, **inputs), size_hw)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_matches_onnx_runtime(heads, name):
    server, folder = heads.server_for(name), heads.folder
    for size_hw in SIZES:
        pixels, geometry, found = pixels_and_answer(server, name, size_hw)
        assert_nearly_same(found, expected_detections(folder / f"{name}.onnx", name, pixels, geometry), size_hw)


@pytest.mark.parametrize("name", FAMILIES + HEADS if "DALIDET_TEST_INDUCTOR" in os.environ else ["detr", "raw"])
def test_the_kernels_for_a_gpu_compile(name, tmp_path):
    """A failure would only slow the server down, so no answer shows it. This needs no GPU."""
    card, program = (build_family if name in FAMILIES else build_head)(name, tmp_path)
    layout = json.dumps([4, card.shapes_hw or [card.preprocessing.canvas_hw]])
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    done = run(
        sys.executable, ROOT / "tests/support/programs/cuda_kernels.py", program, layout, env=os.environ | caches
    )
    assert done.status == 0, done.err[-3000:]
    assert int(done.out.split()[-1]) >= 5


def changed(output, operator, operand):
    """Puts one more step before an output of the program."""

    def plant(graph):
        [end], geometry = graph.find_nodes(op="output"), graph.find_nodes(op="placeholder")[-1]
        sound = end.args[0][output]
        with graph.inserting_before(end):
            value = operand(graph, geometry) if callable(operand) else operand
            faulty = graph.call_function(operator, (sound, value))
        faulty.meta, faulty.name, sound.name = sound.meta, sound.name, "sound"
        end.replace_input_with(sound, faulty)

    return plant


def canvas_scale(graph, geometry):
    scale = graph.call_function(aten.slice.Tensor, (geometry, 1, 2, 3))
    rows = graph.call_function(aten.unsqueeze.default, (scale, 2))
    scale.meta["val"] = geometry.meta["val"][:, 2:3]
    rows.meta["val"] = scale.meta["val"][..., None]
    return rows


aten = torch.ops.aten
FAULTS = {
    "sound": ({}, None),
    "bgr": ({"channels": "bgr"}, "normalisation"),
    "mean": ({"mean": (0.5, 0.5, 0.5)}, "normalisation"),
    "stretch": ({"resize": "stretch"}, "resize"),
    "antialias": ({"antialias": False}, "resize"),
    "padding": ({"pad_level": 0}, "resize"),
    "classes": (changed(2, aten.add.Tensor, 1), "classes"),
    "unmapped": (changed(0, aten.mul.Tensor, canvas_scale), "box_mapping"),
    "nan": (changed(1, aten.mul.Tensor, float("nan")), "network"),
}


@pytest.fixture(scope="module")
def faults(stack, checkpoint, tmp_path_factory):
    sound, weights = card_and_weights(model=str(checkpoint), resize="letterbox")

    def build(name, folder):
        fault, card, file = FAULTS[name][0], sound.model_copy(update={"name": name}), shutil.copy(weights, folder)
        if callable(fault):
            program = torch.export.load(weights)
            fault(program.graph)
            torch.export.save(program, file)
        else:
            card = card.model_copy(update={"preprocessing": card.preprocessing.model_copy(update=fault)})
        return card, folder / weights.name

    return InTurns(stack, tmp_path_factory.mktemp("faults"), list(FAULTS), build, ["evaluate", "preprocess"])


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(faults, name, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{seed}.jpg": jpeg(60 + 30 * seed, 170, seed) for seed in range(6)})
    verdict = verify(shard, tmp_path, url=faults.server_for(name).grpc_url, name=name)
    assert (verdict["stage"], verdict["outcome"] == "failed") == (FAULTS[name][1], name != "sound"), verdict["findings"]
