"""Labels can be read, figures equal the JSON's, and captions count their pictures: in two browsers, at two widths."""

import dataclasses
import functools
import json
from collections import defaultdict

import numpy as np
import pytest

from dalidet.client import Detections, compare
from dalidet.client.runs.records import Record
from dalidet.client.runs.thumbnails import make_thumbnail
from tests.client.report.measuring import check_compare_figures, check_pictures, check_replay_figures
from tests.support import pages
from tests.support.shaped import answers_to, labelled_set, run_on
from tests.support.simulated import only, run_of, write_replay

WINDOWS = pytest.mark.parametrize("window", [(1280, 800), (360, 740)], ids=["desktop", "phone"])


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def opened(request):
    if request.param == "chromium":
        with pages.chromium() as browser:
            yield functools.partial(pages.opened, browser)
    else:
        with pages.firefox() as browser:
            yield browser.opened


@pytest.fixture(scope="module")
def coco(data, tmp_path_factory):
    """DETR's stored detections on 60 photos, and a model that scores them otherwise."""
    folder, document = tmp_path_factory.mktemp("coco"), json.loads((data / "coco/instances.json").read_text())
    labels, found, records = defaultdict(list), defaultdict(list), []
    names = {one["id"]: one["name"] for one in document["categories"]}
    for one in document["annotations"]:
        labels[one["image_id"]].append(one)
    for one in json.loads((data / "coco/detr-resnet-50.json").read_text()):
        if one["category_id"] in names:
            found[one["image_id"]].append(one)

    def rows(some):
        xywh = np.float32([[*one["bbox"], one["category_id"]] for one in some]).reshape(-1, 5)
        return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:4], xywh[:, 4:]])

    for place, image in enumerate(document["images"][:60]):
        own, best = labels[image["id"]], sorted(found[image["id"]], key=lambda one: -one["score"])
        answer = Detections(rows(best)[:, :4], np.float32([one["score"] for one in best]), np.int32(rows(best)[:, 4]))
        notes = {"iscrowd": [one["iscrowd"] for one in own], "file_name": image["file_name"]}
        records.append(Record((0, place), str(place), place, notes, rows(own), answer))
    photo = functools.cache(lambda at: make_thumbnail((data / "coco/images" / records[at].name).read_bytes()))
    random = np.random.default_rng(0)
    for name in ("base", "new"):
        thinned = only(records, lambda answer: random.random(len(answer)) < 0.85)
        write_replay(folder / name, run_of(thinned, names), photo)
    compare(folder / "base", folder / "new", folder / "compared")
    return folder


@WINDOWS
def test_a_replay_of_real_photos(opened, coco, window):
    with opened(coco / "base/report.html", *window) as page:
        check_replay_figures(page, coco / "base")
        panels = [panel for figure in check_pictures(page, classes=3) for panel in figure["large"]]
    to_name = sum(kind != "label" for panel in panels for kind, _ in panel["boxes"])
    assert sum(len(panel["texts"]) for panel in panels) > 0.6 * to_name > 100


@pytest.mark.parametrize(
    "window", [pytest.param((1280, 800), marks=pytest.mark.slow), (360, 740)], ids=["desktop", "phone"]
)
def test_a_comparison_of_real_photos(opened, coco, window):
    with opened(coco / "compared/report.html", *window) as page:
        check_compare_figures(page, coco / "compared")
        seen = check_pictures(page, classes=1)
    assert {(one["gallery"], bool(one["chosen"])) for one in seen} >= {
        ("cases", False),
        ("gains", False),
        ("cases", True),
    }


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shaped")
    document = labelled_set(folder)
    for task in ("masks", "keypoints", "oriented"):
        run = run_on(folder / "shards", answers_to(document, task), task)
        write_replay(folder / task, run, lambda image: make_thumbnail((folder / f"{image}.png").read_bytes()))
        fewer = dataclasses.replace(run, records=only(run.records, lambda answer: slice(1, None)))
        write_replay(folder / f"{task}-new", fewer)
        compare(folder / task, folder / f"{task}-new", folder / f"{task}-compared")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("task", ["masks", "keypoints", "oriented"])
def test_each_tasks_pages_on_a_phone(opened, shaped, task):
    for name, check_figures in ((task, check_replay_figures), (f"{task}-compared", check_compare_figures)):
        with opened(shaped / name / "report.html", 360, 740) as page:
            check_figures(page, shaped / name)
            assert len(check_pictures(page)) >= 4
            assert page.evaluate("() => document.querySelectorAll('[data-shape]').length") > 10
