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
    from dalidet.pipelines.models.onnx.rewrites.cropping import one_by_one
    from dalidet.pipelines.models.onnx.rewrites.placement import keep_on_gpu
    from dalidet.pipelines.models.onnx.rewrites.softmax import spell_out_softmax

    model = onnx.load(export)
    if card.device == "cpu":
        if card.crops_padding:
            onnx.save(one_by_one(model), path)
        elif spell_out_softmax(model):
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
    if card.shapes_hw:  # with the canvas declared, every shape within a branch is known at load
        for axis, side in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], card.shapes_hw[-1], strict=True):
            axis.dim_value = side
    sizes = padded_batch_sizes(card.scheduling.max_batch_size)
    onnx.save(with_branches(model, sizes, card.shapes_hw) if len(sizes) > 1 or card.shapes_hw else model, path)


BUILDER = Builder(_save, _configure, _place)
