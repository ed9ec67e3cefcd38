"""The three ensembles on the live server, against Pillow, NumPy and PyTorch."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dalidet import InputError
from dalidet.builds.inventory import cards_in
from tests.support import references
from tests.support.models.detectors import CLASS_NAMES
from tests.support.samples import NO_BOXES, boxes, jpeg, npy, picture, png
from tests.support.servers import descendants, executions, paused, plain_call, plain_inputs, proc_text

SIZES = [(90, 120), (120, 90), (128, 128), (1, 1), (3, 4000), (4000, 3), (333, 517), (127, 255)]


@pytest.mark.parametrize("size_hw", SIZES)
def test_pixels_match_pillow(detector, size_hw):
    pixels = detector.preprocess(png(*size_hw), NO_BOXES)["PIXELS"]
    difference = references.levels_apart(pixels, references.letterbox(picture(*size_hw)))
    # Pillow rounds to 8 bits between its two passes and DALI does not.
    assert difference.mean() < 0.3
    assert difference.max() < 2.1


def test_an_image_that_keeps_its_size_is_copied_while_its_neighbour_is_filtered(server):
    files = [png(128, 96), png(127, 96)]
    images = np.array([np.frombuffer(file.ljust(max(map(len, files)), b"\0"), np.uint8) for file in files])
    labels = np.array([np.frombuffer(NO_BOXES, np.uint8)] * 2)
    kept, filtered = plain_call(server, "preprocess", IMAGE=images, LABELS=labels)["PIXELS"]
    assert references.levels_apart(kept, references.letterbox(picture(128, 96))).max() < 0.2
    assert references.levels_apart(filtered, references.letterbox(picture(127, 96))).max() < 2.1


@pytest.mark.parametrize("count", [0, 1, 7, 300])
@pytest.mark.parametrize("size_hw", SIZES)
def test_boxes_follow_the_pixels(detector, size_hw, count):
    height, width = size_hw
    rows = boxes(count, height, width)
    outputs = detector.preprocess(png(*size_hw), npy(rows))

    new_width, new_height = references.letterbox_size(picture(*size_hw), (128, 128))
    scale = [new_width / width, new_height / height]
    np.testing.assert_allclose(outputs["GEOMETRY"], [height, width, *scale, 0, 0], rtol=1e-6)
    assert outputs["TARGET_COUNT"].tolist() == [count]
    np.testing.assert_allclose(outputs["CANVAS_TARGETS"][:count], rows * [*scale, *scale, 1], rtol=1e-5)
    assert outputs["CANVAS_TARGETS"].shape == (300, 5)
    assert (outputs["CANVAS_TARGETS"][count:] == -1).all()


@pytest.mark.parametrize("count", [0, 1, 300])
def test_targets_are_what_numpy_loads(server, count):
    labels = npy(boxes(count))
    outputs = plain_call(server, "evaluate", IMAGE=png(), LABELS=labels)
    assert outputs["TARGET_COUNT"].tolist() == [[count]]
    np.testing.assert_array_equal(outputs["TARGETS"][0, :count], np.load(io.BytesIO(labels)))
    assert (outputs["TARGETS"][0, count:] == -1).all()


@pytest.mark.parametrize("size_hw", SIZES)
def test_detections_match_pytorch(detector, checkpoint, repository, size_hw):
    image = png(*size_hw)
    width, height = references.letterbox_size(picture(*size_hw), (128, 128))
    mask = np.zeros((128, 128), np.int64)
    mask[:height, :width] = 1
    pixels = detector.preprocess(image, NO_BOXES)["PIXELS"]
    rows, columns = cards_in(repository)[""].shape_for(size_hw)  # the compiled engine leaves out most of the padding
    pixels, mask = pixels[:, :rows, :columns], mask[:rows, :columns]
    expected = references.library_detections(checkpoint, size_hw, pixel_values=pixels, pixel_mask=mask)
    references.assert_same_detections(detector.detect(image), expected, pixels=2e-3 * max(size_hw), score=5e-3)


def test_the_tiny_detector_depends_on_its_image(detector):
    with pytest.raises(AssertionError):
        references.assert_same_detections(
            detector.detect(png(seed=1)), detector.detect(png(seed=2)), pixels=2, score=0.02
        )


def test_outputs_have_the_public_shapes(server):
    outputs = plain_call(server, "detect", IMAGE=jpeg())
    assert {name: (array.dtype.name, array.shape) for name, array in outputs.items()} == {
        "BOXES": ("float32", (1, 100, 4)),
        "SCORES": ("float32", (1, 100)),
        "CLASSES": ("int32", (1, 100)),
        "COUNT": ("int32", (1, 1)),
    }
    assert outputs["COUNT"].tolist() == [[20]]
    assert (np.diff(outputs["SCORES"]) <= 0).all()
    assert (outputs["CLASSES"][0, 20:] == -1).all()


def test_http_gives_what_grpc_gives(server, detector):
    import tritonclient.http

    with tritonclient.http.InferenceServerClient(server.http_url) as client:
        result = client.infer("detect", plain_inputs(tritonclient.http, IMAGE=jpeg()))
    np.testing.assert_array_equal(result.as_numpy("BOXES")[0, :20], detector.detect(jpeg()).boxes_xyxy)


def test_requests_of_different_lengths_are_batched(server, detector):
    samples = [(jpeg(300 + 9 * index, 500, index), boxes(index % 5, seed=index)) for index in range(48)]
    alone = [detector.detect(image) for image, _ in samples]
    before = executions(server, "detector")
    workers = [pid for pid in descendants(server.pid) if "/detector/" in proc_text(pid, "cmdline")]
    with ThreadPoolExecutor(16) as pool:
        with paused(workers):  # on a fast machine one of them would be free for each request as it comes
            answers = pool.map(lambda sample: detector.evaluate(sample[0], npy(sample[1])), samples)
            time.sleep(0.5)
        together = list(answers)
    requests, batches = executions(server, "detector", since=before, at_least=48)
    assert batches < requests == 48
    for evaluation, expected, (_, rows) in zip(together, alone, samples, strict=True):
        references.assert_same_detections(evaluation.detections, expected, pixels=1, score=5e-3)
        np.testing.assert_array_equal(evaluation.targets, rows)


def test_one_request_may_hold_several_files_padded_with_zeros(server, detector):
    def stack(files):
        return np.array([np.frombuffer(file.ljust(max(map(len, files)), b"\0"), np.uint8) for file in files])

    images, rows = [jpeg(), png(200, 150), jpeg(50, 60)], [boxes(2), boxes(0), boxes(5, 50, 60)]
    outputs = plain_call(server, "evaluate", IMAGE=stack(images), LABELS=stack([npy(one) for one in rows]))
    assert outputs["TARGET_COUNT"].tolist() == [[2], [0], [5]]
    for index, image in enumerate(images):
        np.testing.assert_array_equal(outputs["TARGETS"][index, : len(rows[index])], rows[index])
        np.testing.assert_allclose(outputs["SCORES"][index, :20], detector.detect(image).scores, atol=5e-3)


@pytest.mark.parametrize(
    ("image", "labels", "cause"),
    [(jpeg()[:900], NO_BOXES, "IMAGE: the JPEG file is cut short"), (jpeg(), b"1,2,3,4,0", "LABELS: .* not a .npy")],
    ids=["image", "labels"],
)
def test_a_corrupt_file_is_named_and_the_next_request_succeeds(detector, image, labels, cause):
    with pytest.raises(InputError, match=cause):
        detector.evaluate(image, labels)
    assert len(detector.evaluate(jpeg(), npy(boxes(3))).targets) == 3


def test_the_client_learns_the_class_names_from_the_server(detector):
    assert detector.class_names == CLASS_NAMES
