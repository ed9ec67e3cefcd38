"""Files made by Ultralytics itself, through the live server and against its own `predict`."""

import json
import shlex
import shutil
import sys

import onnx
import pytest
from PIL import Image

from dalidet.builds.inventory import cards_in
from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository
from tests.support import references
from tests.support.models.yolo_models import PHOTOS, export, random_yolo, trained_yolo, ultralytics
from tests.support.samples import encode, write_tar
from tests.support.servers import dalidet, started

pytestmark = pytest.mark.slow

SIDE = 320
ROLES = ("detect", "evaluate", "preprocess")


def predicted(model, image, **options):
    rows = model.predict(image, verbose=False, device="cpu", **options)[0].boxes.data.numpy()
    return rows[:, :4].clip(0, image.size * 2), rows[:, 4], rows[:, 5]


def on_its_shape(model, image, folder, name, **options):
    """That is the rectangle of `predict` itself on a CPU, and one of a few on a GPU."""
    shape_hw = cards_in(folder / "repository")[name].shape_for(image.size[::-1])
    return predicted(model, image, imgsz=list(shape_hw), rect=False, **options)


@pytest.fixture(scope="module")
def photos(data):
    """Lossless, and within the canvas at their own size, so that no resize filter rounds them."""
    images = [Image.open(path).convert("RGB") for path in sorted((data / "coco/images").iterdir())[:12]]
    for image in images:
        image.thumbnail((SIDE, SIDE))
    return images


@pytest.fixture(scope="module")
def unlabelled(photos, tmp_path_factory):
    members = {f"{index}.png": encode(image) for index, image in enumerate(photos)}
    return write_tar(tmp_path_factory.mktemp("photos") / "a.tar", members)


def served(folder, **recipes):
    for name, options in recipes.items():
        build_repository(Recipe(**options, name=name), folder / "repository")
    return started(folder / "repository", only=[f"{name}_{role}" for name in recipes for role in ROLES])


def run_verify(shard, server, name, out, *flags):
    done = dalidet("verify", shard, "--url", server.grpc_url, "--name", name, "--out", out, *flags)
    assert done.status < 2, done.err
    return done, json.loads((out / "verify.json").read_text())


def test_an_export_with_nms_gives_the_same_answer_at_any_load(data, photos, unlabelled, tmp_path):
    path = export(trained_yolo(data / "models/yolov8n.onnx"), tmp_path / "a.onnx", imgsz=SIDE, dynamic=True, nms=True)
    done = dalidet("build", "--model", path, "--out", tmp_path / "repository", "--name", "plain")
    assert "was exported with nms=True, which drops every box under a fixed score" in done.err
    assert "gets batches of 1" in done.err
    bare = onnx.load(path)
    onnx.helper.set_model_props(
        bare, {one.key: one.value for one in bare.metadata_props if one.key in ("names", "imgsz")}
    )
    onnx.save(bare, tmp_path / "bare.onnx")
    forced = {"model": str(path), "max_batch_size": 4, "onnx": {"probe": False, "rect": False}}
    with served(
        tmp_path, bare={"model": str(tmp_path / "bare.onnx")}, plain={"model": str(path)}, forced=forced
    ) as server:
        for name in ("plain", "bare"):
            expected = [on_its_shape(ultralytics.YOLO(path), image, tmp_path, name) for image in photos[:4]]
            assert sum(len(scores) for _, scores, _ in expected) > 8
            with Detector(server.grpc_url, name=name) as detector:
                answers = detector.detect_many([encode(image) for image in photos[:4]] * 4)
                for found, own in zip(answers, expected * 4, strict=True):
                    references.assert_same_detections(found, own)
        done, verdict = run_verify(unlabelled, server, "forced", tmp_path / "out")
    assert (done.status, verdict["stage"]) == (1, "batching")


def test_rt_detr_gives_ultralytics_own_boxes(unlabelled, tmp_path):
    path = export(random_yolo("rtdetr-l", 160), tmp_path / "a.onnx", imgsz=160)
    forced = {"model": str(path), "onnx": {"head": "yolo_end_to_end"}}
    with served(tmp_path, plain={"model": str(path), "precision": "fp32"}, forced=forced) as server:
        with Detector(server.grpc_url, name="plain") as detector:
            for photo, size in zip(PHOTOS, [(480, 160), (160, 480)], strict=True):  # every third pixel, unrounded
                image = Image.open(photo).resize(size)
                own = predicted(ultralytics.RTDETR(path), image, imgsz=160, conf=0)
                references.assert_same_detections(detector.detect(encode(image)), own)
        done, verdict = run_verify(unlabelled, server, "forced", tmp_path / "out", "--limit", 3)
    assert (done.status, verdict["stage"]) == (1, "resize")
    assert verdict["reference"]["runner"] == "Ultralytics' predict"


def test_a_classifier_is_refused_by_its_name(tmp_path):
    path = export(ultralytics.YOLO("yolov8n-cls.yaml"), tmp_path / "a.onnx", imgsz=64, simplify=False)
    done = dalidet("build", "--model", path, "--out", tmp_path / "out")
    assert (done.status, "(classification); dalidet serves only detectors" in done.err) == (2, True), done.err


def test_two_classes_of_oriented_boxes_are_not_taken_for_upright_ones(unlabelled, tmp_path):
    yolo = random_yolo("yolo26n-obb", 160, classes=2)
    path = export(yolo, tmp_path / "a.onnx", imgsz=160, nms=False)
    model = onnx.load(path)
    assert [dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim] == [1, 300, 7]
    assert cards_in(build_repository(Recipe(model=str(path), engine="onnx"), tmp_path / "own"))[""].task == "oriented"

    onnx.helper.set_model_props(model, {"names": "['a', 'b']"})
    onnx.save(model, path)
    done = dalidet("build", "--model", path, "--out", tmp_path / "out")
    assert (done.status, "as OBB's are" in done.err) == (2, True)
    with served(tmp_path, forced={"model": str(path), "onnx": {"head": "yolo"}}) as server:
        done, verdict = run_verify(unlabelled, server, "forced", tmp_path / "out", "--limit", 3)
    assert (done.status, verdict["stage"]) == (1, "box_mapping")


def test_a_checkpoint_is_exported_and_held_to_its_own_predict(data, photos, unlabelled, tmp_path):
    folder = tmp_path / "it's (mine)"
    folder.mkdir()
    yolo = trained_yolo(data / "models/yolov8n.onnx")
    yolo.ckpt = {"train_args": {"imgsz": SIDE}}
    yolo.save(tmp_path / "copy.pt")
    shutil.copy(tmp_path / "copy.pt", folder / "best.pt")
    (folder / "best.onnx").write_text("the user's own")
    with served(tmp_path, own={"model": str(folder / "best.pt"), "precision": "fp32"}) as server:
        with Detector(server.grpc_url, name="own") as detector:
            for image in photos[:3]:
                own = on_its_shape(ultralytics.YOLO(tmp_path / "copy.pt"), image, tmp_path, "own", conf=0.1)
                references.assert_same_detections(detector.detect(encode(image)).above(0.1), own)
        done, verdict = run_verify(unlabelled, server, "own", tmp_path / "out")
    card = cards_in(tmp_path / "repository")["own"]
    assert (card.preprocessing.canvas_hw, card.shape_for((1080, 1920))) == ((SIDE, SIDE), (192, SIDE))
    assert (done.status, verdict["warnings"], verdict["agreement"]["share"]) == (0, [], 1)
    assert "Ultralytics' predict" in done.out
    assert sorted(path.name for path in folder.iterdir()) == ["best.onnx", "best.pt"]
    assert (folder / "best.onnx").read_text() == "the user's own"


def test_a_checkpoint_that_cannot_be_exported_is_told_what_to_do(tmp_path, monkeypatch):
    (path := tmp_path / "my best.pt").write_text("no checkpoint")
    done = dalidet("build", "--model", path, "--out", tmp_path / "out")
    assert (done.status, f"cannot export {path}: " in done.err, "Traceback" in done.err) == (2, True, False)
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    done = dalidet("build", "--model", path, "--out", tmp_path / "out")
    assert (done.status, f"yolo export model={shlex.quote(str(path))} format=onnx" in done.err) == (2, True)
