"""The reports in Chromium, at a desktop's width and a phone's, with the keyboard alone."""

import dataclasses
import json

import numpy as np
import pytest

from dalidet.client import compare, verify
from dalidet.client.metrics.operating import Goal
from dalidet.client.runs.thumbnails import make_thumbnail
from dalidet.pipelines import build_repository
from tests.client.report.measuring import check_pictures, check_replay_figures, rows_of
from tests.support.pages import chromium, opened, packed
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


def scroll_by_wheel(page, box):
    """A busy Chromium now and then drops a turn of the wheel, so that nothing scrolls."""
    for _ in range(10):
        box.hover()
        page.mouse.wheel(0, 200)
        page.wait_for_timeout(500)
        if box.evaluate("box => box.scrollTop"):
            return
    pytest.fail("the wheel does not scroll it")


def column(page, index):
    return page.locator(f"#classes tbody tr:visible td:nth-child({index + 1})").all_text_contents()


@WINDOWS
def test_the_slider_moves_the_counts_and_the_boxes(browser, records, replayed, window):
    metrics = json.loads((replayed / "metrics.json").read_text())
    with opened(browser, replayed / "report.html", *window) as page:
        tab_to(page, "#slider")
        page.keyboard.press("Home")
        confusions = []
        for level in (metrics["thresholds"]["curve"][index] for index in (1, 4, 11)):
            while float(page.locator("#threshold output").text_content()) < level["min_score"]:
                page.keyboard.press("ArrowRight")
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
@pytest.mark.slow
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
        assert gallery.locator("h2").text_content() == f"Worst images of {column(page, 0)[1]}"

        tab_to(page, "#find", "Shift+Tab")
        keys.type("ONERROR")
        assert column(page, 0) == [HOSTILE]
        tab_to(page, "#classes tbody button").press("Enter")
        assert gallery.locator("h2").text_content() == f"Worst images of {HOSTILE}"
        assert all(
            gallery.locator(".box:not(.faint)").evaluate_all(f"all => all.map(one => one.title.includes({HOSTILE!r}))")
        )

        assert gallery.locator(".box[data-kind=missed]").count() > 0
        tab_to(page, ".kinds [value=missed]").press("Space")
        assert gallery.locator(".box[data-kind=missed]").count() == 0
        keys.press("Space")

        small = tab_to(page, ".panels").locator("img").bounding_box()
        keys.press("Enter")
        dialog = page.locator("dialog")
        assert dialog.locator("img").bounding_box()["width"] > small["width"] * (2 if window[0] > 900 else 1)
        assert any(
            text.startswith(f"{HOSTILE} 0.")
            for text in dialog.locator("#listed button > :last-child").all_text_contents()
        )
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


def is_in_view(page, locator):
    """Whole, and clear of the slider."""
    box, bar = locator.bounding_box(), page.locator("#threshold").bounding_box()
    return bar["y"] + bar["height"] - 1 <= box["y"] < box["y"] + box["height"] <= page.viewport_size["height"]


def test_the_figures_are_the_same_without_scripts(browser, replayed):
    tables = []
    for scripts in (False, True):
        with opened(browser, replayed / "report.html", 360, 740, java_script_enabled=scripts) as page:
            check_replay_figures(page, replayed)
            tables.append(sorted(rows_of(page, "tr")))
            assert page.get_by_role("slider", name="Threshold").count() == scripts
    assert tables[0] == tables[1]


def test_the_page_opens_on_the_threshold_for_a_target_and_returns_to_it(browser, records, tmp_path):
    out = write_replay(tmp_path, run_of(records, NAMES), goal=Goal(precision=0.6))
    overall = json.loads((out / "metrics.json").read_text())["thresholds"]["overall"]
    shipped = json.loads((out / "thresholds.json").read_text())["min_score"]
    assert shipped != overall["best_f1"]["min_score"]
    with opened(browser, out / "report.html") as page:
        shown = page.locator("#threshold :is(output, [data-rate=precision])")
        expected = [str(shipped), f"{overall['safe']['precision']:.1%}"]
        assert shown.all_text_contents() == expected
        page.locator("#slider").fill("0.9012")
        assert shown.first.text_content() == "0.90"
        page.locator("#reset").click()
        assert shown.all_text_contents() == expected


def test_every_count_leads_to_crops_of_its_own_objects(browser, records, tmp_path):
    """With a picture of every image, the crops of a count are all of its objects."""
    picture = make_thumbnail(jpeg(*SIZE_HW))
    out = write_replay(tmp_path, run_of(records[:8], NAMES), lambda _: picture)
    with opened(browser, out / "report.html", 360, 740) as page:
        crops_of_each = """() => [...document.querySelectorAll("button.count")].map((button) => {
            const count = (button.dataset.cell ? button : button.closest("tr").lastElementChild).textContent;
            button.click();
            return [Number(count), document.querySelectorAll("#crops figure").length];
        })"""
        for threshold in ("0.1", "0.5"):
            page.locator("#slider").fill(threshold)
            pairs = page.evaluate(crops_of_each)
            assert [crops for _, crops in pairs] == [min(count, 48) for count, _ in pairs]
            assert sum(count > 0 for count, _ in pairs) > 10

        page.locator("#slider").fill("0.1")
        labelled, detected, _ = rows_of(page, "#confusions tbody tr")[0]
        page.locator("#confusions button").first.press("Enter")
        crop = page.locator("#crops figure").first
        assert is_in_view(page, crop)
        caption = crop.locator("strong").text_content()
        assert caption.startswith(detected) and caption.endswith(f"labelled {labelled}")
        box, frame = (crop.locator(what).bounding_box() for what in (".box:not(.dashed)", ".frame"))
        assert frame["x"] <= box["x"] < box["x"] + box["width"] <= frame["x"] + frame["width"]
        assert max(box["width"], box["height"]) > frame["width"] / 8
        tab_to(page, "#crops .panels").press("Enter")
        assert page.locator("dialog .box.selected").get_attribute("title").startswith(detected)


def test_each_confusion_and_cell_of_the_matrix_has_a_crop_on_the_page(browser, tmp_path):
    random, picture = np.random.default_rng(0), make_thumbnail(jpeg(48, 64))
    names = {number: f"thing {number}" for number in range(6)}
    out = write_replay(tmp_path, run_of(detected(random, scenes(random, 400, 6), 6), names), lambda _: picture)
    with opened(browser, out / "report.html") as page:
        crops = page.evaluate("""() => [...document.querySelectorAll("button.count:not(.none)")].map((button) =>
            (button.click(), document.querySelectorAll("#crops figure").length))""")
    assert len(crops) > 30 and min(crops) > 0


@WINDOWS
@pytest.mark.slow
def test_a_chosen_class_comes_into_view_and_its_boxes_are_reached_by_keyboard(browser, replayed, window):
    with opened(browser, replayed / "report.html", *window) as page:
        keys, table = page.keyboard, page.locator(".explorer .scrolling")
        table.evaluate("box => { box.scrollIntoView({ block: 'end' }); box.scrollLeft = 200 }")
        button = page.locator("#classes tbody button").get_by_text("zebra")
        assert button.bounding_box()["x"] >= table.bounding_box()["x"]
        button.click()
        assert is_in_view(page, page.locator("[data-gallery=cases] figure").first)

        tab_to(page, ".panels").press("Enter")
        tab_to(page, "#listed button")
        keys.press("End")
        photo, selected = page.locator("dialog .photo"), page.locator("dialog .box.selected")
        text = page.locator(":focus > :last-child").text_content()
        assert text.startswith(page.locator("dialog .tag").first.text_content())
        whole = photo.bounding_box()
        keys.press("Enter")
        box, frame = selected.bounding_box(), page.locator("dialog .frame").bounding_box()
        assert photo.bounding_box()["width"] > 1.2 * whole["width"]
        assert frame["x"] <= box["x"] < box["x"] + box["width"] <= frame["x"] + frame["width"] + 1
        keys.press("0")
        assert photo.bounding_box() == whole

        keys.press("+")
        keys.press("+")
        before = tab_to(page, "#large", "Shift+Tab").locator(".photo").bounding_box()
        keys.press("ArrowRight")
        assert photo.bounding_box()["x"] == pytest.approx(before["x"] - 60, abs=1)
        page.mouse.move(frame["x"] + 100, frame["y"] + 100)
        page.mouse.down()
        page.mouse.move(frame["x"] + 160, frame["y"] + 100)
        page.mouse.up()
        assert photo.bounding_box()["x"] == pytest.approx(before["x"], abs=1)


def test_two_fingers_zoom(browser, replayed):
    with opened(browser, replayed / "report.html", 360, 740, has_touch=True, is_mobile=True) as page:
        page.locator(".panels").first.tap()
        touch = page.context.new_cdp_session(page)
        for kind, apart in (("touchStart", 30), ("touchMove", 60), ("touchMove", 90)):
            fingers = [{"x": 180 + side * apart, "y": 150} for side in (-1, 1)]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        page.locator("#zoom", has_text="3.0").wait_for()


def test_a_comparison_draws_the_models_own_box_and_the_label_that_it_misses(records, replayed, tmp_path):
    new = write_replay(tmp_path / "new", run_of(only(records, lambda found: found.class_ids != 1), NAMES))
    compare(replayed, new, tmp_path / "out")
    shown, drawn = packed(tmp_path / "out/report.html"), set()
    for figure in shown["figures"]:
        record = records[int(figure["name"].removeprefix(HOSTILE))]
        for kind, *_, x, y, width, height in (mark for panel in figure["panels"] for mark in panel["marks"]):
            drawn.add(name := shown["words"][kind])
            own = record.detections.boxes_xyxy if name in ("found", "both", "false") else record.targets[:, :4]
            assert np.abs(own - (x, y, x + width, y + height)).max(axis=1).min() <= 1
    assert drawn >= {"found", "both", "false", "lost", "neither"}


@pytest.mark.slow
def test_every_row_of_a_long_table_is_reached_by_wheel_keyboard_and_search(browser, tmp_path):
    random, names = np.random.default_rng(0), {number: f"thing {number}" for number in range(400)}
    out = write_replay(tmp_path, run_of(detected(random, scenes(random, 300, len(names)), len(names)), names))
    every = sorted(one["name"] for one in json.loads((out / "metrics.json").read_text())["per_class"])
    for reach in ("wheel", "keyboard", "search"):
        with opened(browser, out / "report.html") as page:
            last = page.locator("#classes tbody button").last
            assert len(column(page, 0)) < len(every)
            if reach == "wheel":
                scroll_by_wheel(page, page.locator(".scrolling:has(#classes)"))
            elif reach == "keyboard":
                tab_to(page, "#classes tbody button")
            else:
                page.locator("#find").fill("thing")
            last.wait_for()
            assert sorted(column(page, 0)) == every


@WINDOWS
@pytest.mark.slow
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
        assert (
            changed.locator(".box[data-kind=lost]").first.get_attribute("title").startswith(f"{HOSTILE}, missed (lost")
        )


@pytest.mark.slow
def test_verify_shows_both_answers_and_the_pixels_at_fault(browser, recipe, checkpoint, tmp_path):
    stretched = build_repository(
        recipe.model_copy(update={"resize": "stretch", "canvas": (64, 96)}), tmp_path / "repository"
    )
    shard = write_tar(tmp_path / "a.tar", {f"{seed}.jpg": jpeg(90, 200, seed) for seed in range(3)})
    with started(stretched, only=["evaluate", "preprocess"]) as server:
        assert verify(shard, tmp_path / "out", url=server.grpc_url, reference=checkpoint)["stage"] == "resize"
    for window in ((1280, 800), (360, 740)):
        with opened(browser, tmp_path / "out/report.html", *window) as page:
            pixels, pairs = (page.locator(f"[data-gallery={name}] figure").first for name in ("pixels", "differences"))
            assert pixels.locator("figcaption").text_content().startswith("0: the fault is in the stage resize")
            shapes = pixels.locator("img").evaluate_all("all => all.map(one => one.naturalWidth / one.naturalHeight)")
            assert shapes[:2] == pytest.approx([96 / 64, 200 / 90], rel=0.02)
            assert [panel.locator(".box").count() > 0 for panel in pairs.locator(".panel").all()] == [True, True]
            assert len(check_pictures(page)) > 1
            tab_to(page, "[data-gallery=differences] .panels").press("Enter")
            assert page.locator("dialog .panel").first.text_content().startswith("Served")
