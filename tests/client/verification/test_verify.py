"""`verify` passes a sound build, and names the stage of each planted fault."""

import json
import shutil
import tomllib

import numpy as np
import onnx
import pytest
import torch
from PIL import ImageOps

from dalidet import ServerError
from dalidet.builds.inventory import cards_in
from dalidet.client import Detector, replay, verify
from dalidet.data.shards.shard import write_shard
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.ensembles.layout import models_of
from tests.support import references
from tests.support.models.detectors import CLASS_NAMES, save_tiny_detr
from tests.support.models.onnx_models import Grid, save_onnx
from tests.support.samples import jpeg, members_of, model_labelled, npy, write_tar
from tests.support.servers import SPARING, copy_of, dalidet, editing, started


def pixels_made_with(**changes):
    """Replaces the pipeline alone: the configs still describe the sound build."""

    def plant(repository, card):
        faulty = card.model_copy(update={"preprocessing": card.preprocessing.model_copy(update=changes)})
        (repository / "decode_image/1/model.dali").write_bytes(models_of(faulty)["decode_image"].files["1/model.dali"])

    return plant


def detector_output(name, operator, operand):
    def plant(repository, _):
        model = onnx.load(repository / "detector/1/model.onnx")
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = ["sound" if one == name else one for one in names]
        model.graph.initializer.append(onnx.numpy_helper.from_array(operand, "fault"))
        model.graph.node.append(onnx.helper.make_node(operator, ["sound", "fault"], [name]))
        onnx.save(model, repository / "detector/1/model.onnx")

    return plant


def boxes_left_on_the_canvas(repository, _):
    model = onnx.load(repository / "detector/1/model.onnx")
    nodes = [
        onnx.helper.make_node("Constant", [], ["scale_columns"], value_ints=[2, 3, 2, 3]),
        onnx.helper.make_node("Constant", [], ["rows"], value_ints=[-1, 1, 4]),
        onnx.helper.make_node("Gather", ["GEOMETRY", "scale_columns"], ["flat_scale"], axis=1),
        onnx.helper.make_node("Reshape", ["flat_scale", "rows"], ["canvas_scale"]),
        onnx.helper.make_node("Mul", ["sound", "canvas_scale"], ["BOXES"]),
    ]
    for node in model.graph.node:
        node.output[:] = ["sound" if name == "BOXES" else name for name in node.output]
    model.graph.node.extend(nodes)
    onnx.save(model, repository / "detector/1/model.onnx")


def only_the_first_row_filled(repository, _):
    """As Ultralytics' export with `dynamic=True, nms=True` does."""
    model = onnx.load(repository / "detector/1/model.onnx")
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["sound" if name == "COUNT" else name for name in names]
    nodes = [
        onnx.helper.make_node("Constant", [], ["first_axis"], value_int=0),
        onnx.helper.make_node("CumSum", ["sound", "first_axis"], ["running_count"]),
        onnx.helper.make_node("Equal", ["sound", "running_count"], ["is_first"]),
        onnx.helper.make_node("Cast", ["is_first"], ["first_row"], to=onnx.TensorProto.INT32),
        onnx.helper.make_node("Mul", ["sound", "first_row"], ["COUNT"]),
    ]
    model.graph.node.extend(nodes)
    onnx.save(model, repository / "detector/1/model.onnx")


def pixels_plus_a_tenth_of(node):
    """`node` makes `foreign` from the network's own input."""

    def plant(repository, _):
        model = onnx.load(repository / "detector/1/model.onnx")
        for one in model.graph.node:
            one.input[:] = ["mixed" if name == "PIXELS" else name for name in one.input]
        nodes = [
            onnx.helper.make_node("Constant", [], ["first_axis"], value_int=0),
            onnx.helper.make_node("Constant", [], ["tenth"], value_float=0.1),
            node,
            onnx.helper.make_node("Mul", ["foreign", "tenth"], ["leak"]),
            onnx.helper.make_node("Add", ["PIXELS", "leak"], ["mixed"]),
        ]
        for one in reversed(nodes):
            model.graph.node.insert(0, one)
        onnx.save(model, repository / "detector/1/model.onnx")

    return plant


EARLIER_ROWS = onnx.helper.make_node("CumSum", ["PIXELS", "first_axis"], ["foreign"], exclusive=1)
NOISE = onnx.helper.make_node("RandomNormalLike", ["PIXELS"], ["foreign"], scale=5.0)
BATCH_FAULTS = {"first row": only_the_first_row_filled, "leak": pixels_plus_a_tenth_of(EARLIER_ROWS)}
FAULTS = {
    "BGR for RGB": (pixels_made_with(channels="bgr"), "normalisation", "red and blue are swapped"),
    "wrong mean": (pixels_made_with(mean=(0.5, 0.5, 0.5)), "normalisation", "plus [-3.8, -11.2, -24.0]"),
    "stretch for letterbox": (pixels_made_with(resize="stretch"), "resize", "the server stretches"),
    "swapped antialiasing": (pixels_made_with(antialias=False), "resize", "antialiasing"),
    "wrong padding": (pixels_made_with(pad_level=0), "resize", "the padding around the image"),
    "shifted class ids": (detector_output("CLASSES", "Add", np.int32([1])), "classes", "the classes are not"),
    "boxes not mapped back": (boxes_left_on_the_canvas, "box_mapping", "the boxes lie elsewhere"),
    "NaN": (detector_output("SCORES", "Mul", np.float32([np.nan])), "network", "NaN"),
}


@pytest.fixture(scope="module")
def workbench(recipe, tmp_path_factory):
    """A server of the ONNX engine, and a function that reloads the steps that a fault may touch."""
    import tritonclient.grpc as triton

    repository = build_repository(recipe.model_copy(update={"engine": "onnx"}), tmp_path_factory.mktemp("sound") / "r")
    copy = copy_of(repository, tmp_path_factory.mktemp("faults"))
    opened = ["--grpc-restricted-protocol=model-repository:admin=secret"]
    with started(copy, only=["detect", "evaluate", "preprocess"], flags=opened) as server:

        def plant(fault):
            for step in ("decode_image/1/model.dali", "detector/1/model.onnx"):
                if (copy / step).read_bytes() != (repository / step).read_bytes():
                    shutil.copy(repository / step, copy / step)
            fault(copy, cards_in(copy)[""])
            with triton.InferenceServerClient(server.grpc_url) as client:
                for step in ("decode_image", "detector"):
                    client.load_model(step, headers={"triton-grpc-protocol-admin": "secret"})
            return server.grpc_url

        yield plant


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named(workbench, shards, tmp_path, name):
    fault, stage, cause = FAULTS[name]
    done = dalidet("verify", shards, "--url", workbench(fault), "--limit", 6, "--out", tmp_path)
    verdict = json.loads((tmp_path / "verify.json").read_text())
    assert (done.status, verdict["passed"], verdict["stage"]) == (1, False, stage), done.out
    assert [finding["stage"] for finding in verdict["findings"]] == [stage]
    assert done.out.startswith(f"FAILED at {stage}\n")
    assert cause.lower() in " ".join(done.out.splitlines()[1:3]).lower()
    assert f"<h1>Failed at {stage}: " in (tmp_path / "report.html").read_text()


@pytest.mark.no_gpu
def test_the_stage_is_the_first_that_differs_not_the_most_frequent(workbench, labelled, tmp_path, monkeypatch):
    def decode(file):  # the reference sees one photo mirrored
        image = references.upright(file)
        return ImageOps.mirror(image) if file == labelled["00002"][0] else image

    monkeypatch.setattr("dalidet.client.verification.comparison.decode", decode)
    shard, url = write_tar(tmp_path / "a.tar", members_of(labelled)), workbench(FAULTS["wrong padding"][0])
    verdict = verify(shard, tmp_path, url=url, limit=6)
    assert [(one["stage"], one["count"]) for one in verdict["findings"]] == [("decoding", 1), ("resize", 6)]
    assert verdict["stage"] == "decoding"


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", BATCH_FAULTS)
def test_answers_that_change_in_a_batch_are_named_as_such(workbench, shards, tmp_path, name):
    done = dalidet("verify", shards, "--url", workbench(BATCH_FAULTS[name]), "--limit", 10, "--out", tmp_path)
    verdict = json.loads((tmp_path / "verify.json").read_text())
    assert (done.status, [finding["stage"] for finding in verdict["findings"]]) == (1, ["batching"]), done.out
    assert done.out.startswith("FAILED at batching\n")
    assert verdict["batching"]["differing"] >= 7
    assert "\n    max_batch_size = 1\n" in done.out


@pytest.mark.slow
@pytest.mark.no_gpu
def test_a_random_model_is_not_blamed_on_batching(workbench, shards, tmp_path):
    verdict = verify(shards, tmp_path, url=workbench(pixels_plus_a_tenth_of(NOISE)), limit=10)
    assert verdict["stage"] == "network"
    assert "each time it is sent alone" in verdict["findings"][0]["message"]


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("name", [*BATCH_FAULTS, "sound", "refused"])
def test_a_yolo_in_batches_of_four(name, tmp_path):
    recipe = Recipe(model=str(save_onnx(tmp_path / "yolo.onnx", "raw")), engine="onnx", max_batch_size=4)
    repository = build_repository(recipe, tmp_path / "repository")
    if name in BATCH_FAULTS:
        BATCH_FAULTS[name](repository, None)
    if name == "refused":
        for role in ("evaluate", "preprocess", "detector"):
            with editing(repository / role) as config:
                config.max_batch_size = 1
                del config.model_warmup[:]
    shard = write_tar(tmp_path / "a.tar", {f"{seed}.jpg": jpeg(seed=seed) for seed in range(10)})
    with started(repository, only=["evaluate", "preprocess"]) as server:
        verdict = verify(shard, tmp_path, url=server.grpc_url)
    expected = {"sound": ("passed", None, 4), "refused": ("not settled", None, 1)}.get(name, ("failed", "batching", 4))
    assert (verdict["outcome"], verdict["stage"], verdict["batching"]["batch_size"]) == expected
    assert any("no batch could be formed" in doubt for doubt in verdict["unsettled"]) == (name == "refused")


def test_few_samples_are_not_settled_which_exits_0_only_with_no_strict(server, shards, tmp_path):
    for flags, status in (([], 1), (["--no-strict"], 0)):
        done = dalidet("verify", shards, "--url", server.grpc_url, "--limit", 3, "--out", tmp_path, *flags)
        verdict, page = json.loads((tmp_path / "verify.json").read_text()), (tmp_path / "report.html").read_text()
        assert (done.status, verdict["passed"], verdict["outcome"]) == (status, False, "not settled")
        assert done.out.startswith("NOT SETTLED\n")
        assert "<h1>Not settled" in page
        for text in (done.out, page):
            assert f"The reference is {verdict['reference']['model']}" in text
            assert "This check cannot show" in text
            assert "same answers as its reference" not in text


def test_a_model_that_finds_no_labelled_object_fails_though_the_reference_agrees(server, labelled, tmp_path):
    specks = np.float32([[1, 1, 3, 3, 0], [5, 5, 7, 7, 1]])
    shard = write_tar(tmp_path / "a.tar", members_of({key: (image, specks) for key, (image, _) in labelled.items()}))
    done = dalidet("verify", shard, "--url", server.grpc_url, "--limit", 10, "--out", tmp_path)
    assert (done.status, done.out.splitlines()[0]) == (1, "FAILED at detections")
    for words in ("finds 0 of 20 labelled objects", "AP is 0.00 for the served model and 0.00 for", "label_format"):
        assert words in done.out


@pytest.mark.slow
@pytest.mark.parametrize("logit", [-5, -30], ids=["scores near 0", "no boxes"])
def test_two_sides_that_detect_nothing_fail(logit, tmp_path):
    faint = Grid("raw")
    faint.cells.weight.data[5:], faint.cells.bias.data[5:] = 0, logit
    faint.cells.weight.data[5:, :, 0, 0] = torch.randn(5, 3) / 2
    recipe = Recipe(model=str(save_onnx(tmp_path / "faint.onnx", "raw", model=faint)))
    shard = write_tar(tmp_path / "a.tar", {f"{seed}.jpg": jpeg(seed=seed) for seed in range(4)})
    with started(build_repository(recipe, tmp_path / "repository"), only=["evaluate", "preprocess"]) as server:
        verdict = verify(shard, tmp_path, url=server.grpc_url)
    assert (verdict["passed"], verdict["stage"]) == (False, "detections")
    assert "nor its reference detects anything" in verdict["findings"][0]["message"]


def test_unlabelled_samples_neither_hide_the_labelled_nor_count_against_them(server, labelled, tmp_path):
    samples = dict(list(labelled.items())[:5])
    bare = write_tar(tmp_path / "a.tar", {f"{key}.jpg": image for key, (image, _) in samples.items()})
    members = [(key, {"jpg": image, "label.npy": npy(rows)}) for key, (image, rows) in samples.items()]
    write_shard(packed := tmp_path / "b.tar", CLASS_NAMES, members)
    expected = replay(packed, tmp_path / "replay", url=server.grpc_url)["ap"]
    verdict = verify([bare, packed], tmp_path, url=server.grpc_url)
    assert (verdict["samples"], verdict["unlabelled"], verdict["failed"]) == (10, 5, 0)
    assert verdict["ap"]["served"] == pytest.approx(expected, abs=1e-6)
    assert f"<dt>AP</dt><dd>{100 * expected:.2f}" in (tmp_path / "report.html").read_text()
    assert "before any labelled sample" in verify([bare, packed], tmp_path, url=server.grpc_url, limit=1)["warnings"][0]


def test_another_canvas_is_not_settled_and_the_verdict_records_its_origin(server, shards, checkpoint, tmp_path):
    verdict = verify(shards, tmp_path, url=server.grpc_url, limit=20)
    assert (verdict["outcome"], verdict["findings"], verdict["warnings"]) == ("not settled", [], [])
    assert verdict["unsettled"][0].startswith("the answers differ from the reference's by more than rounding")
    assert verdict["build"]["weights_sha256"] == verdict["reference"]["weights_sha256"]
    assert verdict["build"]["recipe"]["model"] == str(checkpoint)
    assert (verdict["batching"]["samples"], verdict["batching"]["differing"]) == (12, 0)
    assert verdict["batching"]["batch_size"] > 1
    assert {"dali", "torch", "transformers"} <= verdict["build"]["libraries"].keys()
    assert (verdict["server"]["version"], len(verdict["data"]["fingerprint"])) == ("2.51.0", 64)


def test_other_weights_are_a_fault_of_the_network(server, shards, tmp_path):
    other = save_tiny_detr(tmp_path / "other", seed=1)
    verdict = verify(shards, tmp_path, url=server.grpc_url, limit=6, reference=other)
    assert verdict["stage"] == "network"
    assert "not the files that the server was built from" in verdict["warnings"][0]


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    folder, broken = tmp_path_factory.mktemp("yolo"), Grid("raw")
    broken.cells.bias.data[5:] = torch.nan
    builds = {
        "sound": {"model": save_onnx(folder / "sound.onnx", "raw")},
        "bgr": {"model": folder / "sound.onnx", "onnx": {"channels": "bgr"}, "device": SPARING},
        "few": {"model": folder / "sound.onnx", "max_detections": 5, "device": SPARING},
        "nan": {"model": save_onnx(folder / "nan.onnx", "raw", model=broken), "device": "cpu"},  # a GPU's warm-up fails
    }
    for name, options in builds.items():
        build_repository(Recipe(**options | {"name": name, "model": str(options["model"])}), folder / "repository")
    wanted = [f"{name}_{role}" for name in ("sound", "bgr", "few") for role in ("detect", "evaluate", "preprocess")]
    with started(folder / "repository", only=[*wanted, "nan_detect"]) as server:
        yield server.grpc_url, folder


def test_a_yolo_export_passes_with_labels_and_without(yolo, tmp_path):
    with Detector(yolo[0], name="sound") as detector:
        samples = model_labelled(detector, 12)
    verdict = verify(write_tar(tmp_path / "a.tar", members_of(samples)), tmp_path, url=yolo[0], name="sound")
    assert verdict["passed"]
    assert verdict["ap"]["served"] == pytest.approx(verdict["ap"]["reference"], abs=0.02)

    bare = write_tar(tmp_path / "b.tar", {f"{key}.jpg": image for key, (image, _) in samples.items()})
    done = dalidet("verify", bare, "--url", yolo[0], "--name", "sound", "--out", tmp_path)
    verdict = json.loads((tmp_path / "verify.json").read_text())
    assert (done.status, verdict["ap"], verdict["warnings"]) == (0, None, [])
    assert verdict["agreement"]["share"] > 0.95


def test_a_folder_of_images_passes_and_shows_its_pixel_difference(yolo, tmp_path):
    files = {f"day {seed % 2}/cam.{seed}.JPG": jpeg(70 + 9 * seed, 150, seed) for seed in range(10)}
    others = {"notes.txt": b"x", ".hidden/a.jpg": b"x", "._a.jpg": b"x", "folder.jpg/empty.txt": b""}
    for name, content in (files | others).items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(content)
    done = dalidet("verify", tmp_path / "photos", "--url", yolo[0], "--name", "sound", "--strict", "--out", tmp_path)
    verdict = json.loads((tmp_path / "verify.json").read_text())
    outcome, finding, reason = done.out.splitlines()[:3]
    assert (done.status, outcome) == (0, "PASSED")
    assert finding == "The served model gives the same answers as its reference on 10 images."
    assert "rules out a fault that spoils more than 25.9% of such images" in reason
    assert "day 0/cam.0.JPG" in (tmp_path / "report.html").read_text()
    assert f"are given differ by {verdict['pixels']['mean']:.2f} on average" in done.out
    assert 0 < verdict["pixels"]["mean"] < 1 <= 2 * verdict["pixels"]["largest"] < 20

    done = dalidet("verify", tmp_path / "photos/folder.jpg", "--url", yolo[0], "--name", "sound", "--out", tmp_path)
    assert (done.status, "holds neither images nor" in done.err) == (2, True)


def test_a_yolo_recipe_is_held_to_ultralytics_unless_it_is_the_reference(yolo, shards, tmp_path):
    url, folder = yolo
    lines = dalidet("verify", shards, "--out", tmp_path, "--url", url, "--name", "bgr", "--limit", 3).out.splitlines()
    assert lines[:2] == ["FAILED at normalisation", "Red and blue are swapped."]
    assert lines[4:7] == ["    [onnx]", '    channels = "rgb"', ""]
    assert "<pre>[onnx]\nchannels = &#34;rgb&#34;</pre>" in (tmp_path / "report.html").read_text()
    (folder / "meant.toml").write_text('model = "sound.onnx"\n[onnx]\nchannels = "bgr"')
    assert verify(shards, tmp_path, url=url, name="bgr", limit=3, reference=folder / "meant.toml")["stage"] is None


def test_too_low_a_limit_of_boxes_fails_on_crowded_pictures(yolo, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{seed}.jpg": jpeg(seed=seed) for seed in range(4)})
    verdict = verify(shard, tmp_path, url=yolo[0], name="few")
    assert (verdict["outcome"], verdict["stage"]) == ("failed", "detections")
    assert "keeps 5 boxes an image" in verdict["findings"][0]["message"]
    assert tomllib.loads(verdict["findings"][0]["recipe"])["max_detections"] > 5


def test_labels_expose_a_padded_canvas_reading_that_the_reference_shares(yolo, tmp_path):
    images = [jpeg(90 if seed % 3 == 0 else 160, 160, seed) for seed in range(12)]
    with Detector(yolo[0], name="sound") as detector:
        rows = [np.column_stack([one.boxes_xyxy, one.class_ids])[:3] for one in detector.detect_many(images)]
    for wide in rows[::3]:  # the boxes were read against a frame of another height
        wide[:, [1, 3]] *= 90 / 160
    samples = {str(key): sample for key, sample in enumerate(zip(images, rows, strict=True))}
    verdict = verify(write_tar(tmp_path / "a.tar", members_of(samples)), tmp_path, url=yolo[0], name="sound")
    assert (verdict["outcome"], verdict["stage"], verdict["agreement"]["passed"]) == ("failed", "box_mapping", True)
    assert "in 4 of 4 wide pictures" in verdict["findings"][0]["evidence"]


@pytest.mark.no_gpu
def test_the_generated_picture_tests_dalis_resize_on_a_large_canvas(tmp_path):
    class Pooled(Grid):
        def forward(self, images):
            return super().forward(torch.nn.functional.avg_pool2d(images, (16, 12)))

    path, metadata = tmp_path / "large.onnx", {"names": str(CLASS_NAMES), "imgsz": "[1024, 1152]"}
    save_onnx(path, "raw", batch=1, model=Pooled("raw"), metadata=metadata, canvas_hw=(1024, 1152))
    repository = build_repository(Recipe(model=str(path), onnx={"probe": False}), tmp_path / "repository")
    pixels_made_with(antialias=True)(repository, cards_in(repository)[""])
    shard = write_tar(tmp_path / "a.tar", {"small.jpg": jpeg()})  # which is enlarged, and so hides the fault
    with started(repository, only=["evaluate", "preprocess"]) as server:
        [finding] = verify(shard, tmp_path, url=server.grpc_url)["findings"]
    assert (finding["stage"], finding["seen_on"], finding["count"]) == ("resize", "a generated test picture", 1)


def test_nms_does_not_hide_nan(yolo):
    with Detector(yolo[0], name="nan") as detector, pytest.raises(ServerError, match="NaN"):
        detector.detect(jpeg())
