"""The driver's libnvcuvid and libcuda, as far as decoding needs them. The structures are those of NVIDIA's headers."""

import ctypes
import functools
from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_int,
    c_longlong,
    c_short,
    c_size_t,
    c_ubyte,
    c_uint,
    c_ulong,
    c_void_p,
)

CODECS = {"h264": 4, "hevc": 8}
CHROMA_420 = 1
END_OF_PICTURE = 8
DEDICATED_ENGINES = 4
DEVICE_MEMORY = 2
SOUND, CONCEALED = 2, 9  # of a picture that has been decoded


class VideoFormat(Structure):  # CUVIDEOFORMAT, up to the last field that is read
    _fields_ = (
        ("codec", c_int),
        ("frame_rate", c_uint * 2),
        ("is_progressive", c_ubyte),
        ("extra_luma_bits", c_ubyte),
        ("extra_chroma_bits", c_ubyte),
        ("surfaces", c_ubyte),
        ("coded_width", c_uint),
        ("coded_height", c_uint),
        ("shown_ltrb", c_int * 4),
        ("chroma", c_int),
    )


class Picture(Structure):  # CUVIDPICPARAMS, likewise
    _fields_ = (
        ("macroblocks_wh", c_int * 2),
        ("surface", c_int),
        ("is_field", c_int),
        ("unused", c_int * 3),
        ("data", c_void_p),
        ("slices", c_uint),
        ("slice_offsets", c_void_p),
        ("is_reference", c_int),
        ("is_intra", c_int),
    )


OnFormat = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(VideoFormat))
OnPicture = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(Picture))


class ParserSettings(Structure):  # CUVIDPARSERPARAMS
    _fields_ = (
        ("codec", c_int),
        ("surfaces", c_uint),
        ("clock_rate", c_uint),
        ("error_threshold", c_uint),
        ("display_delay", c_uint),
        ("reserved", c_uint * 5),
        ("user_data", c_void_p),
        ("on_format", OnFormat),
        ("on_picture", OnPicture),
        ("unused", c_void_p * 9),
    )


class Packet(Structure):  # CUVIDSOURCEDATAPACKET
    _fields_ = (("flags", c_ulong), ("length", c_ulong), ("data", c_char_p), ("timestamp", c_longlong))


class DecoderSettings(Structure):  # CUVIDDECODECREATEINFO. Zeros ask for NV12, and for no deinterlacing
    _fields_ = (
        ("coded_width", c_ulong),
        ("coded_height", c_ulong),
        ("surfaces", c_ulong),
        ("codec", c_int),
        ("chroma", c_int),
        ("flags", c_ulong),
        ("extra_bits", c_ulong),
        ("is_intra_only", c_ulong),
        ("max_width", c_ulong),
        ("max_height", c_ulong),
        ("reserved", c_ulong),
        ("shown_ltrb", c_short * 4),
        ("output_format", c_int),
        ("deinterlacing", c_int),
        ("width", c_ulong),
        ("height", c_ulong),
        ("output_surfaces", c_ulong),
        ("lock", c_void_p),
        ("unused", c_ulong * 6),
    )


class MapSettings(Structure):  # CUVIDPROCPARAMS
    _fields_ = (("is_progressive", c_int), ("unused", c_uint * 13), ("stream", c_void_p), ("reserved", c_uint * 50))


class Status(Structure):  # CUVIDGETDECODESTATUS
    _fields_ = (("status", c_int), ("reserved", c_uint * 31), ("unused", c_void_p * 8))


class Place(Structure):  # either end of CUDA_MEMCPY2D
    _fields_ = (
        ("start_xy", c_size_t * 2),
        ("kind", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class Copy(Structure):  # CUDA_MEMCPY2D
    _fields_ = (("source", Place), ("target", Place), ("width", c_size_t), ("height", c_size_t))


class DriverError(Exception):
    pass


def call(name: str, *arguments: object) -> None:
    """Other threads run meanwhile. Raises `DriverError`, or `OSError` if the driver lacks the library."""
    if code := getattr(library("nvcuvid" if name.startswith("cuvid") else "cuda"), name)(*arguments):
        raise DriverError(f"{name} failed with CUDA error {code}")


@functools.cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"lib{name}.so.1")
