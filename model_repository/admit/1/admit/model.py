"""The `admit` and `admit_sample` steps, as a model of Triton's Python backend."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from . import Refusal
from .images import prepare_pillow
from .labels import encode_npy
from .samples import Array, admit_sample, image_under, labels_under, naming, stack_files
from .versions import check_dali

Arrays = dict[str, Array]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._rules = json.loads(json.loads(args["model_config"])["parameters"]["rules"]["string_value"])
        check_dali(self._rules["dali"])
        prepare_pillow()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            outputs = self._admit_sample(inputs) if "sample" in self._rules else self._admit(inputs)
        except Refusal as refusal:
            error = pb_utils.TritonError(str(refusal), pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])

    def _admit(self, inputs: Arrays) -> Arrays:
        rules = self._rules
        with naming("IMAGE"):
            images = [image_under(rules, file.tobytes()) for file in inputs["IMAGE"]]
        outputs: Arrays = {
            "IMAGE_FILE": stack_files([image.data for image in images]),
            "SIZE": np.array([image.size_hw for image in images], np.int32),
        }
        if "LABELS" in inputs:
            with naming("LABELS"):
                labels = [
                    labels_under(rules, file.tobytes(), image.size_hw)
                    for file, image in zip(inputs["LABELS"], images, strict=True)
                ]
            # DALI refuses bytes after the numbers, so the files of one request get the same number of rows.
            padded = np.full((len(labels), max(map(len, labels)), 5), -1, np.float32)
            for target, rows in zip(padded, labels, strict=True):
                target[: len(rows)] = rows
            outputs["LABELS_FILE"] = stack_files([encode_npy(rows) for rows in padded])
        return outputs

    def _admit_sample(self, inputs: Arrays) -> Arrays:
        if (count := len(next(iter(inputs.values())))) != 1:
            raise Refusal(f"the request holds {count} samples; send each on its own, and the server batches them")
        files = {
            name: [row.tobytes() for row in batch[0]] if name == "FRAMES" else batch[0].tobytes()
            for name, batch in inputs.items()
        }
        return {name: array[None] for name, array in admit_sample(files, self._rules).items()}
