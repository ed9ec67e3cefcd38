"""A Hugging Face checkpoint: its weights, its class names and how it expects its images."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dalidet.card import EdgeRule, Preprocessing
from dalidet.errors import InputError


@dataclass(frozen=True)
class Checkpoint:
    source: str  # a Hugging Face id, or an absolute path
    folder: Path
    weights_sha256: str
    class_names: dict[int, str]
    preprocessing: Preprocessing


def open_checkpoint(model: str) -> Checkpoint:
    from transformers import AutoConfig, AutoImageProcessor

    source, folder = locate(model)
    try:
        config = AutoConfig.from_pretrained(folder)
        processor = AutoImageProcessor.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the checkpoint {model}: {str(error).splitlines()[0]}") from None
    if config.model_type != "detr":
        raise InputError(f"{model} is a {config.model_type} model; dalidet builds detr")
    return Checkpoint(
        source=source,
        folder=folder,
        weights_sha256=_hash_weights(folder),
        class_names={int(index): name for index, name in sorted(config.id2label.items()) if name != "N/A"},
        preprocessing=_own_preprocessing(processor),
    )


def locate(model: str) -> tuple[str, Path]:
    """The name to record for a folder or a Hugging Face id, and the folder that holds its files."""
    from huggingface_hub import snapshot_download

    if (path := Path(model).expanduser()).is_dir():
        return str(path.resolve()), path.resolve()
    try:
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(model, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # the hub's errors share no base class
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{model} is no folder here, and Hugging Face did not supply it: {cause}") from None
    return model, folder


def _hash_weights(folder: Path) -> str:
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise InputError(f"{folder} holds no model.safetensors or pytorch_model.bin")
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _own_preprocessing(processor: Any) -> Preprocessing:
    size = processor.size
    return Preprocessing(
        resize="checkpoint",
        edges=EdgeRule(shortest=size["shortest_edge"], longest=size["longest_edge"]),
        mean=processor.image_mean,
        std=processor.image_std,
    )
