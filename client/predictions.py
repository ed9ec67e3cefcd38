"""Detections for unlabelled images, shards and videos, written as they come."""

import dataclasses
import functools
import itertools
import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dalidet import __version__
from dalidet.client.report.films import Film, draw_video, drawn_still, filming
from dalidet.client.report.labels import FORMATS, Predicted, write_labels
from dalidet.client.rpc.connection import DEFAULT_URL, VIDEO_ENSEMBLE, Access
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S, Pace
from dalidet.client.rpc.fleet import Fleet, open_fleet
from dalidet.client.runs.catalogue import Catalogue, Entry, Kind
from dalidet.client.runs.items import Item, broken, frame_items, items_of
from dalidet.client.runs.ledger import (
    DRAWN,
    FAILURES,
    LABELS,
    PREDICTIONS,
    PREDICTIONS_VERSION,
    SUMMARY,
    Ledger,
    open_ledger,
)
from dalidet.client.runs.lines import PredictionPlan, Turn
from dalidet.client.runs.parts import Part
from dalidet.client.runs.processes import Workers, worthwhile_processes
from dalidet.client.runs.send import send
from dalidet.client.runs.stream import Stream
from dalidet.data.fetch import is_plain_tar
from dalidet.data.video import Frame, LiveFrames
from dalidet.data.video_packets import SERVER_CODECS
from dalidet.errors import InputError
from dalidet.interfaces import Progress
from dalidet.thresholds import thresholds_for

log = logging.getLogger(__name__)

_FRAMES_IN_FLIGHT = 32  # for each server, by default: a frame travels uncompressed
_IMAGES_PER_TASK = 1000  # on Ray; also a guess at a shard's
_SENT_UNDECODED = {"gpu": SERVER_CODECS["gpu"]}  # a server without a GPU needs its cores for the network


def predict(
    sources: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    url: str | Sequence[str] = DEFAULT_URL,
    name: str = "",
    min_score: float | None = None,
    thresholds: str | Path | None = None,
    every: int = 1,
    tile: bool = False,
    draw: bool = False,
    labels: str | None = None,
    concurrency: int | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    patience_s: float = DEFAULT_PATIENCE_S,
    part: str | None = None,
    ray: str | None = None,
    processes: int | None = None,
    restart: bool = False,
    access: Access | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Any]:
    """Writes a line to `out` for each image and frame, and returns what `predict.json` holds.

    The options are those of `dalidet predict`. An interrupted run resumes when it is called again; one of a live
    source ends at `KeyboardInterrupt`. The total that `on_progress` gets is 0 where there are shards or videos.
    """
    typed = [str(one) for one in ([sources] if isinstance(sources, str | Path) else sources)]
    out, urls = Path(out), [url] if isinstance(url, str) else list(url)
    _check(typed, every, labels, processes, on_ray=bool(ray))
    options: dict[str, Any] = {"every": every, "tile": tile, "draw": draw, "labels": labels, "part": part}
    folders = [folder for folder, wanted in ((DRAWN, draw), (LABELS, labels)) if wanted]
    names = [SUMMARY, PREDICTIONS, FAILURES, *folders]
    with open_fleet(urls, name, access) as fleet, Catalogue(typed, [out / DRAWN, out / LABELS]) as catalogue:
        card, live = fleet.card, next(catalogue.entries(Kind.LIVE), None)
        if live and (len(catalogue) > 1 or labels or part or ray):
            raise InputError("a live source goes with no other source, and not with --labels, --part or --ray")
        least = thresholds_for(card, min_score, thresholds)
        options["min_score"] = least.min_score
        if least.by_class:
            options["min_score_by_class"] = {str(number): score for number, score in least.by_class.items()}
        plan = PredictionPlan(
            card,
            Pace(concurrency or (min if ray else sum)(fleet.concurrencies()), timeout_s, patience_s),
            thresholds=least,
            every=every,
            part=Part.parse(part or "0/1", len(catalogue)),
            draw=functools.partial(drawn_still, card.class_names) if draw else None,
            tile=tile,
        )
        kinds = Counter(entry.kind for entry in catalogue.entries() if plan.has_share_in(entry))
        count = 1 if ray else _process_count(processes, plan, catalogue, kinds)
        summary = {"version": PREDICTIONS_VERSION, "finished": False, "files": len(catalogue), **options}
        origin = {"client": __version__, "build": card.model_dump(mode="json")}
        with open_ledger(out, names) as ledger:
            identity = {"model settings or weights": card.fingerprint(), "options": options}
            if ledger.begin(identity, names, restart=restart, is_live=bool(live)):
                if changed := catalogue.resume(ledger.items()):
                    raise ledger.other_run(f"data ({changed} has changed, or is not among the sources)")
                log.info("Resuming after %d items", ledger.count(failed=False))
            _write_summary(summary | origin, ledger)
            total, show = kinds[Kind.IMAGE] if set(kinds) == {Kind.IMAGE} else 0, on_progress or (lambda *_: None)
            stream = Stream(ledger, plan, lambda done: show(done, total))
            sender, earlier, began = _Sender(plan, stream, fleet, urls, access), stream.done, time.monotonic()
            frames_in_flight = concurrency or _FRAMES_IN_FLIGHT * (1 if ray else len(urls))
            if live:
                summary["dropped"] = sender.send_live(live, ledger)
            elif ray:
                sender.send_on_ray(ray, catalogue, frames_in_flight)
            else:
                sender.send_stills(catalogue, count)
                sender.send_videos(catalogue, frames_in_flight)
            seconds = time.monotonic() - began
            _write_extras(catalogue, plan, ledger, labels)
            summary |= {"finished": True, "items": ledger.count(failed=False), "failed": ledger.count(failed=True)}
            summary |= {"seconds": round(seconds, 3), "items_per_s": round((stream.done - earlier) / seconds, 3)}
            _write_summary(summary | origin, ledger)
            ledger.finish()
            return summary | origin


def _check(sources: Sequence[str], every: int, labels: str | None, processes: int | None, *, on_ray: bool) -> None:
    if not sources:
        raise InputError("no sources were given")
    if every < 1:
        raise InputError(f"--every is at least 1, not {every}")
    if labels is not None and labels not in FORMATS:
        raise InputError(f"--labels is {' or '.join(FORMATS)}, not {labels}")
    if processes is not None and (processes < 1 or on_ray):
        raise InputError("--processes must be at least 1, and does not go with --ray")


def _process_count(wanted: int | None, plan: PredictionPlan, catalogue: Catalogue, kinds: Counter[Kind]) -> int:
    """By default, several only where the server is a GPU and there are enough stills to repay their start."""
    stills = kinds[Kind.IMAGE] + _IMAGES_PER_TASK * kinds[Kind.SHARD]
    default = worthwhile_processes(stills, plan.pace.concurrency) if plan.card.device == "gpu" else 1
    count = min(wanted or default, plan.pace.concurrency, stills)
    if count > 1 and kinds[Kind.SHARD] and any(map(_needs_a_copy, catalogue.entries(Kind.SHARD))):
        if wanted:
            raise InputError("--processes needs shards that are local and not compressed")
        return 1
    return count


def _needs_a_copy(shard: Entry) -> bool:
    try:
        return not is_plain_tar(shard.location)
    except (InputError, OSError):
        return False  # it is listed as a failure in its turn


@dataclass(frozen=True)
class _Sender:
    """The ways in which items reach the send loop."""

    plan: PredictionPlan
    stream: Stream
    fleet: Fleet
    urls: Sequence[str]
    access: Access | None

    def send_stills(self, catalogue: Catalogue, processes: int) -> None:
        items = self.plan.items(catalogue.entries(Kind.IMAGE, Kind.SHARD), portable=processes > 1)
        if processes <= 1:
            self._send_here(self.plan, items)
            return
        with Workers(processes, self.plan, self.urls, self.access) as workers, self.stream.in_turn():
            for report in workers.send(items):
                self.stream.take_all(report.records)

    def send_videos(self, catalogue: Catalogue, in_flight: int) -> None:
        plan = self._for_videos(in_flight)
        self._send_here(plan, plan.items(catalogue.entries(Kind.VIDEO, every=plan.every)))

    def send_on_ray(self, address: str, catalogue: Catalogue, frames_in_flight: int) -> None:
        from dalidet.client.runs import cluster

        stills, videos = catalogue.entries(Kind.IMAGE, Kind.SHARD), catalogue.entries(Kind.VIDEO, every=self.plan.every)
        with cluster.connected(address):
            for plan, entries in ((self.plan, stills), (self._for_videos(frames_in_flight), videos)):
                for lines in cluster.send_entries(
                    plan, _tasks(filter(plan.has_share_in, entries)), self.urls, self.access
                ):
                    with self.stream.in_turn():
                        self.stream.take_all(lines)

    def send_live(self, entry: Entry, ledger: Ledger) -> int:
        """Until it is interrupted. Returns the number of frames that were dropped."""
        video = LiveFrames(entry.location, self.plan.every)
        with ExitStack() as stack:
            film = stack.enter_context(filming(entry, ledger, self.plan.card.class_names)) if self.plan.draw else None
            with suppress(KeyboardInterrupt):
                stack.enter_context(video)
                self._send_here(self.plan, enumerate(self._live_items(entry, video, film)), singly=True)
        return video.dropped

    def _live_items(self, entry: Entry, video: Iterable[Frame], film: Film | None) -> Iterator[Item]:
        try:
            for frame in video:
                yield from frame_items(entry, [frame])
                self.stream.save()  # it has been answered, and the next may be long in coming
                if film:
                    film.add(frame)
        except InputError as error:
            yield broken(entry, error)

    def _send_here(self, plan: PredictionPlan, items: Iterator[Turn], *, singly: bool = False) -> None:
        with self.stream.in_turn():
            send(plan.read(items), self.stream, plan, self.fleet.connections, absent=self.fleet.absent, singly=singly)

    def _for_videos(self, in_flight: int) -> PredictionPlan:
        pace = dataclasses.replace(self.plan.pace, concurrency=min(self.plan.pace.concurrency, in_flight))
        server_decodes = not self.plan.tile and self.fleet.serves(VIDEO_ENSEMBLE)  # tiles are cut from pixels
        codecs = _SENT_UNDECODED.get(self.plan.card.device, ()) if server_decodes else ()
        return dataclasses.replace(self.plan, pace=pace, server_codecs=codecs)


def _tasks(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    for kind, alike in itertools.groupby(entries, lambda entry: entry.kind):
        while group := list(itertools.islice(alike, _IMAGES_PER_TASK if kind == Kind.IMAGE else 1)):
            yield group


def _write_extras(catalogue: Catalogue, plan: PredictionPlan, ledger: Ledger, labels: str | None) -> None:
    """What is made once all lines are there."""
    for entry in filter(plan.has_share_in, catalogue.entries(Kind.VIDEO)) if plan.draw else ():
        log.info("Drawing %s", entry.name)
        draw_video(entry, ledger, plan.card.class_names, plan.every)
    if labels:
        write_labels(labels, _predicted(catalogue, plan, ledger), plan, ledger.scratch / LABELS)
        ledger.publish(ledger.scratch / LABELS, LABELS)


def _predicted(catalogue: Catalogue, plan: PredictionPlan, ledger: Ledger) -> Iterator[Predicted]:
    for entry in filter(plan.has_share_in, catalogue.entries()):
        for item in items_of(dataclasses.replace(entry, start=0), every=plan.every):
            if line := ledger.prediction(item.file, item.position):
                yield Predicted(entry, item, line)


def _write_summary(summary: dict[str, Any], ledger: Ledger) -> None:
    ledger.publish_bytes(json.dumps(summary, indent=1).encode() + b"\n", SUMMARY)
