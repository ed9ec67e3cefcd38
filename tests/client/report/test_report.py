"""Replay's gates and its report."""

import base64
import io
import json
from html.parser import HTMLParser

import pytest
from PIL import Image

from tests.support.models.detectors import CLASS_NAMES
from tests.support.pages import packed
from tests.support.samples import boxes, jpeg, members_of, npy, write_tar
from tests.support.servers import dalidet


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.lasttag not in ("style", "title", "script"):
            self.texts.append(data.strip())


def test_the_report_is_whole_and_users_text_stays_text(server, labelled, tmp_path):
    hostile = '<img src=x onerror="alert(1)">{{ 7*7 }}'
    members = members_of(labelled) | {f"{hostile}.jpg": jpeg(200, 300), f"{hostile}.npy": npy(boxes(60))}
    members |= {"<script>.jpg": b"<b>oops</b>", "<script>.npy": npy([])}
    done = dalidet("replay", write_tar(tmp_path / "a.tar", members), "--url", server.grpc_url, "--out", tmp_path)
    page, metrics = Page(tmp_path / "report.html"), json.loads((tmp_path / "metrics.json").read_text())

    assert done.status == 1
    assert page.texts[0] == f"Failed: 1 of {metrics['samples']} samples got no answer"
    assert not {"img", "b"} & {tag for tag, _ in page.tags}
    assert [attributes["type"] for tag, attributes in page.tags if tag == "script"] == ["application/json"] * 2 + [
        "module"
    ]
    assert {"<script>", CLASS_NAMES[4], f"{100 * metrics['ap']:.2f}", "detector", "Latency"} <= set(page.texts)
    assert any("starts with b'<b>oops</b>'" in text for text in page.texts)
    assert any(metrics["build"]["weights_sha256"] in text for text in page.texts)
    assert sum(tag == "polyline" for tag, _ in page.tags) == 6

    assert [attributes["href"] for _, attributes in page.tags if "href" in attributes] == ["data:,"]
    shown = packed(tmp_path / "report.html")
    worst = shown["figures"][shown["galleries"]["cases"]["figures"][0]]
    url = shown["pictures"][worst["panels"][0]["picture"]]
    assert Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))).size == (300, 200)
    assert worst["name"] == hostile


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--min-ap", 0.01, "--max-p99-ms", 1e6], 0, "Gate met: AP"),
        (["--min-ap", 0.99], 1, "at least 99.00 required"),
        (["--max-p99-ms", 0.001], 1, "Gate MISSED: p99"),
        (["--min-ap", 45], 2, "45 points are 0.45"),
        (["--min-ap", "nan"], 2, "from 0 to 1"),
    ],
)
def test_gates(server, shards, tmp_path, flags, status, words):
    done = dalidet("replay", shards, "--url", server.grpc_url, "--limit", 12, "--out", tmp_path, *flags)
    assert (done.status, words in done.out + done.err) == (status, True)
    if status < 2:
        assert json.loads((tmp_path / "metrics.json").read_text())["passed"] == (status == 0)
        assert Page(tmp_path / "report.html").texts[0].startswith("Failed" if status else "Passed")
