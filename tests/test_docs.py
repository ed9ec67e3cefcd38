"""The manual's Python examples run, and its links, flags and quoted messages exist."""

import ast
import re

import numpy as np
import pytest
import typer
from PIL import Image

from dalidet.cli.main import app
from tests.support.data.documents import pdf, pdf_page
from tests.support.samples import jpeg, png
from tests.support.servers import ROOT, blocks, dalidet, started

MANUAL = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_examples(page, url=""):
    for code in blocks(page, "python"):
        exec(code.replace("127.0.0.1:8001", url).replace("Detector()", f"Detector({url!r})"), {})


def test_calling_and_loading(server, repository, shards, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    (tmp_path / "shards").symlink_to(shards)
    (tmp_path / "model_repository").symlink_to(repository)
    run_examples("serve.md", server.grpc_url)
    run_examples("loader.md")
    printed = capsys.readouterr().out
    assert "CLASSES [" in printed
    assert printed.count("torch.Size([16, 3, 128, 128]) torch.Size([16, 300, 5])") == 4


def test_frames_from_python(server, detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.png").write_bytes(png())
    expected, examples = detector.detect(png()), []
    for code in blocks("python.md", "python"):
        examples.append({})
        exec(code.replace("127.0.0.1:8001", server.grpc_url).replace("above(0.5)", "above(0)"), examples[-1])
        np.testing.assert_allclose(examples[-1]["found"].boxes_xyxy, expected.boxes_xyxy, atol=0.01)
    assert len(examples) == 5
    assert examples[3]["detections"].data["class_name"][0] == detector.class_names[expected.class_ids[0]]
    assert np.any(np.asarray(Image.open("boxes.png")) != np.asarray(Image.open("photo.png")))


def test_pages_from_python(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.pdf").write_bytes(pdf([pdf_page()] * 2))
    [code], names = blocks("documents.md", "python"), {}
    exec(code.replace("127.0.0.1:8001", server.grpc_url).replace(".above(0.5)", "[:1]"), names)
    x1, y1, x2, y2 = names["found"].boxes_xyxy[0].round()
    assert Image.open("page-2-table-0.png").size == (x2 - x1, y2 - y1)


def test_richer_samples(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cameras.toml").write_text(blocks("samples.md", "toml")[0])
    assert dalidet("build", "--recipe", "cameras.toml", "--out", "cameras", "--model", checkpoint).status == 0
    with started(tmp_path / "cameras", only=["sample"]) as server:
        run_examples("samples.md", server.grpc_url)
    assert "'PIXELS_LWIR': (3, 160, 160)" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_flags_exist(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            assert anchor in [
                re.sub("[.,':]", "", title.lower()).replace(" ", "-")
                for title in re.findall(r"## (.*)", target.read_text())
            ]
    for command, rest in re.findall(
        r"^dalidet (\w+)([^#\n]*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M
    ):
        known = {flag for parameter in commands[command].params for flag in parameter.opts}
        assert set(re.findall(r"--[\w-]+", rest.partition(" -- ")[0])) <= known


def test_the_way_in_leads_to_every_page():
    linked = {(ROOT / "docs" / name).resolve() for name in re.findall(r"\]\(([^)#]+)", MANUAL.read_text())}
    assert set(PAGES) - linked == {ROOT / "README.md", MANUAL}


def test_troubleshooting_quotes_real_messages():
    """A quotation is code of three words or more in a table's first column."""
    files = [file for part in ("cli", "client", "pipelines", "server", "src") for file in (ROOT / part).rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quotations = [code for cell in cells for code in re.findall("`(.*?)`", cell) if code.count(" ") >= 2]
    assert len(quotations) > 30
    assert [one for one in quotations if any(part.strip() not in texts for part in one.split("..."))] == []
