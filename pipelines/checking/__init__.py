"""`build --check`: finds from labelled images how an ONNX file wants its pixels, and how its boxes are to be read."""

from pathlib import Path

from dalidet.data.classes import read_numbering
from dalidet.data.store import Shards
from dalidet.errors import InputError
from dalidet.pipelines.recipe import Recipe


def check_recipe(recipe: Recipe, shards: Shards, *, classes: str | Path | None = None) -> Recipe:
    """Returns `recipe` with the keys that it left open set to what scores best on the labelled images of `shards`.

    Its own keys stay. Where another value of one scores clearly better, or the images settle nothing, that is logged.
    `classes` says what bare class numbers mean, as in `replay`. Raises `InputError` if no setting finds the objects.
    """
    if not recipe.model.lower().endswith(".onnx"):
        raise InputError(
            f"{recipe.model} states its own preprocessing, so only an .onnx file needs a check; "
            "dalidet verify tests any build on labelled images"
        )
    from dalidet.pipelines.checking.procedure import checked  # late: its libraries are slow to import

    return checked(recipe, shards, read_numbering(classes) if classes else None)
