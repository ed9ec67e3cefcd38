"""Keeps an earlier video's pixels out of a damaged piece of H.265.

DALI reuses its decoders, and never asks whether NVDEC has filled a picture. FFmpeg does not notice most such damage.
So `Nvdec`, which does ask, decodes the piece first, until there has been a picture in each surface. H.264 needs no
check, since NVDEC conceals its damage from the video's own pixels.
"""

import io
import threading

from dalidet.data.video.containers.demuxing import demuxed
from dalidet.server.engines.streams.cuvid import DriverError
from dalidet.server.engines.streams.nvdec import Nvdec

_turn = threading.Lock()
_latest: dict[tuple[int, bytes | None], Nvdec] = {}  # at most one, under its GPU and its stream's header


def check_opening(file: bytes, device_id: int) -> None:
    """For an admitted piece of H.265. Raises `RuntimeError`."""
    import av
    from av.bitstream import BitStreamFilterContext

    with demuxed(io.BytesIO(file), "a piece", skip_frame="all") as (container, stream):
        codec, rewriter = stream.codec_context, BitStreamFilterContext("hevc_mp4toannexb", stream)
        packets = (copy for packet in container.demux(stream) if packet.size for copy in rewriter.filter(packet))
        with _turn:
            try:
                decoder = _decoder_for(codec.extradata, (codec.height, codec.width), device_id)
                for number, packet in enumerate(packets):
                    decoder.decode(number, bytes(packet), is_needed=False)
                    if decoder.is_filled:
                        break
            except (DriverError, OSError, av.FFmpegError) as error:
                _close()
                raise RuntimeError(str(error)) from None


def _decoder_for(header: bytes | None, size_hw: tuple[int, int], device_id: int) -> Nvdec:
    if decoder := _latest.get((device_id, header)):
        decoder.restart()
    else:
        _close()
        decoder = _latest[device_id, header] = Nvdec("hevc", size_hw, device_id)
    return decoder


def _close() -> None:
    if _latest:
        _latest.popitem()[1].close()
