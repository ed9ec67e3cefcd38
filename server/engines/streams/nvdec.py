"""A lasting NVDEC decoder.

Each picture is taken as soon as its own packet is decoded, not when it is due for display. So none waits for a later
packet, and none can be paired with the wrong one.

NVDEC stops at damage in an H.265 keyframe, and the rest of the picture is whatever its surface held. At first that can
be another caller's video, so the first picture in each surface must fill it.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import byref, c_uint, c_void_p
from typing import Any

import torch
from torch import Tensor

from dalidet.server.engines.streams import cuvid
from dalidet.server.engines.streams.cuvid import DriverError, call

_MAX_SURFACES = 24  # H.264 and H.265 refer to 16 pictures at most
_MAX_MARGIN = 128  # by which the coded picture may be larger than the shown one
_NON_BLOCKING, _HIGH_PRIORITY = 1, -1  # of a stream: it waits neither for the default stream nor for a whole batch
_SLEEPING_UNTIMED = 3  # an event that is awaited without spinning
_UNFILLED = "one of its first pictures is damaged"


class Nvdec:
    """For one thread at a time, and one format. Raises `DriverError`, after which it must be closed."""

    def __init__(self, codec: str, size_hw: tuple[int, int], device_id: int) -> None:
        self._size_hw, self._device = size_hw, torch.device("cuda", device_id)
        self._context = _primary_context(device_id)
        self._parser, self._decoder, self._stream, self._copied = (c_void_p() for _ in range(4))
        self._format: tuple[int, ...] = ()
        self._surfaces: list[int] = []  # that the latest packet was decoded into
        self._filled: set[int] = set()  # the surfaces that hold nothing but this stream
        self._copying: dict[int, Tensor] = {}  # by surface; held, so that nothing else gets their memory meanwhile
        self._error: Exception | None = None
        self._settings = cuvid.ParserSettings(  # which keeps the callbacks alive
            codec=cuvid.CODECS[codec],
            surfaces=1,  # until `_on_format` gives the number
            error_threshold=100,
            on_format=cuvid.OnFormat(functools.partial(self._guarded, self._on_format)),
            on_picture=cuvid.OnPicture(functools.partial(self._guarded, self._on_picture)),
        )
        call("cuCtxSetCurrent", self._context)
        with ExitStack() as stack:
            call("cuStreamCreateWithPriority", byref(self._stream), _NON_BLOCKING, _HIGH_PRIORITY)
            stack.callback(call, "cuStreamDestroy_v2", self._stream)
            call("cuEventCreate", byref(self._copied), _SLEEPING_UNTIMED)
            stack.callback(call, "cuEventDestroy_v2", self._copied)
            call("cuvidCreateVideoParser", byref(self._parser), byref(self._settings))
            stack.callback(call, "cuvidDestroyVideoParser", self._parser)
            self._stack = stack.pop_all()

    @property
    def is_filled(self) -> bool:
        """Whether no surface can show anything but this stream any more."""
        return bool(self._format) and len(self._filled) == self._format[-1]

    def restart(self) -> None:
        """For another stream of the same format, which is much quicker than opening a decoder."""
        parser = c_void_p()
        call("cuCtxSetCurrent", self._context)
        call("cuvidCreateVideoParser", byref(parser), byref(self._settings))
        call("cuvidDestroyVideoParser", self._parser)
        self._parser.value = parser.value
        self._filled.clear()

    def decode(self, number: int, packet: bytes, *, is_needed: bool) -> dict[int, Tensor]:
        """The packet's picture as NV12, under its number. There is none if it is not needed, or too damaged."""
        self._surfaces.clear()
        call("cuCtxSetCurrent", self._context)
        with suppress(DriverError):  # a damaged packet; the decoder's own failures are in `_error`
            call("cuvidParseVideoData", self._parser, byref(cuvid.Packet(cuvid.END_OF_PICTURE, len(packet), packet)))
        if self._error:
            raise self._error
        for surface in set(self._surfaces) - self._filled:
            self._check_filled(surface)
        return {number: self._copy_of(self._surfaces[-1])} if is_needed and self._surfaces else {}

    def rest(self) -> dict[int, Tensor]:
        return {}

    def wait(self) -> None:
        if self._copying:
            call("cuEventRecord", self._copied, self._stream)
            call("cuEventSynchronize", self._copied)
            self._copying.clear()

    def close(self) -> None:
        with suppress(DriverError):
            call("cuCtxSetCurrent", self._context)
            self.wait()
        with suppress(DriverError):
            self._stack.close()

    def _guarded(self, callback: Callable[[Any], int], _: object, pointer: Any) -> int:
        """An exception cannot pass through the parser, which takes 0 as a failure."""
        try:
            return 0 if self._error else callback(pointer)
        except Exception as error:
            self._error = error
            return 0

    def _on_format(self, pointer: Any) -> int:
        """Returns the number of surfaces. The memory is only taken for the size that the caller has announced."""
        found, (height, width) = pointer.contents, self._size_hw
        left, top, right, bottom = found.shown_ltrb
        surfaces = max(found.surfaces, 2)
        facts = (found.coded_width, found.coded_height, left, top, found.extra_luma_bits, surfaces)
        margin = max(found.coded_width - width, found.coded_height - height)
        if (bottom - top, right - left) != self._size_hw or margin > _MAX_MARGIN or self._format not in ((), facts):
            raise DriverError("the stream's format is not the one that it was opened with")
        if found.chroma != cuvid.CHROMA_420 or surfaces > _MAX_SURFACES:
            raise DriverError("the stream is not 4:2:0, or refers to too many pictures")
        if not self._format:
            settings = cuvid.DecoderSettings(
                coded_width=found.coded_width,
                coded_height=found.coded_height,
                surfaces=surfaces,
                codec=found.codec,
                chroma=found.chroma,
                flags=cuvid.DEDICATED_ENGINES,
                extra_bits=found.extra_luma_bits,
                max_width=found.coded_width,
                max_height=found.coded_height,
                shown_ltrb=(left, top, right, bottom),
                width=width,
                height=height,
                output_surfaces=1,
            )
            try:
                call("cuvidCreateDecoder", byref(self._decoder), byref(settings))
            except DriverError as error:
                raise DriverError(f"NVDEC does not take its size or profile, or the GPU is full ({error})") from None
            self._stack.callback(call, "cuvidDestroyDecoder", self._decoder)
            self._format = facts
        return int(surfaces)

    def _on_picture(self, pointer: Any) -> int:
        picture = pointer.contents
        if picture.is_field:
            raise DriverError("the stream is interlaced")
        if not self._filled and not picture.is_intra:  # NVDEC would predict it from what a surface held
            raise DriverError("it does not begin with a keyframe")
        if picture.surface in self._copying:  # whose last picture may not have been read yet
            self.wait()
        if self._format and 0 <= picture.surface < self._format[-1]:
            try:
                call("cuvidDecodePicture", self._decoder, pointer)
                self._surfaces.append(picture.surface)
            except DriverError:  # too damaged, so this packet has no picture. Later ones may still refer to it
                if picture.surface not in self._filled:
                    raise DriverError(_UNFILLED) from None
        return 1

    def _check_filled(self, surface: int) -> None:
        self._copy_of(surface)  # the status is known only once the picture has been mapped
        self.wait()
        call("cuvidGetDecodeStatus", self._decoder, surface, byref(found := cuvid.Status()))
        if found.status not in (cuvid.SOUND, cuvid.CONCEALED):
            raise DriverError(_UNFILLED)
        self._filled.add(surface)

    def _copy_of(self, surface: int) -> Tensor:
        """It is complete after `wait`. The next picture is mapped on the same stream, and so after this copy."""
        height, width = self._size_hw
        planes = torch.empty((height * 3 // 2, width), dtype=torch.uint8, device=self._device)
        self._copying[surface] = planes
        address, pitch = c_void_p(), c_uint()
        settings = cuvid.MapSettings(is_progressive=1, stream=self._stream)
        call("cuvidMapVideoFrame64", self._decoder, surface, byref(address), byref(pitch), byref(settings))
        try:
            source = cuvid.Place(kind=cuvid.DEVICE_MEMORY, device=address, pitch=pitch.value)
            target = cuvid.Place(kind=cuvid.DEVICE_MEMORY, device=planes.data_ptr(), pitch=width)
            call("cuMemcpy2DAsync_v2", byref(cuvid.Copy(source, target, width, height * 3 // 2)), self._stream)
        finally:
            call("cuvidUnmapVideoFrame64", self._decoder, address)
        return planes


@functools.cache
def _primary_context(device_id: int) -> c_void_p:
    """The one that PyTorch uses."""
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device_id)
    return context
