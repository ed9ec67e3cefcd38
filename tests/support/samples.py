"""Files as users have them."""

import io
import struct
import tarfile
import zlib

import numpy as np
from PIL import Image, ImageDraw

END_OF_JPEG = b"\xff\xd9"


def picture(height=90, width=120, seed=0):
    """Smooth colours with a few sharp shapes: different in every corner and for every seed."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    for _ in range(3):
        (x1, x2), (y1, y2) = np.sort(random.uniform(0, 1, (2, 2))) * [[width], [height]]
        ImageDraw.Draw(image).ellipse((x1, y1, x2, y2), fill=tuple(random.integers(0, 256, 3).tolist()))
    return image


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(height=90, width=120, seed=0):
    return encode(picture(height, width, seed))


def jpeg(height=90, width=120, seed=0):
    return encode(picture(height, width, seed), "JPEG", quality=95, subsampling=0)


def unfinished_jpegs():
    """They end as whole files do, but have data for only a part of the picture."""
    file = jpeg()
    with_restarts = encode(picture(), "JPEG", quality=95, subsampling=0, restart_marker_rows=1)
    half, last_rows = len(file) // 2, with_restarts.rindex(b"\xff\xd1")
    return [
        file[:half] + END_OF_JPEG,
        file[:half] + bytes(200) + END_OF_JPEG,
        file[:half] + file[half * 3 // 2 :],
        with_restarts[: last_rows - 200] + with_restarts[last_rows:],
    ]


def as_pillow_shows(file):
    return encode(Image.open(io.BytesIO(file)))


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def raw_png(width, height, depth, colour_type, compressed):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", compressed) + chunk(b"IEND", b"")


# Every chunk and checksum is sound; only inflating the pixels shows the damage.
UNDECODABLE = raw_png(64, 64, 8, 2, zlib.compress(b"\0" * 64 * 193)[:20] + b"\xff" * 40)


def npy(rows, dtype=np.float32, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(rows, dtype) if dtype else rows, **options)
    return file.getvalue()


def boxes(count, height=90, width=120, seed=0):
    random = np.random.default_rng(seed)
    corners = np.sort(random.uniform(0, 1, (count, 2, 2)), axis=1) * (width, height)
    return np.column_stack([corners.reshape(-1, 4), random.integers(0, 5, count)]).astype(np.float32)


NO_BOXES = npy(np.zeros((0, 5)))


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT):
    with tarfile.open(path, mode, format=format) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def model_labelled(detector, count, seed=0):
    """Samples whose labels are shifted copies of some detections, so that AP is neither 0 nor 1."""
    random = np.random.default_rng(seed)
    images = [jpeg(*random.integers(60, 200, 2), seed=seed + index) for index in range(count)]
    samples = {}
    for index, (image, found) in enumerate(zip(images, detector.detect_many(images), strict=True)):
        chosen = random.permutation(8)[: random.integers(0, 6)]
        shift = np.tile(random.uniform(0, 3, (len(chosen), 2)), 2)
        samples[f"{index:05d}"] = (image, np.column_stack([found.boxes_xyxy[chosen] + shift, found.class_ids[chosen]]))
    return samples


def members_of(samples):
    return {
        f"{key}.{suffix}": content
        for key, (image, rows) in samples.items()
        for suffix, content in (("jpg", image), ("label.npy", npy(rows)))
    }
