"""What was written against a release, or stored with one, keeps working. `freeze.py` made the files in `releases/`."""

import functools
import http.server
import json
import shutil
import sqlite3
import tarfile
import threading
from contextlib import closing

import numpy as np
import pytest

from dalidet import __version__, client
from dalidet.builds.inventory import cards_in, read_configs
from dalidet.client import merge, replay, verify
from dalidet.loader import Loader
from dalidet.migrations.repository import current_config
from dalidet.pipelines import Recipe, build_repository
from tests.releases import surface
from tests.releases.freeze import SOURCES, watch_until_an_event, write_cameras
from tests.support.servers import ROOT, dalidet, started

RELEASES = sorted((ROOT / "tests/releases").glob("*.json"), reverse=True)
SCORES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ar100", "samples", "failed")

# What has changed on purpose: each promise, what took its place, and the words with which CHANGELOG.md says so.
BREAKS = {
    "dalidet.client.verify(strict by name = False)": ("dalidet.client.verify(strict by name = True)", "--no-strict"),
}


def release_name(path):
    return f"release {path.stem}"


# The newest come first, so that a release has the same place in both lists, and pytest starts its server once.
since_release_2 = pytest.mark.parametrize("release", RELEASES[:-1], ids=release_name, indirect=True, scope="module")


@pytest.fixture(scope="module", params=RELEASES, ids=release_name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def promised(release):
    return read(release)


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(release.with_suffix(".tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def url(stored):
    with started(stored / "onnx", as_built=True) as server:
        yield server.grpc_url


@pytest.fixture
def workplace(stored, tmp_path, monkeypatch):
    """A copy of what was stored, as the current folder: predictions name their sources by relative paths."""
    shutil.copytree(stored, tmp_path / "copy", ignore=shutil.ignore_patterns("compiled"))
    monkeypatch.chdir(tmp_path / "copy")
    return tmp_path / "copy"


def succeed(*arguments):
    done = dalidet(*arguments)
    assert done.status == 0, done.err
    return done


def predict_as_frozen(sources, out, url, *flags):
    return succeed("predict", *sources, "--out", out, "--url", url, "--thresholds", "replay/thresholds.json", *flags)


def read(path):
    return json.loads(path.read_text())


def lines_in(out):
    return [json.loads(line) for line in (out / "predictions.jsonl").read_text().splitlines()]


def files_in(folder):
    return {path.relative_to(folder): path for path in folder.rglob("[!.]*") if path.is_file()}


def missing(promised, found):
    return sorted(set(promised) - set(found))


def keys_of(value, prefix=""):
    """The path of every key in a JSON document."""
    if isinstance(value, list):
        return {path for item in value for path in keys_of(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, item in items for path in (f"{prefix}/{key}", *keys_of(item, f"{prefix}/{key}"))}


def assert_same_result(out, expected_out):
    found, expected = read(out / "metrics.json"), read(expected_out / "metrics.json")
    assert 0.05 < expected["ap"] < 0.95
    assert {key: found[key] for key in SCORES} == pytest.approx({key: expected[key] for key in SCORES}, abs=1e-4)
    assert found["data"]["fingerprint"] == expected["data"]["fingerprint"]
    assert missing(keys_of(expected), keys_of(found)) == []
    assert read(out / "ground_truth.json") == read(expected_out / "ground_truth.json")
    scores = ([one["score"] for one in read(folder / "detections.json")] for folder in (out, expected_out))
    np.testing.assert_allclose(*scores, atol=1e-4)


def assert_same_lines(out, expected_out):
    found, expected = lines_in(out), lines_in(expected_out)
    assert any(line["detections"] for line in expected)
    assert missing(keys_of(expected), keys_of(found)) == []
    for key in ("source", "frame", "time_s", "width", "height"):
        assert [line[key] for line in found] == [line[key] for line in expected]
    scores = ([one["score"] for line in lines for one in line["detections"]] for lines in (found, expected))
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert missing(keys_of(read(expected_out / "predict.json")), keys_of(read(out / "predict.json"))) == []


def test_every_public_name_argument_and_flag_is_still_there(promised):
    names = [BREAKS[name][0] if name in BREAKS else name for name in promised["python"]]
    assert missing(names, surface.python_names()) == []
    assert missing(promised["flags"], surface.flags()) == []


def test_every_break_is_in_the_changelog():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [name for name, (_, words) in BREAKS.items() if words not in changelog] == []


def test_a_removed_name_is_noticed(promised, monkeypatch):
    monkeypatch.setattr(client, "__all__", [name for name in client.__all__ if name != "merge"])
    monkeypatch.delattr(client.Detections, "above")
    lost = missing(promised["python"], surface.python_names())
    assert {"dalidet.client.merge", "dalidet.client.Detections.above"} < set(lost)


@pytest.mark.slow
def test_each_recipe_builds_the_same_models_and_tensors(promised, stored, tmp_path):
    for name, tensors in promised["tensors"].items():
        # The changelog's steps for callers that rely on the shape of PIXELS, or on 100 rows.
        upgrade = {"resize": "letterbox"} if name.startswith("detr") else {"max_detections": 100}
        repository = build_repository(Recipe.from_toml(stored / f"{name}.toml", **upgrade), tmp_path / name)
        assert missing(tensors, surface.tensors(repository)) == [], name


def test_the_onnx_repository_replays_the_shards_as_it_did(stored, url, tmp_path):
    replay(stored / "shards", tmp_path, url=url)
    assert_same_result(tmp_path, stored / "replay")


@pytest.mark.parametrize(  # the oldest needs every migration
    "release",
    [*(pytest.param(one, marks=pytest.mark.slow) for one in RELEASES[:-1]), RELEASES[-1]],
    ids=release_name,
    indirect=True,
    scope="module",
)
def test_the_compiled_repository_replays_the_shards_as_it_did(stored, tmp_path):
    with started(stored / "compiled", only=["evaluate"], as_built=True) as server:
        replay(stored / "shards", tmp_path, url=server.grpc_url)
    own = stored / "replay-compiled"  # release 1 has none, as its two engines gave the same answers
    assert_same_result(tmp_path, own if own.exists() else stored / "replay")


def test_an_interrupted_replay_resumes(stored, url, tmp_path):
    out, counts = shutil.copytree(stored / "interrupted", tmp_path / "out"), []
    replay(stored / "shards", out, url=url, on_progress=lambda done, _: counts.append(done))
    assert counts == list(range(6, 13))
    assert_same_result(out, stored / "replay")


def test_parts_merge_with_their_pictures(stored, tmp_path):
    merge([stored / "part-0", stored / "part-1"], tmp_path)
    assert_same_result(tmp_path, stored / "merged")
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") >= 6


def test_an_old_part_merges_with_a_new_one(stored, url, tmp_path):
    replay(stored / "shards", tmp_path / "part-1", url=url, part="1/2")
    merge([stored / "part-0", tmp_path / "part-1"], tmp_path / "out")
    assert_same_result(tmp_path / "out", stored / "merged")


def test_verify_gives_the_same_verdict_under_the_same_keys(stored, url, tmp_path):
    expected = read(stored / "verification/verify.json")
    verdict = verify(stored / "shards", tmp_path, url=url, reference=stored / "detr", strict=False)
    assert missing(keys_of(expected), keys_of(verdict)) == []
    assert (verdict["exit_status"] == 0, verdict["stage"]) == (expected["passed"], expected["stage"])
    for side in ("served", "reference"):
        assert verdict["ap"][side] == pytest.approx(expected["ap"][side], abs=1e-4)


def test_the_loader_reads_the_shards_with_the_repository(stored):
    with Loader(stored / "shards", stored / "onnx", batch_size=12) as loader:
        [batch] = loader
    assert int((batch.targets[..., 4] >= 0).sum()) == len(read(stored / "replay/ground_truth.json")["annotations"])


@since_release_2
def test_an_interrupted_tiled_replay_resumes(stored, url, tmp_path):
    out, counts = shutil.copytree(stored / "interrupted-tiled", tmp_path / "out"), []
    replay(stored / "shards", out, url=url, tile=True, on_progress=lambda done, _: counts.append(done))
    assert counts == list(range(6, 13))
    assert_same_result(out, stored / "tiled")


@since_release_2
def test_a_replay_replaces_finished_results(stored, workplace, url):
    succeed("replay", "shards", "--out", "replay-v2", "--url", url, "--tile")
    assert_same_result(workplace / "replay-v2", stored / "tiled")


@since_release_2
def test_merge_and_verify_replace_their_results(stored, workplace, url):
    succeed("merge", "tiled", "--out", "merged")
    assert_same_result(workplace / "merged", stored / "tiled")
    verify("shards", "verification", url=url, reference="detr", limit=2)
    assert read(workplace / "verification/verify.json") != read(stored / "verification/verify.json")


@since_release_2
@pytest.mark.parametrize("out", ["interrupted-in-shard", "interrupted-in-video"])
def test_an_interrupted_predict_resumes_and_keeps_its_drawings(stored, workplace, url, out):
    written = (workplace / out / "predictions.jsonl").read_bytes()
    drawn = {path: path.stat().st_mtime_ns for path in files_in(workplace / out / "drawn").values()}
    done = predict_as_frozen(SOURCES, out, url, "--draw")
    assert f"Resuming after {len(written.splitlines())} " in done.err
    assert (workplace / out / "predictions.jsonl").read_bytes().startswith(written)
    assert_same_lines(workplace / out, stored / "predicted")
    assert len(drawn) >= 3 and {path: path.stat().st_mtime_ns for path in drawn} == drawn
    assert files_in(workplace / out / "drawn").keys() == files_in(stored / "predicted/drawn").keys()


@since_release_2
def test_interrupted_runs_whose_names_hold_a_token_resume_without_it(workplace, url):
    """The journals are edited to what the release wrote for such URLs."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=workplace)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{web.server_port}"
        photo = f"{site}/photos/a.jpg#SECRET.jpg"
        with closing(sqlite3.connect("interrupted-in-shard/predict.sqlite")) as old, old:
            [(text,)] = old.execute("SELECT text FROM lines WHERE rowid = 1")
            old.execute("DELETE FROM lines")
            text = text.replace(b"photos/a.jpg", photo.encode())
            old.execute("INSERT INTO lines VALUES (?, 0, '', 0, ?)", (photo.encode(), text))
        (workplace / "interrupted-in-shard/predictions.jsonl").write_bytes(text)
        done = predict_as_frozen([photo, "photos/b.jpg"], "interrupted-in-shard", url, "--draw")
        assert "Resuming after 1 " in done.err
        shards = [f"{path.name}#SECRET" for path in sorted(workplace.glob("shards/*.tar"))]
        with closing(sqlite3.connect("interrupted/replay.sqlite")) as old, old:
            [(text,)] = old.execute("SELECT value FROM facts WHERE name = 'identity'")
            identity = json.loads(text) | {"data": [[name, None] for name in shards]}
            old.execute("UPDATE facts SET value = ? WHERE name = 'identity'", [json.dumps(identity)])
        done = succeed("replay", *(f"{site}/shards/{name}" for name in shards), "--out", "interrupted", "--url", url)
        assert "Resuming after 5 " in done.err
        web.shutdown()
    sources = [line["source"] for line in lines_in(workplace / "interrupted-in-shard")]
    assert sources == [f"{site}/photos/a.jpg", "photos/b.jpg"]
    written = [path for out in ("interrupted", "interrupted-in-shard") for path in (workplace / out).rglob("*")]
    assert [path for path in written if path.is_file() and b"SECRET" in path.read_bytes()] == []


@since_release_2
def test_a_predict_replaces_finished_results(stored, workplace, url):
    predict_as_frozen(SOURCES[1:], "predicted", url, "--draw", "--labels", "coco")
    assert_same_lines(workplace / "predicted", stored / "labelled")
    for folder in ("drawn", "labels"):
        assert files_in(workplace / "predicted" / folder).keys() == files_in(stored / "labelled" / folder).keys()
    predict_as_frozen(SOURCES, "labelled", url, "--draw", "--labels", "yolo")
    assert_same_lines(workplace / "labelled", stored / "predicted")
    assert sorted(path.name for path in (workplace / "labelled/labels").glob("[!.]*")) == [
        "data.yaml",
        "images",
        "labels",
    ]


@since_release_2
@pytest.mark.parametrize(
    ("out", "edited"), [("labelled", "labels/annotations.json"), ("predicted", "drawn/a.boxes.jpg")]
)
def test_a_predict_keeps_a_result_that_was_edited(workplace, url, out, edited):
    (workplace / out / edited).write_text("corrected")
    done = dalidet("predict", *SOURCES, "--out", out, "--url", url, "--draw", "--labels", "coco")
    assert done.status == 2 and edited in done.err
    assert (workplace / out / edited).read_text() == "corrected"


@pytest.mark.slow
@since_release_2
def test_the_cameras_go_on_in_their_folder_though_its_frames_were_moved_away(workplace, url):
    if not (workplace / "seen").exists():  # release 2 had no cameras
        write_cameras(url)
    kept = {path: path.read_text() for path in sorted(workplace.glob("seen/*/*.jsonl"))}
    before = [json.loads(line) for text in kept.values() for line in text.splitlines()]
    shutil.move(workplace / "seen/frames", workplace / "archive")
    after = watch_until_an_event(url)
    assert all(path.read_text().startswith(text) for path, text in kept.items() if path.parent.name != "frames")
    old, new = ([line for line in lines if line["type"] == "frame"] for lines in (before, after))
    assert missing(keys_of(old), keys_of(new)) == []
    assert new[0]["frame"] > old[-1]["frame"]
    gaps = [json.loads(line) for path in workplace.glob("seen/gaps/*") for line in path.read_text().splitlines()]
    assert {line["since"] for line in gaps if line["gap"] == "up"} == {None, old[-1]["time"]}
    old_ids, new_ids = ({one["track_id"] for line in lines for one in line["detections"]} for lines in (old, new))
    assert max(old_ids) < min(new_ids)


@since_release_2
def test_replays_compare_as_they_did(stored, workplace):
    flags = ["--max-drop", 0.99, "--shards", "shards", "--no-strict"]
    succeed("compare", "replay", "replay-v2", "--out", "compared-replays", *flags)
    found, expected = (read(folder / "compared-replays/compare.json") for folder in (workplace, stored))
    assert missing(keys_of(expected), keys_of(found)) == []
    for key in ("outcome", "ap_base", "ap_new", "difference"):
        assert found[key] == pytest.approx(expected[key], abs=1e-4), key
    assert found["interval"][1] == pytest.approx(expected["interval"][1], abs=1e-4)  # the lower end is in the changelog


@since_release_2
def test_predictions_compare_as_they_did(stored, workplace):
    succeed("compare", "predicted", "predicted-v2", "--out", "compared-predictions")
    found, expected = (read(folder / "compared-predictions/compare.json") for folder in (workplace, stored))
    assert missing(keys_of(expected), keys_of(found)) == []
    assert found["agreement"] == pytest.approx(expected["agreement"])


def test_an_old_replay_and_an_old_merge_compare_with_a_new_replay(stored, workplace, url):
    replay("shards", "new", url=url)
    for old in ("replay", "merged"):
        succeed("compare", old, "new", "--out", "compared")
        found = read(workplace / "compared/compare.json")
        assert found["ap_base"] == pytest.approx(read(stored / old / "metrics.json")["ap"], abs=1e-4)
        assert found["difference"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("base", ["replay", "again"])
def test_old_replays_compare_with_their_shards_moved(workplace, base):
    shutil.copytree("merged", "again")
    succeed("compare", base, "merged", "--out", "out", "--shards", "shards")
    found, expected = read(workplace / "out/compare.json"), read(workplace / "merged/metrics.json")
    assert (found["ap_base"], found["ap_new"]) == pytest.approx((expected["ap"],) * 2, abs=1e-6)
    assert found["new"]["latency_ms"] == expected["latency_ms"]


def test_compare_refuses_old_folders_that_do_not_fit(workplace):
    for arguments, cause in [
        (["interrupted", "--out", "refused"], "is unfinished"),
        (["part-0", "--out", "refused"], "not in the other"),
        (["shards", "--out", "refused"], "holds no results"),
        (["replay", "--out", "refused"], "as both"),
        (["merged", "--out", "refused", "--max-drop", 1], "1 point is 0.01"),
        (["merged", "--out", "merged"], "was not written by dalidet compare"),
    ]:
        done = dalidet("compare", "replay", *arguments)
        assert (done.status, cause in done.err) == (2, True), done.err
    assert not (workplace / "refused/compare.json").exists()


@since_release_2
def test_an_old_prediction_agrees_with_a_new_one_at_the_old_thresholds(stored, workplace, url):
    predict_as_frozen(SOURCES, "new", url)
    assert read(workplace / "new/predict.json")["min_score"] == read(stored / "replay/thresholds.json")["min_score"]
    succeed("compare", "predicted", "new", "--out", "compared")
    found = read(workplace / "compared/compare.json")["agreement"]
    boxes = sum(len(line["detections"]) for line in lines_in(stored / "predicted"))
    assert (found["shared"], found["only_base"], found["only_new"]) == (boxes, 0, 0)


@since_release_2
def test_an_old_version_is_rolled_out_and_the_other_removed(stored, workplace):
    assert "2 live" in succeed("rollout", 2, "--model-repository", "versions").out
    succeed("rollout", 1, "--remove", "--model-repository", "versions")
    with started(workplace / "versions", only=["evaluate"]) as server:
        replay("shards", "new", url=server.grpc_url)
    assert_same_result(workplace / "new", stored / "replay-v2")


@pytest.mark.slow
def test_a_new_version_goes_live_in_an_old_repository_and_back(stored, workplace):
    before = read_configs(workplace / "onnx")
    succeed("build", "--new-version", "--out", "onnx", "--model", "detr", "--device", "cpu")
    for number in (2, 1):
        assert f"{number} live" in succeed("rollout", number, "--model-repository", "onnx").out
    after = read_configs(workplace / "onnx")
    assert all(after[model].ensemble_scheduling == config.ensemble_scheduling for model, config in before.items())


def test_a_build_replaces_an_old_repository_only_if_that_has_receipts(stored, workplace):
    done = dalidet("build", "--recipe", "detr.toml", "--engine", "onnx", "--out", "onnx")
    if (stored / "onnx/detect/.dalidet-build.json").exists():
        assert (done.status, cards_in(workplace / "onnx")[""].libraries["dalidet"]) == (0, __version__)
    else:
        assert (done.status, "was not written by dalidet build" in done.err) == (2, True)
        assert read_configs(workplace / "onnx") == read_configs(stored / "onnx")


@since_release_2
def test_old_shards_and_pictures_have_no_receipts_and_are_replaced_only_once_deleted(stored, workplace, url):
    commands = {
        "shards": ["pack", "labelled/labels", "--out", "shards"],
        "detected": ["detect", "photos/a.jpg", "--url", url, "--draw", "detected"],
    }
    for folder, command in commands.items():
        done = dalidet(*command)
        assert (done.status, f"was not written by dalidet {command[0]}" in done.err) == (2, True)
        for name, path in files_in(stored / folder).items():
            assert (workplace / folder / name).read_bytes() == path.read_bytes()
            (workplace / folder / name).unlink()
        succeed(*command)


@since_release_2
def test_the_loader_resumes_in_mid_epoch(stored):
    saved = read(stored / "loader.json")
    with Loader(stored / "shards", stored / "onnx", **saved["options"]) as loader:
        loader.load_state_dict(saved["state"])
        following = [{"keys": list(batch.keys), "seeds": list(batch.seeds)} for batch in loader]
    assert len(following) == 4 and following == saved["following"]


def test_an_onnx_config_that_does_not_name_tf32_runs_without_it(tmp_path):
    config = current_config({"backend": "onnxruntime", "optimization": {}}, tmp_path)
    [cuda] = config["optimization"]["execution_accelerators"]["gpu_execution_accelerator"]
    assert cuda["parameters"] == {"use_tf32": "0"}
