"""Simulated data sets and detectors, and the results folder that a replay of them leaves. No server is needed."""

import dataclasses
from array import array

import numpy as np

from dalidet.builds.inventory import cards_in
from dalidet.client import Detections
from dalidet.client.metrics.summary import summarise
from dalidet.client.report.explanation import places_to_picture
from dalidet.client.report.files import RESULTS, write_results
from dalidet.client.runs.finished import Conditions, Run, Servers
from dalidet.client.runs.records import Record, Traffic
from dalidet.outputs import claim
from tests.support.servers import ROOT

SIZE_HW = (480, 640)


def scenes(random, images, classes, objects=5):
    """Records with labels alone. Classes are uneven, objects cluster in images, and 1 label in 40 is a crowd."""
    shares = 1 / np.arange(1, classes + 1)
    shares, records = shares / shares.sum(), []
    for image in range(images):
        count = random.geometric(1 / (objects + 1)) - 1
        sides = np.exp(random.uniform(np.log(12), np.log(220), (count, 1)) + random.normal(0, 0.2, (count, 2)))
        corners = random.uniform(0, 1, (count, 2)) * (SIZE_HW[::-1] - sides)
        kinds = random.choice(random.choice(classes, 3, p=shares), count)
        targets = np.column_stack([corners, corners + sides, kinds]).astype(np.float32)
        notes = {"iscrowd": (random.random(count) < 1 / 40).astype(int).tolist(), "file_name": f"{image}.jpg"}
        records.append(Record((0, image), str(image), image, notes, targets))
    return records


def detected(random, records, classes, *, most=None):
    """With every kind of mistake, and some images harder than others. With `most`, faint boxes fill each list."""
    return [dataclasses.replace(one, detections=_guesses(random, one.targets, classes, most)) for one in records]


def _guesses(random, targets, classes, most):
    near = np.repeat(targets, 3, axis=0).astype(float)
    scores = random.random(len(near)) * np.tile([1, 0.5, 0.3], len(targets)) * random.uniform(0.7, 1)
    spread = np.tile([0, 0.12, 0.3], len(targets)) + 0.14 - 0.12 * scores
    near[:, :4] += random.normal(0, 1, (len(near), 4)) * spread[:, None] * np.tile(near[:, 2:4] - near[:, :2], 2)
    near[:, 4] = (near[:, 4] + (random.random(len(near)) < 0.35 * (1 - scores))) % classes
    kept = random.random(len(near)) < 0.85
    strays = max(2, (most or 0) - kept.sum())
    corners = random.uniform(0, 400, (strays, 2))
    far = np.column_stack([corners, corners + random.uniform(10, 80, (strays, 2)), random.integers(0, classes, strays)])
    faint = random.random(strays) ** 3 * np.where(np.arange(strays) < 2, 0.7, 0.1)
    rows, scores = np.vstack([near[kept], far]), np.concatenate([scores[kept], faint]).round(3)  # with ties
    order = np.argsort(-scores, kind="stable")[:most]
    boxes = np.sort(rows[order, :4].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    return Detections(boxes.astype(np.float32), scores[order].astype(np.float32), rows[order, 4].astype(np.int32))


def only(records, keep):
    """`keep` takes an image's detections and gives a mask."""
    return [dataclasses.replace(one, detections=one.detections[keep(one.detections)]) for one in records]


def run_of(records, names, categories=None, **card):
    card = cards_in(ROOT / "model_repository")[""].model_copy(update={"class_names": names} | card)
    traffic = Traffic(len(records) / 50, array("f", np.linspace(10, 30, len(records))))
    conditions = Conditions("evaluate", 4, [], Servers("2.51.0", ["127.0.0.1:8001"]))
    return Run(card, ["simulated.tar"], categories, records, traffic, conditions)


def write_replay(folder, run, picture_of=None, goal=None):
    """`picture_of` gives the thumbnail for an image's number."""
    summary = summarise(run, goal=goal)
    places = places_to_picture(summary) if picture_of else []
    pictures = {place: picture_of(place[1]) for place in places}
    identity = {"model settings or weights": run.card.fingerprint(), "part": [0, 1]}
    with claim(folder, "replay", RESULTS) as outputs:
        write_results(dataclasses.replace(run, pictures=pictures, identity=identity), summary, outputs)
    return folder
