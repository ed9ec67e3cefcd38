"""ONNX graphs in PyTorch, against ONNX Runtime."""

import logging
import re

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

from dalidet import InputError, machine
from dalidet.builds.inventory import cards_in
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models import open_source
from dalidet.pipelines.models.onnx.importer import operators
from dalidet.pipelines.models.onnx.importer.analysis import analyse
from dalidet.pipelines.models.onnx.importer.imported import Imported
from dalidet.pipelines.models.onnx.photos import photo_pixels
from dalidet.pipelines.models.onnx.session import open_session
from dalidet.pipelines.plan import plan
from dalidet.programs import fusion
from tests.support.models.onnx_models import Grid, save_onnx
from tests.support.models.yolo_models import export, random_yolo

RAW = {"dynamic": True, "simplify": False}
EXPORTS = [
    ("yolov5n", {}),
    ("yolov8n", {"batch": 4}),
    ("yolo11n", RAW),
    ("yolo26n", {"nms": False}),
    *(
        pytest.param(name, options, marks=pytest.mark.slow)
        for name, options in [
            *((name, {}) for name in ("yolov6n", "yolov9t", "yolo12n", "rtdetr-l")),
            *((name, {"dynamic": True}) for name in ("yolov5n", "yolov8n", "yolov9t", "yolo12n")),
            *((name, {"nms": False} | RAW) for name in ("yolov10n", "yolo26n")),
            ("yolov8n", {"opset": 12}),
            ("yolov10n", {"nms": False}),
            ("yolo11n", {"quantize": 16}),
            ("rtdetr-l", RAW),
        ]
    ),
]


def both_ways(model, pixels, precision="fp32"):
    """The first output for each image: from PyTorch in one batch, and from ONNX Runtime one at a time."""
    [source], session = model.graph.input, open_session(model)
    batches = [np.stack([one] * (source.type.tensor_type.shape.dim[0].dim_value or 1)) for one in pixels]
    with torch.no_grad():
        found = Imported(analyse(model, batches[0], operators.OPERATORS), precision)(torch.from_numpy(pixels))[0]
    return found.numpy(), np.stack([session.run(None, {source.name: one})[0][0] for one in batches])


@pytest.mark.parametrize(("name", "options"), EXPORTS, ids=str)
def test_an_ultralytics_export_gives_what_onnx_runtime_gives(name, options, tmp_path):
    side = 160 if "rtdetr" in name else 96
    # Undamped, the deepest of these magnify a processor's own rounding past the tolerances.
    path = export(random_yolo(name, side, damping=1.5), tmp_path / "a.onnx", imgsz=side, **options)
    source = open_source(Recipe(model=str(path)))
    found, expected = both_ways(onnx.load(path), photo_pixels(source.preprocessing))
    if found.shape[2] == 6:  # chosen by a top-k, whose near ties may fall either way
        twins = np.isclose(found[:, None], expected[:, :50, None], rtol=1e-3, atol=1e-4).all(axis=3)
        assert twins.any(axis=2).mean() > 0.95
    else:
        tolerance = 0.02 if "quantize" in options else 1e-3
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 10 * expected.std(axis=2).max())
        np.testing.assert_allclose(found[:, 4:], expected[:, 4:], atol=tolerance / 10)
    assert not np.allclose(*expected, rtol=1e-3, atol=1e-4)
    source.check_program("fp32")


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n"])
def test_trained_boxes_are_decoded_in_fp32(data, name):
    path = data / "models" / f"{name}.onnx"
    found, expected = both_ways(
        onnx.load(path), photo_pixels(open_source(Recipe(model=str(path))).preprocessing)[:1], "fp16"
    )
    best = (0, 0, slice(4)) if name == "yolo26n" else (0, slice(4), expected[0, 4:].max(axis=0).argmax())
    assert found.dtype == np.float32
    assert (found[best] != found[best].astype(np.float16)).all()
    np.testing.assert_allclose(found[best], expected[best], atol=0.5)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def doubled_in_place(images):
    """As YOLOv5 once decoded its boxes."""
    values = images.sigmoid()
    values[..., 2:4] = 2 * values[..., 2:4]
    return values


TABLE = torch.rand(5, 12, generator=torch.Generator().manual_seed(0))
LAYERS = {
    "activations": nn.Sequential(
        nn.LeakyReLU(0.2), nn.Hardswish(), nn.PReLU(3), nn.Hardsigmoid(), nn.Mish(), nn.GELU()
    ),
    "batch norm and pools": nn.Sequential(nn.BatchNorm2d(3), nn.AvgPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)),
    "squeeze and excite": Layer(lambda x: x * functional.adaptive_avg_pool2d(x, 1).sigmoid()),
    "uneven padding": Layer(lambda x: functional.max_pool2d(functional.pad(x, (0, 1, 2, 0), value=0.5), 2, 1)),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "strided and reversed": Layer(lambda x: torch.cat([x[..., ::2, 1::2], x.flip(3)[..., 1::2, :6]], 1)),
    "through the first axis": Layer(lambda x: torch.stack([x, 2 * x]).permute(2, 1, 0, 3, 4)[1].sum(1)),
    "tables": Layer(lambda x: TABLE[x.argmax(1)] @ TABLE.T + x.amin(1)[..., None].repeat(1, 1, 1, 5)),
    "choices": Layer(lambda x: torch.where((x > 0) & ~(x >= 1), x.exp(), torch.maximum(x.abs().sqrt(), x.mean()))),
    "sampling": Layer(lambda x: functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False)),
    "group norm": nn.Sequential(nn.Conv2d(3, 8, 2, padding="same"), nn.GroupNorm(2, 8), nn.ELU(), nn.PixelShuffle(2)),
    "along the channels": nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 3, 3, padding=1), nn.MaxPool1d(2)),
    "cubic and reflected": nn.Sequential(nn.ReflectionPad2d(2), nn.Upsample(scale_factor=1.5, mode="bicubic")),
    "text and image": Layer(lambda x: torch.einsum("bchw,kw->bkch", functional.normalize(x.cumsum(2), dim=3), TABLE)),
    "in place": Layer(doubled_in_place),
    "transformer": nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(12, 2, 16, batch_first=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_other_operators(name, tmp_path):
    pixels = torch.randn(3, 3, 8, 12, generator=torch.Generator().manual_seed(0))
    with pytest.warns():  # that this exporter, which most users' files come from, is old
        torch.onnx.export(LAYERS[name].eval(), pixels[:1], tmp_path / "a.onnx", opset_version=17, dynamo=False)
    np.testing.assert_allclose(*both_ways(onnx.load(tmp_path / "a.onnx"), pixels.numpy()), atol=2e-5)


@pytest.fixture
def planned(monkeypatch, caplog):
    """The card that a machine with a GPU of 16 GB plans."""
    monkeypatch.setattr(machine, "gpu_count", lambda: 1)
    monkeypatch.setattr(machine, "usable_gpus", lambda: ["a GPU"])
    monkeypatch.setattr(machine, "gpu_memory_bytes", lambda: 16 * 10**9)
    monkeypatch.setattr(logging.getLogger("dalidet"), "handlers", [caplog.handler])

    def card(path, **options):
        recipe = Recipe(model=str(path), **options)
        return plan(recipe, open_source(recipe))

    return card


def test_a_file_of_batch_1_is_batched_in_fp16_and_keeps_its_pixel_type(planned, tmp_path):
    path = save_onnx(tmp_path / "a.onnx", "raw", batch=1)
    for options, facts in [
        ({}, ("compiled", "fp16", "fp32", 32)),
        ({"precision": "fp32"}, ("compiled", "fp32", "fp32", 32)),
        ({"engine": "onnx"}, ("onnx", "fp32", "fp32", 1)),
    ]:
        card = planned(path, **options)
        assert (card.engine, card.precision, card.pixel_type, card.scheduling.max_batch_size) == facts


def test_the_batch_fits_the_card(planned, checkpoint, monkeypatch):
    assert planned(checkpoint, canvas=1024).scheduling.max_batch_size == 32
    monkeypatch.setattr(machine, "gpu_memory_bytes", lambda: 6 * 10**9)
    assert planned(checkpoint, canvas=1024).scheduling.max_batch_size == 8
    assert planned(checkpoint, canvas=1024, max_batch_size=32).scheduling.max_batch_size == 32


def test_an_unknown_operator_gets_the_onnx_engine_and_is_named(planned, tmp_path, caplog):
    path = save_onnx(tmp_path / "a.onnx", "raw", model=Faint(lambda logits: logits.tanh().asin()))
    assert planned(path).engine == "onnx"
    assert "gets the onnx engine, which is several times slower: it uses Asin" in caplog.text
    with pytest.raises(InputError, match=r"cannot be compiled: it uses Asin.*--engine onnx"):
        planned(path, engine="compiled")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"images": np.random.default_rng(0).random((1, 3, 64, 96), np.float32)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_quantised_file_is_compiled_and_a_fault_in_it_shows(kind, planned, tmp_path, monkeypatch):
    model = Grid("raw")
    model.cells = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 3, 1), nn.SiLU(), model.cells)
    paths = save_onnx(tmp_path / "float.onnx", "raw", batch=1, model=model), tmp_path / "a.onnx"
    if kind == "static":
        quantization.quantize_static(*paths, Calibration(), op_types_to_quantize=["Conv"], per_channel=True)
    else:
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    card = planned(paths[1])
    assert (card.engine, card.precision) == ("compiled", "fp16")
    pixels = photo_pixels(card.preprocessing)
    np.testing.assert_allclose(*both_ways(onnx.load(paths[1]), pixels), rtol=0.02, atol=0.01)
    monkeypatch.setitem(operators.OPERATORS, "Mul", operators._elementwise(lambda a, b: 1.01 * a * b))
    assert planned(paths[1]).engine == "onnx"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov5n", "yolov8n_int8"])
def test_a_published_file_is_compiled_in_fp16(planned, data, name):
    card = planned(data / "models" / f"{name}.onnx")
    assert (card.engine, card.precision) == ("compiled", "fp16")


def test_a_program_that_would_not_start_is_not_built(planned, tmp_path, monkeypatch, caplog):
    def fail(_):
        raise RuntimeError("required rank 4 tensor")

    monkeypatch.setattr(fusion, "fuse", fail)
    monkeypatch.setenv("DALIDET_CACHE", str(tmp_path / "cache"))
    path, cause = str(save_onnx(tmp_path / "a.onnx", "raw")), "the engine cannot run its program (required rank 4"
    with pytest.raises(InputError, match=re.escape(f"cannot be compiled: {cause}")):
        build_repository(Recipe(model=path, engine="compiled"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert cards_in(build_repository(Recipe(model=path), tmp_path / "out"))[""].engine == "onnx"
    assert f"gets the onnx engine, which is several times slower: {cause}" in caplog.text


def test_an_import_that_disagrees_gets_the_onnx_engine(planned, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(operators.OPERATORS, "Sigmoid", operators.OPERATORS["Tanh"])
    assert planned(save_onnx(tmp_path / "a.onnx", "raw")).engine == "onnx"
    assert "in fp32, PyTorch gives only 0% of ONNX Runtime's best boxes" in caplog.text


def test_a_model_that_overflows_fp16_runs_in_fp32(planned, tmp_path, caplog):
    model = Grid("raw")
    model.cells.weight.data *= 1e6
    model.cells.register_forward_hook(lambda _, inputs, output: output / 1e6)
    path = save_onnx(tmp_path / "a.onnx", "raw", model=model)
    card = planned(path)
    assert (card.engine, card.precision, "runs in fp32" in caplog.text) == ("compiled", "fp32", True)
    with pytest.raises(InputError, match="in fp16, PyTorch gives only"):
        planned(path, engine="compiled", precision="fp16")


class Faint(Grid):
    """Like a fine-tuned model on a photo without its objects: nothing scores even 0.001."""

    def __init__(self, change):
        super().__init__("raw")
        self.change = change

    def forward(self, images):
        rows = super().forward(images)
        logits = self.change(self.cells(images - 0.4)[:, 5:])
        return torch.cat([rows[:, :4], (logits.tanh() - 9).sigmoid().flatten(2)], 1)


def test_a_wrong_resize_shows_where_nothing_scores(planned, tmp_path, monkeypatch, caplog):
    model = Faint(lambda logits: functional.interpolate(functional.avg_pool2d(logits, 2), scale_factor=2))
    path = save_onnx(tmp_path / "a.onnx", "raw", model=model)
    card = planned(path)
    assert (card.engine, card.precision) == ("compiled", "fp16")
    wrong = operators.Operator(
        lambda call, features: functional.interpolate(features, call.result[2:], mode="bilinear"),
        ignores=("coordinate_transformation_mode", "nearest_mode"),
    )
    monkeypatch.setitem(operators.OPERATORS, "Resize", wrong)
    assert planned(path).engine == "onnx"
    assert "in fp32, PyTorch's candidates differ from ONNX Runtime's" in caplog.text


def test_a_loss_in_fp16_shows_where_nothing_scores(planned, tmp_path, caplog):
    """Near 3,000, fp16 holds only every second whole number."""
    up, down = nn.Conv2d(5, 5, 1), nn.Conv2d(5, 5, 1)
    for layer, bias in ((up, 3000), (down, -3000)):
        layer.weight.data, layer.bias.data = torch.eye(5)[..., None, None], torch.full((5,), float(bias))
    card = planned(save_onnx(tmp_path / "a.onnx", "raw", model=Faint(nn.Sequential(up, nn.ReLU(), down))))
    assert (card.engine, card.precision) == ("compiled", "fp32")
    assert "in fp16, PyTorch's candidates differ from ONNX Runtime's" in caplog.text
