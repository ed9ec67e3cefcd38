"""The `onnxruntime` backend for the pip route: real ONNX Runtime runs the model."""

import os

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils

from dalidet.server.backends.batching import Array, BatchedModel, Tensors

_CUDNN_SEARCHES = {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"}


class TritonPythonModel(BatchedModel):
    def load(self) -> None:
        path = self.folder / (self.config.get("default_model_filename") or "model.onnx")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        if self.device_id is None:
            cores = len(os.sched_getaffinity(0))
            options.intra_op_num_threads = int(self.parameter("intra_op_thread_count", "0")) or cores
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            return
        options.intra_op_num_threads = 1
        onnxruntime.preload_dlls()  # CUDA and cuDNN, from the wheels that PyTorch brought
        cuda = {
            "device_id": self.device_id,
            "cudnn_conv_algo_search": _CUDNN_SEARCHES[self.parameter("cudnn_conv_algo_search", "0")],
        }
        self._session = onnxruntime.InferenceSession(path, options, [("CUDAExecutionProvider", cuda)])
        self._session.disable_fallback()
        if "CUDAExecutionProvider" not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime could not use CUDA, so this GPU build would run on the CPU")
        self._warm_up()

    def run(self, batch: list[Tensors]) -> list[Tensors]:
        if self.device_id is not None:
            return self.split(self._run_on_gpu(batch), batch)
        inputs = {name: np.concatenate([request[name] for request in batch]) for name in batch[0]}
        return self.split(self._session.run(self.output_names, inputs), batch)

    def _run_on_gpu(self, batch: list[Tensors]) -> list[Array]:
        import torch

        binding = self._session.io_binding()
        inputs = {}  # keeps the bound memory alive
        for declared in self.config["input"]:
            name, parts = declared["name"], [request[declared["name"]] for request in batch]
            if all(isinstance(part, np.ndarray) for part in parts):
                binding.bind_cpu_input(name, inputs.setdefault(name, np.concatenate(parts)))
                continue
            joined = inputs[name] = torch.cat([torch.as_tensor(part, device="cuda") for part in parts])
            dtype = pb_utils.triton_string_to_numpy(declared["data_type"])
            binding.bind_input(name, "cuda", self.device_id, dtype, joined.shape, joined.data_ptr())
        for name in self.output_names:
            binding.bind_output(name, "cpu")
        torch.cuda.current_stream().synchronize()
        self._session.run_with_iobinding(binding)
        return list(binding.copy_outputs_to_cpu())

    def _warm_up(self) -> None:
        """cuDNN plans each batch size on first sight; largest first, so that memory is taken once."""
        if any(-1 in declared["dims"] for declared in self.config["input"]):
            return
        request = {
            declared["name"]: np.ones(
                (1, *declared["dims"]), pb_utils.triton_string_to_numpy(declared["data_type"])
            )
            for declared in self.config["input"]
        }
        for size in range(self.config["max_batch_size"], 0, -1):
            self.run([request] * size)
