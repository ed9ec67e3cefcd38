"""Looks at a running Triton's processes for one that is dead or stuck. Triton's own health routes notice neither."""

import glob
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dalidet.admit.pulse import RECORD

LOOK_INTERVAL_S = 0.25

# Counted in looks and not in seconds, so that a pause of the whole machine is no fault.
_LOOKS_FOR_DEAD = 3  # Triton may be just about to collect a worker that it has unloaded
_LOOKS_FOR_STUCK = 12
_LOOKS_FOR_LISTING = 8  # a list of the workers takes a read for each of Triton's many threads
_LISTING_INTERVAL_S, _LISTINGS_FOR_DEAD = 1.0, 3  # during a start
_IDLE_SHARE = 0.02  # of a core; a worker's own health thread takes some


class _Process(NamedTuple):
    state: str
    cpu_s: float


class Watchdog:
    """Work that is merely slow keeps a core busy or waits for one. Work that is stuck does neither, or never ends."""

    def __init__(self, pid: int, pulses: Path) -> None:
        self._pid, self._pulses = pid, pulses
        self._signs: Counter[str] = Counter()
        self._looks, self._workers = itertools.count(), list[int]()
        self._work: dict[int, tuple[float, float, int]] = {}  # when it began, the CPU time last noted, looks since

    def look(self) -> str | None:
        """Call this every `LOOK_INTERVAL_S`. It returns the fault once that is certain."""
        signs = dict(self._signs_now())
        self._signs = Counter({sign: self._signs[sign] + 1 for sign in signs})
        return next((sign for sign, looks in signs.items() if self._signs[sign] >= looks), None)

    def _signs_now(self) -> Iterator[tuple[str, int]]:
        """Each with the number of looks in a row that must show it."""
        pulses = self._read_pulses()
        if next(self._looks) % _LOOKS_FOR_LISTING == 0 or self._signs:
            self._workers = _children(self._pid)
        names = dict.fromkeys(self._workers, "a worker") | {pid: pulse[2] for pid, pulse in pulses.items()}
        for pid, name in (names | {self._pid: "tritonserver"}).items():
            process, who = _process(f"/proc/{pid}"), f"{name} (process {pid})"
            if process.state in "ZX":
                yield f"{who} died", _LOOKS_FOR_DEAD
            elif process.state == "T":
                yield f"{who} was stopped by a signal", _LOOKS_FOR_STUCK
            elif pid in pulses and (began := pulses[pid][0]):
                if self._idle_looks(pid, began, process.cpu_s) >= _LOOKS_FOR_STUCK and not _waits_for_its_turn(pid):
                    yield f"{who} is stuck", 1
                if time.monotonic() - began > pulses[pid][1]:
                    yield f"{who} has been stuck on one batch for {pulses[pid][1]:g} s", _LOOKS_FOR_STUCK

    def _idle_looks(self, pid: int, began: float, cpu_s: float) -> int:
        same_work, noted_s, looks = self._work.get(pid, (0.0, 0.0, 0))
        allowed_s = _IDLE_SHARE * max(looks, _LOOKS_FOR_STUCK) * LOOK_INTERVAL_S
        is_idle = same_work == began and cpu_s - noted_s <= allowed_s
        self._work[pid] = (began, noted_s, looks + 1) if is_idle else (began, cpu_s, 0)
        return self._work[pid][2]

    def _read_pulses(self) -> dict[int, tuple[float, float, str]]:
        pulses = {}
        for path in self._pulses.glob("*"):
            with suppress(FileNotFoundError):
                if len(record := _read(str(path))) == RECORD.size:
                    began, patience_s, name = RECORD.unpack(record)
                    pulses[int(path.name)] = began, patience_s, name.rstrip(b"\0").decode(errors="replace")
        return pulses


class StartWatchdog:
    """Looks for a worker that has died while loading, for which Triton would wait on."""

    def __init__(self, pid: int) -> None:
        self._pid, self._listed_at = pid, time.monotonic()
        self._dead: Counter[int] = Counter()

    def look(self) -> str | None:
        """Call this often. It returns the fault once that is certain."""
        if time.monotonic() > self._listed_at + _LISTING_INTERVAL_S:
            self._listed_at = time.monotonic()
            dead = [pid for pid in _children(self._pid) if _process(f"/proc/{pid}").state == "Z"]
            self._dead = Counter({pid: self._dead[pid] + 1 for pid in dead})
        certain = [pid for pid, listings in self._dead.items() if listings >= _LISTINGS_FOR_DEAD]
        return f"a worker (process {certain[0]}) died while loading; memory may be short" if certain else None


def _process(folder: str) -> _Process:
    try:
        fields = _read(f"{folder}/stat").rpartition(b") ")[2].split()
        return _Process(fields[0].decode(), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"))
    except (OSError, IndexError):
        return _Process("X", 0.0)


def _read(path: str) -> bytes:
    """A small file. Watching reads a hundred of them in a second, and pathlib takes longer for each."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)


def _threads(pid: int) -> list[str]:
    return glob.glob(f"/proc/{pid}/task/*")  # noqa: PTH207 - pathlib's raises if it ends


def _children(pid: int) -> list[int]:
    children: list[int] = []
    for thread in _threads(pid):
        with suppress(OSError):
            children += map(int, _read(f"{thread}/children").split())
    return children


def _waits_for_its_turn(pid: int) -> bool:
    """For a core or for the disk."""
    return any(_process(thread).state in "RD" for thread in _threads(pid))
