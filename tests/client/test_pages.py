"""The reports in Chromium, at a desktop's width and a phone's, with the keyboard alone."""

import dataclasses
import json

import numpy as np
import pytest

from dalidet.client import verify
from dalidet.client.runs.thumbnails import make_thumbnail
from dalidet.pipelines import build_repository
from tests.support.pages import chromium, opened
from tests.support.samples import jpeg, write_tar
from tests.support.servers import dalidet, started
from tests.support.simulated import SIZE_HW, detected, only, run_of, scenes, write_replay

HOSTILE = '</script><img src=x onerror="alert(1)"><!-- {{ 7*7 }}'
NAMES = dict(enumerate([HOSTILE, "zebra", *(f"thing {number}" for number in range(38))]))
WINDOWS = pytest.mark.parametrize("window", [(1280, 800), (360, 740)], ids=["desktop", "phone"])


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def records():
    random = np.random.default_rng(0)
    labelled = [
        dataclasses.replace(one, notes=one.notes | {"file_name": HOSTILE + one.key})
        for one in scenes(random, 80, len(NAMES))
    ]
    return detected(random, labelled, len(NAMES))


@pytest.fixture(scope="module")
def replayed(records, tmp_path_factory):
    picture = make_thumbnail(jpeg(*SIZE_HW))
    return write_replay(tmp_path_factory.mktemp("replay"), run_of(records, NAMES), lambda _: picture)


def tab_to(page, selector, key="Tab"):
    for _ in range(80):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return page.locator(":focus")
    pytest.fail(f"the keyboard does not reach {selector}")


def column(page, index):
    return page.locator(f"#classes tbody tr:visible td:nth-child({index + 1})").all_text_contents()


@WINDOWS
def test_the_slider_moves_the_counts_and_the_boxes(browser, records, replayed, window):
    metrics = json.loads((replayed / "metrics.json").read_text())
    with opened(browser, replayed / "report.html", *window) as page:
        tab_to(page, "#slider")
        page.keyboard.press("Home")
        confusions, done = [], 0
        for level in (metrics["thresholds"]["curve"][index] for index in (1, 4, 11)):
            for _ in range(round(100 * level["min_score"]) - done):
                page.keyboard.press("ArrowRight")
            done = round(100 * level["min_score"])
            shares = [f"{level[name]:.1%}" for name in ("precision", "recall", "f1")]
            assert page.locator("[data-rate]").all_text_contents()[:3] == shares
            *false, missed = map(int, page.locator("[data-count]").all_text_contents())
            assert sum(false) == round(level["false_per_image"] * len(records))
            assert missed == round((1 - level["recall"]) * metrics["thresholds"]["overall"]["objects"])
            confusions.append(int(page.locator("#confusions td.number").first.text_content()))

            figure = page.locator("[data-gallery=cases] figure").first
            record = records[int(figure.locator("figcaption").text_content().removeprefix(HOSTILE).split(":")[0])]
            assert (
                figure.locator(".box:not(.dashed)").count()
                == (record.detections.scores.astype(float).round(8) >= level["min_score"]).sum()
            )
            assert figure.locator(".box.dashed").count() == len(record.targets)
        assert confusions[0] > confusions[2] > 0

        label, photo = (figure.locator(selector).first.bounding_box() for selector in (".box.dashed", "img"))
        corner = np.array([label["x"] - photo["x"], label["y"] - photo["y"]]) * SIZE_HW[1] / photo["width"]
        assert np.abs(record.targets[:, :2] - corner).max(axis=1).min() < 2
        assert figure.locator("img").evaluate("image => image.naturalWidth") == SIZE_HW[1]


@WINDOWS
def test_classes_are_sorted_found_and_chosen_and_pictures_enlarge(browser, replayed, window):
    with opened(browser, replayed / "report.html", *window) as page:
        keys, gallery = page.keyboard, page.locator("[data-gallery=cases]")
        tab_to(page, "#classes th:nth-child(2) button")
        for reverse in (False, True):
            keys.press("Enter")
            assert (objects := list(map(int, column(page, 1)))) == sorted(objects, reverse=reverse)
        tab_to(page, "#classes tbody button")
        keys.press("ArrowDown")
        keys.press("Space")
        assert gallery.locator("h2").text_content() == f"Worst cases of {column(page, 0)[1]}"

        tab_to(page, "#find", "Shift+Tab")
        keys.type("ONERROR")
        assert column(page, 0) == [HOSTILE]
        tab_to(page, "#classes tbody button").press("Enter")
        assert gallery.locator("h2").text_content() == f"Worst cases of {HOSTILE}"
        assert all(HOSTILE in text for text in gallery.locator(".box span").all_text_contents())

        assert gallery.locator(".box[data-kind=missed]").count() > 0
        tab_to(page, ".kinds label:nth-child(2) input").press("Space")
        assert gallery.locator(".box[data-kind=missed]").count() == 0
        keys.press("Space")

        small = tab_to(page, ".panels").locator("img").bounding_box()
        keys.press("Enter")
        dialog = page.locator("dialog")
        assert dialog.locator("img").bounding_box()["width"] > small["width"] * (2 if window[0] > 900 else 0.9)
        assert any(text.startswith(f"{HOSTILE} 0.") for text in dialog.locator(".box span").all_text_contents())
        keys.press("ArrowRight")
        tab_to(page, "#next", "Shift+Tab").press("Enter")
        tab_to(page, "#previous", "Shift+Tab").press("Enter")
        assert dialog.locator("h2").text_content().startswith("2 of ")
        tab_to(page, "dialog #slider").press("End")
        assert dialog.locator(".box:not(.dashed)").count() == 0
        tab_to(page, "#close", "Shift+Tab").press("Enter")
        page.wait_for_selector("[data-gallery=cases] figure:nth-child(2) .panels:focus")
        keys.press("Enter")
        keys.press("Escape")
        page.wait_for_selector("body > div > #threshold")

        tab_to(page, ".all", "Shift+Tab").press("Enter")
        assert gallery.locator("h2").text_content() == "Worst images"
        tab_to(page, "[data-gallery=suspects] .panels").press("Enter")
        assert dialog.locator(".box[data-kind=background]").count() > 0
        assert page.locator("img:not([src^='data:image/'])").count() == 0


def test_every_row_of_a_long_table_is_reached_by_wheel_keyboard_and_search(browser, tmp_path):
    random, names = np.random.default_rng(0), {number: f"thing {number}" for number in range(400)}
    out = write_replay(tmp_path, run_of(detected(random, scenes(random, 300, len(names)), len(names)), names))
    every = sorted(one["name"] for one in json.loads((out / "metrics.json").read_text())["per_class"])
    for reach in ("wheel", "keyboard", "search"):
        with opened(browser, out / "report.html") as page:
            last = page.locator("#classes tbody button").last
            assert len(column(page, 0)) < len(every)
            if reach == "wheel":
                page.locator("#classes tbody button").first.hover()
                page.mouse.wheel(0, 200)
            elif reach == "keyboard":
                tab_to(page, "#classes tbody button")
            else:
                page.locator("#find").fill("thing")
            last.wait_for()
            assert sorted(column(page, 0)) == every


@WINDOWS
def test_a_comparison_shows_lost_objects_in_pairs(browser, records, replayed, tmp_path, window):
    new = write_replay(tmp_path / "new", run_of(only(records, lambda found: found.class_ids != 0), NAMES))
    assert dalidet("compare", replayed, new, "--out", tmp_path / "out", "--class", HOSTILE).status == 1
    with opened(browser, tmp_path / "out/report.html", *window) as page:
        assert HOSTILE in page.locator("header").text_content()
        assert column(page, 0)[0] == f"{HOSTILE} loss"
        tab_to(page, "#classes tbody button").press("Enter")
        tab_to(page, ".panels").press("Enter")
        base, changed = page.locator("dialog .panel").all()
        assert base.locator(".box[data-kind=found]").count() == changed.locator(".box[data-kind=lost]").count() > 0
        assert changed.locator(".box[data-kind=lost]").first.text_content() == f"{HOSTILE}, not found"


def test_verify_shows_both_answers_and_the_pixels_at_fault(browser, recipe, checkpoint, tmp_path):
    stretched = build_repository(
        recipe.model_copy(update={"resize": "stretch", "canvas": (128, 128)}), tmp_path / "repository"
    )
    shard = write_tar(tmp_path / "a.tar", {f"{seed}.jpg": jpeg(90, 200, seed) for seed in range(3)})
    with started(stretched, only=["evaluate", "preprocess"]) as server:
        assert verify(shard, tmp_path / "out", url=server.grpc_url, reference=checkpoint)["stage"] == "resize"
    for window in ((1280, 800), (360, 740)):
        with opened(browser, tmp_path / "out/report.html", *window) as page:
            pixels, pairs = (page.locator(f"[data-gallery={name}] figure").first for name in ("pixels", "differences"))
            assert pixels.locator("figcaption").text_content().startswith("0: at fault in resize")
            shapes = pixels.locator("img").evaluate_all("all => all.map(one => one.naturalWidth / one.naturalHeight)")
            assert shapes[:2] == pytest.approx([1, 200 / 90], rel=0.02)
            assert [panel.locator(".box").count() > 0 for panel in pairs.locator(".panel").all()] == [True, True]
            tab_to(page, "[data-gallery=differences] .panels").press("Enter")
            assert page.locator("dialog .panel").first.text_content().startswith("Served")
