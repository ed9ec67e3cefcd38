"""Builds a model repository, and puts it in place in one step."""

import gc
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dalidet.builds.card import Card
from dalidet.builds.engines import ENGINES
from dalidet.builds.inventory import cards_in, models_of_build
from dalidet.data.store import Shards
from dalidet.errors import InputError
from dalidet.files import folder_lock, scratch_beside, swap_in
from dalidet.pipelines.checking import check_recipe
from dalidet.pipelines.ensembles import ownership, rollout
from dalidet.pipelines.recipe import Recipe
from dalidet.thresholds import ThresholdsFile

log = logging.getLogger(__name__)


def build_repository(
    recipe: Recipe, out: str | Path, *, new_version: bool = False, check: Shards | None = None
) -> Path:
    """Writes the models of `recipe` to the folder `out` and returns its absolute path.

    An earlier build of the same name is replaced or, with `new_version`, stays live with this one beside it.
    Everything else in `out` stays, and a file that was added to or changed in the earlier build raises `InputError`.
    So does a server on `out`, unless this is a new version. If this raises or is interrupted, `out` is as it was.
    With `check`, the recipe first goes through `check_recipe`.
    """
    out = Path(out).resolve()
    build(recipe if check is None else check_recipe(recipe, check), out, new_version=new_version)
    return out


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Imports and exporters make millions of small objects, and lose a fifth of their time to the garbage collector."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_rare_collections()
def build(recipe: Recipe, out: Path, *, new_version: bool, thresholds: ThresholdsFile | None = None) -> Card:
    """Returns the card as it was installed."""
    from dalidet.pipelines.engines import export_detector
    from dalidet.pipelines.ensembles.layout import models_of
    from dalidet.pipelines.models import NoProgram, open_source
    from dalidet.pipelines.plan import plan

    if new_version:
        rollout.versions_of(out, recipe.name)
    elif out.exists():
        with ownership.changing(out), _replaceable(out, recipe.name):
            pass  # so that a refusal comes before the export
    source = open_source(recipe)

    def build_as(card: Card) -> Card:
        if thresholds:
            card = thresholds.stored_in(card)
        if out.exists() and not new_version:
            with ownership.changing(out):
                _check_way_is_clear(out, [model.config.name for model in models_of(card).values()], card.name)
        return install(card, export_detector(source, card), out, new_version=new_version)

    card = plan(recipe, source)
    if source.stride and card.shapes_hw:
        try:
            return build_as(card)
        except NoProgram as cause:
            log.warning("%s runs each image on the whole canvas, which is slower: %s", source.name, cause)
            card = card.model_copy(update={"shapes_hw": ()})
    try:
        return build_as(card)
    except NoProgram as cause:
        return build_as(plan(recipe, source, cause))


def serialize_again(repository: Path) -> list[Card]:
    """Writes each build's pipelines and configs anew, with the DALI that is installed here. The weights stay."""
    import nvidia.dali

    repository = repository.resolve()
    if not (cards := cards_in(repository).values()):
        raise InputError(f"{repository} holds no build; run: dalidet build --out {repository}")
    for card in cards:
        if card.version_of is not None:
            raise InputError(
                f"{repository} holds several versions; build the live one into a new folder, and serialize that"
            )
        if ENGINES[card.engine].decodes:
            raise InputError(f"the {card.engine} engine runs only with dalidet's own DALI; build with --engine onnx")
        if not _weights_of(card, repository).exists():
            raise InputError(f"{_weights_of(card, repository)} is missing; run: dalidet build --out {repository}")
    renewed = [
        card.model_copy(update={"libraries": card.libraries | {"dali": nvidia.dali.__version__}}) for card in cards
    ]
    return [install(card, _weights_of(card, repository), repository, is_placed=True) for card in renewed]


def _weights_of(card: Card, repository: Path) -> Path:
    return repository / card.model_name("detector") / "1" / ENGINES[card.engine].model_file


def install(card: Card, weights: Path, out: Path, *, new_version: bool = False, is_placed: bool = False) -> Card:
    """`weights` is an export or, with `is_placed`, a repository's file.

    It looks at `out` afresh, since other builds and rollouts may have changed it during the export.
    """
    with ownership.changing(out), scratch_beside(out) as new:
        if new_version:
            name, card = card.name, rollout.as_version(card, max(rollout.versions_of(out, card.name)) + 1)
            _write(card, weights, new, is_placed=is_placed)
            rollout.add_version(out, name, new)
            return card
        _write(card, weights, new, is_placed=is_placed)
        with _replaceable(out, card.name) as replaced:
            if out.exists():
                _check_way_is_clear(out, [model.name for model in new.iterdir()], card.name)
                _carry_over(out, new, replaced=replaced)
                earlier = cards_in(out).get(card.name)
                if earlier and earlier.thresholds and not card.thresholds:
                    log.warning(
                        "the earlier build had stored thresholds, and this one has none; add them with --thresholds"
                    )
            swap_in(new, out)
    return card


def _write(card: Card, weights: Path, new: Path, *, is_placed: bool) -> None:
    from dalidet.pipelines.engines import builder_of
    from dalidet.pipelines.ensembles.layout import models_of

    models = models_of(card)
    for model in models.values():
        model.write(new)
    if is_placed:
        shutil.copyfile(weights, _weights_of(card, new))
    else:
        builder_of(card).place(weights, card, _weights_of(card, new))
    ownership.sign(new)


@contextmanager
def _replaceable(out: Path, name: str) -> Iterator[set[str]]:
    """The models of the earlier build called `name`. No server starts to serve them meanwhile."""
    if out.is_mount() or Path.cwd().is_relative_to(out):
        raise InputError(
            f"a build replaces its folder in one step, which a mount point or the current folder does not "
            f"allow; use --out {out / 'model_repository'}"
        )
    if out.is_file():
        raise InputError(f"{out} is a file; --out names the folder to write")
    if any(card.version_of is not None and name in (card.version_of, card.name) for card in cards_in(out).values()):
        raise InputError(f"{out} holds versions of this build; add one with --new-version, or choose another --out")
    with ExitStack() as stack:
        try:
            if out.exists():
                stack.enter_context(folder_lock(out, shared=False))
        except BlockingIOError:
            raise InputError(
                f"a server is serving {out}; stop it, choose another --out, or build with --new-version"
            ) from None
        replaced = models_of_build(out, name)
        ownership.check_own(out, replaced)
        yield replaced


def _check_way_is_clear(out: Path, models: Iterable[str], name: str) -> None:
    for model in sorted(set(models) - models_of_build(out, name)):
        if os.path.lexists(out / model):
            raise InputError(f"{out / model} already exists and does not belong to this build; choose another --name")


def _carry_over(old: Path, new: Path, *, replaced: set[str]) -> None:
    """Links other builds and the user's own files into the new repository."""
    for entry in old.iterdir():
        if entry.name in replaced:
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=os.link)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)
    shutil.copymode(old, new)
