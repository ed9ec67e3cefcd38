"""Users' own ONNX files: checked against their recipe, then wrapped to take PIXELS and give boxes."""

from dalidet.pipelines.models import ModelSource, Opener
from dalidet.pipelines.recipe import Recipe


def _open(recipe: Recipe) -> ModelSource:
    from dalidet.pipelines.models.onnx.source import open_file  # late: its libraries are slow to import

    return open_file(recipe)


OPENER = Opener(".onnx", _open)
