"""The ONNX engine, with ONNX Runtime's TensorRT accelerator."""

from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import Card
from dalidet.pipelines.engines import Builder, onnx

_CACHE = "/tmp/dalidet-tensorrt"  # ONNX Runtime makes this folder, but not its parents


def _configure(config: ModelConfig, card: Card) -> None:
    onnx.BUILDER.configure(config, card)
    options = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="tensorrt").parameters
    options["precision_mode"] = card.precision.upper()
    options["max_workspace_size_bytes"] = str(4 << 30)
    options["trt_engine_cache_enable"] = options["trt_timing_cache_enable"] = "true"
    options["trt_engine_cache_path"] = options["trt_timing_cache_path"] = _CACHE
    # ONNX Runtime's own name for an engine does not depend on the weights.
    options["trt_engine_cache_prefix"] = f"{card.fingerprint()[:24]}-{config.max_batch_size}"
    largest_hw = card.preprocessing.largest_hw()
    smallest_hw = card.preprocessing.canvas_hw or (32, 32)
    for bound, batch, (height, width) in (
        ("min", 1, smallest_hw),
        ("opt", config.max_batch_size, largest_hw),
        ("max", config.max_batch_size, largest_hw),
    ):
        options[f"trt_profile_{bound}_shapes"] = f"PIXELS:{batch}x3x{height}x{width},GEOMETRY:{batch}x6"


BUILDER = Builder(onnx.BUILDER.save, _configure)
