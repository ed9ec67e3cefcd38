"""The `onnxruntime` backend for Triton from pip. Like the native one, it has one session and pads nothing."""

import os
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils

from dalidet.server.backends.batches import AnyArrays, BatchedModel, row_counts_of

_CUDNN_SEARCHES = {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"}


class TritonPythonModel(BatchedModel):
    def load(self) -> None:
        path = self.folder / (self.config.get("default_model_filename") or "model.onnx")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = int(self.parameter("intra_op_thread_count", "0")) or len(os.sched_getaffinity(0))
        if self.device_id is None:
            # Other steps and instances need the cores.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            return
        onnxruntime.preload_dlls()  # CUDA and cuDNN, from the wheels that PyTorch brought
        self._session = onnxruntime.InferenceSession(path, options, [("CUDAExecutionProvider", self._cuda_options())])
        self._session.disable_fallback()
        if "CUDAExecutionProvider" not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime could not use CUDA, so this GPU build would run on the CPU")

    def execute(self, requests: list[Any]) -> list[Any]:
        return self.answer(self._run_on_cpu if self.device_id is None else self._run_on_gpu, requests)

    def _cuda_options(self) -> dict[str, object]:
        options: dict[str, object] = {}
        accelerators = self.config.get("optimization", {}).get("execution_accelerators", {})
        for accelerator in accelerators.get("gpu_execution_accelerator", []):
            options |= accelerator["parameters"]
        search = _CUDNN_SEARCHES[self.parameter("cudnn_conv_algo_search", "0")]
        return options | {"device_id": self.device_id, "cudnn_conv_algo_search": search}

    def _run_on_cpu(self, batch: list[AnyArrays]) -> list[AnyArrays]:
        inputs = {name: _joined([request[name] for request in batch]) for name in batch[0]}
        return self.split(self._session.run(self.output_names, inputs), row_counts_of(batch))

    def _run_on_gpu(self, batch: list[AnyArrays]) -> list[AnyArrays]:
        import torch

        binding = self._session.io_binding()
        inputs = []  # keeps the bound memory alive
        for declared in self.config["input"]:
            arrays = [request[declared["name"]] for request in batch]
            if all(isinstance(array, np.ndarray) for array in arrays):
                arrays = [_joined(arrays)]  # one upload
            joined = torch.cat([torch.as_tensor(array, device="cuda") for array in arrays])
            inputs.append(joined)
            dtype = pb_utils.triton_string_to_numpy(declared["data_type"])
            binding.bind_input(declared["name"], "cuda", self.device_id, dtype, joined.shape, joined.data_ptr())
        for name in self.output_names:
            binding.bind_output(name, "cpu")
        torch.cuda.current_stream().synchronize()
        self._session.run_with_iobinding(binding)
        return self.split(binding.copy_outputs_to_cpu(), row_counts_of(batch))


def _joined(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
