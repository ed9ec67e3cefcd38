"""Watches the cameras of a file, and gives a line for each frame, event and gap."""

import json
import logging
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dalidet.client.cameras.servers import DEFAULT_TIMEOUT_S, Address
from dalidet.client.cameras.service.edits import CameraFile
from dalidet.client.cameras.service.parent import Parent
from dalidet.client.cameras.service.store import Store
from dalidet.client.rpc.connection import DEFAULT_URL, Access
from dalidet.client.runs.parts import Part
from dalidet.data.addresses import is_address
from dalidet.data.video.frame import require_av
from dalidet.errors import InputError
from dalidet.machine import core_count

log = logging.getLogger(__name__)

_MOST_PROCESSES = 16  # by default


def watch_cameras(
    file: str | Path,
    out: str | Path | None = None,
    *,
    url: str | Sequence[str] = DEFAULT_URL,
    name: str = "",
    part: str | None = None,
    keep_days: float | None = None,
    processes: int | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    access: Access | None = None,
) -> Generator[dict[str, Any], None, None]:
    """Yields each line of `dalidet cameras` as a dict, without end. With `out`, the lines are also written there.

    The cameras run from the first line that is asked for until the generator is closed. If the caller is slower than
    they are, frames are dropped as under overload.
    """
    address = Address([url] if isinstance(url, str) else list(url), name, access, timeout_s)
    with open_service(Path(file), None if out is None else Path(out), address, part, keep_days, processes) as service:
        yield from map(json.loads, service.lines(threading.Event()))


@contextmanager
def open_service(
    file: Path, out: Path | None, address: Address, part: str | None, keep_days: float | None, processes: int | None
) -> Iterator[Parent]:
    """Raises `InputError` for a wrong file or option. Cameras and servers that are away are waited for."""
    if is_address(str(file)):
        raise InputError("cameras takes a TOML file that lists the cameras; for one address, use dalidet predict")
    require_av("a camera's stream")
    if keep_days is not None and not (keep_days > 0 and out):
        raise InputError("--keep-days needs a number above 0, and a folder as --out")
    if processes is not None and processes < 1:
        raise InputError(f"--processes is at least 1, not {processes}")
    from dalidet.client.cameras.service.meters import Meters  # which needs the extra too

    share, meters = Part.parse(part or "0/1", 1), Meters()
    with ExitStack() as stack:
        cameras = stack.enter_context(CameraFile(file, share, address, meters.wrong_edit.set))
        store = stack.enter_context(Store(out, keep_days)) if out else None
        count = processes or min(core_count(), _MOST_PROCESSES)
        # A camera may pass to a part with another folder.
        parent = stack.enter_context(Parent(cameras, address, store, meters, count, not out or share.count > 1))
        total = len(cameras.cameras)
        log.info("Watching %d camera%s%s", total, "" if total == 1 else "s", f", into {out}" if out else "")
        if not total:
            log.warning("no camera falls to part %s; give some of them part = %d", part, share.index)
        yield parent
