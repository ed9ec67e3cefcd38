"""Which reference a served model is compared with."""

from pathlib import Path

from dalidet.card import Card
from dalidet.client.verification.reference import Reference
from dalidet.errors import InputError


def open_reference(card: Card, chosen: str | Path | None) -> Reference:
    from dalidet.pipelines.recipe import Recipe, is_onnx

    model = str(chosen or card.model)
    if not chosen and Path(model).is_absolute() and not Path(model).exists():
        raise InputError(f"the server was built from {model}, which is not here; name a copy with --reference")
    from_file = model.lower().endswith(".toml")
    recipe = Recipe.from_toml(model) if from_file else Recipe(**(card.recipe if card.onnx else {}) | {"model": model})
    if not is_onnx(recipe.model):
        from dalidet.client.verification.pretrained import PretrainedReference

        return PretrainedReference(recipe.model)
    from dalidet.client.verification.exported import OnnxReference
    from dalidet.pipelines.models.onnx.file import open_onnx

    return OnnxReference(recipe.model, open_onnx(Path(recipe.model), recipe), trust_recipe=from_file)
