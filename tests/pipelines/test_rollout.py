"""Versions of a build, rolled forward and back under traffic."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dalidet.builds.inventory import cards_in
from dalidet.client import Detector, replay
from dalidet.pipelines import Recipe, build_repository
from dalidet.server import serve
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import jpeg, members_of, write_tar
from tests.support.servers import copy_of, dalidet, plain_call, wait_for

IMAGE = jpeg()


def answer(server, model="detect"):
    return plain_call(server, model, IMAGE=IMAGE)["SCORES"]


def is_same(scores, expected):
    return scores.shape == expected.shape and np.allclose(scores, expected, atol=1e-4)


def test_forward_and_back_during_a_replay(recipe, tmp_path):
    repository = build_repository(recipe, tmp_path / "repository")
    # Other weights, another canvas and another normalisation: any mixture would give a third answer, or fail.
    yolo = save_onnx(tmp_path / "yolo.onnx", "raw", metadata={"names": str(list("abcde")), "imgsz": "[64, 96]"})
    second = ["--model", yolo, "--out", repository]
    shard = write_tar(tmp_path / "a.tar", members_of({str(key): (jpeg(seed=key), []) for key in range(8)}))
    answers, stop = [], threading.Event()

    def call_plainly():
        while not stop.wait(0.005):
            answers.append(answer(server))  # it never retries

    def replay_until_stopped():
        results = []
        while not stop.is_set():
            results.append(replay(shard, tmp_path / "out", url=server.grpc_url, repeat=25, on_progress=pause))
        return results

    def pause(*_):
        stop.wait(0.02)

    def roll(*arguments):
        done = dalidet("rollout", *arguments, "--model-repository", repository, "--url", server.grpc_url)
        seen = len(answers)
        wait_for(lambda: len(answers) > seen + 20 or caller.done())
        return done

    with (
        serve(repository, grpc_port=0, http_port=0, metrics_port=0, watch=True) as server,
        ThreadPoolExecutor() as pool,
    ):
        old, client = answer(server), Detector(server.grpc_url)
        caller, replayer = pool.submit(call_plainly), pool.submit(replay_until_stopped)
        try:
            assert "a server is watching" in dalidet("build", *second).err
            assert "version 2, not yet live" in dalidet("build", *second, "--new-version").out
            assert "2 live" in roll(2).out
            new, cards = answer(server, "v2_detect"), cards_in(repository)
            client.detect(IMAGE)
            assert client.class_names == cards["v2"].class_names != cards["v1"].class_names
            assert cards["v2"].scheduling.max_batch_size == recipe.max_batch_size  # inherited
            assert "version 2 is live" in roll(2, "--remove").err
            assert "1 live" in roll(1).out
            assert roll(2, "--remove").status == 0
            assert "holds versions of this build" in dalidet("build", *second).err
        finally:
            stop.set()
            client.close()
        caller.result()
        results = replayer.result()

    versions = [1 if is_same(one, old) else 2 if is_same(one, new) else 0 for one in answers]
    assert (old.shape, new.shape) == ((1, 100), (1, 300))  # which needed no --force
    assert [version for index, version in enumerate(versions) if not index or version != versions[index - 1]] == [
        1,
        2,
        1,
    ]
    assert all(
        (one["answered"], one["failed"], one["failed_repeats"], one["retries"]) == (200, 0, 0, 0) for one in results
    )
    assert any("the model changed during the replay" in " ".join(one["warnings"]) for one in results)


def test_a_version_that_the_server_has_not_loaded_does_not_go_live(repository, server, tmp_path):
    copy = copy_of(repository, tmp_path)
    build_repository(
        Recipe(model=str(save_onnx(tmp_path / "yolo.onnx", "raw")), label_format="xywh"), copy, new_version=True
    )
    where = ["--model-repository", copy]
    assert "has another label_format" in dalidet("rollout", 2, *where).err
    done = dalidet("rollout", 2, "--force", *where, "--url", server.grpc_url, "--timeout", 0.3)
    assert (done.status, "has not taken up version 2" in done.err) == (2, True)
    assert "1 live" in dalidet("rollout", *where).out
    assert "no version 3, only 1, 2" in dalidet("rollout", 3, *where).err

    assert dalidet("rollout", 2, "--force", *where).status == dalidet("rollout", 1, "--remove", *where).status == 0
    assert {path.name for path in copy.iterdir() if not path.name.startswith("v2_")} == {
        "detect",
        "evaluate",
        "preprocess",
    }
