"""Models that mask: their own sizes with the padding hidden, and boxes that were learned on a padded canvas."""

import io
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

from dalidet import InputError
from dalidet.admit.shrink import resized_size
from dalidet.builds.inventory import cards_in, read_configs
from dalidet.client import Detector, verify
from dalidet.client.verification.references.pretrained import PretrainedReference
from dalidet.detections import Detections
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models import open_source
from dalidet.pipelines.plan import plan
from tests.support import references
from tests.support.models.detectors import tiny_resnet, tiny_transformer
from tests.support.samples import npy, picture, png, write_tar
from tests.support.servers import plain_call, started

SIZES = [(90, 120), (203, 151), (70, 333), (333, 70), (101, 101), (77, 115)]
LABEL = [200, 200, 400, 320]


def unpadded(checkpoint, size_hw):
    processor = references.library_model(checkpoint)[1]
    return processor(images=picture(*size_hw), return_tensors="np")["pixel_values"][0]


def planned(model, **options):
    recipe = Recipe(model=str(model), **options)
    return plan(recipe, open_source(recipe))


@pytest.mark.parametrize("engine", ["onnx", "compiled"])
def test_the_default_build_answers_as_the_library_does_with_no_padding(engine, checkpoint, tmp_path):
    repository = build_repository(Recipe(model=str(checkpoint), precision="fp32", engine=engine), tmp_path / "out")
    with started(repository, only=["detect", "decode_image"]) as server, Detector(server.grpc_url) as detector:
        for size_hw in SIZES:
            own = unpadded(checkpoint, size_hw)
            step = plain_call(server, "decode_image", IMAGE_FILE=png(*size_hw), SIZE=np.int32([size_hw]))
            assert step["PIXELS"].shape == (1, 3, 160, 160)
            assert tuple((step["GEOMETRY"][0, 3:1:-1] * size_hw).round()) == own.shape[1:]
            content = step["PIXELS"][0, :, : own.shape[1], : own.shape[2]]
            assert references.levels_apart(content, own).mean() < 0.05  # a resize in one pass gives 0.2
            expected = references.library_detections(checkpoint, size_hw, pixel_values=content)
            references.assert_same_detections(detector.detect(png(*size_hw)), expected, pixels=0.02, score=1e-4)
        for sliver_hw in [(3, 185), (185, 3), (1, 900)]:  # the rule would leave the first two longer than the canvas
            assert len(detector.detect(png(*sliver_hw))) == 20


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.slow
def test_onnx_batches_of_any_mix_answer_as_the_library_does(device, checkpoint, tmp_path):
    recipe = Recipe(model=str(checkpoint), device=device, engine="onnx", precision="fp32", max_batch_size=2)
    repository = build_repository(recipe, tmp_path / "out")
    session = onnxruntime.InferenceSession(repository / "detector/1/model.onnx", providers=["CPUExecutionProvider"])
    pixels, geometry, expected = np.zeros((6, 3, 160, 160), np.float32), np.zeros((6, 6), np.float32), []
    for row, size_hw in enumerate(SIZES):
        own = unpadded(checkpoint, size_hw)
        pixels[row, :, : own.shape[1], : own.shape[2]] = own
        geometry[row, :4] = *size_hw, *np.divide(own.shape[1:], size_hw)[::-1]
        expected.append(references.library_detections(checkpoint, size_hw, pixel_values=own))
    for rows in ([0], [1], [0, 2], [1, 3], [3, 5], [4, 4]):
        outputs = session.run(None, {"PIXELS": pixels[rows], "GEOMETRY": geometry[rows]})
        for row, boxes, scores, classes, [count] in zip(rows, *outputs, strict=True):
            found = Detections(boxes[:count], scores[:count], classes[:count])
            references.assert_same_detections(found, expected[row], pixels=0.02, score=1e-4)

    warmed = set()
    for sample in read_configs(repository)["detector"].model_warmup:
        row = np.fromfile(repository / "detector/warmup" / sample.inputs["GEOMETRY"].input_data_file, np.float32)
        zeros = np.zeros_like(pixels[: sample.batch_size])
        session.run(None, {"PIXELS": zeros, "GEOMETRY": np.tile(row, (sample.batch_size, 1))})
        warmed.add((sample.batch_size, *(row[:2] * row[3:1:-1])))
    assert warmed == {(size, *shape) for size in (1, 2) for shape in cards_in(repository)[""].shapes_hw}
    assert len(warmed) == (6 if device == "gpu" else 0)


def test_detr_has_six_shapes_and_one_of_them_holds_any_image(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    transformers.DetrImageProcessor().save_pretrained(folder)
    card = planned(folder, engine="compiled")
    assert card.shapes_hw == ((800, 800), (800, 1088), (1088, 800), (800, 1216), (800, 1344), (1344, 800))
    assert [card.shape_for(size) for size in [(480, 640), (427, 640), (1080, 1920)]] == [
        (800, 1088),
        (800, 1216),
        (800, 1344),
    ]
    for size_hw in [(10, 1400), (1400, 10), *np.random.default_rng(0).integers(1, 3000, (2000, 2)).tolist()]:
        assert np.less_equal(resized_size(size_hw, card.preprocessing.model_dump()), card.shape_for(size_hw)).all()


def scene():
    image = Image.new("RGB", (640, 360), "gray")
    image.paste("red", LABEL)
    return image


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    """Trained as in the library's example: its processor pads each image to a square, and makes the labels."""
    folder = tmp_path_factory.mktemp("fine-tuned")
    torch.manual_seed(0)
    sizes = {"size": {"max_height": 64, "max_width": 64}, "pad_size": {"height": 64, "width": 64}}
    processor = transformers.DetrImageProcessor(do_pad=True, **sizes)
    label = {"bbox": [200, 200, 200, 120], "area": 24000, "category_id": 0}
    batch = processor(images=scene(), annotations={"image_id": 0, "annotations": [label]}, return_tensors="pt")
    config = transformers.DetrConfig(
        backbone_config=tiny_resnet(), num_queries=1, id2label={0: "box"}, dropout=0.0, **tiny_transformer()
    )
    model = transformers.DetrForObjectDetection(config)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 100)
    for _ in range(100):
        optimiser.zero_grad()
        model(**batch).loss.backward()
        optimiser.step()
        schedule.step()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_boxes_that_were_learned_on_the_padded_canvas_are_served_as_labelled(fine_tuned, tmp_path):
    for name, frame in (("read", None), ("told", "image")):
        recipe = Recipe(model=str(fine_tuned), name=name, precision="fp32", boxes_relative_to=frame)
        repository = build_repository(recipe, tmp_path / "repository")
    scene().save(file := io.BytesIO(), "PNG")
    members = {"png": file.getvalue(), "npy": npy(np.float32([[*LABEL, 0]]))}
    shard = write_tar(
        tmp_path / "a.tar", [(f"{key}.{end}", data) for key in range(20) for end, data in members.items()]
    )
    with started(repository) as server:
        for name, frame, box in (("read", None, LABEL), ("told", "image", [200, 112.5, 400, 180])):
            reference = PretrainedReference(str(fine_tuned), frame)
            np.testing.assert_allclose(reference.detect(reference.prepare(scene())).boxes_xyxy, [box], atol=2)
            with Detector(server.grpc_url, name=name) as detector:
                np.testing.assert_allclose(detector.detect(file.getvalue()).boxes_xyxy, [box], atol=2)
            # Told wrongly, the server and the reference agree, and only the labels show it.
            assert verify(shard, tmp_path / name, url=server.grpc_url, name=name)["passed"] == (name == "read")


def test_what_boxes_are_relative_to_follows_the_processor_or_is_refused(fine_tuned, checkpoint, tmp_path):
    assert planned(fine_tuned, canvas=128).preprocessing.boxes_relative_to == "canvas"
    for options in ({"canvas": "64x128"}, {"resize": "stretch"}):
        with pytest.raises(InputError, match="learned its boxes on images padded to 64x64"):
            planned(fine_tuned, **options)
    with pytest.raises(InputError, match="needs the canvas that the model was trained on"):
        planned(checkpoint, boxes_relative_to="canvas")
    told = planned(checkpoint, boxes_relative_to="canvas", canvas=128, engine="compiled")
    assert (told.preprocessing.boxes_relative_to, told.shapes_hw) == ("canvas", ())

    folder = shutil.copytree(fine_tuned, tmp_path / "unconverted")
    transformers.AutoImageProcessor.from_pretrained(folder, do_convert_annotations=False).save_pretrained(folder)
    assert planned(folder).preprocessing.boxes_relative_to is None
