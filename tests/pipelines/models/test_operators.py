"""Each imported operator either is refused by name or gives the right values."""

import importlib
import itertools
import pkgutil
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.analysis import analyse
from dalidet.pipelines.models.onnx.importer.imported import Imported
from dalidet.pipelines.models.onnx.importer.operators import OPERATORS
from dalidet.pipelines.models.onnx.session import open_session, opset_of

FEATURES = np.random.default_rng(0).integers(-4, 5, (1, 2, 7, 10)).astype(np.float32)  # with ties


def model_of(node, inputs, opset):
    """The node's first input is the one image of a batch, and its others are constants."""
    names = [name for name in node.input if name]
    constants = [numpy_helper.from_array(value, name) for name, value in zip(names[1:], inputs[1:], strict=True)]
    constants.append(numpy_helper.from_array(np.array([0]), "first"))
    unpack = helper.make_node("Squeeze", ["image"], names[:1], axes=[0])
    if opset >= 13:
        unpack = helper.make_node("Squeeze", ["image", "first"], names[:1])
    image = helper.make_tensor_value_info("image", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), None)
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([unpack, node], "one", [image], outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def assert_imported(model, first, expected, case):
    """For both images of a batch. Raises `NoProgram` if the import is refused."""
    graph = analyse(model, first[None], OPERATORS)
    found = Imported(graph, "fp32")(torch.from_numpy(np.stack([first] * 2)))
    for name, values, wanted in zip(graph.outputs, found, expected, strict=True):
        if name in graph.padded_axes:
            wanted = np.pad(
                wanted, [(0, most - real) for most, real in zip(graph.shapes[name], wanted.shape, strict=True)]
            )
        for image in values.numpy().reshape(2, *wanted.shape):
            np.testing.assert_allclose(image.astype(float), wanted.astype(float), rtol=2e-3, atol=1e-5, err_msg=case)


def refusal(operator, *constants, **attributes):
    """Why the node is refused; None if it gives what ONNX Runtime gives."""
    names = ["" if value is None else f"constant{index}" for index, value in enumerate(constants)]
    node = helper.make_node(operator, ["x", *names], ["y"], **attributes)
    model = model_of(node, [FEATURES, *(value for value in constants if value is not None)], 19)
    expected = open_session(model).run(None, {"image": FEATURES[None]})
    try:
        assert_imported(model, FEATURES, expected, f"{constants} {attributes}")
    except NoProgram as cause:
        return str(cause)
    return None


def runs_in_onnx_runtime(model, first):
    try:
        open_session(model, optimise=False).run(None, {"image": first[None]})
    except Exception:  # its errors share no base class
        return False
    return True


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def standard_cases():
    """Only the modules of our operators are imported: `collect_testcases` takes a minute over all of them."""
    from onnx.backend.test.case import node

    wanted = {name.lower() for name in OPERATORS} | {"batchnorm", "greaterequal", "lessequal", "instancenorm"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # their overflows are on purpose
        for module in pkgutil.iter_modules(node.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node.__name__}.{module.name}")
    return node._NodeTestCases


@pytest.mark.slow
def test_the_standards_own_cases():
    """A file that ONNX Runtime cannot run never reaches the importer."""
    right, wrong = [], []
    for case in standard_cases():
        [node, *others], [(inputs, outputs), *_] = case.model.graph.node, case.data_sets
        if others or node.op_type not in OPERATORS or case.name.endswith("_expanded"):
            continue
        inputs, outputs = list(map(as_array, inputs)), list(map(as_array, outputs))
        if any(one is None or one.dtype.kind not in "biuf" for one in (*inputs, *outputs)):
            continue  # sequences, optionals, text, and types that NumPy lacks
        model = model_of(node, inputs, min(max(opset_of(case.model), 11), 25))
        if node.op_type == "LayerNormalization":  # every case also asks for its statistics, which are refused
            del model.graph.output[1:]
            outputs = outputs[:1]
        if not runs_in_onnx_runtime(model, inputs[0]):
            continue
        try:
            assert_imported(model, inputs[0], outputs, case.name)
            right.append(node.op_type)
        except NoProgram as cause:
            if node.op_type not in str(cause):
                wrong.append(f"{case.name}: {cause}")
        except AssertionError:
            wrong.append(case.name)
    assert wrong == []
    assert sorted(set(OPERATORS) - set(right)) == []
    assert len(right) > 600


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
)
def test_every_kind_of_resize(coordinates):
    modes = [{"nearest_mode": one} for one in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
    modes += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}]
    by_scales = [(None, np.float32([1, 1, *scales])) for scales in ((2, 2), (3, 0.5), (1.5, 1.25), (0.6, 0.75))]
    by_sizes = [(None, None, np.array([1, 2, *size])) for size in ((14, 20), (9, 13), (1, 4))]
    for operands, mode in itertools.product(by_scales + by_sizes, modes):
        cause = refusal("Resize", *operands, coordinate_transformation_mode=coordinates, **mode)
        if coordinates == "half_pixel_symmetric" and "nearest_mode" in mode:
            assert "half_pixel_symmetric and mode nearest" in cause
        else:
            assert cause is None


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_with_the_channels_last(mode):
    assert refusal("Resize", None, np.float32([1, 2, 2, 1]), mode=mode) is None


PADDINGS = [{"pads": pads} for pads in ([0] * 4, [1] * 4, [0, 0, 1, 1])]
PADDINGS += [{"auto_pad": name} for name in ("SAME_UPPER", "SAME_LOWER")]


@pytest.mark.parametrize("operator", ["AveragePool", "MaxPool"])
def test_a_pool_is_right_or_refused(operator):
    counts = (0, 1) if operator == "AveragePool" else (None,)
    for padding, dilation, ceil_mode, count in itertools.product(PADDINGS, (1, 2), (0, 1), counts):
        window = {"kernel_shape": [3, 3], "strides": [2, 2], "dilations": [dilation] * 2, **padding}
        cause = refusal(operator, **window, ceil_mode=ceil_mode, count_include_pad=count)
        if dilation == 2 and (operator == "AveragePool" or "auto_pad" in padding):
            assert "dilations [2, 2]" in cause
        else:
            assert cause is None


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_a_convolution_with_every_padding(operator):
    for padding, taps, stride in itertools.product(PADDINGS, (1, 2, 3, 4), (1, 2)):
        weight = np.random.default_rng(0).normal(size=(2, 2, taps, taps)).astype(np.float32)
        cause = refusal(operator, weight, np.float32([1, 2]), strides=[stride] * 2, **padding)
        assert cause is None or (operator, taps, stride, *padding) == ("ConvTranspose", 1, 2, "auto_pad")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_every_kind_of_pad(mode):
    assert refusal("Pad", np.array([0, 0, 2, 0, 0, 1, 1, 3]), mode=mode) is None
    assert refusal("Pad", np.array([0, 0, 2, -1, 0, 0, -1, 3]), mode=mode) is None


@pytest.mark.parametrize("last", [0, 1])
def test_arg_max_breaks_ties_as_it_is_told(last):
    assert refusal("ArgMax", axis=3, select_last_index=last) is None


def test_an_attribute_that_is_not_read_is_refused_unless_it_has_its_default():
    assert refusal("ReduceSum", noop_with_empty_axes=0) is None
    assert "ReduceSum with noop_with_empty_axes 1" in refusal("ReduceSum", noop_with_empty_axes=1)
    weight = np.ones((2, 1, 3, 3), np.float32)
    assert "with output_shape [14, 20]" in refusal("ConvTranspose", weight, strides=[2, 2], output_shape=[14, 20])
