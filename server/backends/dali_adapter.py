"""The `dali` backend for Triton from pip, and `dalidet_dali` everywhere: real DALI runs the serialized pipeline."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from nvidia.dali.tensors import TensorListGPU

from dalidet.admit.formats.scan import HELPERS, checks_scans, compiled_check, safe_in_shares
from dalidet.admit.images import prepare_pillow, readmitted
from dalidet.admit.samples import Array, naming, stack_files
from dalidet.builds.dali_pipeline import WatchedPipeline, start_with_full_batch
from dalidet.server.backends.batches import AnyArray, AnyArrays, BatchedModel, row_counts_of
from dalidet.server.backends.native_rules import check_model

_SMALL = 10_000  # values
_PICTURE_FILES = re.compile("IMAGE_FILE|ADMITTED_FRAMES|ADMITTED_IMAGE.*")  # the inputs that a step decodes


class TritonPythonModel(BatchedModel):
    """With the parameter `on_demand`, a step leaves the GPU alone until its first request."""

    def uses_torch(self) -> bool:
        """A step that does not use PyTorch answers on the host."""
        return not self.parameter("on_demand", "")

    def load(self) -> None:
        self._on_demand = bool(self.parameter("on_demand", ""))
        names = [one["name"] for one in self.config["input"] if _PICTURE_FILES.fullmatch(one["name"])]
        self._checked = names if checks_scans("cpu" if self.device_id is None else "gpu") else []
        self._checkers = ThreadPoolExecutor(HELPERS)
        self._pipeline = None if self._on_demand else self._open()

    def finalize(self) -> None:
        self._checkers.shutdown()
        super().finalize()

    def _open(self) -> WatchedPipeline:
        if self._checked:
            compiled_check()
            prepare_pillow()
        serialized = (self.folder / (self.config.get("default_model_filename") or "model.dali")).read_bytes()
        check_model(self.config, serialized, self.device_id)
        batch_size, threads = self.config["max_batch_size"], int(self.parameter("num_threads", "1"))
        pipeline = WatchedPipeline(serialized, batch_size=batch_size, threads=threads, device_id=self.device_id)
        if self._on_demand:
            start_with_full_batch(pipeline)
        return pipeline

    def execute(self, requests: list[Any]) -> list[Any]:
        if any(len(request.requested_output_names()) != len(self.output_names) for request in requests):
            # An error for each: Triton crashes if two responses share one.
            cause = "the native DALI backend requires that every output is requested"
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(cause)) for _ in requests]
        return self.answer(self._run, requests)

    def _run(self, batch: list[AnyArrays]) -> list[AnyArrays]:
        self._pipeline = self._pipeline or self._open()
        inputs = {name: [one[name] for one in batch] for name in batch[0]}
        for name in self._checked:
            with naming(name):
                inputs[name] = self._made_safe(inputs[name])
        results = self._pipeline.run(**{name: _batch_of(arrays) for name, arrays in inputs.items()})
        outputs = [_samples_of(output if self.uses_torch() else output.as_cpu()) for output in results]
        return [
            {name: _stack(name, rows) for name, rows in answer.items()}
            for answer in self.split(outputs, row_counts_of(batch))
        ]

    def _made_safe(self, arrays: list[Array]) -> list[Array]:
        """One array for each request. Their files are checked together, to share them among the threads."""
        files = [file for array in arrays for file in _files_in(array)]
        verdicts = iter(safe_in_shares(files, self._checkers))
        return [_mended(array, [next(verdicts) for _ in _files_in(array)]) for array in arrays]


def _files_in(array: Array) -> list[memoryview]:
    """Its last axis is a file."""
    return [array[place].data for place in np.ndindex(array.shape[:-1])]


def _mended(array: Array, are_safe: list[bool]) -> Array:
    if all(are_safe):
        return array
    files = zip(map(bytes, _files_in(array)), are_safe, strict=True)
    stack = stack_files([file if is_safe else readmitted(file) for file, is_safe in files])
    return stack.reshape(*array.shape[:-1], stack.shape[1])


def _batch_of(arrays: list[AnyArray]) -> AnyArray:
    """One small array where the samples have one shape, which DALI takes in a fraction of the time; else a list."""
    if arrays[0].size < _SMALL and all(
        isinstance(one, np.ndarray) and one.shape[1:] == arrays[0].shape[1:] for one in arrays
    ):
        return np.concatenate(arrays)
    return [sample for array in arrays for sample in array]


def _samples_of(output: Any) -> AnyArray:
    """One array where that is possible, or else a list."""
    if not isinstance(output, TensorListGPU):
        return np.asarray(output.as_tensor()) if output.is_dense_tensor() else [np.asarray(one) for one in output]
    import torch

    views = [torch.from_dlpack(sample) for sample in output]
    torch.cuda.current_stream().synchronize()
    return views


def _stack(name: str, rows: AnyArray) -> AnyArray:
    if isinstance(rows, np.ndarray):
        return rows
    if len(rows) == 1:
        return rows[0][None]
    if len({tuple(row.shape) for row in rows}) > 1:
        raise ValueError(f"{name} differs in shape within one request, which the native DALI backend corrupts")
    if isinstance(rows[0], np.ndarray):
        return np.stack(rows)
    import torch

    stacked = torch.stack(rows)
    torch.cuda.current_stream().synchronize()
    return stacked
