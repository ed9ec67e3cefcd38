"""Triton's model configs, as protobuf messages generated from the card."""

import json
from collections.abc import Sequence

from tritonclient.grpc import model_config_pb2 as pb

from dalidet.card import CARD_PARAMETER, COMPILED_BACKEND, Card
from dalidet.pipelines.graphs import Graph
from dalidet.pipelines.tensors import DETECTOR_INPUTS, DETECTOR_OUTPUTS, RELAYED_SIZE, Tensors, named, sample_tensors

# Steps that move a few kilobytes a request take whatever is waiting.
_LIGHT_BATCH_SIZE = 64
_DECODE_THREADS = {"gpu": "4", "cpu": "2"}


def admit_config(card: Card) -> pb.ModelConfig:
    inputs, outputs = named(card, "IMAGE", "LABELS"), named(card, "IMAGE_FILE", "SIZE", "LABELS_FILE")
    config = _admission(card, "admit", inputs, outputs, card.admission_rules())
    config.input[1].optional = True
    return config


def admit_sample_config(card: Card) -> pb.ModelConfig:
    files, admitted, _ = sample_tensors(card)
    return _admission(card, "admit_sample", files, admitted, card.admission_rules(whole_sample=True))


def _admission(card: Card, role: str, inputs: Tensors, outputs: Tensors, rules: dict[str, object]) -> pb.ModelConfig:
    config = _step(card, role, "python", inputs, outputs)
    # One slow file must not hold up the queue, so there are always two.
    config.instance_group.add(kind=pb.ModelInstanceGroup.KIND_CPU, count=2)
    config.parameters["rules"].string_value = json.dumps(rules)
    return config


def dali_config(card: Card, role: str, graph: Graph) -> pb.ModelConfig:
    config = _step(card, role, "dali", graph.inputs, graph.outputs)
    if graph.handles_pixels:
        _place_on_device(config, card)
        config.parameters["num_threads"].string_value = _DECODE_THREADS[card.device]
        # Handing pixels over waits for the GPU, so one instance decodes while the other waits.
        config.instance_group[0].count = 2 if card.device == "gpu" and card.engine != "compiled" else 1
    else:
        config.instance_group.add(kind=pb.ModelInstanceGroup.KIND_CPU, count=1)
        config.parameters["num_threads"].string_value = "1"
        if card.device == "gpu":
            config.max_batch_size = max(config.max_batch_size, _LIGHT_BATCH_SIZE)
    return config


def compiled_detector_config(card: Card) -> pb.ModelConfig:
    config = _step(
        card, "detector", COMPILED_BACKEND, named(card, "IMAGE_FILE", "SIZE"), named(card, *DETECTOR_OUTPUTS)
    )
    _place_on_device(config, card)
    config.parameters["num_threads"].string_value = _DECODE_THREADS[card.device]
    return config


def onnx_detector_config(card: Card) -> pb.ModelConfig:
    config = _step(card, "detector", "onnxruntime", named(card, *DETECTOR_INPUTS), named(card, *DETECTOR_OUTPUTS))
    for tensor in config.input:
        tensor.allow_ragged_batch = False  # the native backend would flatten a ragged input
    _place_on_device(config, card)
    if card.device == "gpu":
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"
        # cuDNN's heuristic choice: the default search takes seconds for each new batch size.
        config.parameters["cudnn_conv_algo_search"].string_value = "1"
    if card.engine == "tensorrt":
        accelerator = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="tensorrt")
        accelerator.parameters["precision_mode"] = card.precision.upper()
        accelerator.parameters["max_workspace_size_bytes"] = str(4 << 30)
    return config


def ensemble_config(
    card: Card, role: str, steps: Sequence[pb.ModelConfig], inputs: Tensors, outputs: Tensors
) -> pb.ModelConfig:
    """Wires `steps` by tensor name into one chain. A step's tensors that have no use here stay unmapped.

    Steps never run side by side: if one fails or its queue is full while another runs, Triton 2.51 loses count of
    the request, and leaks it or deadlocks.
    """
    config = _with_tensors(card, role, inputs, outputs)
    config.platform = "ensemble"
    config.max_batch_size = min(config.max_batch_size, *(step.max_batch_size for step in steps))
    config.parameters[CARD_PARAMETER].string_value = card.model_dump_json()
    produced = {tensor.name: tensor.name for tensor in inputs}
    consumed = {tensor.name for tensors in (outputs, *(step.input for step in steps)) for tensor in tensors}
    for step in steps:
        wired = config.ensemble_scheduling.step.add(model_name=step.name, model_version=1)
        wired.input_map.update({tensor.name: produced[tensor.name] for tensor in step.input if tensor.name in produced})
        for tensor in step.output:
            if tensor.name == RELAYED_SIZE:
                wired.output_map[tensor.name] = produced["SIZE"] = f"SIZE_AFTER_{step.name}"
            elif tensor.name in consumed:
                wired.output_map[tensor.name] = produced[tensor.name] = tensor.name
    return config


def _step(card: Card, role: str, backend: str, inputs: Tensors, outputs: Tensors) -> pb.ModelConfig:
    config = _with_tensors(card, role, inputs, outputs)
    config.backend = backend  # `runtime` stays unset, so a native library wins wherever there is one
    config.dynamic_batching.default_queue_policy.max_queue_size = card.scheduling.max_queue_size
    for tensor in config.input:
        tensor.allow_ragged_batch = -1 in tensor.dims
    return config


def _with_tensors(card: Card, role: str, inputs: Tensors, outputs: Tensors) -> pb.ModelConfig:
    config = pb.ModelConfig(name=card.model_name(role), max_batch_size=card.scheduling.max_batch_size)
    for declared, tensors in ((config.input, inputs), (config.output, outputs)):
        for tensor in tensors:
            declared.add(name=tensor.name, data_type=f"TYPE_{tensor.dtype}", dims=tensor.dims)
    return config


def _place_on_device(config: pb.ModelConfig, card: Card) -> None:
    # KIND_GPU fails to load without a GPU, where KIND_AUTO would quietly run on the CPU.
    kind = pb.ModelInstanceGroup.KIND_GPU if card.device == "gpu" else pb.ModelInstanceGroup.KIND_CPU
    config.instance_group.add(kind=kind, count=card.scheduling.instances)
