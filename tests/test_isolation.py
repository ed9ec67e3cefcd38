"""A bad request hurts no other, even in the same batch."""

import queue

import numpy as np
import pytest
import references
import tritonclient.grpc as triton
from samples import NO_BOXES, UNDECODABLE, boxes, jpeg, npy
from servers import editing, executions, plain_inputs, started, wait_for

from dalidet import InputError
from dalidet.client import Detections, Detector
from dalidet.pipelines import build_repository

GOOD = [jpeg(100 + 11 * index, 140, seed=index) for index in range(7)]


@pytest.fixture(scope="module", params=["onnx", "compiled"])
def patient(request, recipe, tmp_path_factory):
    """A server whose steps wait for a full batch, and the name of the step that decodes."""
    repository = build_repository(
        recipe.model_copy(update={"engine": request.param}), tmp_path_factory.mktemp("b") / "r"
    )
    decoder = "decode_image" if request.param == "onnx" else "detector"
    with editing(repository / decoder) as config:
        config.dynamic_batching.max_queue_delay_microseconds = 15_000_000
        config.instance_group[0].count = 1
    with started(repository, only=["evaluate", "detect"]) as server:
        yield server, decoder


@pytest.fixture(scope="module")
def alone(patient):
    """Each image's answer in a batch of its own copies."""
    return [detections_of(send_together(patient[0], [(image, NO_BOXES)] * 8)[0]) for image in GOOD]


def send_together(server, requests):
    answers = queue.Queue()
    with triton.InferenceServerClient(server.grpc_url) as client:
        for index, (image, labels) in enumerate(requests):
            client.async_infer(
                "evaluate",
                plain_inputs(IMAGE=image, LABELS=labels),
                lambda result, error, index=index: answers.put((index, error or result)),
            )
        return [answer for _, answer in sorted(answers.get(timeout=60) for _ in requests)]


def detections_of(result):
    return Detections(*(result.as_numpy(name)[0, :20] for name in ("BOXES", "SCORES", "CLASSES")))


@pytest.mark.parametrize(
    ("bad", "cause", "reaches_dali"),
    [
        ((UNDECODABLE, NO_BOXES), "its pixels cannot be decoded", True),
        ((jpeg()[:-2], NO_BOXES), "cut short", False),
        ((jpeg(), npy([[1, 2, np.nan, 4, 0]])), "NaN", False),
    ],
    ids=["found by decoding", "cut", "labels"],
)
def test_one_bad_request_among_seven_good_ones(patient, alone, bad, cause, reaches_dali):
    server, decoder = patient
    requests = [(image, npy(boxes(index, seed=index))) for index, image in enumerate(GOOD)]
    before = executions(server, decoder)
    # This takes the place in the batch of a request that an earlier step refuses.
    filler = [] if reaches_dali or decoder == "detector" else requests[:1]
    answers = send_together(server, [*requests[:5], bad, *requests[5:], *filler])[:8]

    refusal = answers.pop(5)
    assert cause in refusal.message()
    assert refusal.status() == "StatusCode.INVALID_ARGUMENT"
    for index, answer in enumerate(answers):
        references.assert_same_detections(detections_of(answer), alone[index], pixels=1, score=5e-3)
        np.testing.assert_array_equal(answer.as_numpy("TARGETS")[0, :index], boxes(index, seed=index))
    wait_for(lambda: (executions(server, decoder) - before).tolist() == [8, 1], 10)  # counted after the answer


def test_an_answer_does_not_depend_on_its_batch_mates(patient):
    server, _ = patient
    among_small = send_together(server, [(image, NO_BOXES) for image in [GOOD[0], *[jpeg(9, 9)] * 7]])[0]
    among_large = send_together(server, [(image, NO_BOXES) for image in [*[jpeg(900, 300)] * 7, GOOD[0]]])[7]
    references.assert_same_detections(detections_of(among_small), detections_of(among_large), pixels=1e-3, score=1e-5)


def test_the_client_reports_undecodable_pixels_as_the_files_fault(patient):
    with Detector(patient[0].grpc_url) as detector:
        answers = list(detector.detect_many([GOOD[0], UNDECODABLE, *GOOD[1:]]))
    assert [type(answer) for answer in answers] == [Detections, InputError, *[Detections] * 6]
