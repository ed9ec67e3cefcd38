"""Which reference a served model is compared with."""

import logging
from contextlib import suppress
from pathlib import Path

from dalidet.builds.card import Card
from dalidet.client.verification.references.reference import Reference
from dalidet.errors import InputError
from dalidet.ultralytics_package import installed_version

log = logging.getLogger(__name__)


def open_reference(card: Card, chosen: str | Path | None) -> Reference:
    """The libraries are imported late: each kind of reference needs its own, and they are slow."""
    from dalidet.pipelines.recipe import Recipe, is_file

    model = str(chosen or card.model)
    if not chosen and Path(model).is_absolute() and not Path(model).exists():
        raise InputError(f"the server was built from {model}, which is not here; name a copy with --reference")
    from_file = model.lower().endswith(".toml")
    recipe = Recipe.from_toml(model) if from_file else Recipe(**(card.recipe if card.onnx else {}) | {"model": model})
    if not is_file(recipe.model):
        from dalidet.client.verification.references.pretrained import PretrainedReference

        frame = recipe.boxes_relative_to or card.recipe.get("boxes_relative_to")
        return PretrainedReference(recipe.model, frame, card.max_detections)
    path, limit = Path(recipe.model).expanduser(), card.max_detections
    shapes_hw = card.shapes_hw if card.onnx else ()
    if path.suffix.lower() == ".pt":
        if not installed_version():
            raise InputError(f"{path.name} needs the ultralytics package; install it, or name an ONNX --reference")
        from dalidet.client.verification.references.predictor import UltralyticsReference

        canvas_hw = recipe.canvas or card.preprocessing.canvas_hw
        shapes_hw = shapes_hw if canvas_hw == card.preprocessing.canvas_hw else ()
        return UltralyticsReference.of_checkpoint(path, canvas_hw, recipe.onnx, limit, shapes_hw)
    from dalidet.client.verification.references.exported import OnnxReference
    from dalidet.pipelines.models.onnx.file import open_onnx

    file = open_onnx(path, recipe)
    if file.why_whole_canvas or file.inputs.canvas_hw != card.preprocessing.canvas_hw:
        shapes_hw = ()
    if from_file or not file.outputs.metadata.by_ultralytics:
        return OnnxReference(path, file, trust_recipe=from_file, max_detections=limit, shapes_hw=shapes_hw)
    if recipe.onnx and file.outputs.metadata.head:  # read as the file declares, whatever the build was told
        settings = recipe.onnx.model_copy(update={"head": None, "box_format": None})
        with suppress(InputError):
            file = open_onnx(path, recipe.model_copy(update={"onnx": settings}))
    if installed_version() and file.settings.head == file.outputs.metadata.head:
        from dalidet.client.verification.references.predictor import UltralyticsReference

        try:
            return UltralyticsReference.of_export(path, file, limit, shapes_hw)
        except InputError as error:
            log.warning("%s; ONNX Runtime runs it instead", error)
    return OnnxReference(path, file, trust_recipe=False, max_detections=limit, shapes_hw=shapes_hw)
