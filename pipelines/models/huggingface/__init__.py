"""Hugging Face checkpoints, by id or folder."""

from dalidet.pipelines.models import ModelSource, Opener
from dalidet.pipelines.recipe import Recipe


def _open(recipe: Recipe) -> ModelSource:
    from dalidet.pipelines.models.huggingface.checkpoint import (
        open_checkpoint,  # late: its libraries are slow to import
    )

    return open_checkpoint(recipe)


OPENER = Opener("", _open)
