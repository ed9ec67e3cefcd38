"""Where a loader stands in its epochs, as a checkpoint holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from dalidet.errors import InputError, check_version, validating

STATE_VERSION = 1


@dataclass
class Position:
    epoch: int
    step: int = 0  # those before it are done
    skipped: list[tuple[str, str]] = field(default_factory=list)  # the bad samples in those steps


class _State(BaseModel):
    version: int = STATE_VERSION
    epoch: NonNegativeInt
    step: NonNegativeInt
    rank: int
    skipped: list[tuple[str, str]]
    order: dict[str, Any]  # all that decides which samples a step has


def state_of(position: Position, rank: int, order: Mapping[str, Any]) -> dict[str, Any]:
    return _State(**vars(position), rank=rank, order=dict(order)).model_dump(mode="json")


def position_in(state: Mapping[str, Any], rank: int, order: Mapping[str, Any]) -> Position:
    """Raises `InputError` unless the state is of a loader with the same `order`."""
    if isinstance(state, Mapping):
        check_version("the loader's state", state.get("version"), STATE_VERSION)
    with validating("this is not what a loader's state_dict returns"):
        saved = _State.model_validate(state)
    for name, value in order.items():
        if saved.order.get(name) != value:
            raise InputError(
                f"the state was saved with {name} {saved.order.get(name)!r} and this loader has {value!r}, so its "
                "steps are others; use set_epoch to start at an epoch"
            )
    return Position(saved.epoch, saved.step, saved.skipped if saved.rank == rank else [])
