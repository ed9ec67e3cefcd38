"""One camera, watched in the caller's own process."""

import atexit
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress

from dalidet.client.cameras.account import Teller
from dalidet.client.cameras.overload import REPORT_INTERVAL_S, Governor
from dalidet.client.cameras.results import LiveFrame, Position, Result
from dalidet.client.cameras.servers import Address, Servers
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.watch import Handling, Watch
from dalidet.data.addresses import shown
from dalidet.data.video.frame import check_every, require_av
from dalidet.errors import InputError
from dalidet.interfaces import Resource

_LOOK_S = 0.1


class OneCamera(Resource):
    """Yields a result for each frame that was sent. While the caller is busy with one, later frames are dropped.

    A source that gives no frame at the first attempt raises `InputError`. After that it is tried without end.
    """

    def __init__(self, camera: Camera, address: Address, handling: Handling, position: Position) -> None:
        self.name = shown(camera.url)
        check_every(handling.every)
        require_av(self.name)
        self.dropped = 0  # frames that were due, and that have neither a result nor a failure
        self.unread: list[Result] = []  # after `close`: the last results, with the events of the tracks that it ended
        self._results: queue.Queue[Result] = queue.Queue(1)
        self._closed, self._governor, self._teller = threading.Event(), Governor(), Teller()
        self._servers = Servers(address)
        self._watch = Watch(self.name, camera, position, handling, self._servers, self._hand_over)
        self._failure: str | None = None
        self._reporter = threading.Thread(target=self._keep_reporting, name="dalidet-report", daemon=True)
        self._reporter.start()
        atexit.register(self.close)  # while its threads still run

    def __iter__(self) -> Iterator[Result]:
        while not self._closed.is_set():
            if self._failure:
                raise InputError(f"cannot read {self.name}: {self._failure}")
            with suppress(queue.Empty):
                yield self._results.get(timeout=_LOOK_S)

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            atexit.unregister(self.close)
            self._reporter.join()
            self._watch.close(wait_s=0)
            self._report()
            self.unread[:0] = [] if self._results.empty() else [self._results.get()]
            self.dropped += sum(isinstance(result.frame, LiveFrame) for result in self.unread)
            self._servers.close()

    def _hand_over(self, result: Result) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                return self._results.put(result, timeout=_LOOK_S)
        self.unread.append(result)

    def _keep_reporting(self) -> None:
        while not self._closed.wait(REPORT_INTERVAL_S if self._watch.pacer.pictured_s > 0 else _LOOK_S):
            self._report()

    def _report(self) -> None:
        report = self._watch.account.report()
        self._governor.update({self.name: report.load})
        self._watch.pacer.share = self._governor.share
        for gap in report.gaps:
            if gap.get("cause") == "camera" and self._watch.pacer.pictured_s < 0:
                self._failure = self._failure or gap["detail"]
            else:
                self._teller.tell(gap)
            self.dropped += gap["frames"] if gap["gap"] == "dropped" and gap["cause"] != "failed" else 0
