"""Chooses the head that reads a file: the recipe's, else the one that the file declares, else the one that fits."""

import dataclasses
from dataclasses import dataclass

from dalidet.boxes import BoxFormat
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.heads import Head, Readout
from dalidet.plugins import definitions


@dataclass(frozen=True)
class Reading:
    head: Head
    outputs: Readout  # with the head and its tensors settled in the settings

    @property
    def box_format(self) -> BoxFormat:
        return self.outputs.settings.box_format or self.head.box_format or "xyxy"

    def __str__(self) -> str:
        return f"head = '{self.outputs.settings.head}' and box_format = '{self.box_format}'"


def choose_reading(outputs: Readout) -> Reading:
    heads: dict[str, Head] = definitions("dalidet.pipelines.models.onnx.heads", "HEAD")
    wanted = outputs.settings.head
    fitting = [name for name, head in heads.items() if wanted in (None, name) and head.fits(outputs)]
    if outputs.metadata.head in fitting:
        fitting = [outputs.metadata.head]
    elif len(fitting) > 1:
        fitting = [name for name in fitting if heads[name].recognises(outputs)] or fitting
    if len(fitting) != 1:
        choices = "; ".join(f"head = '{name}' takes {heads[name].takes(outputs)}" for name in fitting or heads)
        raise InputError(
            f"the output {outputs.main} has shape {list(outputs.shapes[outputs.main])}; with {outputs.classes} "
            f"classes, {choices}. Set the head that fits under [onnx] in a recipe"
        )
    [name] = fitting
    settings = outputs.settings.model_copy(update={"head": name, **heads[name].settle(outputs)})
    if settings.val and not heads[name].needs_nms:
        raise InputError(f"val changes how NMS chooses, and head = '{name}' has none; leave it out")
    return Reading(heads[name], dataclasses.replace(outputs, settings=settings))
