"""A live source's runs add to one another, and to nothing else."""

import contextlib
import itertools
import json
import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest

from dalidet import InputError
from dalidet.client import predict
from dalidet.outputs import Outputs
from tests.client.runs.test_predict import decoded, lines, stop_at, write_video
from tests.client.test_reruns import results
from tests.support.samples import jpeg
from tests.support.servers import DALIDET, dalidet, wait_for


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    """The address of an endless transport stream, for one viewer after another."""
    video = write_video(tmp_path_factory.mktemp("camera") / "a.ts").read_bytes()

    def play(viewer):
        with contextlib.suppress(OSError), viewer:
            while True:
                viewer.sendall(video)
                time.sleep(0.02)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=play, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def record(server, camera, tmp_path):
    def run(count=2, source=camera, **options):
        return predict(source, tmp_path / "out", url=server.grpc_url, on_progress=stop_at(count), **options)

    return run


def assert_rising(out):
    for key in ("frame", "time_s"):
        assert all(first[key] < second[key] for first, second in itertools.pairwise(lines(out)))


def edit_summary(out, change):
    summary = json.loads((out / "predict.json").read_text())
    change(summary)
    (out / "predict.json").write_text(json.dumps(summary))
    Outputs(out, "predict").sign(["predict.json"])


def test_a_service_that_is_killed_or_stopped_adds_to_its_lines(server, camera, tmp_path):
    out, file, kept = tmp_path / "out", tmp_path / "out/predictions.jsonl", b""
    command = [DALIDET, "predict", camera, "--out", out, "--url", server.grpc_url, "--draw", "--every", "2"]
    for stop in (signal.SIGKILL, signal.SIGTERM):
        wanted = kept.count(b"\n") + 30
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                wait_for(lambda wanted=wanted: file.exists() and file.read_bytes().count(b"\n") >= wanted)
            finally:
                process.send_signal(stop)
            said = process.communicate(timeout=60)[0]
        assert file.read_bytes().startswith(kept)
        if stop == signal.SIGKILL:
            kept = file.read_bytes()
            file.write_bytes(kept + kept[:40])  # a torn line
    found, summary = lines(out), json.loads((out / "predict.json").read_text())
    assert_rising(out)
    assert (process.returncode, summary["finished"], summary["items"]) == (0, True, len(found))
    assert all(line["frame"] % 2 == 0 for line in found)
    assert f"Wrote {summary['last_run']['items']} lines" in said
    killed, stopped = (len(decoded(path)) for path in sorted((out / "drawn").iterdir()))
    assert killed > 0 and stopped >= 29


def test_times_count_the_pause_between_two_runs(record, tmp_path):
    out = tmp_path / "out"
    record()
    edit_summary(out, lambda summary: summary["live"].update(started="2020-01-01T00:00:00+00:00"))
    record(1)
    assert lines(out)[-1]["time_s"] == pytest.approx(time.time() - 1_577_836_800, abs=60)
    edit_summary(out, lambda summary: summary["live"].update(started="2999-01-01T00:00:00+00:00"))  # a clock set back
    summary = record(1)
    assert (summary["items"], summary["last_run"]["items"]) == (4, 1)
    assert_rising(out)


def test_numbers_go_on_after_the_file_is_rotated(record, tmp_path):
    out = tmp_path / "out"
    record()
    last = lines(out)[-1]
    shutil.move(out / "predictions.jsonl", tmp_path)
    record(1)
    assert [line["frame"] > last["frame"] for line in lines(out)] == [True]


def test_a_recording_of_release_2_is_added_to(record, tmp_path):
    record()
    edit_summary(tmp_path / "out", lambda summary: [summary.pop("live"), summary.pop("last_run")])
    assert record()["items"] == 4
    assert_rising(tmp_path / "out")


def test_a_recording_holds_no_secret_and_one_of_release_2_gains_none(record, camera, tmp_path):
    out, source = tmp_path / "out", f"{camera}/5nPr7RCmueGTKMP7?channel=2&user=me@corp&token=SECRET"
    name = record(source=source, draw=True)["live"]["source"]
    written = b"".join(path.name.encode() + path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert (name.endswith("?channel=2"), b"SECRET" in written, b"5nPr" in written) == (True, False, False)
    edit_summary(out, lambda summary: [summary.pop("live"), summary.pop("last_run")])
    file = out / "predictions.jsonl"
    file.write_text(file.read_text().replace(name, source.partition("?")[0]))
    record(source=source)
    assert [line["source"] for line in lines(out)][2:] == [name] * 2


def test_a_failed_start_does_not_fail_the_next(server, record, camera, tmp_path, monkeypatch):
    def refuse(*_):
        raise InputError("it is off")

    record()
    with monkeypatch.context() as patch:
        patch.setattr("dalidet.data.video.live._connect", refuse)
        assert dalidet("predict", camera, "--out", tmp_path / "out", "--url", server.grpc_url).status == 1
    summary = record()
    assert (summary["items"], summary["failed"], summary["last_run"]["failed"]) == (4, 1, 0)


def test_a_recording_is_not_mixed_with_or_replaced_by_anything_else(server, record, camera, tmp_path):
    out, photo = tmp_path / "out", tmp_path / "a.jpg"
    photo.write_bytes(jpeg())
    record(source=f"{camera}?channel=1&token=old")
    assert record(source=f"{camera}?channel=1&token=new")["items"] == 4
    before = results(out)
    for options, message in [
        ({"source": f"{camera}/other"}, "of another source"),
        ({"source": f"{camera}?channel=2&token=new"}, "of another source"),
        ({"source": f"{camera}?channel=1&view=left&token=new"}, "of another stream"),
        ({"source": f"{camera}?channel=1&token=new", "min_score": 0.1}, r"of other options \(min_score\)"),
        ({"source": photo}, f"holds a recording of {camera}"),
    ]:
        with pytest.raises(InputError, match=message):
            record(**options)
        assert results(out) == before
    edit_summary(out, lambda summary: summary["build"].update(weights_sha256="0" * 64))
    with pytest.raises(InputError, match="of other model settings or weights"):
        record(source=f"{camera}?channel=1&token=new")
    assert predict(photo, out, url=server.grpc_url, restart=True)["items"] == len(lines(out)) == 1


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_live_source_leaves_a_prediction_of_files_alone(server, record, shards, tmp_path, is_finished):
    out = tmp_path / "out"
    with contextlib.suppress(KeyboardInterrupt):
        predict(shards / "val-33.tar", out, url=server.grpc_url, on_progress=None if is_finished else stop_at(2))
    before = results(out), sorted(out.iterdir())
    with pytest.raises(InputError, match="holds a prediction of files"):
        record()
    assert (results(out), sorted(out.iterdir())) == before
    assert record(restart=True)["items"] == len(lines(out)) == 2
