"""Follows the file of cameras while they run."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from dalidet.builds.card import Card
from dalidet.client.cameras.servers import Address
from dalidet.client.cameras.settings import Camera, read_cameras
from dalidet.client.rpc.connection import card_in
from dalidet.client.rpc.failures import FailureKind, classify
from dalidet.client.rpc.fleet import open_connections
from dalidet.client.runs.parts import Part
from dalidet.errors import InputError, ServerError
from dalidet.interfaces import Resource

log = logging.getLogger(__name__)

_LOOK_S = 0.5


class CameraFile(Resource):
    """`cameras` is the last sound state of the file, and of the secrets and thresholds that it names.

    Raises `InputError` if it is wrong at the start. A model that is not served by then is waited for.
    """

    def __init__(self, path: Path, part: Part, address: Address, on_wrong: Callable[[bool], object]) -> None:
        self._path, self._part, self._address, self._on_wrong = path, part, address, on_wrong
        self.cameras = read_cameras(path, part)
        self._check(self.cameras, needs_models=False)
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="dalidet-edits", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        seen: object = self.cameras
        told = None
        while not self._closed.wait(_LOOK_S):
            before, seen = seen, self._read()
            if seen != before:  # an editor may be half way through saving it
                continue
            fault = self._take_up(seen) if isinstance(seen, dict) else seen
            if fault and fault != told:
                log.warning("the edit is ignored, and the cameras go on as before: %s", fault)
            told = fault
            self._on_wrong(bool(fault))

    def _read(self) -> dict[str, Camera] | str:
        try:
            return read_cameras(self._path, self._part)
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"cannot read {self._path}: {error.strerror}"

    def _take_up(self, cameras: dict[str, Camera]) -> str | None:
        """Returns what is wrong with them, if anything."""
        changed = {name: camera for name, camera in cameras.items() if camera != self.cameras.get(name)}
        try:
            self._check(changed, needs_models=True)
        except InputError as error:
            return str(error)
        for name in changed:
            log.info("%s is %s", name, "changed" if name in self.cameras else "added")
        for name in self.cameras.keys() - cameras.keys():
            log.info("%s is removed", name)
        self.cameras = cameras
        return None

    def _check(self, cameras: Mapping[str, Camera], *, needs_models: bool) -> None:
        """Against their models, if a server answers."""
        cards: dict[str | None, Card | str | None] = {}
        for name, camera in cameras.items():
            if camera.model not in cards:
                cards[camera.model] = self._card(camera.model)
            card = cards[camera.model]
            if fault := camera.lack_in(card) if isinstance(card, Card) else needs_models and card:
                raise InputError(f"{self._path}: camera {name}: {fault}")

    def _card(self, model: str | None) -> Card | str | None:
        """Or what a server says that lacks the model. None if no server answers."""
        address, lack = self._address, None
        with open_connections(address.urls, address.name if model is None else model, address.access) as connections:
            for connection, answer in [(one, one.ask_config()) for one in connections]:
                if not (error := answer.exception()):
                    with suppress(ServerError):
                        return card_in(answer.result().config)
                elif classify(error) is FailureKind.UNKNOWN_MODEL:
                    lack = connection.describe(error)
        return lack
