"""The file of cameras. No message from here holds an address, or a value that might be a password."""

import os
import re
import tomllib
import unicodedata
import urllib.parse
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StrictInt, ValidationError

from dalidet.builds.card import Card
from dalidet.client.runs.parts import Part
from dalidet.client.tracking.regions import Line, Zone
from dalidet.data.addresses import has_host
from dalidet.data.video import is_live
from dalidet.errors import InputError, check_version
from dalidet.files import read_text
from dalidet.thresholds import Score, Thresholds, ThresholdsFile, by_class_name, classes_called, thresholds_for

FILE_VERSION = 1

_NAME = re.compile(r"\w([\w .-]{0,48}\w)?")  # it becomes part of a file's name
_SECRET = re.compile(r"\$\{([^}]*)\}")
_EXAMPLE = '[cameras.gate] with url = "rtsp://..." on the next line'


class Camera(BaseModel, extra="forbid", frozen=True):
    """A camera's table, with its secrets and its file of thresholds read."""

    url: str = Field(repr=False)
    model: Annotated[str, Field(pattern=r"^[\w-]*$")] | None = None  # the name given to `dalidet build`
    classes: Annotated[list[StrictInt | str], Field(min_length=1)] | None = None
    min_score: Score | None = None
    thresholds: dict[str, Score] = {}  # by a class's name or id
    rate: Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)] | None = None  # frames a second, at most
    lines: dict[str, Line] = {}
    zones: dict[str, Zone] = {}
    size: tuple[PositiveInt, PositiveInt] | None = None  # the width and height that lines and zones were drawn on
    part: NonNegativeInt | None = None

    @classmethod
    def at(cls, url: str, thresholds: Thresholds | None, card: Card, **settings: Any) -> "Camera":
        """One that is in no file. Without `thresholds`, it follows those that are stored with the model."""
        if thresholds:
            by_class = by_class_name(thresholds.by_class, card.class_names)
            settings |= {"min_score": thresholds.min_score, "thresholds": by_class}
        return cls.model_construct(url=url, **settings)

    def class_ids(self, card: Card) -> list[int] | None:
        """Of `classes`, in this model."""
        if self.classes is None:
            return None
        return [one for name in self.classes for one in classes_called(str(name), card.class_names)]

    def thresholds_in(self, card: Card) -> Thresholds:
        general, names = thresholds_for(card, self.min_score), card.class_names
        own = {one: least for name, least in self.thresholds.items() for one in classes_called(name, names)}
        return Thresholds(general.min_score, {**general.by_class, **own})

    def lack_in(self, card: Card) -> str | None:
        """Says which of the classes that it names this model lacks, if any."""
        named = dict.fromkeys(map(str, [*(self.classes or ()), *self.thresholds]))
        lacking = [name for name in named if not classes_called(name, card.class_names)]
        return f"the model has no class called {' or '.join(lacking)}" if lacking else None


def read_cameras(path: Path, part: Part) -> dict[str, Camera]:
    """Those of this part, by their names. The secrets of other parts need not be on this machine."""
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    check_version(path, document.pop("version", None), FILE_VERSION)
    tables, defaults = document.pop("cameras", None), document.pop("defaults", {})
    if not tables or not isinstance(tables, dict) or not all(isinstance(one, dict) for one in tables.values()):
        raise InputError(f"{path} needs a table for each camera, such as {_EXAMPLE}")
    if document or not isinstance(defaults, dict):
        key = next(iter(document), "defaults")
        raise InputError(f"{path}: {key} is in no camera's table; put what all cameras share under [defaults]")
    _check_names(path, list(tables))
    cameras = {}
    for name, table in tables.items():
        try:
            settings = _with_defaults(table, defaults)
            if _part_of(name, _validated(settings | {"thresholds": {}}), part.count) == part.index:
                cameras[name] = _resolved(settings, path.parent)
        except InputError as error:
            raise InputError(f"{path}: camera {name}: {error}") from None
    return cameras


def _with_defaults(table: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Each line and zone is a setting of its own."""
    settings = defaults | table
    for kind in ("lines", "zones"):
        if isinstance(table.get(kind), dict) and isinstance(defaults.get(kind), dict):
            settings[kind] = defaults[kind] | table[kind]
    return settings


def _check_names(path: Path, names: list[str]) -> None:
    folded = [unicodedata.normalize("NFC", name).casefold() for name in names]
    for number, name in enumerate(names):
        # The vowel signs of Hindi or Thai, and accents as macOS types them, are no letters to `re`.
        if not _NAME.fullmatch("".join("_" if unicodedata.category(one)[0] == "M" else one for one in name)):
            rule = "up to 50 letters, digits and _, with spaces, dots or - between them"
            raise InputError(f"{path}: the name of camera {number + 1} must be {rule}")
        if folded.index(folded[number]) != number:
            raise InputError(f"{path}: the name {name} differs from another only in capitals")


def _part_of(name: str, camera: Camera, count: int) -> int:
    """It depends on no other camera, so an edit moves none. Names that end in a number are dealt out in turn."""
    if camera.part is not None and count > 1:
        if camera.part >= count:
            raise InputError(f"it has part = {camera.part}, but the parts are 0 to {count - 1}")
        return camera.part
    stem = name.rstrip("0123456789")
    return (zlib.crc32(stem.encode()) + int(name[len(stem) :] or 0)) % count


def _validated(settings: Mapping[str, Any]) -> Camera:
    try:
        return Camera.model_validate(settings)
    except ValidationError as error:
        first = min(error.errors(), key=lambda one: one["type"] == "missing")  # a misspelt key says more
    where = ".".join(str(step) for step in first["loc"][: 2 if first["loc"][0] in ("lines", "zones") else 1])
    if first["type"] == "extra_forbidden" and "url" not in settings and isinstance(first["input"], dict):
        raise InputError('it has no url; put a name that has a dot in quotes, as in [cameras."gate.north"]')
    if first["type"] == "extra_forbidden":
        raise InputError(f"{where} is not a setting; the settings are {', '.join(Camera.model_fields)}")
    raise InputError(f"{where}: {first['msg'].removeprefix('Value error, ')}")


def _resolved(settings: dict[str, Any], folder: Path) -> Camera:
    try:
        url = _with_secrets(settings["url"].strip(), folder)
        if isinstance(file := settings.get("thresholds"), str):
            chosen = ThresholdsFile.read(_path(file, folder))
            settings = {"min_score": chosen.min_score} | settings | {"thresholds": chosen.classes}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not is_live(url) and not url.lower().startswith(("http://", "https://")):
        raise InputError("url is not a live address, such as rtsp://host/stream; dalidet predict reads files")
    if not has_host(url):
        raise InputError("url is not a valid address; in a password, write / as %2F, ? as %3F and # as %23")
    return _validated(settings | {"url": url})


def _path(text: str, folder: Path) -> Path:
    return folder / os.path.expanduser(text)  # noqa: PTH111, since that of `Path` raises for an unknown user


def _with_secrets(url: str, folder: Path) -> str:
    """Fills in `${VARIABLE}` and `${file:PATH}`. A user, a password or a query's value is percent-encoded."""

    def value(found: re.Match[str]) -> str:
        if found[1].startswith("file:"):
            secret = read_text(_path(found[1].removeprefix("file:"), folder))
        elif not re.fullmatch(r"[A-Za-z_]\w*", found[1]):
            raise InputError("in url, write ${VARIABLE} or ${file:PATH}; in a password, write $ as %24")
        elif found[1] not in os.environ:
            raise InputError(f"url needs the environment variable {found[1]}, which is not set")
        else:
            secret = os.environ[found[1]]
        secret = secret.strip("\r\n")  # a variable has these too, if it was set by a file from Windows
        before, after = _SECRET.sub("", url[: found.start()]), _SECRET.sub("", url[found.end() :])
        if "://" in before and "@" in after.partition("/")[0]:
            return urllib.parse.quote(os.fsencode(secret), safe=":" if before.endswith("://") else "")
        return urllib.parse.quote(os.fsencode(secret), safe="") if "?" in before else secret

    return _SECRET.sub(value, url)
