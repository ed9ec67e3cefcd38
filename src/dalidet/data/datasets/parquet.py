"""The rows of a Parquet file, whose pictures are read only when they are wanted."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dalidet.errors import InputError

_ROWS_AT_ONCE = 64


class ParquetRows:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _opened(path) as file:
            self._schema = file.schema_arrow
            sizes = (file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))
            self._starts = [0, *itertools.accumulate(sizes)]
        pictures = [one.name for one in self._schema if str(one.type).startswith(("struct<bytes", "binary", "large_b"))]
        if len(pictures) > 1 and "image" not in pictures:
            raise InputError(f"{path} has pictures in {' and '.join(pictures)}; call the one with the boxes image")
        self._column = "image" if "image" in pictures else next(iter(pictures), None)

    def __iter__(self) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each row without its picture, and whether it holds one. The picture's path becomes its `file_name`."""
        with _opened(self._path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE):
                for row in batch.to_pylist():
                    picture = row.pop(self._column, None)
                    if isinstance(picture, dict):
                        row["file_name"] = picture.get("path") or row.get("file_name")
                    yield row, bool(_bytes_of(picture))

    def picture(self, index: int) -> bytes:
        group = bisect.bisect_right(self._starts, index) - 1
        return _bytes_of(_row_group(self, group)[index - self._starts[group]].as_py())

    def features(self) -> Any:
        """As the `datasets` library describes the columns."""
        return json.loads((self._schema.metadata or {}).get(b"huggingface", "null"))


@functools.lru_cache(maxsize=1)
def _row_group(rows: ParquetRows, group: int) -> Any:
    with _opened(rows._path) as file:
        return file.read_row_group(group, [rows._column])[0]


def _bytes_of(picture: Any) -> bytes:
    return bytes((picture.get("bytes") if isinstance(picture, dict) else picture) or b"")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} is Parquet, which needs pyarrow; install dalidet with its [parquet] extra") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        with path.open("rb") as start:
            if start.read(24) == b"version https://git-lfs.":
                raise InputError(f"{path} is only a pointer of Git LFS; fetch its content with git lfs pull") from None
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
