"""FFmpeg's decoder in place of NVDEC, for a server without a GPU that has been told to decode."""

from contextlib import suppress

import numpy as np
import torch


class SoftwareDecoder:
    """As `Nvdec`, but the pictures come in the order of display."""

    def __init__(self, codec: str, size_hw: tuple[int, int]) -> None:
        import av

        self._size_hw, self._context = size_hw, av.VideoCodecContext.create(codec, "r")
        self._context.thread_count = 1
        self._context.options = {"max_pixels": str((size_hw[0] + 128) * (size_hw[1] + 128))}

    def decode(self, number: int, packet: bytes, *, is_needed: bool) -> dict[int, torch.Tensor]:
        import av

        numbered = av.Packet(packet) if packet else None
        if numbered:
            numbered.pts = number
        pictures = {}
        with suppress(av.InvalidDataError, av.EOFError):
            for picture in self._context.decode(numbered):
                if (picture.height, picture.width) != self._size_hw:
                    raise ValueError("the stream's format is not the one that it was opened with")
                if is_needed or picture.pts != number:
                    planes = picture.reformat(format="nv12", dst_color_range=picture.color_range).to_ndarray()
                    pictures[picture.pts or 0] = torch.from_numpy(np.array(planes))
        return pictures

    def close(self) -> None:
        del self._context
