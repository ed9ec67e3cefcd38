"""Each guide's own commands run, with stand-ins for its models and data, and print the words that it quotes."""

import json
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageDraw

from dalidet.builds.inventory import cards_in
from dalidet.data.classes import COCO_80
from tests.support.data.documents import PROTECTED, pdf, pdf_page
from tests.support.data.scenes import SceneCamera, scene
from tests.support.guides import Reader, unprinted
from tests.support.models.exported_forms import FORMS, Form, before_nms, centres, d_fine, rows, save_form
from tests.support.models.onnx_models import BrightBox, save_onnx
from tests.support.servers import ROOT

GUIDES = ["cameras.md", "documents.md", "first-model.md", "onnx-file.md", "sizing.md"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dalidet.cli.console.out.width", 400)  # so that no table wraps a long path


def follow(guide, swaps=(), setup=()):
    with Reader(swaps) as reader:
        for line in setup:
            reader.type(line)
        steps = list(reader.follow(guide))
    assert steps
    missed = [(lines, printed) for quotation, printed in steps if (lines := unprinted(quotation, printed))]
    assert not missed, "\n\n".join("\n".join([*lines, "is not in:", printed]) for lines, printed in missed)


def save_finder(path, names, off_by=0):
    """A YOLOv5 whose classes are the red, green and blue rectangles. Its boxes are `off_by` pixels too low."""

    def run(image):
        boxes, scores = before_nms(image)
        roots = (scores * torch.tensor([1, 0.9, 0.8])).sqrt()
        return rows(centres(boxes) + torch.tensor([0, off_by, 0, 0]), roots.amax(1, keepdim=True), roots)

    model = onnx.load(save_form(path, Form(run)))
    onnx.helper.set_model_props(model, {"names": str(dict(enumerate(names))), "stride": "32"})
    onnx.save(model, path)


def save_dataset(names, count, size_hw=(96, 128)):
    """In COCO's format. Each image has a red and a blue rectangle, of the first and the third class."""
    Path("dataset/images").mkdir(parents=True)
    images, annotations, (height, width) = [], [], size_hw
    for number in range(count):
        image = Image.new("RGB", (width, height), (90, 160, 160))
        for (left, top), class_id in zip(np.random.default_rng(number).integers(2, 14, (2, 2)), (0, 2), strict=True):
            x, y = int(left) + class_id * width // 4, int(top)
            ImageDraw.Draw(image).rectangle((x, y, x + 47, y + 59), ["red", "lime", "blue"][class_id])
            box = {"bbox": [x, y, 48, 60], "category_id": class_id}
            annotations.append({"id": len(annotations), "image_id": number, **box})
        image.save(f"dataset/images/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height})
    image.save("photo.jpg", "PNG")
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    Path("dataset/instances.json").write_text(json.dumps(content))


def test_every_guide_has_a_test():
    assert sorted(path.name for path in (ROOT / "docs/guides").glob("*.md")) == GUIDES


def test_only_other_words_count_as_a_change():
    printed = "Built /home/me/a.onnx: AP 7.5, -1.25 points on 1,200 images\n\nAP    AP50\n──────────\n1.0   2.0"
    assert unprinted("Built a.onnx: AP 33.01, +2.00 ... 64 images\n...\n  AP AP50\n─────", printed) == []
    assert unprinted("Built a.onnx: AP 33.01\non 64 pictures", printed) == ["on 64 pictures"]


@pytest.mark.slow
def test_a_first_model():
    names = ["person", "car", "tie"]
    save_finder("best.onnx", names, off_by=3)
    save_finder("retrained.onnx", names)
    save_dataset(names, 64)
    follow("first-model.md")
    assert cards_in(Path("model_repository"))[""].model.endswith("best.onnx")  # the last step went back


@pytest.mark.slow
def test_someone_elses_onnx_file():
    def minding_shape_and_scale(image, size):
        labels, boxes, scores = d_fine(image, size)
        width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(2)
        errors = (width / height - 0.5).abs() + (image.amax() - 1).abs() + image.amin().abs()
        return labels, boxes, scores * torch.exp(-errors)

    form = FORMS["D-FINE"]
    save_form("downloaded.onnx", Form(minding_shape_and_scale, form.outputs, inputs=form.inputs))
    save_dataset(list(COCO_80.values())[:3], 32, size_hw=(96, 208))
    follow("onnx-file.md")


@pytest.mark.slow
def test_cameras():
    save_onnx("best.onnx", "end_to_end", model=BrightBox(), metadata={"names": "{0: 'car', 1: 'truck'}"})
    with av.open("road.mp4", "w") as file:
        stream = file.add_stream("h264", 30, width=960, height=640)
        for number in range(40):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(driving_down(number / 30, 2, (640, 960)), "rgb24")))
        file.mux(stream.encode())
    with SceneCamera(rate=10, picture=driving_down) as camera:
        camera.size_hw = (640, 960)
        follow("cameras.md", {"rtsp://camera.example/stream": camera.url})
    assert Path("trial/drawn/road.boxes.mp4").exists()


def driving_down(time_s, period_s, size_hw):
    """The white square of `scene`, on its way from the top of the picture to the bottom."""
    across = scene(time_s, period_s).transpose(1, 0, 2)
    return np.asarray(Image.fromarray(np.roll(across, 4, axis=1)).resize(size_hw[::-1], Image.NEAREST))


@pytest.mark.slow
def test_documents():
    save_finder("tables.onnx", ["table", "table rotated", "figure"])
    Path("archive").mkdir()
    for path in ("report.pdf", "archive/report.pdf"):
        Path(path).write_bytes(pdf([pdf_page(""), pdf_page(), pdf_page(), pdf_page()]))
    Path("archive/locked.pdf").write_bytes(pdf([pdf_page()], trailer=PROTECTED))
    follow("documents.md", {"microsoft/table-transformer-detection": "tables.onnx"})
    assert Image.open("page-2-table-0.png").getpixel((100, 100)) == (255, 0, 0)


@pytest.mark.slow
def test_sizing_a_fleet():
    save_finder("best.onnx", ["person", "car", "tie"])
    save_dataset(["person", "car", "tie"], 4)
    Path("photos").symlink_to("dataset/images")
    patient = {
        "--p99-ms 2000": "--p99-ms 60000",
        "--max-seconds 180": "--max-seconds 30",
        "--rate 100": "--rate 100000",
    }
    follow("sizing.md", patient, setup=["dalidet build --model best.onnx"])
    assert json.loads(Path("sizing/capacity.json").read_text())["servers"] >= 1
