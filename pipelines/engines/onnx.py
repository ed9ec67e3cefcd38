"""The portable engine: one ONNX file, for ONNX Runtime."""

from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.card import Card
from dalidet.pipelines.engines import Builder
from dalidet.pipelines.models import Source


def _configure(config: ModelConfig, card: Card) -> None:
    for tensor in config.input:
        tensor.allow_ragged_batch = False  # the native backend would flatten a ragged input
    if card.device == "gpu":
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"
        # cuDNN's heuristic choice: the default search takes seconds for each new batch size.
        config.parameters["cudnn_conv_algo_search"].string_value = "1"


def _save(source: Source, card: Card, path: Path) -> None:
    import onnx

    from dalidet.pipelines.models.onnx.guard import add_guard

    source.save_onnx(card, path)
    model = onnx.load(path)
    add_guard(model)
    onnx.save(model, path)


BUILDER = Builder(_save, _configure)
