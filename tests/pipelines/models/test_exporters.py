"""Files in the forms that exporters write: each must find the rectangles that are drawn, or say what is missing."""

import logging
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

from dalidet import InputError
from dalidet.client import Detector
from dalidet.client.verification.references.exported import OnnxReference
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models import open_source
from dalidet.pipelines.models.onnx.file import chooser_of
from dalidet.pipelines.plan import plan
from tests.support.models import exported_forms as forms
from tests.support.models.exported_forms import BLUE, CANVAS_HW, FORMS, RED, Form, save_form, two_rectangles
from tests.support.samples import encode
from tests.support.servers import ROOT, started


def readings_left(recipe):
    return [reading.keys for reading in chooser_of(Path(recipe.model), recipe).left()]


@pytest.fixture
def recipe_of(tmp_path):
    def recipe(form, settings=(), **options):
        form = FORMS[form] if isinstance(form, str) else form
        settings = {"names": form.names} | dict(settings)
        return Recipe(model=save_form(tmp_path / "a.onnx", form), onnx=settings, **form.recipe | options)

    return recipe


@pytest.fixture
def warned(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("dalidet"), "handlers", [caplog.handler])
    return lambda: "\n".join({one.getMessage(): 0 for one in caplog.records if one.levelname == "WARNING"})


def assert_rectangles(boxes, scores, classes, class_ids=(0, 2), scale=1):
    sure = np.flatnonzero(scores > 0.05)
    sure = sure[np.argsort(classes[sure])]
    assert classes[sure].tolist() == list(class_ids)
    np.testing.assert_allclose(boxes[sure] / scale, [RED, BLUE][: len(class_ids)], atol=0.01 if scale == 1 else 1)
    np.testing.assert_allclose(scores[sure], 0.9, atol=1e-3)


def assert_finds_the_rectangles(recipe, class_ids=(0, 2)):
    """Both verify's reference and the ONNX engine's detector do, and the latter finds nothing in a blank image."""
    source, path = open_source(recipe), Path(recipe.model)
    reference = OnnxReference(path, source.file, trust_recipe=True)
    framed = reference.prepare(two_rectangles())
    found = reference.detect(framed)
    assert_rectangles(found.boxes_xyxy, found.scores, found.class_ids, class_ids)

    source.save_onnx(plan(recipe.model_copy(update={"device": "cpu"}), source), path.with_name("detector.onnx"))
    detector, geometry = onnxruntime.InferenceSession(path.with_name("detector.onnx")), [[*CANVAS_HW, 1, 1, 0, 0]]
    for pixels in (framed.pixels, reference.prepare(Image.new("RGB", CANVAS_HW[::-1], "grey")).pixels):
        answer = detector.run(
            ["BOXES", "SCORES", "CLASSES"], {"PIXELS": pixels[None], "GEOMETRY": np.float32(geometry)}
        )
        if pixels is framed.pixels:
            assert_rectangles(*(rows[0] for rows in answer), class_ids)
    assert answer[1].max() < 0.01
    return source


def offered(message):
    """The blocks of a message that are meant for a recipe."""
    return [tomllib.loads(block) for block in str(message).split("\n\n")[1:]]


def with_keys(recipe, keys):
    return Recipe(**recipe.model_dump(exclude_unset=True) | {"onnx": {"names": recipe.onnx.names} | keys})


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_read_with_only_its_names_and_perhaps_its_resize(name, recipe_of, warned):
    recipe = recipe_of(name)
    source = assert_finds_the_rectangles(recipe, FORMS[name].class_ids)
    assert not re.search("wrong|many confident|no name|every box|assumed", warned())
    stated = open_source(with_keys(recipe, readings_left(recipe)[0]))
    assert (stated.file.reading.layout, stated.preprocessing) == (source.file.reading.layout, source.preprocessing)


def with_a_follower(image):
    """As `before_nms`, with a box that follows the brightest column of any photo, and faint ones over the edges."""
    boxes, by_class = forms.before_nms(image)
    weights = (image.mean((0, 1)) * 200).softmax(0)
    centre = (weights * (torch.arange(CANVAS_HW[1]) + 0.5)).sum()
    follower = (centre * torch.tensor([1, 0, 1, 0]) + torch.tensor([-8, 20, 8, 60]))[None]
    is_photo = 1 - forms.rectangles(image)[1].amax()
    over_the_edges = boxes[12:] + torch.tensor([-20, -20, 20, 20])
    scores = torch.cat([by_class, torch.tensor([[0, 0.8, 0]]) * is_photo])
    return torch.cat([boxes[:12], over_the_edges, follower]), scores


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_a_mirror_tells_a_corner_from_a_centre_where_boxes_reach_over_the_edges(box_format, recipe_of):
    def answer(image):
        boxes, by_class = with_a_follower(image)
        return forms.batched(box_convert(boxes, "xyxy", box_format), by_class)

    form, wrong = Form(answer, "a b", forms.LETTERBOX), {"xywh": "cxcywh", "cxcywh": "xywh"}[box_format]
    with pytest.raises(InputError, match="its boxes begin with") as refusal:
        open_source(recipe_of(form, {"box_format": wrong}))
    assert [keys["box_format"] for keys in offered(refusal.value)] == [box_format]


def test_a_yolov5_with_normalised_boxes_needs_only_its_names(recipe_of):
    def answer(image):
        boxes, by_class = forms.before_nms(image)
        return forms.rows(forms.centres(boxes) / forms.SIZE, by_class.amax(1, keepdim=True), by_class.gt(0.5) * 0.9999)

    assert_finds_the_rectangles(recipe_of(Form(answer)))


def best_rows(image):
    boxes, by_class = forms.before_nms(image)
    scores, best = by_class[[0, 2, *range(12, 60)]].amax(1).topk(40)
    return forms.rows(boxes[[0, 2, *range(12, 60)]][best], scores[:, None], (best == 1).float()[:, None])


def with_metadata(recipe, **entries):
    model = onnx.load(recipe.model)
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "detect"} | entries)
    onnx.save(model, recipe.model)
    return recipe


@pytest.mark.parametrize("names", [["red"], ["red", "blue"], ["red", "blue", "green"]], ids=len)
def test_an_end_to_end_export_whose_metadata_is_too_old_to_say_so(names, recipe_of):
    """With one or two classes, its six columns are as many as those of a YOLO before NMS."""
    assert_finds_the_rectangles(with_metadata(recipe_of(Form(best_rows, names=names))), (0, 1))


def test_an_export_with_nms_of_plain_operators_may_find_nothing_in_the_photos(recipe_of, warned):
    form = Form(lambda image: best_rows(image) * (best_rows(image)[..., 4:5] > 0.25))
    open_source(with_metadata(recipe_of(form), args="{'nms': True}"))
    assert "nms=True" in warned() and "lost the scores" not in warned()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnx", "compiled"])
def test_unusual_inputs_and_coded_boxes_are_served(engine, recipe_of, tmp_path, monkeypatch):
    monkeypatch.setenv("DALIDET_INDUCTOR", "0")
    names = {"grey": "grey YOLOv8", "pico": "PicoDet", "mask": "pixel_mask"}
    for name, form in names.items():
        build_repository(recipe_of(form, name=name, engine=engine, precision="fp32", instances=1), tmp_path / "out")
    image = encode(two_rectangles().resize((256, 192), Image.Resampling.NEAREST))
    with started(tmp_path / "out", only=[f"{name}_detect" for name in names]) as server:
        for name in names:
            with Detector(server.grpc_url, name=name) as detector:
                found = detector.detect(image)
            assert_rectangles(found.boxes_xyxy, found.scores, found.class_ids, scale=2)


def logits(image):
    boxes, by_class = forms.before_nms(image)
    return forms.rows(forms.centres(boxes), by_class.logit())


def corner_and_size(image):
    boxes, by_class = forms.before_nms(image)
    return forms.batched(torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1), by_class)


@pytest.mark.parametrize(
    ("form", "settings", "cause"),
    [
        ("YOLO-NAS", {"head": "detr", "box_format": "xyxy"}, "its scores are probabilities already"),
        ("SSD", {"head": "detr"}, "its scores are probabilities already"),
        ("MMDeploy", {"head": "yolox"}, "does not fit what the recipe says under head"),
        ("YOLOv7 end2end", {"row": ["image", "box", "score", "class"]}, "its class ids are not whole numbers"),
        ("TensorFlow", {"box_format": "xyxy_normalised"}, "move up and down when the picture is mirrored"),
        (Form(logits), {}, "its scores reach 2.2, not 1"),
        (Form(lambda image: forms.rows(*forms.before_nms(image))), {}, "its boxes look like corners"),
        (Form(corner_and_size, "a b", forms.LETTERBOX), {}, "negative width"),
    ],
)
def test_a_contradicted_reading_is_refused_with_the_lines_that_work(form, settings, cause, recipe_of):
    recipe = recipe_of(form, settings)
    with pytest.raises(InputError, match=cause) as refusal:
        open_source(recipe)
    [keys] = offered(refusal.value)
    assert_finds_the_rectangles(with_keys(recipe, keys), (FORMS[form] if isinstance(form, str) else form).class_ids)


@pytest.mark.parametrize(
    ("form", "settings", "class_ids"),
    [
        ("transposed YOLOv8", {"head": "rt_detr"}, (0, 2)),
        ("TensorFlow", {"head": "boxes", "box_format": "xyxy_normalised"}, (1, 3)),
    ],
)
def test_a_stated_reading_is_built_with_a_warning_and_the_lines_that_work(form, settings, class_ids, recipe_of, warned):
    recipe = recipe_of(form, settings)
    assert open_source(recipe).file.misreading in warned()
    [keys] = offered(warned())
    assert_finds_the_rectangles(with_keys(recipe, keys), class_ids)


def blind(form):
    """The form with a model that finds nothing in any picture of the build's, though its rows look real."""

    def run(image):
        nothing = 0 * image.mean()
        boxes = torch.tensor([[0.1, 0.2, 0.5, 0.6]] * 5) + nothing
        return forms.batched(boxes, torch.ones(5) + nothing, torch.linspace(0.01, 0.001, 5) + nothing, 5 + nothing)

    return replace(FORMS[form], run=run)


def test_where_nothing_settles_the_axes_both_orders_are_offered(recipe_of):
    recipe = recipe_of(blind("TensorFlow without names"))
    with pytest.raises(InputError, match="can be read in 2 ways") as refusal:
        open_source(recipe)
    choices = offered(refusal.value)
    assert [keys["box_format"] for keys in choices] == ["xyxy_normalised", "yxyx_normalised"]
    assert choices == readings_left(recipe)[:2]
    for keys in choices:
        assert open_source(with_keys(recipe, keys)).onnx.box_format == keys["box_format"]


def test_a_box_that_stays_where_it_is_says_nothing_of_the_axes(recipe_of):
    """Turned upside down it would be the same, as if y had followed the mirror."""
    form = Form(lambda image: torch.tensor([[[0, 32, 30, 96, 0.9, 0]]]) + 0 * image.mean())
    assert open_source(recipe_of(form)).file.reading.axes_agree is None


def test_tensorflows_names_speak_against_x_first(recipe_of, warned):
    open_source(recipe_of(blind("TensorFlow"), {"head": "boxes", "box_format": "xyxy_normalised"}))
    assert 'probably swaps the axes; set box_format = "yxyx_normalised"' in warned()


def test_a_row_that_no_exporter_has_can_be_spelled_out(recipe_of):
    def run(image):
        boxes, scores, classes = forms.best_class(image)
        return forms.rows(scores, 7 + scores, classes, 7 + scores, boxes[:, [1, 0, 3, 2]])

    form = Form(run, recipe=forms.LETTERBOX)
    assert_finds_the_rectangles(recipe_of(form, {"row": ["score", "other", "class", "other", "box"]}))
    with pytest.raises(InputError, match="row should hold 'box', and either"):
        recipe_of(form, {"row": ["box", "score"]})


def test_nms_follows_the_recipe_and_iou_counts(recipe_of, warned):
    for settings, count in [({}, 2), ({"head": "yolo_end_to_end"}, 2), ({"iou": 1}, 8), ({"nms": False}, 8)]:
        recipe = recipe_of("DeepStream", settings)
        reference = OnnxReference(Path(recipe.model), open_source(recipe).file, trust_recipe=True)
        assert len(reference.detect(reference.prepare(two_rectangles())).above(0.5)) == count
        assert ("many confident boxes" in warned()) == ("nms" in settings)


def test_rows_before_nms_get_it_though_the_pictures_show_no_heap(recipe_of):
    form = Form(lambda image: forms.rows(*forms.best_class(0 * image)))
    assert open_source(recipe_of(form)).onnx.nms


@pytest.mark.parametrize(
    ("form", "settings", "options", "key"),
    [
        ("MMDeploy", {"iou": 0.5}, {}, "iou"),
        ("MMDeploy", {"scores": "labels"}, {}, "scores"),
        ("DeepStream", {"nms": False, "min_score": 0.1}, {}, "min_score"),
        ("DeepStream", {"val": True}, {}, "val"),
        ("transposed YOLOv8", {"head": "yolo", "boxes": "output"}, {}, "boxes"),
        ("transposed YOLOv8", {"pad_level": 0}, {"resize": "stretch"}, "pad_level"),
        ("transposed YOLOv8", {}, {"boxes_relative_to": "image"}, "boxes_relative_to"),
        ("PicoDet", {"box_format": "cxcywh"}, {}, "box_format"),
        ("grey YOLOv8", {"channels": "bgr"}, {}, "channels"),
    ],
)
def test_a_key_without_effect_is_refused(form, settings, options, key, recipe_of):
    with pytest.raises(InputError, match=f"{key} has no effect, since"):
        open_source(recipe_of(form, settings, **options))


def test_scores_that_quantisation_has_lost_are_refused_and_others_that_are_all_alike_are_named(recipe_of, warned):
    def quantised(image):
        return torch.fake_quantize_per_tensor_affine(forms.yolo(image).transpose(1, 2), 2.5, 0, 0, 255)

    with pytest.raises(InputError, match="every score is exactly 0: quantisation"):
        open_source(recipe_of(Form(quantised)))
    open_source(recipe_of(Form(lambda image: forms.rows(forms.yolo(image)[0, :, :4], torch.full((60, 3), 0.5)))))
    assert "gives every box of three test pictures the score 0.5" in warned()


def test_class_ids_without_a_name_and_unknown_colours_are_named(recipe_of, warned):
    open_source(recipe_of("torchvision", {"names": forms.NAMES}))
    assert "gives the class id 3, which has no name" in warned()
    open_source(recipe_of("MMDeploy", {"std": [1, 1, 1]}))
    assert "colours and scale" not in warned()
    open_source(recipe_of("MMDeploy"))
    assert "does not say in which colours and scale it was trained" in warned()


def test_a_wrong_number_of_names_is_told_the_right_one(recipe_of):
    with pytest.raises(InputError, match="with 5 classes, no reading fits, but one would with 3"):
        open_source(recipe_of("grey YOLOv8", {"names": list("abcde")}))


def test_another_canvas_for_a_fixed_size_is_told_how_to_export(recipe_of):
    recipe = recipe_of("transposed YOLOv8", canvas="320x640")
    with pytest.raises(InputError, match=r"is 96x128, but the canvas is 320x640.*export the model again with an input"):
        open_source(recipe)
    onnx.helper.set_model_props(model := onnx.load(recipe.model), {"author": "Ultralytics"})
    onnx.save(model, recipe.model)
    with pytest.raises(InputError, match=r"yolo export model=best\.pt format=onnx imgsz=320,640"):
        open_source(recipe)


@pytest.mark.parametrize(
    ("name", "classes", "corners"),
    [
        ("ultraface", 1, (135, 47, 202, 130)),
        ("picodet_s_320", 80, (10, 10, 275, 384)),
        ("deimv2_atto", 80, (10, 10, 275, 384)),
    ],
)
def test_a_published_file_gives_one_box_for_the_astronaut(data, name, classes, corners):
    path = data / "models" / f"{name}.onnx"
    file = open_source(Recipe(model=str(path), onnx={"names": list(map(str, range(classes)))})).file
    reference = OnnxReference(path, file, trust_recipe=True)
    found = reference.detect(reference.prepare(Image.open(ROOT / "pipelines/models/onnx/photos/astronaut.jpg")))
    assert found.above(0.5).class_ids.tolist() == [0]
    np.testing.assert_allclose(found.boxes_xyxy[0], corners, atol=12)
