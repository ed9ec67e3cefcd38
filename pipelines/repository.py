"""Builds a model repository, and puts it in place in one step."""

import os
import shutil
from pathlib import Path

from dalidet.card import Card
from dalidet.errors import InputError
from dalidet.files import scratch_beside, swap_in
from dalidet.pipelines.recipe import Recipe
from dalidet.server.inventory import models_of_build


def build_repository(recipe: Recipe, out: str | Path) -> Path:
    """Writes the models of `recipe` to the folder `out` and returns its absolute path.

    An earlier build of the same name is replaced; everything else in `out` stays. If this raises or is
    interrupted, `out` is as it was.
    """
    from dalidet.pipelines.checkpoint import open_checkpoint
    from dalidet.pipelines.export import export_detector
    from dalidet.pipelines.planning import plan

    out = Path(out).resolve()
    _check_target(out)
    checkpoint = open_checkpoint(recipe)
    card = plan(recipe, checkpoint)
    install(card, export_detector(checkpoint, card), out)
    return out


def install(card: Card, weights: Path, out: Path) -> None:
    from dalidet.pipelines.layout import models_of

    models = models_of(card)
    with scratch_beside(out) as new:
        for model in models.values():
            model.write(new)
        shutil.copyfile(weights, new / models["detector"].config.name / "1" / weights.name)
        if out.exists():
            _carry_over(out, new, replaced=models_of_build(out, card.name))
        swap_in(new, out)


def _check_target(out: Path) -> None:
    if out.is_mount() or Path.cwd().is_relative_to(out):
        raise InputError(
            f"a build replaces its folder in one step, which a mount point or the current folder does not "
            f"allow; use --out {out / 'model_repository'}"
        )
    if out.is_file():
        raise InputError(f"{out} is a file; --out names the folder to write")


def _carry_over(old: Path, new: Path, *, replaced: set[str]) -> None:
    """Links other builds and the user's own files into the new repository."""
    for entry in old.iterdir():
        if entry.name in replaced:
            continue
        if (new / entry.name).exists():
            raise InputError(f"{entry} is not part of this build and is in its way; choose another --name")
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=os.link)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)
    shutil.copymode(old, new)
