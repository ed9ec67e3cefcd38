"""FFmpeg's decoder in place of NVDEC, for a server without a GPU that has been told to decode."""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch

if TYPE_CHECKING:
    from av import VideoFrame


class SoftwareDecoder:
    """As `Nvdec`, but the pictures come in the order of display."""

    def __init__(self, codec: str, size_hw: tuple[int, int]) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        # PyAV's own belongs to the calling thread, and a process that is forked while that thread lives hangs.
        self._reformatter = VideoReformatter()
        self._size_hw, self._context = size_hw, cast("av.VideoCodecContext", av.CodecContext.create(codec, "r"))
        self._context.thread_count = 1
        self._context.options = {"max_pixels": str((size_hw[0] + 128) * (size_hw[1] + 128))}

    def decode(self, number: int, packet: bytes, *, is_needed: bool) -> dict[int, torch.Tensor]:
        import av

        numbered = av.Packet(packet)
        numbered.pts = number
        try:
            pictures = self._context.decode(numbered)
        except av.FFmpegError:  # a damaged packet
            return {}
        return self._planes([picture for picture in pictures if is_needed or picture.pts != number])

    def rest(self) -> dict[int, torch.Tensor]:
        pictures = self._context.decode(None)
        self._context.flush_buffers()
        return self._planes(pictures)

    def wait(self) -> None:
        """Its pictures are complete at once."""

    def close(self) -> None:
        del self._context

    def _planes(self, pictures: list["VideoFrame"]) -> dict[int, torch.Tensor]:
        if any((picture.height, picture.width) != self._size_hw for picture in pictures):
            raise ValueError("the stream's format is not the one that it was opened with")
        converted = (
            self._reformatter.reformat(one, format="nv12", dst_color_range=one.color_range) for one in pictures
        )
        return {one.pts or 0: torch.from_numpy(np.array(one.to_ndarray())) for one in converted}
