"""The `onnxruntime` backend for Triton from pip. Like the native one, it runs the file as it is and pads nothing."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils

from dalidet.server.backends.batches import AnyArray, AnyArrays, BatchedModel, inputs_of, row_counts_of, split_rows
from dalidet.server.backends.onnx_sessions import CpuSessions, session_options
from dalidet.server.backends.overlap import Overlap

_CUDNN_SEARCHES = {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"}
_OVERLAP_FROM = 8  # requests in a batch; fewer are a sign of light load, and are answered sooner without threads


class TritonPythonModel(BatchedModel):
    def load(self) -> None:
        self._overlap = Overlap(self.failure)
        path = self.folder / (self.config.get("default_model_filename") or "model.onnx")
        wanted_threads = int(self.parameter("intra_op_thread_count", "0"))
        if self.device_id is None:
            instances = sum(group["count"] for group in self.config["instance_group"])
            self._on_cpu = CpuSessions(path, threads=wanted_threads, instances=instances)
            return
        options = session_options(wanted_threads)
        onnxruntime.preload_dlls()  # CUDA and cuDNN, from the wheels that PyTorch brought
        self._session = onnxruntime.InferenceSession(path, options, [("CUDAExecutionProvider", self._cuda_options())])
        self._session.disable_fallback()
        if "CUDAExecutionProvider" not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime could not use CUDA, so this GPU build would run on the CPU")

    def execute(self, requests: list[Any]) -> list[Any] | None:
        if len(requests) >= _OVERLAP_FROM:
            with suppress(RuntimeError, MemoryError):  # with no room for the copy, each request is tried alone below
                self._start(requests)
                return None
        self._overlap.wait_until_idle()
        return self.answer(self._run, requests)

    def finalize(self) -> None:
        self._overlap.close()
        super().finalize()

    def _cuda_options(self) -> dict[str, object]:
        options: dict[str, object] = {}
        accelerators = self.config.get("optimization", {}).get("execution_accelerators", {})
        for accelerator in accelerators.get("gpu_execution_accelerator", []):
            options |= accelerator["parameters"]
        search = _CUDNN_SEARCHES[self.parameter("cudnn_conv_algo_search", "0")]
        return options | {"device_id": self.device_id, "cudnn_conv_algo_search": search}

    def _start(self, requests: list[Any]) -> None:
        self.pulse.mark(busy=True)  # until the batch has run
        batch = [*map(inputs_of, requests)]
        inputs, row_counts = self._joined(batch), row_counts_of(batch)
        copies = split_rows(inputs, row_counts)

        def run(group: list[AnyArrays]) -> list[AnyArrays]:
            return self.split(self._outputs(inputs), row_counts) if len(group) == len(copies) else self._run(group)

        self._overlap.start(lambda: self.responses(run, copies), requests)

    def _run(self, batch: list[AnyArrays]) -> list[AnyArrays]:
        return self.split(self._outputs(self._joined(batch)), row_counts_of(batch))

    def _joined(self, batch: list[AnyArrays]) -> AnyArrays:
        """One array for each input, on the session's device. None of them is in Triton's memory."""
        by_name = {name: [request[name] for request in batch] for name in batch[0]}
        if self.device_id is None:
            return {name: _concatenated(arrays) for name, arrays in by_name.items()}
        import torch

        device, joined = torch.device("cuda", self.device_id), {}
        for name, arrays in by_name.items():
            if all(isinstance(array, np.ndarray) for array in arrays):
                arrays = [_concatenated(arrays)]  # one upload
            joined[name] = torch.cat([torch.as_tensor(array, device=device) for array in arrays])
        torch.cuda.current_stream(device).synchronize()
        return joined

    def _outputs(self, inputs: AnyArrays) -> list[AnyArray]:
        if self.device_id is None:
            return self._on_cpu.run(self.output_names, inputs)
        binding = self._session.io_binding()
        for declared in self.config["input"]:
            tensor, dtype = inputs[declared["name"]], pb_utils.triton_string_to_numpy(declared["data_type"])
            binding.bind_input(declared["name"], "cuda", self.device_id, dtype, tensor.shape, tensor.data_ptr())
        for name in self.output_names:
            binding.bind_output(name, "cpu")
        self._session.run_with_iobinding(binding)
        return list(binding.copy_outputs_to_cpu())


def _concatenated(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
