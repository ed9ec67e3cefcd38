"""`detect_video` on the live server, through `predict` and for a plain caller. On a CPU the codec is VP9."""

import json

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from dalidet.client.predicting import procedure
from dalidet.data.video import frames
from dalidet.pipelines import Recipe, build_repository
from tests.support.data.large_videos import ALL, SERVED, by_pyav, collected, damaged, write_large_video
from tests.support.data.videos import write_video
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import encode
from tests.support.servers import executions, plain_call, started


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    model = str(save_onnx(folder / "yolo.onnx", "raw"))
    recipe = Recipe(model=model, engine="compiled", precision="fp32", max_batch_size=4, onnx={"antialias": True})
    with started(build_repository(recipe, folder / "repository"), only=["detect", "detect_video"]) as server:
        yield server


@pytest.fixture
def predict(compiled, monkeypatch, tmp_path):
    """Returns the lines, the failures, and how many stills and pieces the server has got."""
    monkeypatch.setitem(procedure._SENT_UNDECODED, "cpu", ALL)

    def run(*sources, **options):
        before = [executions(compiled, name) for name in ("detect", "detect_video")]
        procedure.predict(sources, tmp_path / "out", url=compiled.grpc_url, min_score=0, **options)
        after = [executions(compiled, name) for name in ("detect", "detect_video")]
        lines, failures = (
            [json.loads(line) for line in (tmp_path / "out" / name).read_text().splitlines()]
            for name in ("predictions.jsonl", "failures.jsonl")
        )
        return lines, failures, np.subtract(after, before)[:, 0].tolist()

    return run


def assert_as_on_the_client(server, lines, expected):
    assert [(one["frame"], one["time_s"], one["height"], one["width"]) for one in lines] == [
        (number, round(time_s, 6), *rgb.shape[:2]) for number, time_s, rgb in expected
    ]
    for line, (*_, rgb) in zip(lines[::5], expected[::5], strict=True):
        answer = plain_call(server, "detect", IMAGE=encode(Image.fromarray(rgb)))
        served = np.column_stack([answer["BOXES"][0], 50 * answer["SCORES"][0]])
        found = np.array([[*one["box_xyxy"], 50 * one["score"]] for one in line["detections"][:10]])
        assert np.median(np.abs(found[:, None] - served).max(axis=2).min(axis=1)) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("codec", SERVED)
def test_predict_sends_pieces_and_no_frame(compiled, predict, large_video, tmp_path, codec):
    turned = write_large_video(
        tmp_path / "turned.mp4", codec, 20, prepare=lambda stream: stream.set_display_rotation(90)
    )
    lines, failures, sent = predict(large_video(codec), turned)
    assert (failures, sent) == ([], [0, 4])
    upright = [(number, time_s, np.rot90(rgb)) for number, time_s, rgb in by_pyav(turned)]
    assert_as_on_the_client(compiled, lines, by_pyav(large_video(codec)) + upright)


@pytest.mark.slow
def test_a_cut_video_resumes_within_a_piece_and_fails_once(compiled, predict, large_video, tmp_path):
    def stop(done, _):
        if done == 10:
            raise KeyboardInterrupt

    cut = damaged(large_video(SERVED[0]), 170, tmp_path / "cut.mp4", cut=True)
    with pytest.raises(KeyboardInterrupt):
        predict(cut, every=3, on_progress=stop)
    lines, [failure], [stills, sent_pieces] = predict(cut, every=3)
    good, _, cause = collected(frames(cut, every=3))
    assert (failure["error"], sent_pieces, 0 < stills < 30) == (cause, 1, True)
    assert_as_on_the_client(compiled, lines, good)


@pytest.mark.slow
def test_the_client_decodes_a_piece_that_the_server_cannot(compiled, predict, tmp_path, caplog):
    path = write_video(tmp_path / "a.mp4", "h265")  # too small for NVDEC, and not a CPU's codec
    lines, failures, [stills, _] = predict(path)
    assert (failures, stills) == ([], len(lines))
    assert caplog.text.count("the client decodes what the server does not") == 1
    assert_as_on_the_client(compiled, lines, by_pyav(path))


@pytest.mark.slow
def test_a_plain_caller_sends_a_short_file(compiled, tmp_path):
    file = write_large_video(tmp_path / "a.mkv", SERVED[0], 20).read_bytes()
    some = plain_call(compiled, "detect_video", VIDEO=file, FRAMES=np.int32([[0, 1, 5, 19]]))
    each = plain_call(compiled, "detect_video", VIDEO=file, FRAMES=np.int32([range(20)]))
    assert {name: one.shape for name, one in some.items()} == {
        "FRAME_BOXES": (1, 4, 300, 4),
        "FRAME_SCORES": (1, 4, 300),
        "FRAME_CLASSES": (1, 4, 300),
        "FRAME_COUNT": (1, 4, 1),
    }
    np.testing.assert_allclose(some["FRAME_SCORES"], each["FRAME_SCORES"][:, [0, 1, 5, 19]], atol=2e-3)
    for _ in range(40):  # more than the workers hold, so a refusal must give its place back
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*VIDEO: the file is damaged"):
            plain_call(compiled, "detect_video", VIDEO=b"not a video" * 99, FRAMES=np.int32([[0]]))
