"""Turns a recipe into a Triton model repository."""

from dalidet.pipelines.checking import check_recipe
from dalidet.pipelines.recipe import Recipe
from dalidet.pipelines.repository import build_repository

__all__ = ["Recipe", "build_repository", "check_recipe"]
