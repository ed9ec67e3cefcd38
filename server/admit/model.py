"""The `admit` step, as a model of Triton's Python backend."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray
from PIL import Image

from . import Refusal
from .images import admit_image
from .labels import admit_labels, encode_npy
from .versions import check_dali


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._rules = json.loads(json.loads(args["model_config"])["parameters"]["rules"]["string_value"])
        check_dali(self._rules["dali"])
        Image.MAX_IMAGE_PIXELS = None  # max_pixels takes its place
        Image.init()  # loads the format plug-ins now, and not during a request

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            outputs = self._admit(inputs)
        except Refusal as refusal:
            error = pb_utils.TritonError(str(refusal), pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])

    def _admit(self, inputs: dict[str, NDArray[np.uint8]]) -> dict[str, NDArray[np.generic]]:
        rules = self._rules
        name = "IMAGE"
        try:
            images = [
                admit_image(file.tobytes(), max_file_bytes=rules["max_file_bytes"], max_pixels=rules["max_pixels"])
                for file in inputs[name]
            ]
            outputs: dict[str, NDArray[np.generic]] = {
                "IMAGE_FILE": _stack([image.data for image in images]),
                "SIZE": np.array([image.size_hw for image in images], np.int32),
            }
            if (name := "LABELS") in inputs:
                limits = {key: rules[key] for key in ("label_format", "max_boxes", "max_file_bytes")}
                labels = [
                    admit_labels(file.tobytes(), image.size_hw, **limits)
                    for file, image in zip(inputs[name], images, strict=True)
                ]
                # DALI refuses bytes after the numbers, so the files of one request get the same number of rows.
                padded = np.full((len(labels), max(map(len, labels)), 5), -1, np.float32)
                for target, rows in zip(padded, labels, strict=True):
                    target[: len(rows)] = rows
                outputs["LABELS_FILE"] = _stack([encode_npy(rows) for rows in padded])
        except Refusal as refusal:
            raise Refusal(f"{name}: {refusal}") from None
        return outputs


def _stack(files: list[bytes]) -> NDArray[np.uint8]:
    stacked = np.zeros((len(files), max(map(len, files))), np.uint8)
    for row, file in zip(stacked, files, strict=True):
        row[: len(file)] = np.frombuffer(file, np.uint8)
    return stacked
