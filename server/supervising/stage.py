"""What a watching server sees of a repository: only models that have been tried in a server of their own.

A model that fails its warm-up crashes the Triton that loads it, and every other model with it.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import TRIAL_NOTICE, Card
from dalidet.builds.inventory import card_of, cards_of, models_among, pin_version, read_configs
from dalidet.errors import InputError
from dalidet.files import scratch_beside, swap_in
from dalidet.server.supervising.outlet import log

Signature = tuple[int, int]  # a folder's inode, and the time of its last change


class Stage:
    """Ensembles are copies, so that none names a step that the server lacks.

    A step is a folder of links, not a link: one whose target has just been removed makes Triton unload everything.
    """

    def __init__(self, repository: Path, folder: Path, try_out: Callable[[Path], str | None]) -> None:
        """`try_out` serves the models in a folder, and returns why they fail, if they do."""
        self._repository, self.folder, self._try_out = repository.absolute(), folder, try_out
        self._shown: dict[str, Signature] = {}
        self._seen = self._handled = self._signatures()
        self._failed: set[frozenset[tuple[str, Signature | None]]] = set()
        folder.mkdir()
        configs = read_configs(repository)
        builds = _builds(configs)
        live = set().union(*(models for card, models in builds if card.version_of is None))
        # The server's own start tries all but the versions that are not live.
        self._show(set(self._seen) - (set().union(*(models for _, models in builds)) - live), configs)
        self._update(configs)

    def follow(self) -> None:
        """Takes up a change once two calls in a row have found the same folders."""
        try:
            before, self._seen = self._seen, self._signatures()
            if before == self._seen != self._handled:
                self._update(read_configs(self._repository))
                self._handled = self._seen
        except FileNotFoundError:
            pass  # it changed again meanwhile
        except (InputError, OSError) as error:
            self._handled = self._seen
            log.error("a change to %s was not loaded: %s", self._repository, error)

    def _signatures(self) -> dict[str, Signature]:
        return {
            folder.name: (folder.stat().st_ino, max(path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))))
            for folder in self._repository.iterdir()
            if folder.is_dir() and not folder.name.startswith(".")
        }

    def _update(self, configs: dict[str, ModelConfig]) -> None:
        ensembles = _ensembles(configs)
        for name, (inode, _) in list(self._shown.items())[::-1]:
            if name not in self._seen or (name not in ensembles and self._seen[name][0] != inode):
                with scratch_beside(self.folder) as removed:
                    (self.folder / name).rename(removed / name)
                del self._shown[name]
        builds = [(f"version {card.model_version} ({card.model})", models) for card, models in _builds(configs)]
        others = set(self._seen).difference(ensembles, *(models for _, models in builds))
        for title, models in [*builds, *((name, {name}) for name in sorted(others))]:
            if (steps := models - ensembles - set(self._shown)) and self._passes(title, models, steps):
                self._show(steps, configs)
        complete = {name for name in ensembles if _steps_of(configs[name]) - ensembles <= set(self._shown)}
        self._show(complete | set(self._shown) - ensembles, configs)

    def _passes(self, title: str, models: set[str], new_steps: set[str]) -> bool:
        """Steps that have failed are tried again only when they change."""
        attempt = frozenset((name, self._seen.get(name)) for name in new_steps)
        if attempt in self._failed or not models <= set(self._seen):
            return False
        log.info("Testing %s in a separate server before it is loaded", title)
        with self._notice(), scratch_beside(self.folder) as trial:
            for name in models:
                (trial / name).symlink_to(self._repository / name)
            cause = self._try_out(trial)
        if cause:
            self._failed.add(attempt)
            log.error("%s was not loaded, and the live version is still served: %s", title, cause)
        else:
            log.info("The test of %s has passed, so the server loads it", title)
        return not cause

    @contextmanager
    def _notice(self) -> Iterator[None]:
        """Tells clients that a version is on its way. All that Triton shows them is models, so it is an ensemble."""
        configs = read_configs(self.folder)
        with scratch_beside(self.folder) as aside:
            for name in sorted(_ensembles(configs))[:1]:
                configs[name].name = TRIAL_NOTICE
                configs[name].ClearField("parameters")
                _write_ensemble(configs[name], 1, aside / TRIAL_NOTICE)
                (aside / TRIAL_NOTICE).rename(self.folder / TRIAL_NOTICE)
            try:
                yield
            finally:
                if (self.folder / TRIAL_NOTICE).exists():
                    (self.folder / TRIAL_NOTICE).rename(aside / TRIAL_NOTICE)

    def _show(self, models: set[str], configs: dict[str, ModelConfig]) -> None:
        ensembles = _ensembles(configs)
        for name in sorted(models, key=ensembles.__contains__):
            if self._shown.get(name) != self._seen[name]:
                with scratch_beside(self.folder) as new:
                    if name in ensembles:
                        self._copy(name, configs[name], new / name)
                    elif not self._link(name, new / name):
                        continue
                    swap_in(new / name, self.folder / name)
                self._shown[name] = self._seen[name]

    def _copy(self, name: str, config: ModelConfig, folder: Path) -> None:
        """Ours keep their earlier version folders, since Triton may yet load an earlier config that it has read."""
        if card := card_of(config):
            _write_ensemble(config, card.model_version, folder)
            for earlier in (self.folder / name).glob("[0-9]*/"):
                (folder / earlier.name).mkdir(exist_ok=True)
            for file in (self._repository / name).iterdir():  # such as the labels that a config may name
                if file.is_file() and not (folder / file.name).exists():
                    shutil.copy(file, folder)
        else:
            shutil.copytree(self._repository / name, folder)

    def _link(self, name: str, folder: Path) -> bool:
        """Fills `folder`, unless the server has these links already."""
        entries = {entry.name for entry in (self._repository / name).iterdir()}
        if name in self._shown and entries == {entry.name for entry in (self.folder / name).iterdir()}:
            return False
        folder.mkdir()
        for entry in entries:
            (folder / entry).symlink_to(self._repository / name / entry)
        return True


def _write_ensemble(config: ModelConfig, number: int, folder: Path) -> None:
    pin_version(config, number)
    (folder / str(number)).mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config), "utf-8")


def _ensembles(configs: dict[str, ModelConfig]) -> set[str]:
    return {name for name, config in configs.items() if config.platform == "ensemble"}


def _steps_of(config: ModelConfig) -> set[str]:
    return {step.model_name for step in config.ensemble_scheduling.step}


def _builds(configs: dict[str, ModelConfig]) -> list[tuple[Card, set[str]]]:
    return [(card, models_among(configs, card.name)) for card in cards_of(configs.values())]
