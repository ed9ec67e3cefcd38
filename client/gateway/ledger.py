"""What the gateway's processes know of each other, in memory that they share."""

import math
import mmap
from pathlib import Path
from typing import Self

_COLUMNS = 4


class Ledger:
    """Columns with a row for each process. A process writes only its own row, so no lock is needed."""

    def __init__(self, memory: mmap.mmap, row: int) -> None:
        cells, self._row = memoryview(memory).cast("d"), row
        columns = (cells[first::_COLUMNS] for first in range(_COLUMNS))
        self._pids, self._held_bytes, self._stalled_since, self._tiled_pixels = columns

    @classmethod
    def alone(cls) -> Self:
        return cls(mmap.mmap(-1, 8 * _COLUMNS), 0)

    @staticmethod
    def create(path: Path, processes: int) -> None:
        path.write_bytes(bytes(8 * _COLUMNS * processes))

    @classmethod
    def open(cls, path: Path, row: int) -> Self:
        with path.open("r+b") as file:
            return cls(mmap.mmap(file.fileno(), 0), row)

    def __len__(self) -> int:
        return len(self._pids)

    def pids(self) -> list[int]:
        return list(map(int, self._pids))

    def hand_to(self, pid: int) -> None:
        """Gives the row to a new process, which holds no uploads and no pictures."""
        self._pids[self._row], self._tiled_pixels[self._row] = float(pid), 0.0
        self.note(0, math.inf)

    def note(self, held_bytes: int, stalled_since: float) -> None:
        """`stalled_since` is when the slowest upload that is still arriving last made progress; infinite for none."""
        self._held_bytes[self._row], self._stalled_since[self._row] = float(held_bytes), stalled_since

    def add_tiled(self, pixels: int) -> float:
        """Counts pixels that this process decodes for tiles, or has let go of. Returns those of all processes."""
        self._tiled_pixels[self._row] += pixels
        return sum(self._tiled_pixels)

    def held_by_all(self) -> float:
        return sum(self._held_bytes)

    def has_the_slowest(self) -> bool:
        return math.inf > self._stalled_since[self._row] == min(self._stalled_since)
