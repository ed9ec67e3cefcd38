"""Users' ONNX files through the live server, against the same file in NumPy and torchvision's NMS."""

import re

import numpy as np
import pytest
from PIL import Image

from dalidet.client import Detections, Detector
from dalidet.pipelines import Recipe, build_repository
from tests.support import references
from tests.support.models.detectors import CLASS_NAMES
from tests.support.models.onnx_models import CASES, expected_detections, save_onnx, yolo_letterbox
from tests.support.samples import NO_BOXES, encode, picture, png
from tests.support.servers import SPARING, dalidet, descendants, plain_call, proc_text, run, started


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    for form, (export, options) in CASES.items():
        path = save_onnx(folder / f"{form}.onnx", form, **export)
        device = None if form == "raw" else SPARING
        build_repository(
            Recipe(model=str(path), name=form, engine="onnx", device=device, **options), folder / "repository"
        )
    with started(folder / "repository", only=["raw_preprocess", *(f"{form}_detect" for form in CASES)]) as server:
        yield server, folder


@pytest.mark.gpu
def test_only_the_builds_for_the_gpu_take_its_memory(served):
    listed = run("nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader").out.split()
    commands = " ".join(proc_text(pid, "cmdline") for pid in descendants(served[0].pid) if str(pid) in listed)
    if not commands:
        pytest.skip("nvidia-smi does not show the processes of this container")
    assert set(re.findall(r"/(\w+)_decode_image/", commands)) == ({"raw"} if SPARING else set(CASES))


@pytest.mark.parametrize("size_hw", [(64, 96), (61, 96), (64, 91), (37, 200), (333, 101), (20, 31), (750, 1201)])
def test_the_yolo_letterbox_matches_numpy_on_odd_paddings(served, size_hw):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size_hw, 3), np.uint8))
    with Detector(served[0].grpc_url, name="raw") as detector:
        outputs = detector.preprocess(encode(noise), NO_BOXES)
        assert detector.class_names == CLASS_NAMES
    expected, offset = yolo_letterbox(noise)
    assert outputs["GEOMETRY"][4:].tolist() == list(offset)
    assert 255 * np.abs(outputs["PIXELS"] - expected).max() < 1.1  # rounded to whole levels


@pytest.mark.parametrize("form", CASES)
def test_every_head_gives_the_files_own_detections(served, form):
    server, folder = served
    for size_hw in [(90, 120), (201, 77)]:
        step = plain_call(server, f"{form}_decode_image", IMAGE_FILE=png(*size_hw), SIZE=np.int32([size_hw]))
        expected = expected_detections(folder / f"{form}.onnx", form, step["PIXELS"][0], step["GEOMETRY"][0])
        assert len(expected[1]) > 3
        with Detector(server.grpc_url, name=form) as detector:
            references.assert_same_detections(detector.detect(png(*size_hw)), expected, pixels=0.2, score=2e-3)


@pytest.mark.parametrize("form", ["raw", "end_to_end"])
def test_images_in_one_batch_keep_their_own_detections(served, form):
    files = [encode(picture(seed=seed), "BMP") for seed in (1, 2)]
    both = plain_call(served[0], f"{form}_detect", IMAGE=np.array([np.frombuffer(file, np.uint8) for file in files]))
    with Detector(served[0].grpc_url, name=form) as detector:
        for row, [count] in enumerate(both["COUNT"]):
            found = Detections(*(both[name][row, :count] for name in ("BOXES", "SCORES", "CLASSES")))
            references.assert_same_detections(found, detector.detect(files[row]), pixels=0.2, score=2e-3)
            assert (both["CLASSES"][row, count:] == -1).all()


def test_an_image_without_detections(served):
    with Detector(served[0].grpc_url, name="torchvision") as detector:
        assert len(detector.detect(encode(Image.new("RGB", (96, 64), (102, 102, 102))))) == 0


BOXES = 'resize = "stretch"\n[onnx]\nhead = "boxes"\nnames = ["a"]\n'


@pytest.mark.parametrize(
    ("form", "text", "cause"),
    [
        ("raw", "canvas = 640", "the input images is 64x96, but the canvas is 640x640"),
        ("raw", '[onnx]\nnames = ["a", "b"]', "the output output0 has shape [2, 9, 96]; with 2 classes"),
        ("raw", '[onnx]\nhead = "yolo_end_to_end"', "the output output0 has shape [2, 9, 96]"),
        ("raw", '[onnx]\noutput = "out"', "output is out in the recipe, but the outputs are output0"),
        ("raw", "[onnx]\nheed = 1", "onnx.heed: Extra inputs"),
        ("end_to_end", 'engine = "onnx"\nmax_batch_size = 8', "the model's input has a fixed batch of 3"),
        ("end_to_end", "[onnx]\nval = true", "val has no effect"),
        (
            "detr",
            '[onnx]\nnames = ["a", "b"]',
            "with 2 classes, no reading fits, but one would with 6",
        ),
        ("softmax", f"[onnx]\nnames = {list('abcde')}", 'head = "detr"'),
        ("torchvision", "", "its metadata has no class names"),
        ("torchvision", BOXES.partition("\n")[2], "set resize to letterbox or stretch"),
        ("sized", BOXES, "it has the inputs images, sizes"),
        ("tensorflow", BOXES + 'boxes = "scores"', "what the recipe says under boxes"),
        ("tensorflow", BOXES + 'classes = "count"', "what the recipe says under classes"),
        ("absent", "", "absent.onnx: it cannot be read as ONNX"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused_naming_the_tensor(served, tmp_path, form, text, cause):
    (served[1] / "recipe.toml").write_text(f'model = "{form}.onnx"\n{text}')
    done = dalidet("build", "--recipe", served[1] / "recipe.toml", "--out", tmp_path / "out")
    assert (done.status, cause in done.err) == (2, True), done.err
