"""What a reader sees on a page, held against what it should be. `page` is Chromium's or Firefox's."""

import json
import re
from pathlib import Path

FALSE = {"wrong_class", "poor_box", "wrong_class_and_box", "duplicate", "background"}
# What each phrase of a caption counts: kinds of box, in these panels.
PHRASES = {
    "cases of a replay": {"right": ({"right"}, [0]), "missed": ({"missed"}, [0]), "false": (FALSE, [0])},
    "unlabelled": {"detected": ({"detection"}, [0])},
    "suspects": {"detected where nothing is labelled": ({"background"}, [0])},
    "pairs": {"on one side only": ({"only"}, [0, 1]), "on both sides": ({"shared"}, [1])},
    "changes": {
        "lost": ({"lost"}, [1]),
        "gained": ({"found"}, [1]),
        "found by both": ({"both"}, [1]),
        "missed by both": ({"neither"}, [1]),
        "false in the base": ({"false"}, [0]),
        "false in the new model": ({"false"}, [1]),
    },
}


def check_pictures(page, classes=0):
    """Measures each picture, and those of the first `classes`. Returns the measurements."""
    seen = page.evaluate(Path(__file__).with_name("measuring.js").read_text().split("\n", 1)[1], classes)
    for figure in seen:
        small, large, zoomed = (figure[name] for name in ("small", "large", "zoomed"))
        for panel in small + large + zoomed:
            assert max(panel["hidden"], default=0) < 0.5, figure["captions"]
            assert max(panel["covered"], default=0) < 1 / 3, figure["captions"]  # a quarter, and whole pixels
        assert all(a["width"] < b["width"] < c["width"] / 3 for a, b, c in zip(small, large, zoomed, strict=True))
        assert figure["listed"] == sum(len(panel["boxes"]) for panel in large)
        assert not figure["spills"]
        for caption, panels in zip(figure["captions"], (small, large), strict=True):
            assert _said(caption) == _shown(figure["gallery"], panels), caption
            if name := figure["chosen"]:
                titles = [title for panel in panels for _, title in panel["boxes"]]
                assert all(one.startswith(name) or f"labelled {name} (" in one for one in titles)
    return seen


def _said(caption):
    counts = caption.split(": ", 1)[-1].split("; ")[0].split(" (")[0]
    return {words: int(count) for count, words in re.findall(r"(?:^|, )(\d+) ([a-z ]+)", counts)}


def _shown(gallery, panels):
    kinds = [[kind for kind, _ in panel["boxes"]] for panel in panels]
    singles = ["suspects"] if gallery == "suspects" else ["cases of a replay", "unlabelled"]
    phrases = [one for name in (singles if len(panels) == 1 else ["pairs", "changes"]) for one in PHRASES[name].items()]
    counts = {words: sum(kind in own for at in places for kind in kinds[at]) for words, (own, places) in phrases}
    return {words: count for words, count in counts.items() if count}


def rows_of(page, selector):
    cells = "row => [...row.cells].map(cell => cell.textContent.trim())"
    return page.evaluate(f"selector => [...document.querySelectorAll(selector)].map({cells})", selector)


def texts_of(page, selector):
    return page.evaluate("selector => [...document.querySelectorAll(selector)].map(one => one.textContent)", selector)


def points(ap):
    return "-" if ap is None else f"{100 * ap:.2f}"


def check_replay_figures(page, folder):
    """Of a page as it opens, with the goal of the best F1."""
    metrics, shipped = (json.loads((folder / f"{name}.json").read_text()) for name in ("metrics", "thresholds"))
    best, mistakes = metrics["thresholds"]["overall"]["best_f1"], metrics["mistakes"]
    own = metrics["task_accuracy"] or metrics
    figures = texts_of(page, ".figures dd")
    assert figures[:6] == [points(own[key]) for key in ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")]
    assert figures[-4:] == [f"{value:.1f}" for value in (metrics["images_per_s"], *metrics["latency_ms"].values())]

    assert list(map(float, texts_of(page, "#threshold output"))) == [shipped["min_score"]]
    shares = [f"{best[name]:.1%}" for name in ("precision", "recall", "f1")]
    assert texts_of(page, "[data-rate]") == [*shares, f"{best['false_per_image']:.2f}", *shares]
    losses = [[points(lost), "", f"{mistakes['counts'][kind]:,}"] for kind, lost in mistakes["ap50_lost"].items()]
    assert [row[1:] for row in rows_of(page, "#losses tr")[1:]] == losses
    confusions = [[one["labelled"], one["detected"], f"{one['count']:,}"] for one in mistakes["confusions"]]
    assert rows_of(page, "#confusions tbody tr") == (confusions[:8] or [["None at this threshold"]])

    classes = {row[0]: row[1:] for row in rows_of(page, "#classes tbody tr")}
    assert {name: row[:3] for name, row in classes.items()} == {
        one["name"]: [str(one["objects"]), points(one["ap"]), points(one["ap50"])] for one in metrics["per_class"]
    }
    (_, *columns), *rows = rows_of(page, "#matrix tr")
    matrix = {name: [int(cell.replace(",", "")) for cell in cells] for name, *cells in rows}
    assert sum(sum(row) for name, row in matrix.items() if name != "no label") == sum(
        one["objects"] for one in metrics["per_class"]
    )
    assert all(sum(row) == int(classes[name][0]) for name, row in matrix.items() if name in classes)
    for one in mistakes["confusions"]:
        if one["labelled"] in matrix and one["detected"] in columns:
            assert matrix[one["labelled"]][columns.index(one["detected"])] == one["count"]


def check_compare_figures(page, folder):
    result = json.loads((folder / "compare.json").read_text())

    def signed(value):
        return f"{100 * value:+.2f}".replace("-0.00", "+0.00")

    def figures(one):
        interval = " to ".join(map(signed, one["interval"])) if one["interval"] else "-"
        return [points(one["ap_base"]), points(one["ap_new"]), signed(one["difference"]), interval]

    assert figures(result) in [row[1:] for row in rows_of(page, ".changes tr")]
    assert texts_of(page, "#classes tbody button") == [one["name"] for one in result["by_class"]]
    assert [row[1:] for row in rows_of(page, "#classes tbody tr")] == [
        [str(one["objects"]), *figures(one)] for one in result["by_class"]
    ]
    choose = "row => document.querySelectorAll('#classes tbody button')[row].click()"
    for row, one in enumerate(result["by_class"][:3]):
        page.evaluate(choose, row)
        assert texts_of(page, ".explorer .gallery h2") == [
            f"Objects of {one['name']} that the new model {verb}: {one[verb]:,}" for verb in ("lost", "gained")
        ]
    page.evaluate(choose, row)
    totals = [f"{sum(one[verb] for one in result['by_class']):,}" for verb in ("lost", "gained")]
    assert [text.split(": ")[1] for text in texts_of(page, ".explorer .gallery h2")] == totals
