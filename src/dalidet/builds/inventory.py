"""Reads what a model repository holds."""

from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet.builds.card import CARD_PARAMETER, Card
from dalidet.errors import InputError


def read_configs(repository: Path, model: str = "*") -> dict[str, ModelConfig]:
    configs = {}
    for path in sorted(repository.glob(f"{model}/config.pbtxt")):
        try:
            configs[path.parent.name] = text_format.Parse(path.read_bytes(), ModelConfig(), allow_unknown_field=True)
        except text_format.ParseError as error:
            raise InputError(f"{path} is not a valid model config: {error}") from None
    return configs


def card_of(config: ModelConfig) -> Card | None:
    """The card of one of our ensembles; None for any other model."""
    if CARD_PARAMETER not in config.parameters:
        return None
    return Card.parse(config.parameters[CARD_PARAMETER].string_value)


def pin_version(config: ModelConfig, number: int) -> None:
    """Lets Triton load this config under no other number.

    Triton lists an ensemble's version folders only once its steps have loaded, long after it has read the config. After
    a rollout between the two, it would otherwise serve the old steps under the new number.
    """
    config.version_policy.specific.versions[:] = [number]


def models_of_build(repository: Path, name: str | None = None) -> set[str]:
    """The ensembles of the build called `name`, or of every build, and their steps."""
    return models_among(read_configs(repository), name)


def models_among(configs: dict[str, ModelConfig], name: str | None) -> set[str]:
    models = set()
    for model, config in configs.items():
        if (card := card_of(config)) and name in (None, card.name):
            models |= {model, *(step.model_name for step in config.ensemble_scheduling.step)}
    # Callers may use this step, which none of the compiled engine's ensembles does.
    spare = {model.removesuffix("decode_npy") + "prepare_boxes" for model in models if model.endswith("decode_npy")}
    return models | (spare & configs.keys())


def cards_in(repository: Path) -> dict[str, Card]:
    """The card of each build, by its name."""
    return {card.name: card for card in cards_of(read_configs(repository).values())}


def cards_of(configs: Iterable[ModelConfig]) -> list[Card]:
    """One for each build among these models."""
    return list({card.name: card for config in configs if (card := card_of(config))}.values())
