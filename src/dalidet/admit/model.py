"""The `admit` and `admit_sample` steps, as a model of Triton's Python backend."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from . import Overload, Refusal, check_length
from .images import AdmittedImage, prepare_pillow
from .labels import encode_npy
from .lane import SlowLane
from .pulse import Pulse
from .requests import check_build, refusal_of, take_inputs
from .samples import Array, admit_sample, image_under, labels_under, naming, stack_files
from .versions import check_dali

ByName = dict[str, Array]
FileRows = dict[str, list[bytes]]  # by input, one for each row


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._rules = json.loads(json.loads(args["model_config"])["parameters"]["rules"]["string_value"])
        check_dali(self._rules["dali"])
        prepare_pillow()
        self._lane = SlowLane(self._rules)
        self._pulse = Pulse(args["model_instance_name"])

    def execute(self, requests: list[Any]) -> list[Any]:
        """A request in the slow lane has None here, and is answered later."""
        inputs = take_inputs(requests)
        with self._pulse:
            return [_response(partial(self._take, *pair)) for pair in zip(requests, inputs, strict=True)]

    def finalize(self) -> None:
        self._lane.close()
        self._pulse.close()

    def _take(self, request: Any, inputs: ByName) -> ByName | None:
        check_build(request, self._rules)
        if "sample" in self._rules:
            return self._admit_sample(inputs)
        for name, rows in inputs.items():
            with naming(name):
                check_length(rows[0].data, self._rules["max_file_bytes"])  # before it is copied
        files = {name: [row.tobytes() for row in rows] for name, rows in inputs.items()}
        if not any(map(self._lane.takes, files["IMAGE"])):
            return self._admit(files, partial(image_under, self._rules))
        sender, final = request.get_response_sender(), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        admit = partial(self._admit, files, self._lane.admit)
        self._lane.submit(inputs["IMAGE"].nbytes, lambda: sender.send(_response(admit), flags=final))
        return None

    def _admit(self, inputs: FileRows, admit_image: Callable[[bytes], AdmittedImage]) -> ByName:
        rules = self._rules
        with naming("IMAGE"):
            images = [admit_image(file) for file in inputs["IMAGE"]]
        outputs: ByName = {
            "IMAGE_FILE": stack_files([image.data for image in images]),
            "SIZE": np.array([image.size_hw for image in images], np.int32),
        }
        if "LABELS" in inputs:
            with naming("LABELS"):
                labels = [
                    labels_under(rules, file, image.size_hw)
                    for file, image in zip(inputs["LABELS"], images, strict=True)
                ]
            # DALI refuses bytes after the numbers, so the files of one request get the same number of rows.
            padded = np.full((len(labels), max(map(len, labels)), 5), -1, np.float32)
            for target, rows in zip(padded, labels, strict=True):
                target[: len(rows)] = rows
            outputs["LABELS_FILE"] = stack_files([encode_npy(rows) for rows in padded])
        return outputs

    def _admit_sample(self, inputs: ByName) -> ByName:
        if (count := len(next(iter(inputs.values())))) != 1:
            raise Refusal(f"the request holds {count} samples; send each on its own, and the server batches them")
        files = {
            name: [row.tobytes() for row in batch[0]] if name == "FRAMES" else batch[0].tobytes()
            for name, batch in inputs.items()
        }
        return {name: array[None] for name, array in admit_sample(files, self._rules).items()}


def _response(work: Callable[[], ByName | None]) -> Any:
    try:
        outputs = work()
    except (Refusal, Overload) as error:
        return refusal_of(error)
    except Exception as error:  # such as a lack of memory, which must cost no other request
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"admit: {error!r}"))
    return outputs and pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
