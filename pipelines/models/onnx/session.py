"""Runs an ONNX model on the CPU, for the build's checks."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from dalidet.errors import InputError


def open_session(model: onnx.ModelProto, *, optimise: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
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


class SessionRunner:
    """A user's file as it is, behind the layout and types of its inputs."""

    def __init__(self, model: onnx.ModelProto, image: str, size_input: str | None, *, channels_last: bool) -> None:
        self._model, self._image, self._size_input, self._channels_last = model, image, size_input, channels_last
        self._session: onnxruntime.InferenceSession | None = None

    def __call__(self, pixels: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        """Every output for (B, 3, H, W) pixels. Raises `InputError` if the file does not run on them."""
        inputs = inputs_of(self._model)
        images, dtype = pixels.transpose(0, 2, 3, 1) if self._channels_last else pixels, dtype_of(inputs[self._image])
        feed = {self._image: np.ascontiguousarray(images.round() if dtype == np.uint8 else images, dtype)}
        if self._size_input:
            feed[self._size_input] = np.array([pixels.shape[:1:-1]] * len(pixels), dtype_of(inputs[self._size_input]))
        try:
            self._session = self._session or open_session(self._model)
            outputs = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
            return {output.name: np.asarray(array, np.float32) for output, array in outputs}
        except Exception as error:  # ONNX Runtime's errors share no base class
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"it does not run with {self._image} of shape {list(images.shape)}: {cause}") from None
