"""Documents through `predict`, `detect`, `compare`, `pack`, the gateway and Python, against the server itself."""

import asyncio
import itertools
import json
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xxhash
from PIL import Image

from dalidet import InputError
from dalidet.client import AsyncDetector, pack, predict
from tests.client.runs.test_predict import assert_as_served, lines, stop_at
from tests.data.remote.test_object_stores import s3, upload  # noqa: F401
from tests.data.shards.test_shards import web_server
from tests.support.data.documents import PROTECTED, animation, fax, pdf, pdf_page, scanned_page, tiff
from tests.support.gateways import call, gateway_for
from tests.support.samples import NO_BOXES, encode, jpeg, picture, write_tar
from tests.support.servers import DALIDET, dalidet, wait_for

PRINTED = [picture(110, 80, 1), picture(70, 100, 2)]
SCANNED = [picture(60, 80, 3), picture(90, 50, 4), picture(64, 64, 5)]
SQUARE_FAX = Image.fromarray(np.uint8(np.maximum(*np.indices((98, 204)) >= [[[49]], [[102]]])) * 255).resize(
    (204, 204), Image.Resampling.BILINEAR
)
FILES = {
    "fax.tif": fax(),
    "notes.txt": b"no media",
    "photo.tif": tiff(picture()),
    "report.pdf": pdf(list(map(scanned_page, PRINTED))),
    "scans.TIFF": tiff(*((image, {"resolution": (300, 300)}) for image in SCANNED)),
}
# The source, page, dpi and picture of each line, at --dpi 72.
EXPECTED = [
    ("photo.tif", None, None, picture()),
    ("fax.tif", 1, 204, SQUARE_FAX),
    *(("report.pdf", number, 72, image) for number, image in enumerate(PRINTED, 1)),
    *(("scans.TIFF", number, 300, image) for number, image in enumerate(SCANNED, 1)),
]
PLACES = [(source, page) for source, page, *_ in EXPECTED]
STEMS = ["photo", "fax", "report@page0001", "report@page0002", *(f"scans@page000{number}" for number in (1, 2, 3))]


def filled(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def places(out, name="predictions.jsonl"):
    return [(Path(line["source"]).name, line.get("page")) for line in lines(out, name)]


def assert_expected(results, server, name="source"):
    results = sorted(results, key=lambda one: PLACES.index((Path(one[name]).name, one.get("page"))))
    for result, (_, _, dpi, image) in zip(results, EXPECTED, strict=True):
        assert result.get("dpi") == dpi
        assert dpi is None or (result["width"], result["height"]) == image.size
        assert_as_served(result, server, encode(image))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return filled(tmp_path_factory.mktemp("documents"), FILES)


def test_a_folder_gives_a_line_a_drawing_and_a_label_for_each_page(server, folder, tmp_path):
    flags = ["--url", server.grpc_url, "--min-score", 0, "--dpi", 72, "--draw", "--labels", "coco"]
    done = dalidet("predict", folder, "--out", tmp_path, *flags)
    assert (done.status, places(tmp_path), "notes.txt" in done.out) == (0, PLACES, True)
    assert_expected(lines(tmp_path), server)
    assert all(one["checksum"] == xxhash.xxh3_64_hexdigest(FILES[Path(one["source"]).name]) for one in lines(tmp_path))
    account = json.loads((tmp_path / "predict.json").read_text())["account"]
    assert (account["found"], account["read"]) == (5, 4)

    labelled = json.loads((tmp_path / "labels/annotations.json").read_text())["images"]
    labelled.sort(key=lambda one: "page" in one)
    assert [(Path(one["file_name"]).stem, one.get("page")) for one in labelled] == [
        (stem, page) for stem, (_, page) in zip(STEMS, PLACES, strict=True)
    ]
    for stem, one, (*_, image) in zip(STEMS, labelled, EXPECTED, strict=True):
        np.testing.assert_array_equal(Image.open(tmp_path / "labels" / one["file_name"]), image.convert("RGB"))
        assert Image.open(tmp_path / f"drawn/{stem}.boxes.jpg").size == image.size
    assert len(pack(tmp_path / "labels", tmp_path / "shards")) == 1


def test_detect_answers_for_each_page(server, folder, tmp_path):
    files = [folder / name for name in FILES if name != "notes.txt"]
    flags = ["--url", server.grpc_url, "--min-score", 0, "--dpi", 72]
    done = dalidet("detect", *files, *flags, "--json", "--draw", tmp_path)
    assert done.status == 0
    assert_expected(json.loads(done.out), server, "image")
    assert {path.name for path in tmp_path.glob("*.jpg")} == {f"{stem}.boxes.jpg" for stem in STEMS}
    table = dalidet("detect", folder / "report.pdf", *flags).out
    assert (table.count("report.pdf, page 2"), "at 72 dpi" in table) == (20, True)


def test_each_fault_is_named_and_costs_only_its_own_pages(server, tmp_path):
    bad = {
        "cut.pdf": FILES["report.pdf"][:5000],
        "cut.tif": FILES["scans.TIFF"][:-100],
        "huge.pdf": pdf([pdf_page(size=(14400, 14400)), pdf_page()]),
        "locked.pdf": pdf([pdf_page()], trailer=PROTECTED),
    }
    causes = [("cut.pdf", None), ("cut.tif", 3), ("huge.pdf", 1), ("locked.pdf", None)]
    folder, url = filled(tmp_path / "in", bad), server.grpc_url
    done = dalidet("predict", folder, "--out", tmp_path / "out", "--url", url)
    assert (done.status, places(tmp_path / "out", "failures.jsonl")) == (1, causes)
    assert places(tmp_path / "out") == [("cut.tif", 1), ("cut.tif", 2), ("huge.pdf", 2)]
    assert "huge.pdf, page 1: the page is too large" in done.err and "protected by a password" in done.err

    done = dalidet("detect", *sorted(folder.iterdir()), "--url", url, "--json", "--draw", tmp_path / "drawn")
    failed = [(Path(one["image"]).name, one.get("page")) for one in json.loads(done.out) if "error" in one]
    assert (done.status, failed, len(list((tmp_path / "drawn").glob("*.jpg")))) == (1, causes, 3)


def test_no_name_makes_predict_answer_for_the_first_page_alone(server, tmp_path):
    files = {"bare": FILES["report.pdf"], "fax.001": fax(2), "photo.pdf": encode(picture()), "wrong.jpg": fax(2)}
    write_tar(filled(tmp_path / "in", files) / "s.tar", {"a.tif": fax(2)})
    predict(tmp_path / "in", tmp_path, url=server.grpc_url)
    assert places(tmp_path) == [("bare", 1), ("bare", 2), ("fax.001", 1), ("fax.001", 2), ("photo.pdf", None)]
    assert places(tmp_path, "failures.jsonl") == [("s.tar#a.tif", None), ("wrong.jpg", None)]
    assert all("several pages" in line["error"] for line in lines(tmp_path, "failures.jsonl"))


def test_documents_in_a_bucket_and_on_the_web(server, folder, upload, tmp_path):  # noqa: F811
    options = {"url": server.grpc_url, "min_score": 0, "dpi": 72, "labels": "yolo"}
    predict(upload(FILES), tmp_path / "bucket", **options)
    with web_server(folder) as address:
        predict([f"{address}/{name}" for name in FILES if name != "notes.txt"], tmp_path / "web", **options)
    for out in (tmp_path / "bucket", tmp_path / "web"):
        assert_expected(lines(out), server)
        assert {path.stem for path in (out / "labels/labels").iterdir()} == set(STEMS)


@pytest.mark.parametrize(("source", "count"), [("", 2), ("scans.TIFF", 3)])
def test_parts_share_files_or_else_pages(server, folder, tmp_path, source, count):
    for index in range(count):
        predict(folder / source, tmp_path / str(index), url=server.grpc_url, part=f"{index}/{count}")
    parts = [places(tmp_path / str(index)) for index in range(count)]
    assert all(parts)
    assert sorted(itertools.chain(*parts), key=PLACES.index) == [place for place in PLACES if source in place[0]]


def test_a_run_resumes_within_a_document_at_the_same_dpi(server, folder, tmp_path):
    options = {"url": server.grpc_url, "min_score": 0, "draw": True}
    with pytest.raises(KeyboardInterrupt):
        predict(folder, tmp_path, dpi=72, on_progress=stop_at(3), **options)
    assert places(tmp_path) == PLACES[:3]
    with pytest.raises(InputError, match="other options"):
        predict(folder, tmp_path, dpi=100, **options)
    predict(folder, tmp_path, dpi=72, **options)
    assert (places(tmp_path), len(list((tmp_path / "drawn").iterdir()))) == (PLACES, len(PLACES))
    assert_expected(lines(tmp_path), server)


@pytest.mark.slow
def test_a_killed_run_writes_each_page_once(server, tmp_path):
    (tmp_path / "long.pdf").write_bytes(pdf([pdf_page(size=(20 + number, 30)) for number in range(1, 201)]))
    command = [DALIDET, "predict", tmp_path / "long.pdf", "--out", tmp_path, "--url", server.grpc_url, "--dpi", "72"]
    with subprocess.Popen(command) as process:
        wait_for(lambda: (tmp_path / "predictions.jsonl").exists() and (tmp_path / "predictions.jsonl").stat().st_size)
        process.kill()
    done = dalidet(*command[1:])
    assert (process.returncode, done.status, "Resuming after" in done.err) == (-signal.SIGKILL, 0, True)
    assert [(line["page"], line["width"]) for line in lines(tmp_path)] == [(n, 20 + n) for n in range(1, 201)]


def test_tiles_are_cut_from_the_rendered_page(server, detector, tmp_path):
    image = picture(100, 400)
    (tmp_path / "wide.pdf").write_bytes(pdf([scanned_page(image)]))
    predict(tmp_path / "wide.pdf", tmp_path, url=server.grpc_url, dpi=72, tile=True, min_score=0)
    [(_, by_python)], expected = (
        detector.detect_pages(tmp_path / "wide.pdf", dpi=72, tile=True),
        detector.detect(image, tile=True),
    )
    assert len(expected) > 20
    for scores in ([one["score"] for one in lines(tmp_path)[0]["detections"]], by_python.scores):
        np.testing.assert_allclose(scores, expected.scores, atol=1e-4)


def test_compare_pairs_pages_whatever_their_dpi(server, folder, tmp_path):
    for name in ("base", "new"):
        predict(folder, tmp_path / name, url=server.grpc_url, min_score=0, dpi=72)
    changed = lines(tmp_path / "new")
    for line in changed[2:4]:  # the PDF's, as if at twice the resolution
        line |= {name: 2 * line[name] for name in ("dpi", "width", "height")}
        for one in line["detections"]:
            one["box_xyxy"] = [2 * value for value in one["box_xyxy"]]
    changed[3]["detections"].pop(0)
    del changed[1]["page"], changed[1]["dpi"]  # as the releases wrote a TIFF's
    (tmp_path / "new/predictions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in changed))
    assert dalidet("compare", tmp_path / "base", tmp_path / "new", "--out", tmp_path / "out").status == 0
    result = json.loads((tmp_path / "out/compare.json").read_text())
    assert (result["samples"], result["warnings"]) == (len(PLACES), [])
    assert (result["agreement"]["only_base"], result["agreement"]["only_new"]) == (1, 0)
    assert "report.pdf, page 2" in (tmp_path / "out/report.html").read_text()


def test_python_gives_each_page_with_its_detections(server, detector, folder):
    async def asynchronously(document):
        async with AsyncDetector(server.grpc_url) as client:
            return [answer async for answer in client.detect_pages(document, dpi=72)]

    many = [picture(40, 50, seed) for seed in range(11)]
    for document, images in ((folder / "report.pdf", PRINTED), (tiff(*many), many)):
        for answers in (detector.detect_pages(document, dpi=72), asyncio.run(asynchronously(document))):
            for number, ((page, found), image) in enumerate(zip(answers, images, strict=True), 1):
                assert (page.number, page.image().tobytes()) == (number, image.tobytes())
                assert_as_served({"detections": found.to_dicts()}, server, encode(image))
    with pytest.raises(InputError, match="page 3: the TIFF is cut short"):
        list(detector.detect_pages(FILES["scans.TIFF"][:-100]))


def test_one_answer_is_never_for_a_part_of_the_file(server, detector):
    several = [FILES["report.pdf"], *map(animation, ["TIFF", "GIF", "WEBP", "PNG"]), jpeg() + jpeg(seed=1)]
    assert all("detect_pages" in str(answer) for answer in detector.detect_many(several))
    with pytest.raises(InputError, match="several pages"):
        detector.evaluate(several[1], NO_BOXES)
    assert_as_served({"detections": detector.detect(fax()).to_dicts()}, server, encode(SQUARE_FAX))
    with gateway_for(server.grpc_url) as address:
        for status, answer in (call(address, "/detect", file) for file in several):
            assert (status, "one picture is expected" in answer["error"]) == (422, True)
        assert call(address, "/detect", animation("MPO"))[0] == 200
        _, answer = call(address, "/detect?min_score=0", fax())
    assert (answer["width"], answer["height"]) == SQUARE_FAX.size
    assert_as_served(answer, server, encode(SQUARE_FAX))


def test_pack_says_that_only_the_first_page_is_scored(tmp_path, caplog):
    images = [{"id": 1, "file_name": "scans.TIFF"}, {"id": 2, "file_name": "photo.tif"}]
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 20]}
    labels = {"images": images, "annotations": [box], "categories": [{"id": 1, "name": "table"}]}
    pack(filled(tmp_path, FILES | {"labels.json": json.dumps(labels).encode()}) / "labels.json", tmp_path / "shards")
    assert "several pages or frames, of which only the first is scored: 1, as" in caplog.text
