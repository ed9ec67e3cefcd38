"""Runs an ONNX model on the CPU, for the build's checks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from dalidet.errors import InputError


def open_session(model: onnx.ModelProto, *, optimise: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch or a server needs the cores
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def inputs_of(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return {tensor.name: tensor for tensor in model.graph.input if tensor.name not in weights}


def dtype_of(tensor: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def operators_of(model: onnx.ModelProto) -> frozenset[str]:
    """Those of its subgraphs and functions too."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:  # the list grows
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return frozenset(node.op_type for node in nodes)


class SessionRunner:
    """A user's file as it is. `feed` gives its inputs for (B, 3, H, W) pixels, the image first."""

    def __init__(self, model: onnx.ModelProto, feed: Callable[[NDArray[Any]], dict[str, NDArray[Any]]]) -> None:
        self._model, self._feed = model, feed
        self._session: onnxruntime.InferenceSession | None = None

    def __call__(self, pixels: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        """Every output. Raises `InputError` if the file does not run on these pixels."""
        feed = self._feed(pixels)
        try:
            self._session = self._session or open_session(self._model)
            outputs = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
            return {output.name: np.asarray(array, np.float32) for output, array in outputs}
        except Exception as error:  # ONNX Runtime's errors share no base class
            name, images = next(iter(feed.items()))
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"it does not run with {name} of shape {list(images.shape)}: {cause}") from None
