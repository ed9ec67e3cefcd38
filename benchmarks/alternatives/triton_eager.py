"""The usual deployment: one Triton Python model around the eager detector."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from eager import open_detector

import dalidet


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        checkpoint, self._rows = config["parameters"]["checkpoint"]["string_value"], config["output"][0]["dims"][0]
        self._detect = open_detector(checkpoint, "cuda" if args["model_instance_kind"] == "GPU" else "cpu")
        photo = (Path(dalidet.__file__).parent / "pipelines/models/onnx/photos/coffee.jpg").read_bytes()
        for size in range(config["max_batch_size"], 0, -1):  # cuDNN plans anew for each, which must not be timed
            self._detect([photo] * size)

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for rows in self._detect([request.inputs()[0].as_numpy().tobytes() for request in requests]):
            padded = np.pad(rows, ((0, self._rows - len(rows)), (0, 0)))[None]
            outputs = {
                "BOXES": padded[..., :4].copy(),
                "SCORES": padded[..., 4].copy(),
                "CLASSES": padded[..., 5].astype(np.int32),
                "COUNT": np.array([[len(rows)]], np.int32),
            }
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()]))
        return responses
