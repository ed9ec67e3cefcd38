"""Reads text, and writes files and folders so that a reader sees the old state or the new one, never a mix."""

import ctypes
import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dalidet.errors import InputError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_SCRATCH_SUFFIX = ".dalidet-scratch"


_NOT_TEXT = re.compile(rb"(?!\xff\xfe|\xfe\xff).*[\x01-\x08\x0e-\x1a]", re.DOTALL)  # UTF-16 has such bytes too


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        if _NOT_TEXT.match(error.object[:1024]):
            raise InputError(f"{path} is not a text file") from None
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def cache_folder() -> Path:
    if chosen := os.environ.get("DALIDET_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dalidet"


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """An empty folder on `target`'s file system, so that renaming it is atomic. What stays in it is removed.

    So is the scratch that killed runs of this user have left beside `target`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(target.parent)
    descriptor, owner = None, os.getpid()
    while descriptor is None:  # until it is locked, another run may take it for abandoned
        holder = Path(tempfile.mkdtemp(_SCRATCH_SUFFIX, f".{target.name[:48]}.", target.parent))
        with suppress(FileNotFoundError):
            descriptor = _try_lock(holder / "lock")
    try:
        (holder / "new").mkdir()
        yield holder / "new"
    finally:
        if os.getpid() == owner:  # a forked child leaves it to its parent
            _discard(holder, descriptor)


def _clear_abandoned(folder: Path) -> None:
    for holder in folder.glob(f".*{_SCRATCH_SUFFIX}") if os.name == "posix" else ():
        with suppress(OSError):
            if holder.is_symlink() or holder.stat().st_uid != os.geteuid():
                continue
            if (holder / "old").exists() and (holder / "new").exists():
                continue  # killed within `swap_in`, so this is the only copy of its target
            if (descriptor := _try_lock(holder / "lock", must_hold=True)) is not None:
                _discard(holder, descriptor)


def _discard(holder: Path, descriptor: int) -> None:
    for parent, folders, _ in os.walk(holder):
        for folder in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)  # a read-only folder cannot be emptied
    for name in ("old", "new"):
        shutil.rmtree(holder / name, ignore_errors=True)
    _unlock(holder / "lock", descriptor)
    with suppress(OSError):
        holder.rmdir()


@contextmanager
def sole_writer(folder: Path, *, lock: Path | None = None, wait_s: float = 0.0) -> Iterator[None]:
    """Keeps other commands from writing to `folder`. One that is itself replaced needs a `lock` file outside it."""
    lock, deadline = lock or folder / ".dalidet-lock", time.monotonic() + wait_s
    lock.parent.mkdir(parents=True, exist_ok=True)
    while (descriptor := _try_lock(lock)) is None:
        if time.monotonic() >= deadline:
            raise InputError(f"another dalidet command is writing to {folder}; wait for it, or choose another folder")
        time.sleep(0.05)
    try:
        yield
    finally:
        _unlock(lock, descriptor)


def _try_lock(path: Path, *, must_hold: bool = False) -> int | None:
    """The descriptor that holds the lock, or None if another does. The system frees it when its process dies.

    Where files cannot be locked, everyone gets it; with `must_hold`, no one does.
    """
    flags = os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    try:
        descriptor = os.open(path, flags | os.O_RDWR, 0o666)  # NFS locks only what is open for writing
    except PermissionError:
        descriptor = os.open(path, flags | os.O_RDONLY, 0o666)  # another user's
    try:
        import fcntl  # the client alone also runs where there is none

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held = os.path.samestat(os.fstat(descriptor), path.stat())  # its last holder may just have removed it
    except (BlockingIOError, FileNotFoundError):
        held = False
    except (ImportError, OSError):
        held = not must_hold
    if not held:
        os.close(descriptor)
    return descriptor if held else None


def _unlock(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)


@contextmanager
def cached(entry: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes the cache entry unless another process was quicker."""
    with scratch_beside(entry) as scratch:
        yield scratch
        try:
            scratch.rename(entry)
        except OSError:
            if not entry.is_dir():
                raise


def swap_in(new: Path, target: Path) -> None:
    """Makes the folder `new` the folder `target`; what `target` held is left beside `new`."""
    if not target.exists():
        new.rename(target)
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    code = ctypes.get_errno()
    if code not in (errno.EINVAL, errno.ENOSYS, errno.EXDEV):
        raise OSError(code, os.strerror(code), str(target))
    # NFS and image layers cannot exchange two folders in one step.
    old = new.with_name("old")
    try:
        shutil.move(target, old)
        new.rename(target)
    finally:
        if not target.exists():
            old.rename(target)


@contextmanager
def folder_lock(folder: Path, *, shared: bool) -> Iterator[None]:
    """Raises `BlockingIOError` if an exclusive lock cannot be had at once."""
    import fcntl  # the client alone also runs where there is none

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):  # anything else is a file system, such as NFS, that cannot lock it
                raise
        yield
    finally:
        os.close(descriptor)
