"""Recipes, and the repositories that they become."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from dalidet import InputError
from dalidet.builds.inventory import cards_in, read_configs
from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.engines import export_detector
from dalidet.pipelines.ensembles import layout, ownership
from dalidet.pipelines.models import open_source
from dalidet.pipelines.plan import plan
from dalidet.pipelines.repository import install
from tests.support import references
from tests.support.models.onnx_models import save_onnx
from tests.support.samples import NO_BOXES, boxes, npy, picture, png
from tests.support.servers import ROOT, copy_of, dalidet, run, started


def contents(folder, skip=(".pyc",)):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.suffix not in skip
    }


def test_the_committed_repository_is_current(tmp_path):
    """If this fails, run: python pipelines/build.py --device cpu"""
    recipe = Recipe(device="cpu")
    for model in layout.models_of(plan(recipe, open_source(recipe))).values():
        model.write(tmp_path)
    ownership.sign(tmp_path)
    committed, fresh = contents(ROOT / "model_repository", skip=(".onnx", ".pyc")), contents(tmp_path)
    ignored = ("admit/1/", "detector/1/.dalidet-build.json")  # by git: the copied rules, the weights' receipt
    names = {name for name in committed | fresh if not name.startswith(ignored)}
    assert sorted(name for name in names if committed.get(name) != fresh.get(name)) == []
    for path in (ROOT, Path.home(), Path(sys.prefix)):
        assert not [name for name, content in fresh.items() if bytes(path) + b"/" in content]


def test_a_second_build_reuses_the_export_and_gives_the_same_bytes(recipe, repository, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.export, "export", lambda *_: pytest.fail("exported again"))
    assert contents(build_repository(recipe, tmp_path / "again")) == contents(repository)


def test_a_change_to_any_exporting_code_exports_again(tmp_path, monkeypatch):
    recipe = Recipe(model=str(save_onnx(tmp_path / "a.onnx", "raw")), device="cpu")
    source, read = open_source(recipe), Path.read_bytes
    card = plan(recipe, source)
    exports = [export_detector(source, card)]
    for changed in ("heads/exporters.py", "onnx/wrapper.py", "engines/onnx.py"):
        monkeypatch.setattr(Path, "read_bytes", lambda path, end=changed: read(path) + b" " * path.match(end))
        exports.append(export_detector(source, card))
    assert len(set(exports)) == 4


def test_a_failed_build_leaves_the_repository_whole(recipe, repository, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    mine = copy_of(repository, tmp_path)
    monkeypatch.setattr(shutil, "copyfile", full_disk)
    with pytest.raises(OSError, match="No space"):
        build_repository(recipe.model_copy(update={"label_format": "xywh"}), mine)
    assert contents(mine) == contents(repository)
    assert os.listdir(tmp_path) == ["repository"]  # noqa: PTH208


def test_a_killed_build_leaves_the_repository_whole(repository, tmp_path):
    mine, model = copy_of(repository, tmp_path), save_onnx(tmp_path / "a.onnx", "raw")
    program = f"""
import os, shutil
from dalidet.pipelines import Recipe, build_repository
shutil.copyfile = lambda *_: os.kill(os.getpid(), 9)
build_repository(Recipe(model={str(model)!r}, device="cpu", label_format="xywh"), {str(mine)!r})
"""
    assert run(sys.executable, "-c", program).status == -signal.SIGKILL
    assert contents(mine) == contents(repository)


def test_a_build_keeps_other_builds_and_the_users_files(recipe, repository, tmp_path):
    mine = copy_of(repository, tmp_path)
    (mine / "notes.txt").write_text("mine")
    for label_format in ("xyxy", "xywh"):
        build_repository(recipe.model_copy(update={"name": "b", "label_format": label_format}), mine)
    assert {name: card.label_format for name, card in cards_in(mine).items()} == {"": "xyxy", "b": "xywh"}
    assert contents(repository).items() < contents(mine).items()
    assert (mine / "notes.txt").read_text() == "mine"


@pytest.fixture(scope="module")
def variants(recipe, tmp_path_factory):
    """Two named builds that share a server."""
    folder = tmp_path_factory.mktemp("variants")
    wide = {"name": "wide", "resize": "stretch", "canvas": (64, 96), "label_format": "cxcywh_normalised"}
    xywh = Recipe(model=str(save_onnx(folder / "a.onnx", "raw")), name="xywh", label_format="xywh", engine="onnx")
    for one in (recipe.model_copy(update=wide), xywh):
        repository = build_repository(one, folder / "repository")
    with started(repository, only=["xywh_preprocess", "wide_detect", "wide_preprocess"]) as server:
        yield server.grpc_url


@pytest.fixture(scope="module")
def own_sizes(recipe, tmp_path_factory):
    own = recipe.model_copy(update={"resize": "checkpoint", "max_batch_size": 1, "engine": None})
    with started(build_repository(own, tmp_path_factory.mktemp("own") / "r"), only=["detect", "preprocess"]) as server:
        yield server.grpc_url


@pytest.mark.slow
def test_own_sizes_are_those_of_the_checkpoints_processor(own_sizes, checkpoint):
    processor = references.library_model(checkpoint)[1]
    sizes = np.random.default_rng(0).integers(20, 400, (60, 2)).tolist()
    with Detector(own_sizes) as detector:
        for size_hw in [*sizes, (96, 96), (96, 161), (160, 96)]:
            expected = processor(images=Image.new("RGB", tuple(size_hw[::-1])))["pixel_values"][0]
            assert detector.preprocess(png(*size_hw), NO_BOXES)["PIXELS"].shape == tuple(expected.shape)


@pytest.mark.slow
def test_own_sizes_give_the_librarys_detections(own_sizes, checkpoint):
    with Detector(own_sizes) as detector:
        for size_hw in [(90, 120), (300, 100)]:
            pixels = detector.preprocess(png(*size_hw), NO_BOXES)["PIXELS"]
            expected = references.library_detections(checkpoint, size_hw, pixel_values=pixels)
            references.assert_same_detections(detector.detect(png(*size_hw)), expected, pixels=0.6, score=5e-3)


def test_stretch_and_normalised_centre_labels(variants, checkpoint):
    rows = boxes(6)
    centres = np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2], rows[:, 4:]])
    with Detector(variants, name="wide") as detector:
        outputs = detector.preprocess(png(), npy(centres / [120, 90, 120, 90, 1]))
        found = detector.detect(png())
        with pytest.raises(InputError, match="looks like pixels"):
            detector.preprocess(png(), npy(centres))
    expected = (references.resize(picture(), (96, 64)) / 255 - references.MEAN) / references.STD
    assert references.levels_apart(outputs["PIXELS"], expected.transpose(2, 0, 1)).max() < 2.1
    np.testing.assert_allclose(outputs["CANVAS_TARGETS"][:6], rows * [0.8, 64 / 90, 0.8, 64 / 90, 1], atol=1e-3)
    library = references.library_detections(checkpoint, (90, 120), pixel_values=outputs["PIXELS"])
    references.assert_same_detections(found, library, pixels=0.3, score=5e-3)


def test_xywh_labels(variants):
    with Detector(variants, name="xywh") as detector:
        outputs = detector.preprocess(png(64, 96), npy([[10, 20, 30, 40, 2]]))
    assert outputs["CANVAS_TARGETS"][0].tolist() == [10, 20, 40, 60, 2]


@pytest.mark.parametrize(
    ("engine", "side", "expected"), [("onnx", 640, 32), ("onnx", 672, 16), ("tensorrt", 640, 16), ("compiled", 672, 32)]
)
def test_the_default_batch_on_a_gpu_follows_the_engine_and_the_canvas(checkpoint, engine, side, expected, monkeypatch):
    monkeypatch.setattr("dalidet.machine.gpu_memory_bytes", lambda: 80 << 30)
    wanted = {"device": "gpu", "engine": engine, "precision": "fp32", "resize": "letterbox", "canvas": (side, side)}
    recipe = Recipe(model=str(checkpoint), **wanted)
    assert plan(recipe, open_source(recipe)).scheduling.max_batch_size == expected


@pytest.mark.parametrize("engine", ["onnx", "tensorrt"])
def test_a_gpu_build_needs_no_gpu_and_never_falls_back_to_the_cpu(checkpoint, engine):
    card = plan(Recipe(device="gpu", engine=engine), open_source(Recipe(model=str(checkpoint))))
    models = layout.models_of(card)
    assert card.precision == "fp16"
    assert b"mixed" in models["decode_image"].files["1/model.dali"]
    for role in ("decode_image", "detector"):
        assert models[role].config.instance_group[0].kind == ModelInstanceGroup.KIND_GPU
    accelerators = models["detector"].config.optimization.execution_accelerators.gpu_execution_accelerator
    assert [accelerator.name for accelerator in accelerators] == ["cuda"] + ["tensorrt"] * (engine == "tensorrt")


def test_a_recipe_file_from_windows_and_flags_over_it(recipe, checkpoint, tmp_path):
    text = f'model = "{checkpoint}"\nlabel_format = "xywh_normalized"\nmax_boxes = 5\nprecision = "fp32"\n'
    text += 'resize = "letterbox"\nmax_batch_size = 8\n'  # as `recipe`, whose export it then shares
    (tmp_path / "r.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    done = dalidet("build", "--recipe", tmp_path / "r.toml", "--max-boxes", 9, "--out", tmp_path / "out")
    assert done.status == 0, done.err
    assert cards_in(tmp_path / "out")[""].label_format == "xywh_normalised"
    assert list(read_configs(tmp_path / "out")["evaluate"].output[4].dims) == [9, 5]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "tpu"], "device: Input should be 'cpu' or 'gpu'"),
        (["--canvas", "12x"], "canvas"),
        (["--name", "../up"], "name: use up to 64 letters"),
        (["--device", "cpu", "--precision", "fp16"], "fp16 needs a GPU build"),
        (["--resize", "checkpoint", "--max-batch-size", "2"], "max_batch_size must be 1"),
        (["--resize", "checkpoint", "--engine", "compiled"], "needs a fixed canvas"),
        (["--recipe", "absent.toml"], "absent.toml: No such file"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(checkpoint, tmp_path, flags, cause):
    done = dalidet("build", "--model", checkpoint, "--out", tmp_path / "out", *flags)
    assert (done.status, cause in done.err) == (2, True), done.err
    assert not list(tmp_path.iterdir())


def test_the_build_script_is_the_build_command(tmp_path):
    done = run(sys.executable, ROOT / "pipelines/build.py", "--device", "tpu", cwd=tmp_path)
    assert (done.status, "'cpu' or 'gpu'" in done.err) == (2, True)


def test_the_build_script_builds(tmp_path):
    model = save_onnx(tmp_path / "a.onnx", "raw")
    done = run(sys.executable, ROOT / "pipelines/build.py", "--model", model, cwd=tmp_path)
    assert (tmp_path / "model_repository/detect/config.pbtxt").exists(), done.err


def test_serializing_again_takes_this_dali_and_keeps_the_weights(tmp_path):
    recipe = Recipe(model=str(save_onnx(tmp_path / "a.onnx", "raw")), device="gpu", engine="onnx")
    source = open_source(recipe)
    card = plan(recipe, source)
    older = card.model_copy(update={"libraries": card.libraries | {"dali": "1.53.0"}})
    install(older, export_detector(source, card), tmp_path / "old")
    install(card, export_detector(source, card), tmp_path / "new")
    (tmp_path / "a.onnx").unlink()
    assert dalidet("serialize", "--model-repository", tmp_path / "old").status == 0
    old, new = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        for root in (tmp_path / "old", tmp_path / "new")
    )
    assert old == new
    assert "holds no build" in dalidet("serialize", "--model-repository", tmp_path / "none").err
