"""A bad request hurts no other, even in the same batch."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from dalidet import InputError
from dalidet.client import Detections, Detector
from dalidet.client.rpc.connection import Connection
from dalidet.client.rpc.dispatcher import Dispatcher, Pace
from dalidet.errors import NOT_FINITE
from dalidet.machine import gpu_count
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models.onnx.session import open_session
from tests.support import references
from tests.support.models.onnx_models import CANVAS_HW, save_onnx
from tests.support.samples import NO_BOXES, UNDECODABLE, as_pillow_shows, boxes, jpeg, npy, unfinished_jpegs
from tests.support.servers import COMPILED, SPARING, editing, executions, plain_call, plain_inputs, started

GOOD = [jpeg(100 + 11 * index, 140, seed=index) for index in range(7)]
ON_COMPILED = pytest.param("compiled", marks=() if gpu_count() else pytest.mark.slow)


@pytest.fixture(scope="module", params=["onnx", ON_COMPILED])
def patient(request, recipe, tmp_path_factory):
    """A server whose steps wait for a full batch, and the name of the step that decodes."""
    options = {"onnx": {"engine": "onnx"}, "compiled": COMPILED}[request.param]
    repository = build_repository(recipe.model_copy(update=options), tmp_path_factory.mktemp("b") / "r")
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
    return send_all(server, "evaluate", [{"IMAGE": image, "LABELS": labels} for image, labels in requests])


def send_all(server, model, requests):
    answers = queue.Queue()
    with triton.InferenceServerClient(server.grpc_url) as client:
        for index, inputs in enumerate(requests):
            client.async_infer(
                model,
                plain_inputs(**inputs),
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
    assert executions(server, decoder, since=before, at_least=8).tolist() == [8, 1]


def test_an_answer_does_not_depend_on_its_batch_mates(patient):
    server, _ = patient
    among_small = send_together(server, [(image, NO_BOXES) for image in [GOOD[0], *[jpeg(9, 9)] * 7]])[0]
    among_large = send_together(server, [(image, NO_BOXES) for image in [*[jpeg(900, 300)] * 7, GOOD[0]]])[7]
    references.assert_same_detections(detections_of(among_small), detections_of(among_large), pixels=1e-3, score=1e-5)


@pytest.mark.gpu
def test_an_unfinished_jpeg_shows_nothing_of_an_earlier_request(patient):
    server, files = patient[0], unfinished_jpegs()
    expected = send_together(server, [(as_pillow_shows(file), NO_BOXES) for file in files * 2])
    for _ in range(2):
        send_together(server, [(jpeg(seed=9), NO_BOXES)] * 8)
    answers = send_together(server, [(file, NO_BOXES) for file in files * 2])
    for answer, reference in zip(answers, expected, strict=True):
        references.assert_same_detections(detections_of(answer), detections_of(reference), pixels=1e-3, score=1e-5)


def test_the_client_reports_undecodable_pixels_as_the_files_fault(patient):
    with Detector(patient[0].grpc_url) as detector:
        answers = list(detector.detect_many([GOOD[0], UNDECODABLE, *GOOD[1:]]))
    assert [type(answer) for answer in answers] == [Detections, InputError, *[Detections] * 6]


def test_in_batches_that_overlap_each_request_gets_its_own_answer_or_error(tmp_path):
    file = save_onnx(tmp_path / "a.onnx", "raw")
    recipe = Recipe(model=str(file), engine="onnx", device=SPARING, max_batch_size=8)
    repository = build_repository(recipe, tmp_path / "repository")
    with editing(repository / "detector") as config:
        config.dynamic_batching.max_queue_delay_microseconds = 1_000_000
    pixels = np.random.default_rng(0).random((27, 1, 3, *CANVAS_HW), np.float32)  # the last three make a small batch
    pixels[11] = np.nan
    inputs = [{"PIXELS": one, "GEOMETRY": np.float32([[*CANVAS_HW, 1, 1, 0, 0]])} for one in pixels]
    with started(repository, only=["detector"]) as server:
        answers = send_all(server, "detector", inputs)
        assert executions(server, "detector", at_least=27)[1] == 4
    assert NOT_FINITE in answers.pop(11).message()
    alone = open_session(onnx.load(repository / "detector/1/model.onnx"))
    for answer, one in zip(answers, inputs[:11] + inputs[12:], strict=True):
        expected = Detections(*(rows[0, :20] for rows in alone.run(["BOXES", "SCORES", "CLASSES"], one)))
        references.assert_same_detections(detections_of(answer), expected, pixels=0.01, score=1e-4)


@pytest.mark.parametrize("patient", ["onnx"], indirect=True)
def test_a_step_that_knows_no_bundles_refuses_one(patient):
    with closing(Connection(patient[0].grpc_url)) as connection:
        call = connection.infer_bundle("detect", [{"IMAGE": GOOD[0]}] * 8, 20, build="")
        assert "not an image" in call.exception().details()


@pytest.mark.parametrize("patient", [ON_COMPILED], indirect=True)
@pytest.mark.parametrize("bad", [UNDECODABLE, jpeg()[:-2], b""], ids=["found by decoding", "cut", "empty"])
def test_samples_that_share_a_request_keep_their_own_answers_and_errors(patient, alone, bad):
    server, decoder = patient
    files = [*GOOD[:3], bad, *GOOD[3:], *GOOD, GOOD[0]]
    work = [(index, {"IMAGE": file, "LABELS": npy(boxes(index, seed=index))}) for index, file in enumerate(files)]
    before = executions(server, decoder)
    with closing(Connection(server.grpc_url)) as connection:
        dispatcher = Dispatcher([connection], connection.card(), "evaluate", Pace(32), bundles=True)
        outcomes = {outcome.tag: outcome for outcome in dispatcher.run(work)}
    assert isinstance(outcomes.pop(3).error, InputError) and len(outcomes) == 15
    for index, outcome in outcomes.items():
        found = Detections.from_outputs(outcome.outputs, {})[:20]
        references.assert_same_detections(found, alone[GOOD.index(files[index])], pixels=1, score=5e-3)
        np.testing.assert_array_equal(outcome.outputs["TARGETS"][:index], boxes(index, seed=index))
    assert executions(server, decoder, since=before, at_least=10).tolist() == [2 + 8, 3]  # the failed one's go alone


# As NVIDIA's backend does: every request of the batch gets DALI's own words, with no status of its own.
FAILS_WHOLE_BATCHES = """
import triton_python_backend_utils as pb_utils
from dalidet.server.backends import batches, dali_adapter

class TritonPythonModel(dali_adapter.TritonPythonModel):
    def load(self):
        self.config["default_model_filename"] = "model.dali"
        super().load()

    def execute(self, requests):
        try:
            return [*map(batches.response_of, self._run([*map(batches.inputs_of, requests)]))]
        except RuntimeError as error:
            failures = [pb_utils.TritonError(str(error), pb_utils.TritonError.UNKNOWN) for _ in requests]
            return [pb_utils.InferenceResponse(error=failure) for failure in failures]
"""


def test_where_a_damaged_file_fails_its_whole_batch_the_client_still_tells_whose_it_is(recipe, tmp_path):
    repository = build_repository(recipe.model_copy(update={"engine": "onnx"}), tmp_path / "repository")
    with editing(repository / "decode_image") as config:
        config.backend = "python"
        config.dynamic_batching.max_queue_delay_microseconds = 200_000  # so that retries meet again
    (repository / "decode_image/1/model.py").write_text(FAILS_WHOLE_BATCHES)
    files = [UNDECODABLE if index % 4 == 1 else GOOD[index % 7] for index in range(24)]
    with started(repository, only=["detect"], as_built=True) as server, Detector(server.grpc_url) as detector:
        expected = dict(zip(GOOD, detector.detect_many(GOOD), strict=True))
        with ThreadPoolExecutor(3) as callers:
            answers = list(callers.map(lambda _: list(detector.detect_many(files)), range(3)))
        with pytest.raises(InferenceServerException, match="Failed to decode"):
            plain_call(server, "detect", IMAGE=UNDECODABLE)
    for file, answer in zip(files * 3, itertools.chain(*answers), strict=True):
        if file is UNDECODABLE:
            assert (type(answer), "cannot be decoded" in str(answer)) == (InputError, True)
        else:
            references.assert_same_detections(answer, expected[file], pixels=1, score=5e-3)


@pytest.mark.parametrize("patient", ["onnx"], indirect=True)
def test_a_whole_batch_that_asks_for_too_few_outputs_does_not_crash_the_server(patient):
    server, decoder = patient
    answers, wanted = queue.Queue(), [triton.InferRequestedOutput("GEOMETRY")]
    with triton.InferenceServerClient(server.grpc_url) as client:
        for _ in range(8):
            inputs = plain_inputs(IMAGE_FILE=GOOD[0], SIZE=np.int32([[100, 140]]))
            client.async_infer(decoder, inputs, lambda result, error: answers.put(error), outputs=wanted)
        assert all("every output" in answers.get(timeout=60).message() for _ in range(8))
