"""What every adapter does: run Triton's requests as one batch, and keep a failure to the request that caused it."""

import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from dalidet.admit import UNDECODABLE, Overload, Refusal, is_decode_error
from dalidet.admit.pulse import Pulse
from dalidet.admit.requests import refusal_of
from dalidet.migrations.repository import current_config
from dalidet.server.cuda import end_if_cuda_is_broken
from dalidet.server.isolation import isolating
from dalidet.server.launching.gpus import NO_GPUS

AnyArray = Any  # a NumPy array on the host, or a PyTorch tensor on the GPU
AnyArrays = dict[str, AnyArray]


class BatchedModel(ABC):
    config: dict[str, Any]
    folder: Path
    device_id: int | None

    def initialize(self, args: dict[str, str]) -> None:
        self.instance_name = args["model_instance_name"]
        self.folder = Path(args["model_repository"]) / args["model_version"]
        self.config = current_config(json.loads(args["model_config"]), self.folder)
        self.device_id = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        self.output_names = [output["name"] for output in self.config["output"]]
        if self.device_id is None:
            os.environ.update(NO_GPUS)  # or DALI's image decoder takes half a gigabyte of a GPU
        elif self.uses_torch():
            import torch

            if not torch.cuda.is_available():
                raise RuntimeError(f"PyTorch {torch.__version__} cannot use this GPU; check its CUDA driver")
            torch.cuda.set_device(self.device_id)
            torch.set_num_threads(1)
        self.load()
        self.pulse = Pulse(self.instance_name, on_gpu=self.device_id is not None)

    def finalize(self) -> None:
        self.pulse.close()

    @abstractmethod
    def load(self) -> None: ...

    def uses_torch(self) -> bool:
        """Whether this process holds tensors on the GPU."""
        return True

    def parameter(self, name: str, default: str) -> str:
        return str(self.config.get("parameters", {}).get(name, {}).get("string_value", default))

    def answer(self, run: Callable[[list[AnyArrays]], list[AnyArrays]], requests: list[Any]) -> list[Any]:
        """`run` gives each request's outputs for its inputs; every tensor has its request's batch axis."""
        return self.responses(lambda group: run([*map(inputs_of, group)]), requests)

    def responses(self, run: Callable[[list[Any]], list[AnyArrays]], requests: list[Any]) -> list[Any]:
        """The same, where `run` is given `requests` as they are: all of them or, after a failure, each alone."""
        responses = []
        with self.pulse:
            outcomes = list(isolating(run, requests))
        for _, outcome in outcomes:
            if isinstance(outcome, Exception):
                end_if_cuda_is_broken(self.device_id, outcome)
                responses.append(self.failure(outcome))
            else:
                responses += map(response_of, outcome)
        return responses

    def failure(self, error: Exception) -> Any:
        """The response to a request that failed on its own."""
        if isinstance(error, Refusal | Overload):
            return refusal_of(error)
        if is_decode_error(error):
            return refusal_of(Refusal(f"IMAGE: {UNDECODABLE}"))
        pb_utils.Logger.log_error(f"{self.config['name']}: {error}")
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"{self.config['name']}: {error}"))

    def split(self, outputs: list[AnyArray], row_counts: list[int]) -> list[AnyArrays]:
        """Cuts the outputs of a whole batch into those of each request."""
        return split_rows(dict(zip(self.output_names, outputs, strict=True)), row_counts)


def split_rows(tensors: AnyArrays, row_counts: list[int]) -> list[AnyArrays]:
    spans = itertools.pairwise([0, *itertools.accumulate(row_counts)])
    return [{name: rows[start:stop] for name, rows in tensors.items()} for start, stop in spans]


def response_of(tensors: AnyArrays) -> Any:
    return pb_utils.InferenceResponse([_write(*item) for item in tensors.items()])


def row_counts_of(batch: list[AnyArrays]) -> list[int]:
    return [len(next(iter(inputs.values()))) for inputs in batch]


def inputs_of(request: Any) -> AnyArrays:
    return {tensor.name(): tensor.as_numpy() if tensor.is_cpu() else _on_gpu(tensor) for tensor in request.inputs()}


def _on_gpu(tensor: Any) -> AnyArray:
    import torch

    return torch.utils.dlpack.from_dlpack(tensor.to_dlpack())


def _write(name: str, array: AnyArray) -> Any:
    if isinstance(array, np.ndarray):
        return pb_utils.Tensor(name, array)
    import torch

    # A capsule is taken as it is: `run` has already waited for the GPU.
    return pb_utils.Tensor.from_dlpack(name, torch.utils.dlpack.to_dlpack(array))
