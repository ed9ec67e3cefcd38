"""Keeps several versions of a build in one repository, and chooses the one that its ensembles serve.

Triton has one config for all versions of a model, so version N is a complete build of its own, called vN. Going live
replaces only the ensembles, each of which names the steps of one version: no request can meet two versions.
Everything here changes single model folders, since a watching server reloads whatever has been touched.
"""

import copy
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import CARD_PARAMETER, Card, prefixed
from dalidet.builds.inventory import card_of, cards_in, models_of_build, read_configs
from dalidet.errors import InputError
from dalidet.files import scratch_beside, swap_in
from dalidet.pipelines.ensembles import ownership
from dalidet.pipelines.ensembles.configs import ensemble
from dalidet.thresholds import ThresholdsFile


def _cards(repository: Path, name: str) -> dict[str, Card]:
    """Every build's card. Raises `InputError` unless the repository can hold versions of the one called `name`."""
    if repository.is_mount():
        raise InputError(f"versions are prepared beside the repository, so {repository} must not be a mount point")
    cards = cards_in(repository)
    if name not in cards:
        called = f" called {name}" if name else ""
        raise InputError(f"{repository} has no build{called}; make one with dalidet build")
    return cards


def versions_of(repository: Path, name: str) -> dict[int, Card]:
    cards = _cards(repository, name)
    versions = {card.model_version: card for card in cards.values() if card.version_of == name}
    return dict(sorted(versions.items())) or {1: cards[name]}


def live_recipe(repository: Path, name: str) -> dict[str, Any]:
    """The options that the live version was built with."""
    live = _cards(repository, name)[name]
    return live.recipe | {"model": live.model}


def check_same_interface(repository: Path, name: str, card: Card) -> None:
    live = cards_in(repository)[name]
    changes = []
    if card.label_format != live.label_format:
        changes.append("label_format")
    if live.sample is not None and card.sample != live.sample:
        changes.append("[sample] table")
    if live.task not in ("boxes", card.task) or live.skeleton not in (None, card.skeleton):
        changes.append("task" if card.task != live.task else "set of keypoints")
    if not set(live.columns) <= set(card.columns):
        changes.append("set of columns")
    if changes:
        raise InputError(
            f"version {card.model_version} has another {' and '.join(changes)} than the live one, which its callers "
            "rely on; pass --force if they are ready"
        )


def as_version(card: Card, number: int) -> Card:
    return card.model_copy(
        update={"name": prefixed(card.name, f"v{number}"), "version_of": card.name, "model_version": number}
    )


def add_version(repository: Path, name: str, new: Path) -> None:
    """Moves in the models that were written to `new`. The first time, the live build is also kept as v1."""
    live = cards_in(repository)[name]
    if live in versions_of(repository, name).values():
        _write_ensembles(repository, live, as_version(live, 1), new)
    models = _steps_first(read_configs(new).values())
    unused = set(models) - models_of_build(repository)
    _remove(repository, [model for model in unused if ownership.is_signed(repository / model)])  # of a killed run
    if taken := [model for model in models if (repository / model).exists()]:
        raise InputError(f"{repository / taken[0]} belongs to another build and is in the way of the new version")
    try:
        for model in models:
            (new / model).rename(repository / model)
    except BaseException:
        for model in reversed(models):
            shutil.rmtree(repository / model, ignore_errors=True)
        raise


def roll_out(
    repository: Path, name: str, number: int, checked: Card | None = None, thresholds: ThresholdsFile | None = None
) -> None:
    """Makes a version live, after storing `thresholds` with it if they are given.

    `checked` is the card that the caller found under this number, which a later build may have taken.
    """
    with ownership.changing(repository), scratch_beside(repository) as new:
        chosen = find_version(repository, name, number)
        if checked and checked.fingerprint() != chosen.fingerprint():
            raise InputError(f"version {number} has been removed and built again meanwhile; roll it out again")
        if thresholds:
            chosen = thresholds.stored_in(chosen)
            _write_ensembles(repository, chosen, chosen, new)
        elif chosen.name == name:
            return
        before = [config.name for config in _ensembles(repository, name)]
        _write_ensembles(repository, chosen, chosen.model_copy(update={"name": name, "version_of": None}), new)
        models = [folder.name for folder in new.iterdir()]
        changed = [model for model in models if read_configs(new, model) != read_configs(repository, model)]
        dropped = [model for model in before if model not in models]
        copied = _copied_configs(repository, name)
        ownership.check_own(repository, changed + dropped, "leave the live version as it is", copied=copied)
        for model in changed:
            swap_in(new / model, repository / model)
        _remove(repository, dropped)


def remove_version(repository: Path, name: str, number: int) -> None:
    with ownership.changing(repository):
        doomed = find_version(repository, name, number)
        if any(card and card.model_version == number for card in map(card_of, _ensembles(repository, name))):
            raise InputError(f"version {number} is live; roll out another first")
        configs, models = read_configs(repository), models_of_build(repository, doomed.name)
        ownership.check_own(repository, models, "keep the version")
        _remove(repository, reversed(_steps_first(configs[model] for model in models)))


def find_version(repository: Path, name: str, number: int) -> Card:
    versions = versions_of(repository, name)
    if number not in versions:
        raise InputError(f"{repository} has no version {number}, only {', '.join(map(str, versions))}")
    return versions[number]


def _ensembles(repository: Path, name: str) -> list[ModelConfig]:
    return [config for config in read_configs(repository).values() if (card := card_of(config)) and card.name == name]


def _copied_configs(repository: Path, name: str) -> set[Path]:
    """The configs of those live ensembles that have no receipt, but that a version holds under its own name."""
    versions = versions_of(repository, name).values()
    copies = [_without_names(config) for card in versions for config in _ensembles(repository, card.name)]
    copied = [repository / config.name for config in _ensembles(repository, name) if _without_names(config) in copies]
    return {model / "config.pbtxt" for model in copied if not ownership.has_receipt(model)}


def _without_names(config: ModelConfig) -> ModelConfig:
    bare = copy.deepcopy(config)
    bare.name = bare.parameters[CARD_PARAMETER].string_value = ""
    bare.ClearField("version_policy")  # which releases 1 and 2 did not write
    return bare


def _write_ensembles(repository: Path, source: Card, target: Card, folder: Path) -> None:
    """The ensembles of `source`, with the same steps, under the name of `target`."""
    for config in _ensembles(repository, source.name):
        config.name = target.model_name(config.name.removeprefix(source.model_name("")))
        config.parameters[CARD_PARAMETER].string_value = target.model_dump_json()
        ensemble(config, target.model_version).write(folder)
        ownership.sign(folder / config.name)


def _steps_first(configs: Iterable[ModelConfig]) -> list[str]:
    return [config.name for config in sorted(configs, key=lambda config: config.platform == "ensemble")]


def _remove(repository: Path, models: Iterable[str]) -> None:
    with scratch_beside(repository) as bin_:
        for model in models:
            (repository / model).rename(bin_ / model)
