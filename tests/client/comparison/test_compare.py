"""`dalidet compare`, on simulated replays and on the live server's."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from dalidet.client import compare, merge, replay
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.bootstrap import draw_weights, resampled_ap, student_t
from dalidet.client.runs.finished import Run
from dalidet.client.runs.records import Error, Fault
from tests.support import references
from tests.support.data.videos import write_video
from tests.support.pages import packed
from tests.support.programs.false_alarms import simulate
from tests.support.samples import jpeg
from tests.support.servers import dalidet
from tests.support.simulated import detected, only, run_of, scenes, write_replay

HOSTILE = "<b>@me</b> | *[x](y)* `z`"
NAMES = dict(enumerate(["person", "Traffic Light", HOSTILE, *(f"thing {number}" for number in range(17))]))


@pytest.fixture(scope="module")
def records():
    random = np.random.default_rng(0)
    return detected(random, scenes(random, 150, len(NAMES)), len(NAMES))


@pytest.fixture(scope="module")
def base(records, tmp_path_factory):
    return write_replay(tmp_path_factory.mktemp("base"), run_of(records, NAMES))


def compared(base, new, out, *flags):
    done = dalidet("compare", base, new, "--out", out, *flags)
    assert done.status < 2, done.err
    result = json.loads((out / "compare.json").read_text())
    assert result["passed"] is {"passed": True, "not settled": False, "failed": False, None: None}[result["outcome"]]
    assert done.status == (result["passed"] is False) or "--no-strict" in flags
    return done, result


def refusal(base, new, out, *flags):
    done = dalidet("compare", base, new, "--out", out, *flags)
    assert (done.status, list(out.glob("[!.]*"))) == (2, [])
    return done.err


def test_the_aps_are_pycocotools_and_a_merged_folder_gives_the_same(records, base, tmp_path):
    new = write_replay(tmp_path / "new", run_of(detected(np.random.default_rng(1), records, len(NAMES)), NAMES))
    done, result = compared(base, new, tmp_path / "out")
    for side, folder in (("ap_base", base), ("ap_new", new)):
        expected = references.coco_stats(folder / "ground_truth.json", folder / "detections.json")
        assert [result[side], *(one[side] for one in result["by_size"])] == pytest.approx([expected[0], *expected[3:6]])
    low, high = result["interval"]
    assert low < 0 < high
    assert (done.status, result["outcome"], "do not rule out a loss" in done.out) == (1, "not settled", True)
    assert compared(base, new, tmp_path / "out", "--no-strict")[0].status == 0
    assert compared(base, new, tmp_path / "out", "--max-drop", 0.1)[1]["outcome"] == "passed"
    assert "so no loss could be beyond" in compared(base, new, tmp_path / "out", "--max-drop", 0.5)[0].out

    merge([new], tmp_path / "merged")
    assert {path.name for path in new.glob("[!.]*")} == {path.name for path in tmp_path.glob("merged/[!.]*")}
    merged = compare(str(base), str(tmp_path / "merged"), str(tmp_path / "out"))
    assert json.loads(json.dumps(merged)) == json.loads((tmp_path / "out/compare.json").read_text())
    assert (merged["ap_new"], *merged["interval"]) == pytest.approx((result["ap_new"], low, high), abs=1e-6)


@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_a_resample_by_size_scores_as_its_images_do(records, size):
    some = [
        dataclasses.replace(one, detections=untied(one.detections, index)) for index, one in enumerate(records[:40])
    ]
    weights = draw_weights(40)[:2]
    for drawn, ap in zip(weights, resampled_ap(tabulate(some, NAMES, None), weights, size), strict=True):
        expected = score(tabulate([some[index] for index in np.repeat(range(40), drawn)], NAMES, None)).accuracy
        assert ap == pytest.approx(getattr(expected, f"ap_{size}"), abs=1e-9)


def untied(found, seed):
    return dataclasses.replace(found, scores=np.sort(np.random.default_rng(seed).random(len(found)))[::-1])


def test_a_planted_loss_in_one_class_is_caught_and_named(records, base, tmp_path):
    spoilt = only(records, lambda found: (found.class_ids != 2) | (found.scores < 0.3))
    new = write_replay(tmp_path / "new", run_of(spoilt, NAMES))
    done, result = compared(base, new, tmp_path / "out", "--max-drop", 0.03)
    assert (result["outcome"] != "failed", f"Possible loss in {HOSTILE} (-" in done.out) == (True, True)
    assert [one["name"] for one in result["by_class"] if one["difference"] or one["lost"] > 15] == [HOSTILE]

    done, result = compared(
        base, new, tmp_path / "out", "--max-drop", 0.04, "--class", HOSTILE, "--class", "traffic_light"
    )
    assert (done.status, result["outcome"], f" in {HOSTILE} (95%" in result["reasons"][0]) == (1, "failed", True)
    assert [one["outcome"] for one in result["by_class"] if one["outcome"]] == ["failed", "passed"]
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "out/summary.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert f"AP of {HOSTILE}" in [child.content.replace("\u2060", "") for child in inline]
    page = packed(tmp_path / "out/report.html")
    before, after = page["figures"][page["galleries"]["cases"]["figures"][0]]["panels"]
    for panel, kind in ((before, "found"), (after, "lost")):
        assert [kind, HOSTILE] in [[page["words"][word] for word in mark[:2]] for mark in panel["marks"]]

    assert "no object of that class" in refusal(base, new, tmp_path / "out", "--class", "unicorn")


def test_the_loss_of_a_frequent_class_is_confirmed_unasked_and_shows_overall(records, base, tmp_path):
    new = write_replay(tmp_path / "new", run_of(only(records, lambda found: found.class_ids != 0), NAMES))
    done, result = compared(base, new, tmp_path / "out", "--max-drop", 0.005)
    assert (done.status, result["interval"][1] < -0.005, "Failed: the new model is worse" in done.out) == (
        1,
        True,
        True,
    )
    assert [(one["name"], one["confirmed"]) for one in result["by_class"] if one["confirmed"]] == [("person", "loss")]
    done, result = compared(new, base, tmp_path / "out")
    assert (result["outcome"], "Confirmed gain in person (+" in done.out) == ("passed", True)


def test_a_confirmed_loss_in_a_class_that_was_not_named_fails(records, base, tmp_path):
    new = write_replay(tmp_path / "new", run_of(only(records, lambda found: found.class_ids != 0), NAMES))
    done, result = compared(base, new, tmp_path / "out", "--max-drop", 0.1, "--no-strict")
    assert (done.status, result["outcome"], result["overall"]["outcome"]) == (1, "failed", "passed")
    assert "Failed: the new model is worse in person (-" in done.out


@pytest.mark.parametrize(
    ("images", "change", "equal"),
    [
        (3, lambda found: found, True),
        (23, lambda found: dataclasses.replace(found, boxes_xyxy=found.boxes_xyxy + np.float32(0.01)), True),
        (3, lambda found: dataclasses.replace(found, boxes_xyxy=found.boxes_xyxy + np.float32(3)), False),
        (3, lambda found: found[1:], False),
        (3, lambda found: found[np.arange(len(found)).repeat(2)], False),
        (3, lambda found: found[:0], False),
    ],
)
def test_equal_answers_pass_on_few_images_and_no_others_do(records, tmp_path, images, change, equal):
    base = write_replay(tmp_path / "base", run_of(records[:images], NAMES))
    changed = [dataclasses.replace(one, detections=change(one.detections)) for one in records[:images]]
    new = write_replay(tmp_path / "new", run_of(changed, NAMES))
    done, result = compared(base, new, tmp_path / "out", "--class", "thing 0")
    assert (result["passed"], result["equal_answers"], "the same answers" in done.out) == (equal,) * 3


def test_a_compare_that_cannot_run_leaves_no_earlier_verdict(records, tmp_path):
    base, new = (write_replay(tmp_path / name, run_of(records[:3], NAMES)) for name in ("base", "new"))
    out = tmp_path / "out"
    for other, *flags in [
        (tmp_path / "missing",),
        (base,),
        (new, "--max-drop", 2),
        (new, "--max-drop", "much"),
        (new, "--max-dorp", 0.1),
        (new, "--classes", tmp_path / "missing.txt"),
    ]:
        assert compared(base, new, out)[1]["passed"]
        refusal(base, other, out, *flags)
    compared(base, new, out)
    assert (dalidet("compare", "--out", out, "--help").status, (out / "summary.md").exists()) == (0, True)
    (out / "report.html").write_text("mine")
    assert dalidet("compare", base, f"--out={out}").status == 2
    assert [path.read_text() for path in out.glob("[!.]*")] == ["mine"]


def test_speeds_are_shown_but_no_change_of_them(records, tmp_path):
    run = run_of(records[:3], NAMES)
    slower = dataclasses.replace(run, traffic=dataclasses.replace(run.traffic, seconds=1.25 * run.traffic.seconds))
    compared(write_replay(tmp_path / "base", run), write_replay(tmp_path / "new", slower), tmp_path / "out")
    assert "| images/s | 50.0 | 40.0 |  |  |" in (tmp_path / "out/summary.md").read_text()


@pytest.mark.slow
def test_equal_models_rarely_fail():
    _, failed, named = simulate(30, 8, trials=40)
    assert max(failed, named) <= 0.05


def test_students_quantile():
    for freedom in (4, 9, 30, 1000):
        for share in (0.975, 1 - 0.025 / 80):
            assert student_t(share, freedom) == pytest.approx(stats.t.ppf(share, freedom), rel=0.03)


def test_another_numbering_and_order_are_matched_by_name(records, base, tmp_path):
    names = {100 - number: name.upper() for number, name in NAMES.items()}
    turned = [
        dataclasses.replace(
            one,
            place=(0, place),
            detections=dataclasses.replace(one.detections, class_ids=100 - one.detections.class_ids),
        )
        for place, one in enumerate(reversed(records))
    ]
    result = compared(base, write_replay(tmp_path / "a", run_of(turned, names, NAMES)), tmp_path / "out")[1]
    assert (result["outcome"], result["difference"]) == ("passed", 0)

    # A replay that took the labels for its own numbers is misnumbered.
    names = {(number + 1) % len(NAMES): name for number, name in NAMES.items()}
    shifted = [
        dataclasses.replace(
            one, detections=dataclasses.replace(one.detections, class_ids=(one.detections.class_ids + 1) % len(NAMES))
        )
        for one in records
    ]
    new = write_replay(tmp_path / "b", run_of(shifted, names))
    assert f"label 0 is person in {base} and thing 16 in {new}" in refusal(base, new, tmp_path / "out")
    (tmp_path / "names.txt").write_text("\n".join(NAMES.values()))
    assert compared(base, new, tmp_path / "out", "--classes", tmp_path / "names.txt")[1]["difference"] == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda one: None, "1 of the 150 samples in {base} are not in the other, first 7.jpg"),
        (lambda one: dataclasses.replace(one, checksum=0), "the images or notes of 1 samples differ, first 7.jpg"),
        (
            lambda one: dataclasses.replace(one, targets=one.targets + np.float32([0, 0, 3, 0, 0])),
            "the labels of 1 samples differ, first 7.jpg",
        ),
    ],
)
def test_other_data_is_refused_with_how_it_differs(records, base, tmp_path, change, cause):
    changed = list(filter(None, [*records[:7], change(records[7]), *records[8:]]))
    new = write_replay(tmp_path / "new", run_of(changed, NAMES))
    assert cause.format(base=base) in refusal(base, new, tmp_path / "out")


def test_a_sample_that_only_the_base_failed_does_not_flatter_the_new_model(records, base, tmp_path):
    failed = dataclasses.replace(
        only(records[7:8], lambda found: found.scores > 1)[0], error=Error(Fault.SERVER, "lost")
    )
    failed = dataclasses.replace(failed, targets=failed.targets * np.float32([2, 2, 2, 2, 1]))
    broken = write_replay(tmp_path / "broken", run_of([*records[:7], failed, *records[8:]], NAMES))
    merge([broken], tmp_path / "merged")
    for folder in (broken, tmp_path / "merged"):
        result = compared(folder, base, tmp_path / "out")[1]
        assert (result["outcome"], "1 sample failed in only one" in result["reasons"][0]) == ("not settled", True)
        assert result["ap_new"] == pytest.approx(json.loads((base / "metrics.json").read_text())["ap"])


def test_pictures_come_from_the_shards_wherever_they_are(server, shards, tmp_path):
    own = shutil.copytree(shards, tmp_path / "shards")
    replay(own, tmp_path / "replay", url=server.grpc_url)
    run = Run.load(tmp_path / "replay")
    write_replay(tmp_path / "base", run)  # with no pictures of its own
    write_replay(tmp_path / "new", dataclasses.replace(run, records=only(run.records, lambda _: slice(4, None))))

    def pictured(base, *flags):
        done, _ = compared(tmp_path / base, tmp_path / "new", tmp_path / "out", *flags)
        panels = [panel for figure in packed(tmp_path / "out/report.html")["figures"] for panel in figure["panels"]]
        assert len(panels) > 16
        return {panel["picture"] is not None for panel in panels}, "--shards" in done.err

    assert pictured("replay") == pictured("base") == ({True}, False)
    own.rename(tmp_path / "moved")
    assert pictured("base") == ({False}, True)
    assert pictured("base", "--shards", tmp_path / "moved") == ({True}, False)


def test_two_predictions_agree_as_far_as_their_boxes_do(server, shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(jpeg())
    (tmp_path / "in/bad.jpg").write_bytes(b"no picture")
    shutil.copy(shards / "val-20.tar", "in")
    write_video(tmp_path / "in/clip.mp4")
    counts = []
    for out, source, least in (("base", "in", 0), ("new", tmp_path / "in", 0.6), ("other", "in/a.jpg", 0)):
        dalidet("predict", source, "--url", server.grpc_url, "--out", out, "--min-score", least, "--every", 10)
        lines = (tmp_path / out / "predictions.jsonl").read_text().splitlines()
        counts.append(sum(len(json.loads(line)["detections"]) for line in lines))
    done, result = compared("base", "new", tmp_path / "out")
    assert 0 < counts[1] < counts[0]
    expected = {"shared": counts[1], "only_base": counts[0] - counts[1], "only_new": 0}
    assert result["agreement"] == {"name": "all", "share": 2 * counts[1] / (counts[0] + counts[1])} | expected
    assert (done.status, result["ap_base"], "different thresholds" in done.err) == (0, None, True)
    assert (result["passed"], result["outcome"]) == (None, None)
    assert not any("settled" in text for text in (done.out, (tmp_path / "out/summary.md").read_text()))
    figures = packed(tmp_path / "out/report.html")["figures"]
    assert sorted(figure["name"].split("#")[0].split(",")[0] for figure in figures) == [
        "a.jpg",
        "clip.mp4",
        *["val-20.tar"] * 3,
    ]
    assert all(panel["picture"] is not None for figure in figures for panel in figure["panels"])
    assert "are not in the other, first " in refusal("base", "other", tmp_path / "refused")
    assert "need replays" in refusal("base", "new", tmp_path / "refused", "--max-drop", 0.01)
    assert "need replays" in refusal("base", "new", tmp_path / "refused", "--strict")


@pytest.mark.parametrize("name", ["a.jpg", "a.mp4"])
def test_predictions_of_other_pictures_with_equal_names_are_refused(server, tmp_path, name):
    for seed, folder in enumerate((tmp_path / "monday", tmp_path / "tuesday")):
        folder.mkdir()
        if name == "a.jpg":
            (folder / name).write_bytes(jpeg(seed=seed))
        else:
            write_video(folder / name, encoding={"crf": str(20 + seed)})
        dalidet("predict", folder / name, "--url", server.grpc_url, "--out", folder / "found", "--every", 10)
    assert "has one name and two contents" in refusal(tmp_path / "monday/found", folder / "found", tmp_path / "out")


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_every_score_from_model_labelled_shards_says_so(server, baseline, tmp_path, monkeypatch, label_format):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jpg").write_bytes(jpeg())
    url = ["--url", server.grpc_url]
    dalidet("predict", "a.jpg", *url, "--out", "found", "--labels", label_format, "--min-score", 0)
    dalidet("pack", "found/labels", "--out", "shards")
    for file, *command in [
        ("metrics.json", "replay", "shards", *url),
        ("metrics.json", "merge", "replay"),
        ("verify.json", "verify", "shards", *url),
        ("compare.json", "compare", "replay", "merge"),
    ]:
        done, out = dalidet(*command, "--out", command[0]), tmp_path / command[0]
        assert json.loads((out / file).read_text())["model_labelled"] is True
        assert all("labels are model-labelled" in text for text in (done.out, (out / "report.html").read_text()))
    assert baseline["model_labelled"] is False
