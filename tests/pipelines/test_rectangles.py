"""A file of any size runs each picture on a rectangle, and is held to Ultralytics' `predict`. No server is needed."""

import logging

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from dalidet import InputError
from dalidet.builds.inventory import cards_in
from dalidet.client import Detections
from dalidet.client.verification.references import choice
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models import open_source
from dalidet.pipelines.models.onnx.session import open_session
from dalidet.pipelines.plan import plan
from dalidet.programs.network import BatchLayout
from dalidet.server.engines.compiled import CompiledEngine
from tests.support.models.task_models import OWN_NAMES, SIDE, predicted, red_cells, save_task_model
from tests.support.models.yolo_models import PHOTOS, export, random_yolo

# Each fits the canvas as it is, so that no resize filter rounds it. Some leave an odd line of padding.
SIZES_HW = [(89, SIDE), (96, SIDE), (120, SIDE), (SIDE, 107), (SIDE, SIDE), (40, SIDE)]
PICTURES = [red_cells(*size_hw, 0.2, seed) for seed, size_hw in enumerate(SIZES_HW)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_task_model(tmp_path_factory.mktemp("model") / "a.onnx", "keypoints", any_size=True)


def card_of(path, **options):
    recipe = Recipe(model=str(path), **{"engine": "onnx", "device": "cpu"} | options)
    return plan(recipe, open_source(recipe))


def built(path, folder, engine):
    build_repository(Recipe(model=str(path), engine=engine, device="cpu"), folder / engine)
    return cards_in(folder / engine)[""], folder / engine / "detector/1"


def on_canvas(pictures):
    """NHWC pixels and GEOMETRY, as DALI gives them."""
    pixels, geometry = np.full((len(pictures), SIDE, SIDE, 3), 114, np.float32), []
    for canvas, picture in zip(pixels, pictures, strict=True):
        left, top = ((SIDE - side) // 2 for side in picture.size)
        canvas[top : top + picture.height, left : left + picture.width] = picture
        geometry.append([picture.height, picture.width, 1, 1, left, top])
    return pixels / 255, np.float32(geometry)


def answers_in(outputs):
    rows = range(len(outputs["COUNT"]))
    return [Detections.from_outputs({name: one[row] for name, one in outputs.items()}, {}) for row in rows]


def by_onnx_engine(path, folder, pictures):
    """All in one batch."""
    session, (pixels, geometry) = (
        open_session(onnx.load(built(path, folder, "onnx")[1] / "model.onnx")),
        on_canvas(pictures),
    )
    arrays = session.run(None, {"PIXELS": pixels.transpose(0, 3, 1, 2), "GEOMETRY": geometry})
    return answers_in({output.name: array for output, array in zip(session.get_outputs(), arrays, strict=True)})


def assert_compiled_engine_is_ultralytics(path, folder, pictures):
    card, detector = built(path, folder, "compiled")
    assert card.shapes_hw == ((96, SIDE), (128, SIDE), (SIDE, 128), (SIDE, SIDE))
    engine = CompiledEngine(detector / "model.pt2", BatchLayout(4, card.shapes_hw), torch.device("cpu"), print)
    for shape_hw in card.shapes_hw:
        batch = [picture for picture in pictures if card.shape_for(picture.size[::-1]) == shape_hw]
        pixels, geometry = on_canvas(batch)
        answers = answers_in(engine.launch(torch.from_numpy(pixels), geometry, shape_hw).result())
        for picture, found in zip(batch, answers, strict=True):
            assert_best_are_found(predicted(path, picture, side=list(shape_hw)), found)


def assert_best_are_found(expected, found):
    best = expected[:10]
    is_twin = (best.class_ids[:, None] == found.class_ids) & (abs(best.scores[:, None] - found.scores) < 1e-4)
    assert len(best) == 10
    assert (best.overlap(found) * is_twin).max(axis=1).min() > (0.93 if found.shapes.name == "masks" else 0.999)


@pytest.mark.parametrize("task", OWN_NAMES)
def test_a_cpu_gives_the_default_answer_of_predict(task, tmp_path):
    path = save_task_model(tmp_path / "a.onnx", task, any_size=True)
    for picture, found in zip(PICTURES, by_onnx_engine(path, tmp_path, PICTURES), strict=True):
        assert_best_are_found(predicted(path, picture, rect=True), found)
    with pytest.raises(AssertionError):  # so the model does show its shape
        assert_best_are_found(predicted(path, PICTURES[-1], rect=False), found)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["masks", "oriented"])
def test_one_program_is_right_on_every_shape(task, tmp_path):
    assert_compiled_engine_is_ultralytics(save_task_model(tmp_path / "a.onnx", task, any_size=True), tmp_path, PICTURES)


@pytest.mark.slow
def test_so_is_that_of_a_yolo_with_attention(tmp_path):
    yolo = random_yolo("yolo11n-pose", SIDE, damping=3)
    path = export(yolo, tmp_path / "a.onnx", imgsz=SIDE, dynamic=True, simplify=False)
    photos = [Image.open(PHOTOS[0]).resize(size_hw[::-1]) for size_hw in SIZES_HW]
    assert_compiled_engine_is_ultralytics(path, tmp_path, photos)


def test_a_head_that_needs_many_cells_gets_no_slivers(tmp_path):
    path = save_task_model(tmp_path / "a.onnx", "oriented", any_size=True, end_to_end=True)
    assert card_of(path).shapes_hw == ((128, SIDE), (SIDE, 128), (SIDE, SIDE))  # 96 lines have 240 cells, not 300
    [found] = by_onnx_engine(path, tmp_path, PICTURES[-1:])
    assert_best_are_found(predicted(path, PICTURES[-1], side=[128, SIDE]), found)


def test_shapes_follow_the_canvas_and_the_stride(path, tmp_path):
    assert len(card_of(path, canvas=640).shapes_hw) == 39
    assert card_of(path, engine="compiled", canvas=640).shapes_hw == ((384, 640), (480, 640), (640, 480), (640, 640))
    assert card_of(path, engine="compiled", canvas="384x640").shapes_hw == ((384, 288), (384, 512), (384, 640))
    coarse = save_task_model(tmp_path / "a.onnx", "oriented", any_size=True, metadata={"stride": 64})
    assert card_of(coarse, canvas=192).shapes_hw == ((64, 192), (192, 64), (128, 192), (192, 128), (192, 192))


def test_when_the_whole_canvas_is_kept(path, tmp_path):
    for options in [{"onnx": {"rect": False}}, {"resize": "stretch"}, {"canvas": 168}, {"device": "gpu"}]:
        assert card_of(path, **options).shapes_hw == ()
    unknown = save_task_model(tmp_path / "unknown.onnx", "oriented", any_size=True, metadata={"stride": ""})
    assert [len(card_of(unknown, onnx=keys).shapes_hw) for keys in (None, {"rect": True})] == [0, 9]
    fixed = save_task_model(tmp_path / "fixed.onnx", "oriented")
    assert card_of(fixed).shapes_hw == ()
    assert card_of(fixed, onnx={"rect": False}).fingerprint() == card_of(fixed).fingerprint()
    with pytest.raises(InputError, match="rect has no effect, since the file's size is fixed"):
        card_of(fixed, onnx={"rect": True})


def test_a_graph_that_cannot_be_traced_for_any_size_stays_compiled(path, tmp_path, caplog):
    """Its last rows are cut off at a place that depends on their number."""
    model, node = onnx.load(path), onnx.helper.make_node
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array([n]), f"n{n}") for n in (0, 1, 2))
    next(one for one in model.graph.node if "output0" in one.output).output[0] = "rows"
    model.graph.node.extend(
        [
            node("Shape", ["rows"], ["total"], start=2),
            node("Sub", ["total", "n1"], ["end"]),
            node("Slice", ["rows", "n0", "end", "n2"], ["output0"]),
        ]
    )
    onnx.save(model, tmp_path / "a.onnx")
    with caplog.at_level(logging.WARNING):
        card, _ = built(tmp_path / "a.onnx", tmp_path, "compiled")
    assert (card.engine, card.shapes_hw) == ("compiled", ())
    assert "runs each image on the whole canvas, which is slower: the options of one" in caplog.text


@pytest.mark.parametrize("has_package", [True, False])
def test_the_reference_runs_on_the_shapes_of_the_build(path, has_package, monkeypatch):
    monkeypatch.setattr(choice, "installed_version", lambda: has_package)
    wide, sliver = PICTURES[0], PICTURES[-1]
    for options, picture, shape_hw in [
        ({}, sliver, (64, SIDE)),
        ({"engine": "compiled"}, sliver, (96, SIDE)),
        ({"engine": "compiled"}, wide, (96, SIDE)),
        ({"onnx": {"rect": False}}, wide, (SIDE, SIDE)),
    ]:
        reference = choice.open_reference(card_of(path, **options), None)
        framed = reference.prepare(picture)
        assert framed.pixels.shape[1:] == shape_hw
        assert_best_are_found(predicted(path, picture, side=list(shape_hw)), reference.detect(framed))
