"""Reads and writes WebDataset shards."""

SHARD_VERSION = 1
MAX_JSON_BYTES = 1 << 24

# The first member of a packed shard. WebDataset skips names of this form.
HEADER_NAME = "__dalidet__"

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "avif", "heic", "ppm", "pgm", "jp2"}
)
