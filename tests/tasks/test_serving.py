"""Models of each task through the live server, on both engines, against Ultralytics' own `predict`."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from dalidet.boxes import box_iou
from dalidet.builds.inventory import cards_in
from dalidet.client import Detections, Detector, predict
from dalidet.data.video import VideoWriter, frames
from tests.support.data.large_videos import SERVED, write_large_video
from tests.support.gateways import call, gateway_for, meters
from tests.support.models.task_models import OWN_NAMES, SIDE, build_tasks, predicted, red_cells
from tests.support.samples import encode
from tests.support.servers import SPARING, blocks, dalidet, plain_call, started

# Each with the number of objects that it must at least have.
PICTURES = {
    "usual": (red_cells(96, 160, 0.1), 15),
    "large": (red_cells(1440, 1152, 0.05), 10),
    "very wide": (red_cells(160, 1600, 0.3), 8),
    "empty": (red_cells(128, 160, 0), 0),
    "300 objects": (red_cells(SIDE, SIDE, 0.95), 300),
}
COMPILED = pytest.param("compiled", marks=pytest.mark.slow)
on_one_engine = pytest.mark.parametrize("served", ["onnx"], indirect=True)
for_each_task = pytest.mark.parametrize("task", OWN_NAMES)


@pytest.fixture(scope="module", params=["onnx", COMPILED])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    video = ["masks_detect_video"] if request.param == "compiled" else []
    repository = build_tasks(folder, engine=request.param, device=SPARING)
    with started(repository, only=[*(f"{task}_detect" for task in OWN_NAMES), *video]) as server:
        yield server, folder


@pytest.fixture(scope="module")
def gateway(served):
    with gateway_for(served[0].grpc_url, "--processes", "2") as address:
        yield address


def detected(server, task, file):
    with Detector(server.grpc_url, name=task) as detector:
        return detector.detect(file)


def assert_same(found, expected, side):
    """DALI and OpenCV may resize a pixel one level apart, which moves a shape by a little of a canvas pixel."""
    assert (len(found), found.shapes.name) == (len(expected), expected.shapes.name)
    if not len(found):
        return
    found, near = found[box_iou(expected.boxes_xyxy, found.boxes_xyxy).argmax(axis=1)], 0.05 * side / SIDE
    np.testing.assert_allclose(found.boxes_xyxy, expected.boxes_xyxy, atol=near)
    np.testing.assert_allclose(found.scores, expected.scores, atol=0.01)
    np.testing.assert_array_equal(found.class_ids, expected.class_ids)
    if found.keypoints is not None:
        assert (np.abs(found.keypoints - expected.keypoints) <= [near, near, 0.01]).all()
    elif found.oriented_boxes is not None:
        assert (np.abs(found.oriented_boxes - expected.oriented_boxes) <= [*[near] * 4, 0.01]).all()
    else:  # int8 turns a few pixels of these small, ragged masks
        iou = found.overlap(expected).diagonal()
        assert iou.mean() > 0.98 and iou.min() > 0.9


@for_each_task
@pytest.mark.parametrize("name", PICTURES)
def test_the_answer_is_that_of_ultralytics(served, task, name):
    (server, folder), (image, least) = served, PICTURES[name]
    expected = predicted(folder / f"{task}.onnx", image)
    assert len(expected) >= least if least else not len(expected)
    found = detected(server, task, encode(image))
    assert_same(found, expected, max(image.size))
    assert task != "masks" or found[:2].masks.shape == (min(least, 2), image.height, image.width)


@for_each_task
def test_a_picture_turned_by_exif_is_answered_upright(served, task):
    (server, folder), (image, _), exif = served, PICTURES["usual"], Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = encode(image.rotate(90, expand=True), "JPEG", quality=100, subsampling=0, exif=exif)
    upright = Image.fromarray(np.rot90(np.asarray(Image.open(io.BytesIO(file))), -1))
    assert_same(detected(server, task, file), predicted(folder / f"{task}.onnx", upright), SIDE)


@for_each_task
def test_a_batch_answers_each_picture_as_it_does_alone(served, task):
    files = [encode(image) for image, _ in PICTURES.values()]
    alone = [plain_call(served[0], f"{task}_detect", IMAGE=file) for file in files]
    assert len({sum(tensor.nbytes for tensor in answer.values()) for answer in alone}) == 1
    with ThreadPoolExecutor(10) as callers:
        together = list(callers.map(lambda file: plain_call(served[0], f"{task}_detect", IMAGE=file), files * 2))
    for answer, expected in zip(together, alone * 2, strict=True):
        for name, tensor in answer.items():
            np.testing.assert_allclose(tensor, expected[name], atol=1 if name == "MASK_LOGITS" else 0.01)
            assert (
                name not in ("KEYPOINTS", "ORIENTED_BOXES", "MASK_GRIDS")
                or not tensor[0, answer["COUNT"].item() :].any()
            )


@on_one_engine
def test_the_manuals_examples_give_the_same_mask(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PICTURES["large"][0].save("photo.jpg")
    names = {}
    for code in blocks("tasks.md", "python")[:2]:
        own = code.replace("Detector()", 'Detector("127.0.0.1:8001", name="masks")').replace(
            '"detect"', '"masks_detect"'
        )
        exec(own.replace("127.0.0.1:8001", served[0].grpc_url), names)
    assert names["mask"].sum() > 1000
    assert (names["mask"] != names["found"].masks[0]).sum() <= 2  # where a logit is 0 but for rounding


@pytest.mark.parametrize("served", [COMPILED], indirect=True)
def test_each_frame_of_a_video_has_its_masks(served, tmp_path):
    file = write_large_video(tmp_path / "a.mkv", SERVED[0], 20).read_bytes()
    answer = plain_call(served[0], "masks_detect_video", VIDEO=file, FRAMES=np.int32([[0, 19]]))
    frames = [{name.removeprefix("FRAME_"): rows[0, frame] for name, rows in answer.items()} for frame in (0, 1)]
    first, last = (Detections.from_outputs(frame, {}) for frame in frames)
    assert first[:1].masks.any() and last[:1].masks.any()
    assert first[:1].to_dicts() != last[:1].to_dicts()


@on_one_engine
@for_each_task
def test_detect_predict_and_the_gateway_carry_the_shapes(served, gateway, task, tmp_path):
    (server, folder), photo = served, tmp_path / "photo.png"
    PICTURES["usual"][0].save(photo)
    found = detected(server, task, photo).above(0.5)
    rows = json.loads(json.dumps(found.to_dicts()))
    assert rows[0][found.shapes.json_key] and cards_in(folder / "repository")[task].task == task
    done = dalidet("detect", photo, "--json", "--url", server.grpc_url, "--name", task)
    assert json.loads(done.out)[0]["detections"] == rows
    predict([photo], tmp_path / "out", url=server.grpc_url, name=task)
    assert json.loads((tmp_path / "out/predictions.jsonl").read_text())["detections"] == rows
    answer = call(gateway, f"/detect?model={task}", photo.read_bytes())[1]
    assert (answer["model"], answer["version"], answer["detections"]) == (task, 1, rows)
    with Detector(server.grpc_url, name=task) as detector:
        large = encode(red_cells(200, 300, 0.05))
        tiled = detector.detect(large, tile=True).above(0.5)
    assert len(call(gateway, f"/detect?model={task}&tile=true", large)[1]["detections"]) == len(tiled) > 0


@on_one_engine
def test_a_gateway_lists_the_models_of_a_server_that_has_no_default(served, gateway):
    listed, file = call(gateway, "/models")[1]["models"], encode(PICTURES["usual"][0])
    assert [(one["name"], one["task"], one["is_default"]) for one in listed] == [
        (task, task, False) for task in sorted(OWN_NAMES)
    ]
    assert call(gateway, "/health")[0] == 200
    for query in ("", "?model=mask", "?model=default"):
        status, answer = call(gateway, f"/detect{query}", file)
        assert (status, "its models are: keypoints, masks, oriented" in answer["error"]) == (404, True)
    assert call(gateway, "/detect?model=masks", file)[0] == 200
    counted = {key[1] for key, count in meters(gateway).items() if key[0] == "dalidet_best_score_count"}
    assert {"masks"} <= counted <= {"default", *OWN_NAMES}
    done = dalidet("detect", __file__, "--url", served[0].grpc_url, "--name", "mask")
    assert (done.status, "its models are: keypoints, masks, oriented" in done.err) == (2, True)


@on_one_engine
def test_a_gateways_name_and_thresholds_are_for_requests_that_name_no_other_model(served, tmp_path):
    (tmp_path / "none.json").write_text('{"min_score": 1}')
    file = encode(PICTURES["usual"][0])
    with gateway_for(served[0].grpc_url, "--name", "masks", "--thresholds", tmp_path / "none.json") as address:
        answers = [call(address, f"/detect{query}", file)[1] for query in ("", "?model=masks", "?model=oriented")]
    found = [(one["model"], bool(one["detections"])) for one in answers]
    assert found == [("masks", False), ("masks", False), ("oriented", True)]


@on_one_engine
def test_an_oriented_build_takes_the_labels_of_an_aerial_picture(served):
    for task, limit in (("oriented", 3000), ("masks", 300)):
        with Detector(served[0].grpc_url, name=task) as detector:
            assert detector.card.limits.max_boxes == limit


@on_one_engine
@pytest.mark.parametrize(("task", "flags"), [*((task, []) for task in OWN_NAMES), ("masks", ["--tile"])])
def test_objects_of_each_task_are_tracked_counted_and_drawn(served, task, flags, tmp_path):
    """One red cell moves to the right and one to the left, a cell in each frame."""
    with VideoWriter(tmp_path / "cells.mp4") as writer:
        for frame in range(12):
            cells = np.zeros((20, 20, 3), np.uint8)
            cells[4, 4 + frame, 0] = cells[14, 16 - frame, 0] = 255
            writer.write(cells.repeat(8, axis=0).repeat(8, axis=1), frame / 10)
    options = ["--url", served[0].grpc_url, "--name", task, "--line", "middle=80,0,80,160", "--draw", *flags]
    done = dalidet("predict", tmp_path / "cells.mp4", "--out", tmp_path / "out", *options)
    assert done.status == 0
    assert re.search(r"Line middle: left 1 \(\w+ 1\), right 1 \(\w+ 1\)", done.out)
    lines, events = (
        list(map(json.loads, (tmp_path / "out" / name).read_text().splitlines()))
        for name in ("predictions.jsonl", "events.jsonl")
    )
    found = Detections.concatenate([Detections.from_dicts(line["detections"]) for line in lines])
    [upper], [lower] = (set(found.track_ids[(found.boxes_xyxy[:, 1] < 80) == above].tolist()) for above in (1, 0))
    assert (len(found), found.shapes.name) == (24, task)
    assert [(one["frame"], one["direction"], one["track_id"]) for one in events] == [
        (6, "right", upper),
        (7, "left", lower),
    ]
    assert len(list(frames(tmp_path / "out/drawn/cells.boxes.mp4"))) == 12
