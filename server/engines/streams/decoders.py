"""What cameras and pieces of files ask of a video decoder, and the one that a device has."""

from typing import Protocol

import torch

from dalidet.data.video.streams import Format
from dalidet.server.engines.streams.nvdec import Nvdec
from dalidet.server.engines.streams.software import SoftwareDecoder


class Decoder(Protocol):
    failures: int  # packets that it has found to be damaged

    def decode(self, number: int, packet: bytes, *, is_needed: bool) -> dict[int, torch.Tensor]:
        """NV12 pictures by the numbers of their packets, each no later than it is due for display."""

    def rest(self) -> dict[int, torch.Tensor]:
        """Those that it still holds when the packets have ended."""

    def restart(self) -> None:
        """Before packets that do not follow the last, but have the same parameter sets."""

    def close(self) -> None: ...


def open_decoder(stored: Format, device_id: int | None) -> Decoder:
    size_hw = stored.height, stored.width
    return SoftwareDecoder(stored.codec, size_hw) if device_id is None else Nvdec(stored.codec, size_hw, device_id)
