"""`verify` passes a sound build of each task, and names each fault that is planted in its shapes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from onnx.helper import make_node
from PIL import Image

from dalidet import InputError
from dalidet.builds.inventory import cards_in
from dalidet.client import Detections, Detector, predict, verify
from dalidet.client.metrics.verdicts.gates import ApGate, judge_answers
from dalidet.client.metrics.verdicts.twins import Pair
from dalidet.client.verification.references import choice, predictor
from dalidet.client.verification.rounding import Rounding
from dalidet.pipelines import Recipe, build_repository
from dalidet.tasks.mask_grids import Grids
from dalidet.tasks.oriented import OrientedBoxes
from tests.support import pages
from tests.support.models.task_models import OWN_NAMES, red_cells, save_task_model
from tests.support.servers import copy_of, dalidet, started

pytestmark = pytest.mark.slow

POINT_NAMES = {"kpt_names": {1: ["left_wing", "right_wing", "nose", "tail"]}}
SIDES = "all => all.map(one => one.getBoundingClientRect()).map(box => [box.left, box.top, box.right, box.bottom])"
for_each_task = pytest.mark.parametrize("task", OWN_NAMES)


def with_fault(path, output, *nodes, **constants):
    """The nodes make `output` from `sound`."""
    model = onnx.load(path)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["sound" if one == output else one for one in names]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    model.graph.node.extend(nodes)
    onnx.save(model, path)


def changed(output, operator, operand, **attributes):
    node = make_node(operator, ["sound", "fault"], [output], **attributes)
    return lambda path: with_fault(path, output, node, fault=operand)


def points_left_on_the_canvas(path):
    nodes = [
        make_node("Pad", ["GEOMETRY", "one_more", "one"], ["ends_in_one"]),
        make_node("Pad", ["GEOMETRY", "one_more"], ["ends_in_zero"]),
        make_node("Gather", ["ends_in_one", "of_scale"], ["canvas_scale"], axis=1),
        make_node("Gather", ["ends_in_zero", "of_offset"], ["canvas_offset"], axis=1),
        make_node("Mul", ["sound", "canvas_scale"], ["rescaled"]),
        make_node("Add", ["rescaled", "canvas_offset"], ["KEYPOINTS"]),
    ]
    columns = {"of_scale": np.array([[[2, 3, 6]]]), "of_offset": np.array([[[4, 5, 6]]])}
    with_fault(path, "KEYPOINTS", *nodes, one_more=np.array([0, 0, 0, 1]), one=np.array(1, np.float32), **columns)


FAULTS = {
    "they are shifted": ("masks", changed("MASK_GRIDS", "Add", np.float32([0, 0, 0, 2, 0, 0, 0]))),
    "left and right are swapped": ("keypoints", changed("KEYPOINTS", "Gather", np.array([1, 0, 2, 3]), axis=2)),
    "another order": ("keypoints", changed("KEYPOINTS", "Gather", np.array([0, 1, 3, 2]), axis=2)),
    "not mapped back": ("keypoints", points_left_on_the_canvas),
    "the wrong sign": ("oriented", changed("ORIENTED_BOXES", "Mul", np.float32([1, 1, 1, 1, -1]))),
    "in degrees": ("oriented", changed("ORIENTED_BOXES", "Mul", np.float32([1, 1, 1, 1, 180 / np.pi]))),
}


class Workbench:
    """A server of each task, photos, and shards that the sound builds labelled."""

    def __init__(self, folder, served, url):
        self.folder, self.served, self.url = folder, served, url
        self.photos = folder / "photos"
        self.photos.mkdir()
        for seed in range(20):
            red_cells(*[(192, 320), (320, 256)][seed % 2], 0.03, seed).save(self.photos / f"{seed}.png")
        for task in OWN_NAMES:
            predict([self.photos], folder / task, url=url, name=task, labels="coco")
            assert dalidet("pack", folder / task / "labels", "--out", self.shards(task)).status == 0

    def shards(self, task):
        return self.folder / f"{task}-shards"

    def plant(self, task, fault):
        file = f"{task}_detector/1/model.onnx"
        shutil.copy(self.folder / "repository" / file, self.served / file)
        fault(self.served / file)
        with triton.InferenceServerClient(self.url) as client:
            client.load_model(f"{task}_detector", headers={"triton-grpc-protocol-admin": "secret"})

    def verify(self, name, out, *, labelled=False, **options):
        return verify(self.shards(name) if labelled else self.photos, out, url=self.url, name=name, **options)


@pytest.fixture(scope="module")
def workbench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verified")
    models = {task: save_task_model(folder / f"{task}.onnx", task, metadata=POINT_NAMES) for task in OWN_NAMES}
    models["mirrored"] = save_task_model(folder / "mirrored.onnx", "oriented")
    changed("output0", "Mul", np.float32([1, 1, 1, 1, 1, 1, -1])[:, None])(models["mirrored"])
    for name, model in models.items():
        recipe = Recipe(model=str(model), name=name, engine="onnx", device="cpu", max_batch_size=4)
        build_repository(recipe, folder / "repository")
    served = copy_of(folder / "repository", tmp_path_factory.mktemp("served"))
    roles = [f"{name}_{role}" for name in models for role in ("detect", "evaluate", "preprocess")]
    with started(served, only=roles, flags=["--grpc-restricted-protocol=model-repository:admin=secret"]) as server:
        yield Workbench(folder, served, server.grpc_url)


@pytest.fixture
def without_ultralytics(monkeypatch):
    monkeypatch.setattr(choice, "installed_version", lambda: None)


@for_each_task
def test_a_sound_build_passes_by_its_own_ap_and_its_page_shows_the_shapes(workbench, task, tmp_path):
    verdict = workbench.verify(task, tmp_path, labelled=True)
    assert verdict["outcome"] == "passed", verdict["findings"] + verdict["unsettled"]
    assert verdict["reference"]["runner"] == "Ultralytics' predict"
    assert (verdict["ap"]["scored_by"], verdict["ap"]["served"] > 0.95) == (task, True)
    with pages.chromium() as browser, pages.opened(browser, tmp_path / "report.html") as page:
        for gallery, kind in (("differences", "shared"), ("cases", "right"), ("cases", "label")):
            assert page.locator(f'[data-gallery="{gallery}"] [data-shape="{kind}"]').count() > 10
        figure = page.locator('[data-gallery="cases"] figure').first
        shapes, boxes, [photo] = (
            np.array(figure.locator(what).evaluate_all(SIDES))
            for what in ('[data-shape="right"]', '[data-kind="right"]', ".photo")
        )
        if task == "oriented":  # each fills its upright box, which ends at the picture's edge
            np.testing.assert_allclose(shapes.clip(np.tile(photo[:2], 2), np.tile(photo[2:], 2)), boxes, atol=2)


@for_each_task
def test_a_sound_build_passes_against_onnx_runtime(workbench, without_ultralytics, task, tmp_path):
    verdict = workbench.verify(task, tmp_path)
    assert verdict["outcome"] == "passed", verdict["findings"] + verdict["unsettled"]
    assert verdict["reference"]["runner"].startswith("ONNX Runtime")
    assert "Ultralytics" in verdict["reference"]["cannot_show"]


def assert_named(workbench, task, cause, out, monkeypatch):
    """Against Ultralytics with labels, and against ONNX Runtime without."""
    verdicts = [workbench.verify(task, out, labelled=True, limit=4)]
    monkeypatch.setattr(choice, "installed_version", lambda: None)
    for verdict in (*verdicts, workbench.verify(task, out, limit=4)):
        assert (verdict["exit_status"], verdict["outcome"], verdict["stage"]) == (1, "failed", task)
        assert cause in verdict["findings"][0]["message"]


@pytest.mark.parametrize("cause", FAULTS)
def test_a_planted_fault_is_named(workbench, cause, tmp_path, monkeypatch):
    task, fault = FAULTS[cause]
    workbench.plant(task, fault)
    try:
        assert_named(workbench, task, cause, tmp_path, monkeypatch)
    finally:
        workbench.plant(task, lambda _: None)


def test_masks_that_are_not_cropped_are_named(workbench, tmp_path, monkeypatch):
    """It is the client that crops them."""
    cropped = Grids.edges
    wider = lambda grids, size_hw: cropped(replace(grids, crops=grids.crops + np.array([-20, -20, 20, 20])), size_hw)  # noqa: E731
    monkeypatch.setattr(Grids, "edges", wider)
    assert_named(workbench, "masks", "not cropped", tmp_path, monkeypatch)


def test_labels_show_a_fault_that_the_reference_shares(workbench, tmp_path):
    verdict = verify(workbench.shards("oriented"), tmp_path, url=workbench.url, name="mirrored", limit=6)
    assert (verdict["outcome"], verdict["stage"], verdict["agreement"]["worst_image"] < 0.05) == (
        "failed",
        "oriented",
        True,
    )
    assert "the wrong sign" in verdict["findings"][0]["message"]


def test_only_the_best_masks_of_a_very_large_picture_are_made_in_full(workbench, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "_MASK_BYTES", 8 * 320 * 256)
    verdict = workbench.verify("masks", tmp_path, limit=4)
    assert (verdict["agreement"]["share"], verdict["agreement"]["margins"]["shape_error"]["value"] < 0.03) == (1, True)


def test_a_reference_of_another_task_is_refused(workbench, tmp_path):
    with pytest.raises(InputError, match="name a --reference of the same task"):
        workbench.verify("masks", tmp_path, reference=workbench.folder / "keypoints.onnx")


def test_equal_boxes_with_other_shapes_are_not_equal_answers(workbench):
    with Detector(workbench.url, name="oriented") as detector:
        sound = list(detector.detect_many(sorted(workbench.photos.iterdir())))

    def turned(found, radians):
        return replace(found, shapes=OrientedBoxes(found.oriented_boxes + np.float32([0, 0, 0, 0, radians])))

    pairs = [Pair(turned(found, 0.1), found, (320, 320)) for found in sound]
    kept = ApGate(0.5, 0.5, 0.99, passed=True, outcome="passed")
    assert judge_answers(pairs, [], kept).outcome == "not settled"
    assert judge_answers(pairs, [], replace(kept, scored_by="oriented")).outcome == "passed"
    in_a_batch = Rounding(cards_in(workbench.served)["oriented"], sound)
    assert [in_a_batch.differ(sound[0], turned(sound[0], radians), (320, 320)) for radians in (0, 1)] == [False, True]


@for_each_task
def test_the_commands_tile_draw_and_label(workbench, task, tmp_path):
    photo, options = tmp_path / "wide.png", ["--url", workbench.url, "--name", task, "--tile"]
    red_cells(160, 160, 0.04).crop((-120, 0, 280, 160)).save(photo)
    done = dalidet("detect", photo, *options, "--json", "--min-score", 0.2, "--draw", tmp_path)
    found = Detections.from_dicts(json.loads(done.out)[0]["detections"])
    with Detector(workbench.url, name=task) as detector:
        alone = detector.detect(red_cells(160, 160, 0.04)).above(0.5).moved((160, 400), shift_xy=(120, 0))
    alone = alone[np.abs(alone.boxes_xyxy[:, ::2] - 200).max(axis=1) < 38]  # which only the middle tile shows
    assert len(alone) > 2 and alone.overlap(found).max(axis=1).min() > 0.9
    assert Image.open(tmp_path / "wide.boxes.jpg").size == (400, 160)
    assert dalidet("predict", photo, *options, "--draw", "--labels", "yolo", "--out", tmp_path / "out").status == 0
    assert dalidet("pack", tmp_path / "out/labels", "--out", tmp_path / "shards").status == 0
    assert any(f"{task}.json".encode() in shard.read_bytes() for shard in (tmp_path / "shards").glob("*.tar"))
