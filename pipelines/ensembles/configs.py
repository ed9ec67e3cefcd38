"""Triton's model configs, as protobuf messages generated from the card. It imports no DALI, so `rollout` needs none."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from dalidet.builds.card import CARD_PARAMETER, Card
from dalidet.builds.engines import ENGINES
from dalidet.builds.inventory import pin_version
from dalidet.pipelines.ensembles.tensors import (
    DETECTOR_INPUTS,
    LABEL_OUTPUTS,
    RELAYED_SIZE,
    Tensors,
    detector_outputs,
    frame_outputs,
    named,
    sample_tensors,
)

# Steps that move a few kilobytes a request take whatever is waiting.
_LIGHT_BATCH_SIZE = 64
_DECODE_THREADS = {"gpu": "4", "cpu": "2"}
_WORKERS_PER_ENGINE = {"gpu": 4, "cpu": 2}


@dataclass(frozen=True)
class Model:
    config: pb.ModelConfig
    files: dict[str, bytes] = field(default_factory=lambda: {"1/.keep": b""})  # git drops an empty folder

    def write(self, repository: Path) -> None:
        folder = repository / self.config.name
        for name, content in self.files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        text = text_format.MessageToString(self.config, use_short_repeated_primitives=True)
        (folder / "config.pbtxt").write_text(text, encoding="utf-8")


def ensemble(config: pb.ModelConfig, version: int) -> Model:
    """An ensemble has one empty version folder, whose number Triton reports with each answer."""
    pin_version(config, version)
    return Model(config, {f"{version}/.keep": b""})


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


def dali_config(card: Card, role: str, inputs: Tensors, outputs: Tensors, *, handles_pixels: bool) -> pb.ModelConfig:
    config = _step(card, role, ENGINES[card.engine].picture_backend if handles_pixels else "dali", inputs, outputs)
    if handles_pixels:
        _place_on_device(config, card)
        config.parameters["num_threads"].string_value = _DECODE_THREADS[card.device]
        # Handing pixels over waits for the GPU, so one instance decodes while the other waits. For a CPU, see `_step`.
        count = 2 if card.device == "gpu" else min(2, card.scheduling.instances)
        config.instance_group[0].count = 1 if ENGINES[card.engine].decodes else count
    else:
        config.instance_group.add(kind=pb.ModelInstanceGroup.KIND_CPU, count=1)
        config.parameters["num_threads"].string_value = "1"
        if card.device == "gpu":
            config.max_batch_size = max(config.max_batch_size, _LIGHT_BATCH_SIZE)
    return config


def detector_config(card: Card) -> pb.ModelConfig:
    """What every engine's config starts from."""
    engine, outputs = ENGINES[card.engine], named(card, *detector_outputs(card))
    if not engine.decodes:
        config = _step(card, "detector", engine.backend, named(card, *DETECTOR_INPUTS), outputs)
        _place_on_device(config, card)
        return config
    # A file that comes with its SIZE has been admitted. With FRAMES it is a piece of video, and with STREAM packets.
    inputs = named(card, "IMAGE_FILE", "SIZE", "LABELS", "FRAMES", "STREAM")
    outputs += named(card, *LABEL_OUTPUTS, *frame_outputs(card))
    config = _step(card, "detector", engine.backend, inputs, outputs)
    for tensor in config.input[1:]:
        tensor.optional = True
    _place_on_device(config, card)
    config.instance_group[0].count *= _WORKERS_PER_ENGINE[card.device]
    parameters = {
        "rules": json.dumps(card.admission_rules()),
        "shapes_hw": json.dumps(card.shapes_hw or [card.preprocessing.canvas_hw]),
        "num_threads": _DECODE_THREADS[card.device],
        "workers_per_engine": str(_WORKERS_PER_ENGINE[card.device]),
    }
    for name, value in parameters.items():
        config.parameters[name].string_value = value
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
    produced["IMAGE_FILE"] = inputs[0].name  # unless a step admits it first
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
    """With a limit on its queue, Triton's batcher can miss that a step's only instance has become free.

    What waits then stays for 500 ms, or until the next request. On few, busy cores that is the rule. A second instance
    prevents it, since whichever ends last finds the other one free.
    """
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
