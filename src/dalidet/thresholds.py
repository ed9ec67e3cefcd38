"""The scores from which detections are kept: one for all classes, or each class's own from `thresholds.json`."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from dalidet.builds.card import Card, StoredThresholds
from dalidet.errors import InputError, check_version
from dalidet.files import read_text

log = logging.getLogger(__name__)

THRESHOLDS_NAME, THRESHOLDS_VERSION = "thresholds.json", 1
CONFIDENT = 0.5  # the score from which a detection is shown
_OTHER_WEIGHTS = "the thresholds were chosen for other weights (%s); replay this model to get thresholds for it"

ByClass = Mapping[Any, float]  # by a class's name or id
Score = Annotated[float, Field(ge=0, le=1, strict=True)]


@dataclass(frozen=True)
class Thresholds:
    min_score: float = CONFIDENT
    by_class: Mapping[int, float] = field(default_factory=dict)  # by the model's ids, in place of `min_score`

    @classmethod
    def of(cls, given: "float | str | Path | ByClass | Thresholds", class_names: Mapping[int, str]) -> "Thresholds":
        """From whatever `Detections.above` takes."""
        if isinstance(given, Thresholds):
            return given
        if isinstance(given, str | Path):
            file = ThresholdsFile.read(Path(given))
            return cls(file.min_score, _by_class_id(file.classes, class_names))
        if isinstance(given, Mapping):
            return cls(CONFIDENT, _by_class_id(given, class_names))
        return cls(given)

    def for_classes(self, class_ids: NDArray[np.int32]) -> float | NDArray[np.float32]:
        """The score that a detection of each of these classes needs."""
        if not self.by_class:
            return self.min_score
        return np.array([self.by_class.get(number, self.min_score) for number in class_ids.tolist()], np.float32)

    def as_options(self) -> dict[str, Any]:
        """As `predict.json` records them."""
        by_class = {str(number): score for number, score in self.by_class.items()}
        return {"min_score": self.min_score} | ({"min_score_by_class": by_class} if by_class else {})

    def __str__(self) -> str:
        return "the class's threshold" if self.by_class else f"{self.min_score:g}"


class ThresholdsFile(BaseModel, extra="forbid", frozen=True):
    version: int = THRESHOLDS_VERSION
    goal: str | None = None  # for its reader
    model: str | None = None
    weights_sha256: str | None = None
    min_score: Score
    classes: dict[str, Score] = {}  # by the model's name for it or, where two have one name, by id

    @classmethod
    def of(cls, thresholds: Thresholds, card: Card, goal: str) -> Self:
        own = {number: least for number, least in sorted(thresholds.by_class.items()) if least != thresholds.min_score}
        classes = by_class_name(own, card.class_names)
        origin = {"goal": goal, "model": card.model, "weights_sha256": card.weights_sha256}
        return cls.model_validate(origin | {"min_score": thresholds.min_score, "classes": classes})

    @classmethod
    def read(cls, path: Path) -> Self:
        """The file, or the one in a replay's folder."""
        path = path / THRESHOLDS_NAME if path.is_dir() else path
        try:
            document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
            if isinstance(document, dict):
                check_version(path, document.get("version"), THRESHOLDS_VERSION)
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise InputError(f"{path} is not a {THRESHOLDS_NAME} as replay writes it: {cause}") from None
        except (json.JSONDecodeError, KeyError) as error:
            raise InputError(f"{path} is not valid JSON: {error.args[0]}") from None

    def for_model(self, card: Card) -> Thresholds:
        """Raises `InputError` for a class that the model lacks."""
        by_class = _by_class_id(self.classes, card.class_names)
        if self.weights_sha256 not in (None, card.weights_sha256):
            log.warning(_OTHER_WEIGHTS, self.model)
        return Thresholds(self.min_score, by_class)

    def stored_in(self, card: Card) -> Card:
        """The card with these thresholds. Raises `InputError` unless they are its model's."""
        if self.weights_sha256 not in (None, card.weights_sha256):
            raise InputError(_OTHER_WEIGHTS % self.model)
        stored = StoredThresholds(min_score=self.min_score, by_class=_by_class_id(self.classes, card.class_names))
        return card.model_copy(update={"thresholds": stored})


def thresholds_for(card: Card, min_score: float | None = None, file: str | Path | None = None) -> Thresholds:
    """From the two options or, without either, those that are stored with the model."""
    if min_score is None and file is None and card.thresholds:
        return Thresholds(card.thresholds.min_score, card.thresholds.by_class)
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"--min-score is from 0 to 1, not {min_score}")
    if file is None:
        return Thresholds(CONFIDENT if min_score is None else min_score)
    if min_score is not None:
        raise InputError("give --min-score or --thresholds, not both")
    return ThresholdsFile.read(Path(file)).for_model(card)


def classes_called(text: str, names: Mapping[int, str]) -> list[int]:
    """Those of this name or, if there is none, the one of this id."""
    return [number for number, name in names.items() if name == text] or [one for one in names if str(one) == text]


def by_class_name(scores: Mapping[int, float], names: Mapping[int, str]) -> dict[str, float]:
    """Where two classes have one name, their ids stand in for it."""
    times = Counter(names.values())
    return {names[number] if times[names[number]] == 1 else str(number): least for number, least in scores.items()}


def _by_class_id(scores: ByClass, names: Mapping[int, str]) -> dict[int, float]:
    by_class: dict[int, float] = {}
    for key, least in scores.items():
        numbers = classes_called(key, names) if isinstance(key, str) else [key]
        if not numbers or (names and numbers[0] not in names):
            raise InputError(f"the thresholds name the class {key}, which the served model lacks")
        by_class |= dict.fromkeys(numbers, least)
    return by_class


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
        raise KeyError(f"{repeated[0]} is given twice")
    return dict(pairs)
