"""Finds a Hugging Face checkpoint's files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from dalidet.errors import InputError


def locate(model: str) -> tuple[str, Path]:
    """The name to record for a folder or a Hugging Face id, and the folder that holds its files."""
    from huggingface_hub import snapshot_download

    if (path := Path(model).expanduser()).is_dir():
        return str(path.resolve()), path.resolve()
    if path.is_file():
        raise InputError(
            f"{path} is not an .onnx file or an Ultralytics .pt; for a Hugging Face checkpoint, name its folder"
        )
    try:
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(model, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # the hub's errors share no base class
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{model} is not a folder here, and could not be downloaded from Hugging Face: {cause}"
        ) from None
    return model, folder


def hash_weights(folder: Path) -> str:
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise InputError(f"{folder} holds no model.safetensors or pytorch_model.bin")
    return hash_files(files)


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
