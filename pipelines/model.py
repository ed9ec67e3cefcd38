"""One model of a repository, and how it is written. It needs no DALI, so `rollout` can use it."""

from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    files: dict[str, bytes] = field(default_factory=lambda: {"1/.keep": b""})  # git drops an empty folder

    def write(self, repository: Path) -> None:
        folder = repository / self.config.name
        for name, content in self.files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        text = text_format.MessageToString(self.config, use_short_repeated_primitives=True)
        (folder / "config.pbtxt").write_text(text, encoding="utf-8")


def ensemble(config: ModelConfig, version: int) -> Model:
    """Triton reports the number of its one, empty version with each answer."""
    return Model(config, {f"{version}/.keep": b""})
