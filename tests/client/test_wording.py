"""What each command says of a model that is better, equal or worse, and of too few samples. The data is simulated."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dalidet.client.metrics.summary import summarise
from dalidet.client.metrics.verdicts.gates import Gates
from dalidet.client.metrics.verdicts.twins import Pair
from dalidet.client.metrics.verdicts.verdict import Batching, Origin
from dalidet.client.report.wording import replay_statement
from dalidet.client.runs.records import Error, Fault
from dalidet.client.sizing import result as capacity
from dalidet.client.sizing.search import search
from dalidet.client.sizing.trials import Point
from dalidet.client.verification.conclusion import conclude
from dalidet.client.verification.wording import statement_of
from tests.support.queues import SimulatedLoad
from tests.support.servers import dalidet
from tests.support.simulated import SIZE_HW, detected, run_of, scenes, write_replay

NAMES = {0: "person", 1: "car", 2: "dog"}
RANDOM = np.random.default_rng(0)
SOUND = detected(RANDOM, scenes(RANDOM, 60, len(NAMES)), len(NAMES))


def changed(change):
    return [replace(one, detections=change(one.detections)) for one in SOUND]


def shifted(share):
    """Each box moves to the right, by a share of its width."""

    def shift(found):
        widths = found.boxes_xyxy[:, 2:3] - found.boxes_xyxy[:, :1]
        return replace(found, boxes_xyxy=found.boxes_xyxy + np.float32([share, 0, share, 0]) * widths)

    return changed(shift)


WORSE, A_LITTLE_WORSE = shifted(0.12), shifted(0.07)
RESCORED = changed(lambda found: replace(found, scores=found.scores / 2))  # other answers, with the same AP


def says(text, pattern):
    """In `pattern`, # stands for a number."""
    return re.fullmatch(re.escape(pattern).replace(r"\#", r"[-+]?[\d.,]+"), text)


@pytest.mark.parametrize(
    ("base", "new", "max_drop", "headline"),
    [
        (WORSE, SOUND, 0.01, "Passed: the new model is better, by # points of AP"),
        (SOUND, SOUND, 0.01, "Passed: the two models give the same answers"),
        (SOUND, RESCORED, 0.05, "Passed: the new model is no worse"),
        (SOUND, RESCORED, 0.01, "Not settled: these images cannot show that the new model is no worse"),
        (SOUND, WORSE, 0.2, "Passed: the new model's AP is within the allowed 20 points of the base's"),
        (SOUND, WORSE, 0.1, "Not settled: the new model is worse, but perhaps by no more than is allowed"),
        (SOUND, WORSE, 0.01, "Failed: the new model is worse, by # points of AP"),
        (SOUND, WORSE, 0.9, "Not settled: --max-drop allows the loss of all of the base's AP"),
        (SOUND[:4], WORSE[:4], 0.01, "Not settled: there are too few labelled images to compare the two models"),
    ],
    ids=["better", "equal", "as good", "unsure", "allowed loss", "unsure loss", "worse", "no gate", "too few"],
)
def test_compare(base, new, max_drop, headline, tmp_path):
    folders = (write_replay(tmp_path / name, run_of(one, NAMES)) for name, one in (("base", base), ("new", new)))
    done = dalidet("compare", *folders, "--out", tmp_path / "out", "--max-drop", max_drop)
    first, second = done.out.splitlines()[:2]
    result = json.loads((tmp_path / "out/compare.json").read_text())
    assert says(first, headline), first
    assert done.status == (not first.startswith("Passed"))
    assert second.startswith(
        f"AP went from {100 * result['ap_base']:.2f} to {100 * result['ap_new']:.2f} on {len(new)}"
    )
    assert (tmp_path / "out/summary.md").read_text().startswith(f"### {first}\n\n{second}\n")
    assert f"<h1>{first}</h1>" in (tmp_path / "out/report.html").read_text().replace("&#39;", "'")
    assert ("false boxes" in done.out) == (base is not new)


def verified(served, expected, ap_floor):
    """With every stage clean, so that the answers decide."""
    run = run_of(served, NAMES)
    pairs = {
        one.place: Pair(one.detections, other.detections, SIZE_HW) for one, other in zip(served, expected, strict=True)
    }
    comparison = SimpleNamespace(
        pairs=pairs,
        reference_records=expected,
        findings=list,
        warnings=[],
        other_sizes=False,
        pixel_difference=lambda: None,
    )
    original = SimpleNamespace(class_names=NAMES, origin=Origin("original", run.card.weights_sha256, {}))
    batching = Batching(12, 0, 4, 2.0)
    return statement_of(conclude(run, summarise(run), comparison, batching, original, ap_floor=ap_floor, strict=True))


@pytest.mark.parametrize(
    ("served", "expected", "ap_floor", "headline", "advice"),
    [
        (SOUND, WORSE, 0.99, "Passed: the served model is more accurate than its reference", "the labels decided"),
        (
            SOUND,
            SOUND,
            0.99,
            "Passed: the served model gives the same answers as its reference on 60 images",
            "rules out a fault that spoils more than 4.9% of such images",
        ),
        (RESCORED, SOUND, 0.9, "Passed: the served model is as accurate as its reference", "the labels decided"),
        (A_LITTLE_WORSE, SOUND, 0.5, "Passed: the served model is as accurate as --ap-floor requires", "the labels"),
        (
            RESCORED,
            SOUND,
            0.99,
            "Not settled: these images do not show whether the served model is as accurate as its reference",
            "labelled images would settle it",
        ),
        (
            WORSE,
            SOUND,
            0.99,
            "Failed at network: the served model is less accurate than its reference, by # points of AP",
            "--ap-floor allows a drop of",
        ),
        (SOUND[:4], SOUND[:4], 0.99, "Not settled: there are too few images to tell", "use at least 20 images"),
    ],
    ids=["better", "equal", "as good", "allowed loss", "unsure", "worse", "too few"],
)
def test_verify(served, expected, ap_floor, headline, advice):
    statement = verified(served, expected, ap_floor)
    assert says(statement.headline, headline), statement.headline
    assert advice in statement.lead[0]


def test_replay():
    run = replace(run_of(SOUND, NAMES, model="/models/best.onnx"), ended=1_800_000_000)
    metrics = summarise(run).metrics
    ap, plain = metrics.accuracy.ap, replay_statement(metrics)
    score = f"best.onnx scores AP {100 * ap:.2f} on 60 images"
    assert (plain.outcome, plain.headline) == (None, score)
    assert plain.lead == [
        "The data is simulated.tar. It was replayed on 2027-01-15 at 08:00 UTC, "
        "through the onnx engine in fp32 on a CPU."
    ]

    def headline(run, **gates):
        return replay_statement(summarise(run, Gates(**gates)).metrics).headline

    assert headline(run, min_ap=0.01) == headline(run, min_ap=ap) == f"Passed: {score}"
    assert headline(run, min_ap=0.9) == f"Failed: AP {100 * ap:.2f} is below the required 90.00"
    assert headline(run, max_p99_ms=5) == "Failed: the p99 latency of 29.8 ms is above the allowed 5 ms"
    broken = replace(run, records=[replace(SOUND[0], error=Error(Fault.SAMPLE, "damaged")), *SOUND[1:]])
    assert headline(broken) == "Failed: 1 of 60 samples got no answer"
    assert "only a rough AP" in replay_statement(summarise(run_of(SOUND[:4], NAMES)).metrics).lead[1]


def measured(p99_ms, *, requests=2000, **changes):
    """A server that was tried at 100 images a second, against a target of 50 ms."""
    holds = p99_ms <= 50
    point = Point(100, requests, 10, p99_ms, 0, 0, holds, False, 0.1, False, None)
    facts = {"rate": 250, "headroom": 0.2, "servers": 4 if holds else None, "alone_p50_ms": p99_ms - 5, "seconds": 60}
    facts |= {"client_limited": False, "out_of_time": False, "saturation_images_per_s": 120, "failures": []}
    facts |= {"images": 40, "mean_bytes": 1, "processes": 1, "client": "", "build": {}}
    return capacity.Capacity(images_per_s=100 * holds, p99_ms=50, curve=[point], **facts | changes)


def test_capacity():
    enough = "100 images a second, and answer 99% of the requests within 50 ms"
    for result in (measured(20), measured(50)):
        assert (capacity.headline(result), capacity.warnings(result)) == (f"One server can take {enough}", [])
        assert capacity.sentences(result)[0].startswith("For 250 images a second, run 4 servers. Each then gets 62.5")
    assert capacity.headline(measured(20, out_of_time=True)) == f"One server can take at least {enough}"
    assert capacity.headline(measured(80)).startswith("At no rate that was tried does the server answer 99%")
    assert capacity.sentences(measured(80))[-1].startswith("More servers would not help")
    assert capacity.warnings(measured(20, requests=90))[0].startswith("Only 90 requests were timed at that rate")


@pytest.mark.parametrize(("target_s", "allowed_s"), [(2, 80), (0.15, 80), (0.15, 130)])
def test_capacity_advises_more_time_than_it_had(target_s, allowed_s):
    found = search(load := SimulatedLoad(0.1), target_s, 4, max_seconds=allowed_s)
    result = replace(
        measured(20, out_of_time=found.out_of_time, seconds=load.clock),
        images_per_s=found.best.images_per_s if found.best else 0,
        curve=found.curve,
    )
    advised_s = int(re.search(r"Give --max-seconds (\d+)", capacity.warnings(result)[0])[1])
    assert advised_s >= 2 * allowed_s
    assert len(search(SimulatedLoad(0.1), target_s, 4, max_seconds=advised_s).curve) > len(found.curve)
