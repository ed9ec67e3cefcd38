"""Versions of a build, rolled forward and back under traffic."""

import json
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dalidet.builds.inventory import cards_in
from dalidet.cli.console import progress_bar
from dalidet.client import Detector, replay
from dalidet.pipelines import Recipe, build_repository
from dalidet.server import serve
from dalidet.thresholds import Thresholds, thresholds_for
from tests.support.gateways import call, gateway_for
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import jpeg, members_of, write_tar
from tests.support.servers import blocks, copy_of, dalidet, plain_call, wait_for

IMAGE = jpeg()


def answer(server, model="detect"):
    return plain_call(server, model, IMAGE=IMAGE)["SCORES"]


def is_same(scores, expected):
    return scores.shape == expected.shape and np.allclose(scores, expected, atol=1e-4)


def test_forward_and_back_during_a_replay(recipe, tmp_path):
    repository = build_repository(recipe.model_copy(update={"instances": 1}), tmp_path / "repository")
    # Other weights, another canvas and another normalisation: any mixture would give a third answer, or fail.
    yolo = save_onnx(tmp_path / "yolo.onnx", "raw", metadata={"names": str(list("abcde")), "imgsz": "[64, 96]"})
    second = ["--model", yolo, "--out", repository]
    shard = write_tar(tmp_path / "a.tar", members_of({str(key): (jpeg(seed=key), []) for key in range(8)}))
    answers, stop = [], threading.Event()

    def call_plainly():
        while not stop.wait(0.005):
            answers.append(answer(server))  # it never retries

    def call_the_gateway(query):
        heard = []
        while not stop.wait(0.005):
            heard.append(call(gateway, f"/detect?min_score=0{query}", jpeg(130, 170) if query else IMAGE))
        return heard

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
        gateway_for(server.grpc_url, "--timeout", "30") as gateway,
        ThreadPoolExecutor() as pool,
    ):
        old, client = answer(server), Detector(server.grpc_url)
        caller, replayer = pool.submit(call_plainly), pool.submit(replay_until_stopped)
        applications = [pool.submit(call_the_gateway, query) for query in ("", "&tile=true")]
        try:
            assert "a server is serving" in dalidet("build", *second).err
            assert "version 2, not yet live" in dalidet("build", *second, "--new-version").out
            assert "2 live" in roll(2).out
            new, cards = answer(server, "v2_detect"), cards_in(repository)
            client.detect(IMAGE)
            assert client.class_names == cards["v2"].class_names != cards["v1"].class_names
            listed = [(one["name"], one["version"], one["version_of"]) for one in call(gateway, "/models")[1]["models"]]
            assert listed == [("default", 2, None), ("v1", 1, "default"), ("v2", 2, "default")]
            assert [call(gateway, f"/detect?model=v{number}", IMAGE)[1]["version"] for number in (1, 2)] == [1, 2]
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

    for heard in (application.result() for application in applications):
        assert {(status, one.get("version")) for status, one in heard} == {(200, 1), (200, 2)}
        for version in (1, 2):
            found = [one["detections"] for _, one in heard if one["version"] == version]
            assert np.ptp([rows[0]["score"] for rows in found]) < 1e-3
            assert {row["class_name"] for rows in found for row in rows} <= {*cards[f"v{version}"].class_names.values()}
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
    assert (done.status, "has not loaded version 2" in done.err) == (2, True)
    assert "1 live" in dalidet("rollout", *where).out
    assert "no version 3, only 1, 2" in dalidet("rollout", 3, *where).err

    assert dalidet("rollout", 2, "--force", *where).status == dalidet("rollout", 1, "--remove", *where).status == 0
    video = ["detect_video", "detect_stream"] if cards_in(copy)[""].engine == "compiled" else []
    live = {path.name for path in copy.iterdir() if not path.name.startswith("v2_")}
    assert live == {"detect", "evaluate", "preprocess", *video}


@pytest.mark.slow
def test_deploy_mds_lines_run_as_a_script_and_thresholds_switch_with_the_version(
    checkpoint, recipe, shards, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    repository = build_repository(recipe.model_copy(update={"resize": None}), "default")  # which verify passes
    shutil.copytree(repository, "model_repository")
    Path("shards").symlink_to(shards)
    Path("a.jpg").write_bytes(IMAGE)
    weights = load_file(shutil.copytree(checkpoint, Path("retrained")) / "model.safetensors")
    weights["class_labels_classifier.bias"][0] += 1e-6  # other weights, with the same answers
    save_file(weights, "retrained/model.safetensors", {"format": "pt"})
    [script] = [block for block in blocks("deploy.md", "sh") if "--new-version" in block]

    with (
        serve("model_repository", grpc_port=0, http_port=0, metrics_port=0, watch=True) as server,
        gateway_for(server.grpc_url) as gateway,
    ):
        url, scores = ["--url", server.grpc_url], answer(server)[0]

        def kept(*flags, query=""):
            """How many detections `detect`, `predict` and the gateway give, which must be as many."""
            [detected] = json.loads(dalidet("detect", "a.jpg", *url, "--json", *flags).out)
            dalidet("predict", "a.jpg", *url, "--out", "found", *flags)
            predicted = json.loads(Path("found/predictions.jsonl").read_text())
            assert len(detected["detections"]) == len(predicted["detections"])
            wait_for(
                lambda: len(call(gateway, f"/detect{query}", IMAGE)[1]["detections"]) == len(predicted["detections"]),
                10,
            )
            return len(predicted["detections"])

        fingerprint, unfiltered = cards_in(repository)[""].fingerprint(), kept("--min-score", 0, query="?min_score=0")
        assert kept() == (scores >= 0.5).sum() != 1
        Path("first.json").write_text(json.dumps({"min_score": float(scores[:2].mean())}))
        assert dalidet("rollout", 1, "--thresholds", "first.json", *url).status == 0
        assert (kept(), kept("--min-score", 0, query="?min_score=0")) == (1, unfiltered)
        np.testing.assert_allclose(answer(server)[0], scores, atol=1e-4)

        for line in script.replace("127.0.0.1:8001", server.grpc_url).splitlines():
            _, command, *arguments = shlex.split(line, comments=True)
            done = dalidet(command, *arguments, *(url if command in ("verify", "replay") else []))
            assert done.status == 0, line + done.out + done.err
            assert ("Waiting for" in done.err) == (command == "verify")
            if "--thresholds" in arguments:
                assert kept() == kept_by_file(server, "trial/thresholds.json") != 1
                refused = dalidet("rollout", 2, "--thresholds", "live/thresholds.json")
                assert (refused.status, "chosen for other weights" in refused.err) == (2, True)
        assert kept() == 1
        assert json.loads(Path("live/metrics.json").read_text())["build"]["thresholds"]
        assert cards_in(Path("model_repository"))[""].fingerprint() == fingerprint


def kept_by_file(server, path):
    with Detector(server.grpc_url) as detector:
        return len(detector.detect(IMAGE).above(path))


def test_a_build_stores_thresholds_of_its_own_weights_only(tmp_path):
    build = ["build", "--model", save_onnx(tmp_path / "yolo.onnx", "raw"), "--out", tmp_path / "out"]
    file = tmp_path / "thresholds.json"
    file.write_text(json.dumps({"min_score": 0.3, "weights_sha256": "0"}))
    assert "chosen for other weights" in dalidet(*build, "--thresholds", file).err
    file.write_text(json.dumps({"min_score": 0.3, "classes": {"1": 0.7}}))
    assert dalidet(*build, "--thresholds", file).status == dalidet(*build, "--new-version").status == 0
    cards = cards_in(tmp_path / "out")
    assert [thresholds_for(cards[name]) for name in ("v1", "v2")] == [Thresholds(0.3, {1: 0.7}), Thresholds(0.5)]
    assert "version 2 has no thresholds" in dalidet("rollout", 2, "--model-repository", tmp_path / "out").err


@pytest.mark.parametrize("name", ["v2", "vv2"])
def test_a_name_that_is_not_loading_fails(server, shards, tmp_path, monkeypatch, name):
    monkeypatch.setattr("dalidet.client.rpc.fleet._NOTICING_S", 0.3)
    done = dalidet("replay", shards, "--url", server.grpc_url, "--name", name, "--out", tmp_path)
    assert (done.status, f"serves no model called {name}; its models are" in done.err) == (2, True)
    assert "Waiting for" not in done.err


def test_a_log_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("dalidet.cli.console._FIRST_LINE_S", 0.01)
    with progress_bar("Replaying") as show:
        show(1200, 5000)
        wait_for(lambda: "Replaying: 1,200 of 5,000, " in capsys.readouterr().err, 20)
        show(1300, 0)  # the total is not known
        wait_for(lambda: "Replaying: 1,300 done, " in capsys.readouterr().err, 20)
