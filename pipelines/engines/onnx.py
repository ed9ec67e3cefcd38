"""The portable engine: one ONNX file, for ONNX Runtime."""

import logging
import shutil
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import Card
from dalidet.builds.engines import padded_batch_sizes
from dalidet.pipelines.engines import Builder
from dalidet.pipelines.models import ModelSource

log = logging.getLogger(__name__)


def _configure(config: ModelConfig, card: Card) -> None:
    for tensor in config.input:
        tensor.allow_ragged_batch = False  # the native backend would flatten a ragged input
    if card.device == "gpu":
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"
        config.parameters["intra_op_thread_count"].string_value = "1"
        # cuDNN's heuristic choice: the default search takes seconds for each new batch size.
        config.parameters["cudnn_conv_algo_search"].string_value = "1"
        cuda = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="cuda")
        cuda.parameters["use_tf32"] = "0"  # it would round fp32 layers to fp16's ten bits


def _save(source: ModelSource, card: Card, path: Path) -> None:
    import onnx

    from dalidet.pipelines.models.onnx.rewrites.guard import add_guard

    source.save_onnx(card, path)
    model = onnx.load(path)
    add_guard(model)
    onnx.save(model, path)


def _place(export: Path, card: Card, path: Path) -> None:
    import onnx

    from dalidet.pipelines.models.onnx.rewrites.branches import with_branches
    from dalidet.pipelines.models.onnx.rewrites.placement import keep_on_gpu
    from dalidet.pipelines.models.onnx.rewrites.softmax import spell_out_softmax

    model = onnx.load(export)
    if card.device == "cpu":
        if spell_out_softmax(model):
            onnx.save(model, path)
        else:
            shutil.copyfile(export, path)
        return
    if on_cpu := keep_on_gpu(model):
        log.warning(
            "%s will be slow on a GPU: ONNX Runtime may run its %s on the CPU. Export it with opset 18, not quantised",
            card.model,
            " and ".join(on_cpu),
        )
    sizes = padded_batch_sizes(card.scheduling.max_batch_size)
    onnx.save(with_branches(model, sizes) if len(sizes) > 1 else model, path)


BUILDER = Builder(_save, _configure, _place)
