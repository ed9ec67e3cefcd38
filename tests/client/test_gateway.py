"""`dalidet gateway` as a process, called with curl and plain HTTP."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from dalidet.machine import free_ports
from dalidet.pipelines import Recipe, build_repository
from tests.support.gateways import call, gateway_for, meters
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import UNDECODABLE, encode, jpeg, picture, png
from tests.support.servers import ROOT, plain_call, run, started, wait_for


@pytest.fixture(scope="module")
def gateway(server):
    with gateway_for(server.grpc_url, "--max-bytes", "100000") as address:
        yield address


def test_the_documented_curl_lines_give_tritons_own_answer(gateway, server, detector, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    raw = {name: values[0] for name, values in plain_call(server, "detect", IMAGE=jpeg()).items()}
    text = (ROOT / "docs/gateway.md").read_text() + (ROOT / "README.md").read_text()
    lines = re.findall(r"(?m)^curl .*photo.jpg.*", text)
    assert len(lines) == 3
    for line in lines:
        answer = json.loads(run("sh", "-c", line.replace("127.0.0.1:8080", gateway), cwd=tmp_path).out)
        keep = raw["SCORES"] >= (0.8 if "0.8" in line else 0.5)
        keep &= raw["CLASSES"] < (2 if "class=" in line else 99)
        assert [answer[key] for key in ("model", "version", "width", "height")] == ["default", 1, 120, 90]
        assert [one["class_id"] for one in answer["detections"]] == raw["CLASSES"][keep].tolist()
    found = call(gateway, "/detect?min_score=0", jpeg())[1]["detections"]
    count = raw["COUNT"].item()
    np.testing.assert_allclose([one["box_xyxy"] for one in found], raw["BOXES"][:count], atol=0.02)
    assert [one["class_name"] for one in found] == [detector.class_names[n] for n in raw["CLASSES"][:count]]
    for text in (str(found[0]["class_id"]), "caf%C3%A9"):
        wanted = [one for one in found if one["class_id"] == (int(text) if text.isdigit() else 3)]
        assert call(gateway, f"/detect?min_score=0&class={text}", jpeg())[1]["detections"] == wanted


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_the_size_is_that_of_the_upright_picture(gateway, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    _, answer = call(gateway, "/detect", encode(picture(), kind, exif=exif))
    assert (answer["width"], answer["height"]) == (90, 120)


FORM = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.mark.parametrize(
    ("query", "body", "headers", "status", "cause"),
    [
        ("", b"", {}, 422, "empty"),
        ("", b"http://127.0.0.1/a.jpg", {}, 422, "not an image"),
        ("", jpeg()[:-40], {}, 422, "cut short"),
        ("", UNDECODABLE, {}, 422, "damaged"),
        ("?min_score=2", jpeg(), {}, 400, "min_score"),
        ("?min_score=nan", jpeg(), {}, 400, "min_score"),
        ("?minscore=0.2", jpeg(), {}, 400, "minscore"),
        ("?class=zebra", jpeg(), {}, 400, "no class zebra"),
        ("?tile=perhaps", jpeg(), {}, 400, "tile"),
        ("?tile=true", b"no picture", {}, 422, "not an image"),
        ("?tile=true", UNDECODABLE, {}, 422, "damaged"),
        ("?tile=true", encode(Image.new("1", (10_001, 10_000))), {}, 413, "100,010,000 pixels"),
        ("?tile=true", encode(Image.new("1", (300_000, 1))), {}, 413, "3,125 tiles"),
        ("?model=zebra", jpeg(), {}, 404, "no model called zebra; its models are: default"),
        ("?model=../detect%00", jpeg(), {}, 404, "its models are: default"),
        ("", b"--x--\r\n", FORM, 400, "0 files"),
        ("", jpeg(), FORM, 400, "multipart"),
        ("", b"", {"Content-Length": str(10**12)}, 413, "100,000 bytes"),  # answered with nothing sent
        ("", [bytes(60_000)] * 2, {}, 413, "100,000 bytes"),  # in chunks, with no length
    ],
    ids=range(19),
)
def test_bad_input_is_named_and_counted(gateway, query, body, headers, status, cause):
    before, (found, answer) = meters(gateway), call(gateway, f"/detect{query}", body, **headers)
    assert (found, cause in answer["error"]) == (status, True), answer
    key = "dalidet_refusals_total", str(status)
    assert meters(gateway)[key] == before[key] + 1


def test_the_metrics_count_what_was_found_whatever_the_filter(gateway, detector):
    files, before = [png(seed=seed) for seed in range(8)], meters(gateway)
    assert [call(gateway, "/detect?min_score=1", file)[1]["detections"] for file in files] == [[]] * 8
    rise = {key: value - before.get(key, 0) for key, value in meters(gateway).items()}
    answers = [detector.detect(file) for file in files]
    names = [detector.class_names[number] for found in answers for number in found.above(0.5).class_ids]
    counted = {key[1]: value for key, value in rise.items() if key[0] == "dalidet_detections_total" and value}
    assert counted == {name: names.count(name) for name in names} != {}
    assert rise["dalidet_empty_answers_total", "default"] == sum(not len(found.above(0.5)) for found in answers)
    assert rise["dalidet_best_score_sum", "default"] == pytest.approx(sum(one.scores[0] for one in answers), abs=1e-3)


def test_tiles_give_what_the_python_client_gives(gateway, detector):
    file = jpeg(200, 300)
    tiled, whole = (detector.detect(file, tile=tile) for tile in (True, False))
    status, answer = call(gateway, "/detect?tile=true&min_score=0&model=default", file)
    assert (status, answer["width"], answer["height"]) == (200, 300, 200)
    assert len(answer["detections"]) == len(tiled) != len(whole)
    np.testing.assert_allclose([one["score"] for one in answer["detections"]], tiled.scores, atol=1e-3)


def test_the_schema_describes_the_upload_and_allows_further_columns(gateway):
    schema = call(gateway, "/openapi.json")[1]
    operation = schema["paths"]["/detect"]["post"]
    assert schema["components"]["schemas"]["Detection"]["additionalProperties"] is True
    assert [one["name"] for one in operation["parameters"]] == ["model", "tile", "min_score", "class"]
    assert "multipart/form-data" in operation["requestBody"]["content"]


@pytest.mark.slow
def test_it_tells_of_a_lost_or_full_server_follows_a_new_model_and_asks_for_its_token(repository, tmp_path):
    recipe = Recipe(model=str(save_onnx(tmp_path / "a.onnx", "raw")), max_queue_size=1, max_batch_size=1)
    small, [port] = build_repository(recipe, tmp_path / "r"), free_ports("127.0.0.1", 1)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    key, answers = {"Authorization": "Bearer secret"}, []
    with gateway_for(f"127.0.0.1:{port}", "--token-file", tmp_path / "token") as address:
        assert [call(address, "/detect", jpeg(), **one)[0] for one in ({}, {"Authorization": "Bearer é"})] == [401] * 2
        assert (call(address, "/metrics")[0], call(address, "/models")[0]) == (401, 401)
        for served in (repository, small):
            assert (call(address, "/health")[0], call(address, "/detect", jpeg(), **key)[0]) == (503, 503)
            with started(served, only=["detect"], grpc_port=port) as server, ThreadPoolExecutor(48) as callers:
                wait_for(lambda: call(address, "/health")[0] == 200)
                found = call(address, "/detect?min_score=0", jpeg(), **key)[1]["detections"]
                assert len(found) == plain_call(server, "detect", IMAGE=jpeg())["COUNT"].item()
                answers.append(set(callers.map(lambda _: call(address, "/detect", jpeg(), **key)[0], range(48))))
    assert answers == [{200}, {200, 503}]


def test_thresholds_by_class_are_the_default_and_must_fit_the_model(server, detector, tmp_path):
    found, file = detector.detect(jpeg()), tmp_path / "thresholds.json"
    least = float(found.scores[:2].mean())
    file.write_text(json.dumps({"min_score": 0, "classes": {detector.class_names[found.class_ids[0]]: least}}))
    with gateway_for(server.grpc_url, "--thresholds", file) as address:
        usual, every = (call(address, route, jpeg())[1]["detections"] for route in ("/detect", "/detect?min_score=0"))
        counted = sum(value for name, value in meters(address).items() if name[0] == "dalidet_detections_total")
    assert usual == every[:1] + [one for one in every if one["class_id"] != found.class_ids[0]] != every
    assert (len(every), counted) == (len(found), 2 * len(usual))
    file.write_text(json.dumps({"min_score": 0, "classes": {"unicorn": 1}}))
    with gateway_for(server.grpc_url, "--thresholds", file) as address:
        for status, answer in (call(address, "/health"), call(address, "/detect", jpeg())):
            assert (status, "unicorn" in answer["error"]) == (503, True)
