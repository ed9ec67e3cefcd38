"""What a build does to the ONNX engine's model, against the model as it was exported."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch.nn import functional

from dalidet.builds.inventory import cards_in, read_configs
from dalidet.client import Detections
from dalidet.errors import NOT_FINITE
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.engines import export_detector, trial_photos
from dalidet.pipelines.models import open_source
from dalidet.pipelines.models.onnx.order import needed_nodes
from dalidet.pipelines.models.onnx.rewrites.channels import cut_convolutions
from dalidet.pipelines.models.onnx.rewrites.placement import keep_on_gpu
from dalidet.pipelines.models.onnx.session import open_session, opset_of
from tests.support import references
from tests.support.models.detectors import save_tiny
from tests.support.models.onnx_models import CANVAS_HW, CASES, Grid, save_onnx
from tests.support.models.yolo_models import export, random_yolo
from tests.support.servers import dalidet


def built_and_exported(folder, device="gpu", **options):
    recipe = Recipe(device=device, engine="onnx", **options)
    repository = build_repository(recipe, folder / "repository")
    card = cards_in(repository)[""]
    return repository / "detector/1/model.onnx", export_detector(open_source(recipe), card), card


def session_of(path, provider="CPUExecutionProvider", profile=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return onnxruntime.InferenceSession(path, options, [provider])


def feed(card, count):
    height, width = card.preprocessing.canvas_hw
    pixels = (
        np.random.default_rng(count).random((count, 3, height, width)).astype(card.pixel_type.replace("fp", "float"))
    )
    return {"PIXELS": pixels, "GEOMETRY": np.float32([[height, width, 1, 1, 0, 0]] * count)}


def assert_same_answers(session, reference, inputs):
    found, expected = session.run(None, inputs), reference.run(None, inputs)
    np.testing.assert_equal(found[3], expected[3])
    for row, [count] in enumerate(expected[3]):
        own, other = ([values[row, :count] for values in outputs[:3]] for outputs in (found, expected))
        references.assert_same_detections(Detections(*own), tuple(other), pixels=2e-3, score=1e-5)


def nodes_run(session, operators):
    events = json.loads(Path(session.end_profiling()).read_text())
    return [event for event in events if event["cat"] == "Node" and event["args"]["op_name"] in operators]


@pytest.mark.parametrize("form", ["detr-family", "raw", "val", "sized", "softmax"])
@pytest.mark.slow
def test_every_batch_size_gets_the_same_answers_from_one_of_the_warmed_branches(form, checkpoint, tmp_path):
    if form in CASES:
        exporting, options = CASES[form]
        options = options | {"model": str(save_onnx(tmp_path / "a.onnx", form, **exporting))}
    else:
        options = {"model": str(checkpoint), "precision": "fp32"}
    built, exported, card = built_and_exported(tmp_path, max_batch_size=6, **options)
    branched, plain = session_of(built, profile=tmp_path / "profile"), session_of(exported)
    for count in range(1, 7):
        assert_same_answers(branched, plain, feed(card, count))
    batches = {event["args"]["input_type_shape"][0]["float"][0] for event in nodes_run(branched, {"Conv"})}
    warmed = {sample.batch_size for sample in read_configs(tmp_path / "repository")["detector"].model_warmup}
    assert batches == warmed == {1, 2, 4, 6}
    weights = sum(tensor.ByteSize() for tensor in onnx.load(exported).graph.initializer)
    assert sum(tensor.ByteSize() for tensor in onnx.load(built).graph.initializer) > 0.9 * weights  # held once


def test_an_fp16_export_with_its_casts_at_the_end_runs_in_branches(tmp_path):
    file = export(random_yolo("yolov8n"), tmp_path / "a.onnx", imgsz=96, dynamic=True, quantize=16)
    with pytest.raises(onnx.checker.ValidationError, match="topologically sorted"):
        onnx.checker.check_model(file)
    built, exported, card = built_and_exported(tmp_path, model=str(file), max_batch_size=2)
    session_of(built).run(None, feed(card, 2))
    # On a CPU, ONNX Runtime's optimiser rounds an fp16 graph differently inside a branch.
    sessions = (open_session(onnx.load(path), optimise=False) for path in (built, exported))
    assert_same_answers(*sessions, feed(card, 2))


@pytest.mark.parametrize(("form", "opset"), [("raw", 12), ("val", 17)])
def test_a_large_batch_gets_the_same_answers_from_its_own_nms(form, opset, tmp_path):
    file = save_onnx(tmp_path / "a.onnx", form, opset=opset)
    built, exported, card = built_and_exported(tmp_path, model=str(file), max_batch_size=8, **CASES[form][1])
    branched = session_of(built, profile=tmp_path / "profile")
    assert_same_answers(branched, session_of(exported), feed(card, 7))
    assert len(nodes_run(branched, {"NonZero"})) == 1


def test_a_node_that_only_a_subgraph_reads_is_kept_and_comes_first():
    graph = onnx.parser.parse_graph("""
        choose (bool flag, float[2] x) => (float[2] y) {
            y = If(flag) <then_branch = a () => (float[2] z) { z = Abs(minus) },
                          else_branch = b () => (float[2] z) { z = Relu(x) }>
            unused = Exp(x)
            minus = Neg(x)
        }""")
    assert [node.op_type for node in needed_nodes(graph)] == ["Neg", "If"]


def test_a_nan_is_an_error_in_a_branch_too(tmp_path):
    built, _, card = built_and_exported(tmp_path, model=str(save_onnx(tmp_path / "a.onnx", "raw")))
    inputs = feed(card, 3)
    inputs["PIXELS"][2] = np.nan
    with pytest.raises(Exception, match=NOT_FINITE):
        session_of(built).run(None, inputs)


@pytest.mark.parametrize(("opset", "left"), [(12, 1), pytest.param(13, 0, marks=pytest.mark.slow), (18, 0)])
def test_a_cpu_build_rewrites_yolos_softmax_and_splits_with_the_same_answers(opset, left, tmp_path):
    file = export(random_yolo("yolov8n"), tmp_path / "a.onnx", imgsz=96, opset=opset)
    built, exported, card = built_and_exported(tmp_path, "cpu", model=str(file))
    counts = [sum(node.op_type == "Softmax" for node in onnx.load(one).graph.node) for one in (exported, built)]
    assert counts == [1, left]
    assert sum(node.op_type == "Split" for node in onnx.load(built).graph.node) <= 1  # the head's, of nine
    # Sums change their order. Noise drives this network's scores to 1, where the last digit decides what NMS keeps.
    for photo in trial_photos(card):
        assert_same_answers(session_of(built), session_of(exported), feed(card, 1) | {"PIXELS": photo[None]})


class Joins(torch.nn.Module):
    """A YOLO's block and neck, and beside them forms that only look alike."""

    def __init__(self, groups=1, kernel=1, stride=1, hidden=32, activation=functional.silu, mode="nearest"):
        super().__init__()
        torch.manual_seed(0)
        self.activation, self.mode = activation, mode
        self.first = torch.nn.Conv2d(4, 2 * hidden, 3, padding=1, groups=groups)
        self.coarse = torch.nn.Conv2d(hidden, 16, 2, stride=2)
        self.last = torch.nn.Conv2d(2 * hidden + 16, 24, kernel, stride, groups=groups)

    def forward(self, maps):
        left, right = self.activation(self.first(maps)).split([self.coarse.in_channels] * 2, 1)
        enlarged = functional.interpolate(self.coarse(right), scale_factor=2, mode=self.mode)
        return self.last(torch.cat([enlarged, left, right], 1))


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, []),
        ({"mode": "bilinear"}, []),
        ({"activation": functional.relu}, ["Split"]),
        ({"kernel": 3}, ["Concat"]),
        ({"stride": 2}, ["Concat"]),
        ({"groups": 2}, ["Split", "Concat"]),
        ({"hidden": 24}, ["Split", "Concat"]),
    ],
)
@pytest.mark.filterwarnings("ignore")  # the older exporter is the one that Ultralytics uses
def test_convolutions_are_cut_only_where_the_result_stays_the_same(options, left, tmp_path):
    network, maps = Joins(**options), torch.rand(2, 4, 8, 12)
    torch.onnx.export(network, (maps,), tmp_path / "a.onnx", input_names=["maps"], opset_version=13, dynamo=False)
    is_changed = cut_convolutions(model := onnx.load(tmp_path / "a.onnx"))
    assert [node.op_type for node in model.graph.node if node.op_type in ("Split", "Concat")] == left
    assert is_changed == (len(left) < 2)
    [found] = open_session(model).run(None, {"maps": maps.numpy()})
    np.testing.assert_allclose(found, network(maps).detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_convolution_between_a_concat_and_a_split_loses_both(tmp_path):
    network, maps = torch.nn.Sequential(Joins(), Joins()), torch.rand(2, 4, 8, 12)
    network[0].last, network[1].first = torch.nn.Identity(), torch.nn.Conv2d(80, 64, 1)
    torch.onnx.export(network, (maps,), tmp_path / "a.onnx", input_names=["maps"], opset_version=13, dynamo=False)
    cut_convolutions(model := onnx.load(tmp_path / "a.onnx"))
    assert not {"Split", "Concat"} & {node.op_type for node in model.graph.node}
    [found] = open_session(model).run(None, {"maps": maps.numpy()})
    np.testing.assert_allclose(found, network(maps).detach(), atol=1e-5)


class Sampling(Grid):
    """With the operators whose newer forms have no CUDA kernel in ONNX Runtime 1.24."""

    def __init__(self):
        super().__init__("raw")
        places = functional.affine_grid(torch.tensor([[[0.9, 0.1, 0], [0, 1.1, 0]]]), (1, 3, *CANVAS_HW), False)
        self.register_buffer("places", places)

    def forward(self, images):
        images = functional.interpolate(functional.max_pool2d(images, 2), scale_factor=2, mode="bilinear")
        images = functional.pad(images[..., 1:-1], (1, 1, 0, 0), "reflect")
        places = self.places.expand(images.shape[0], -1, -1, -1)
        return super().forward(functional.grid_sample(images, places, align_corners=False))


@pytest.mark.parametrize("opset", [17, 20])
def test_a_newer_opset_is_lowered_with_the_same_answers(opset, tmp_path, caplog):
    file = save_onnx(tmp_path / "a.onnx", "raw", opset=opset, model=Sampling())
    built, exported, card = built_and_exported(tmp_path, model=str(file))
    onnx.checker.check_model(model := onnx.load(built))
    assert (opset_of(model), "on the CPU" in caplog.text) == (min(opset, 18), False)
    assert_same_answers(session_of(built), session_of(exported), feed(card, 2))


def test_heavy_operators_that_stay_on_the_cpu_are_named_at_every_build(tmp_path):
    wrapping = save_onnx(tmp_path / "wrap.onnx", "raw", opset=20, model=Sampling())
    model = onnx.load(wrapping)
    next(node for node in model.graph.node if node.op_type == "Pad").attribute[0].s = b"wrap"  # new in opset 19
    onnx.save(model, wrapping)
    quantize_dynamic(save_onnx(tmp_path / "a.onnx", "raw"), tmp_path / "int8.onnx", weight_type=QuantType.QUInt8)
    for file, names in [(wrapping, "GridSample and Pad and Resize"), *[(tmp_path / "int8.onnx", "ConvInteger")] * 2]:
        done = dalidet("build", "--model", file, "--device", "gpu", "--engine", "onnx", "--out", tmp_path / "out")
        assert (done.status, f"may run its {names}" in " ".join(done.err.split())) == (0, True), done.err


def test_sampling_in_fp16_is_done_in_fp32():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        sample (float16[1, 2, 5, 5] features, float16[1, 3, 3, 2] places) => (float16[1, 2, 3, 3] found) {
            found = GridSample<mode = "linear">(features, places)
        }""")
    random = np.random.default_rng(0)
    inputs = {"features": random.random((1, 2, 5, 5)), "places": random.random((1, 3, 3, 2))}
    inputs = {name: values.astype(np.float16) for name, values in inputs.items()}
    assert keep_on_gpu(model) == []
    types = {
        one.name: one.type.tensor_type.elem_type for one in onnx.shape_inference.infer_shapes(model).graph.value_info
    }
    [node] = [node for node in model.graph.node if node.op_type == "GridSample"]
    assert [types[name] for name in node.input] == [onnx.TensorProto.FLOAT] * 2
    expected = functional.grid_sample(*(torch.tensor(one).float() for one in inputs.values()), align_corners=False)
    [found] = session_of(model.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(found, expected.half().numpy(), atol=1e-3)
    assert found.dtype == np.float16


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rt_detr_v2", "d_fine"])
def test_sampling_runs_on_the_gpu(name, tmp_path):
    built, _, card = built_and_exported(tmp_path, model=str(save_tiny(name, tmp_path / name)), max_batch_size=2)
    onnxruntime.preload_dlls()
    session = session_of(built, "CUDAExecutionProvider", tmp_path / "profile")
    session.run(None, feed(card, 2))
    places = {(one["args"]["op_name"], one["args"]["provider"]) for one in nodes_run(session, {"Conv", "GridSample"})}
    assert places == {("Conv", "CUDAExecutionProvider"), ("GridSample", "CUDAExecutionProvider")}


def test_tensorrt_gets_one_profile_for_every_batch_and_a_cache_for_its_weights(tmp_path):
    options = []
    for name, model in (("a", Grid("raw")), ("b", Sampling())):
        file = save_onnx(tmp_path / f"{name}.onnx", "raw", model=model)
        repository = build_repository(Recipe(model=str(file), device="gpu", engine="tensorrt"), tmp_path / name)
        accelerators = read_configs(repository)["detector"].optimization.execution_accelerators
        options.append(accelerators.gpu_execution_accelerator[-1].parameters)
    assert options[0]["trt_profile_min_shapes"] == "PIXELS:1x3x64x96,GEOMETRY:1x6"
    assert options[0]["trt_profile_max_shapes"] == "PIXELS:16x3x64x96,GEOMETRY:16x6"
    assert options[0]["trt_engine_cache_enable"] == "true"
    assert options[0]["trt_engine_cache_prefix"] != options[1]["trt_engine_cache_prefix"]
