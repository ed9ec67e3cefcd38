"""Lost servers, killed clients, full disks and overload."""

import json
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from tritonclient.utils import InferenceServerException

from dalidet import InputError, ServerError
from dalidet.client import Detector, replay
from dalidet.pipelines import build_repository
from tests.support.samples import NO_BOXES, boxes, jpeg, members_of, npy, png, write_tar
from tests.support.servers import DALIDET, killed_under_a_request, plain_call, run, started, wait_for

NEEDED = ["detect", "evaluate"]


def assert_same_result(metrics, baseline):
    assert (metrics["samples"], metrics["failed"]) == (40, 0)
    assert metrics["data"]["fingerprint"] == baseline["data"]["fingerprint"]
    assert metrics["ap"] == pytest.approx(baseline["ap"], abs=1e-6)


def interrupted_at(count):
    def progress(done, _):
        if done == count:
            raise KeyboardInterrupt

    return progress


def test_replay_rides_out_a_restart_and_a_frozen_server_meets_the_deadline(repository, shards, baseline, tmp_path):
    with started(repository, only=NEEDED) as server, ExitStack() as stack:
        first_pid = server.pid
        with killed_under_a_request(server, after=15):
            metrics = replay(shards, tmp_path, url=server.grpc_url)
        assert_same_result(metrics, baseline)
        assert metrics["retries"] > 0

        wait_for(lambda: server.pid != first_pid)
        with Detector(server.grpc_url, timeout_s=0.5) as detector:
            os.kill(server.pid, signal.SIGSTOP)
            stack.callback(os.kill, server.pid, signal.SIGCONT)
            with pytest.raises(ServerError, match=r"no answer within 0\.5 s"):
                detector.detect(jpeg())


def test_a_killed_replay_resumes_to_the_same_metrics(server, shards, baseline, tmp_path):
    program = f"""
import os, time
from dalidet.client import replay
def progress(done, total):
    time.sleep(0.3 * (done == 12))
    if done == 25: os.kill(os.getpid(), 9)
replay({str(shards)!r}, {str(tmp_path)!r}, url={server.grpc_url!r}, on_progress=progress)
"""
    assert run(sys.executable, "-c", program).status == -signal.SIGKILL
    assert not (tmp_path / "metrics.json").exists()
    counts = []
    metrics = replay(shards, tmp_path, url=server.grpc_url, on_progress=lambda done, _: counts.append(done))
    assert_same_result(metrics, baseline)
    assert counts[0] > 12
    assert counts[-1] == metrics["answered"] == 40


def test_ctrl_c_leaves_the_results_before_and_resumes(server, shards, baseline, tmp_path):
    earlier = replay(shards, tmp_path, url=server.grpc_url, limit=5)
    with pytest.raises(KeyboardInterrupt):
        replay(shards, tmp_path, url=server.grpc_url, on_progress=interrupted_at(20))
    assert json.loads((tmp_path / "metrics.json").read_text()) == earlier
    assert_same_result(replay(shards, tmp_path, url=server.grpc_url), baseline)


@pytest.mark.parametrize("room", [20_000, 70_000])
def test_a_full_disk_is_an_error_and_the_replay_can_be_finished(server, shards, baseline, tmp_path, room):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = run(DALIDET, "replay", shards, "--url", server.grpc_url, "--out", tmp_path, preexec_fn=limit_file_size)
    assert (done.status, done.err.count("\n")) == (2, 1), done.err
    assert not list(tmp_path.glob("*.json*"))
    assert_same_result(replay(shards, tmp_path, url=server.grpc_url), baseline)


@pytest.fixture(scope="module")
def strict(recipe, tmp_path_factory):
    """A server with low limits and a short queue."""
    limits = {"max_file_bytes": 200_000, "max_pixels": 4_000_000, "max_boxes": 6}
    small = recipe.model_copy(update={**limits, "max_queue_size": 2, "max_batch_size": 1})
    with started(
        build_repository(small, tmp_path_factory.mktemp("strict") / "r"), only=NEEDED, as_built=True
    ) as server:
        yield server


def test_resuming_against_other_data_or_another_model_is_refused(server, strict, labelled, tmp_path):
    members, out = members_of(labelled), tmp_path / "out"
    shard = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(KeyboardInterrupt):
        replay(shard, out, url=server.grpc_url, on_progress=interrupted_at(20))
    with pytest.raises(InputError, match="unfinished run of other model"):
        replay(shard, out, url=strict.grpc_url)
    with pytest.raises(InputError, match="unfinished run of other data"):
        replay(write_tar(tmp_path / "b.tar", members), out, url=server.grpc_url)
    write_tar(shard, members | {"00003.jpg": jpeg()})
    with pytest.raises(InputError, match=r"other data \(sample 00003 differs\)"):
        replay(shard, out, url=server.grpc_url)
    assert replay(shard, out, url=server.grpc_url, restart=True)["answered"] == 40


def test_overload_is_refused_and_the_client_backs_off(strict, shards, baseline, tmp_path):
    image = jpeg(1200, 1200)

    def call(_):
        try:
            plain_call(strict, "evaluate", IMAGE=image, LABELS=NO_BOXES)
        except InferenceServerException as error:
            return error.status(), "Exceeds maximum queue size" in error.message()

    with ThreadPoolExecutor(32) as callers:
        assert set(callers.map(call, range(96))) == {None, ("StatusCode.UNAVAILABLE", True)}
    metrics = replay(shards, tmp_path, url=strict.grpc_url, concurrency=40, timeout_s=10, patience_s=30)
    assert_same_result(metrics, baseline)
    assert metrics["retries"] > 0
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics


@pytest.mark.parametrize(
    ("image", "labels", "cause"),
    [
        (jpeg().ljust(200_001, b"\0"), NO_BOXES, r"200,001 bytes and the limit \(max_file_bytes\) is 200,000"),
        (png(2001, 2000)[:999], NO_BOXES, r"2000 x 2001 pixels and the limit \(max_pixels\) is 4,000,000"),
        (jpeg(), npy(boxes(7)), r"7 boxes and the limit \(max_boxes\) is 6"),
    ],
    ids=["bytes", "pixels", "boxes"],
)
def test_limits_are_adjustable_and_hold_for_a_plain_caller(strict, image, labels, cause):
    with pytest.raises(InferenceServerException, match=cause):
        plain_call(strict, "evaluate", IMAGE=image, LABELS=labels)
    at_the_limit = plain_call(strict, "evaluate", IMAGE=jpeg().ljust(200_000, b"\0"), LABELS=npy(boxes(6)))
    assert at_the_limit["TARGET_COUNT"].tolist() == [[6]]
