"""Detections for unlabelled images, documents, shards and videos, written as they come."""

import dataclasses
import functools
import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dalidet import __version__
from dalidet.client.cameras.pacing import MOST_IN_FLIGHT
from dalidet.client.cameras.servers import Address
from dalidet.client.cameras.settings import Camera
from dalidet.client.cameras.watch import Handling
from dalidet.client.predicting.catalogue import Catalogue, Entry
from dalidet.client.predicting.labels import FORMATS, write_labels
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.predicting.recording import Recording, make_way_for_files
from dalidet.client.predicting.rereading import draw_video, placed_pictures
from dalidet.client.predicting.sink import (
    DRAWN,
    EVENTS,
    LABELS,
    PASSED_OVER,
    PREDICTIONS_VERSION,
    STREAMS,
    SUMMARY,
    Lines,
)
from dalidet.client.predicting.sources import FileSource, has_share_in
from dalidet.client.predicting.tracks import VideoTracks
from dalidet.client.rpc.connection import DEFAULT_URL, VIDEO_ENSEMBLE, Access
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S
from dalidet.client.runs.journal import other_run, resumable_journal, unfinished_journal
from dalidet.client.runs.parts import Part
from dalidet.client.runs.runner import Runner, open_runner
from dalidet.client.tracking.counting import Counts, Points
from dalidet.client.tracking.regions import Regions
from dalidet.data.documents import PAGES_IN_FLIGHT, check_dpi
from dalidet.data.media import Kind
from dalidet.data.video.packets import SERVER_CODECS
from dalidet.errors import InputError
from dalidet.interfaces import Progress
from dalidet.outputs import Outputs, claim
from dalidet.thresholds import thresholds_for

log = logging.getLogger(__name__)

_FRAMES_IN_FLIGHT = 32  # for each server, by default: a frame travels uncompressed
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
    dpi: int | None = None,
    tile: bool = False,
    track: bool = False,
    lines: Mapping[str, Points] | None = None,
    zones: Mapping[str, Points] | None = None,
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
    """Writes a line to `out` for each image, page and frame, and returns what `predict.json` holds.

    The options are those of `dalidet predict`. An interrupted run resumes when it is called again. One of a live
    source ends at `KeyboardInterrupt`, and the next adds to its lines. The total that `on_progress` gets is 0 where
    there are documents, shards or videos.
    """
    typed = [str(one) for one in ([sources] if isinstance(sources, str | Path) else sources)]
    out, show = Path(out), on_progress or (lambda *_: None)
    _check(typed, every, labels)
    check_dpi(dpi)
    regions = Regions.of(lines or {}, zones or {})
    track = track or bool(regions)
    with (
        open_runner(url, name, access, processes=processes, ray=ray) as runner,
        Catalogue(typed, _own_paths(out)) as catalogue,
    ):
        card, live = runner.fleet.card, next(catalogue.entries(Kind.LIVE), None)
        if live and (len(catalogue) > 1 or labels or part or ray):
            raise InputError("a live source goes with no other source, and not with --labels, --part or --ray")
        if track and not live and not next(catalogue.entries(Kind.VIDEO), None):
            raise InputError("--track, --line and --zone follow objects through a video, and no source is one")
        least, share = thresholds_for(card, min_score, thresholds), Part.parse(part or "0/1", len(catalogue))
        pace = runner.pace(concurrency, timeout_s, patience_s)
        plan = PredictionPlan(card, pace, thresholds=least, draws=draw, tile=tile, dpi=dpi)
        options = {"every": every, "tile": tile, "draw": draw, "labels": labels, "part": part, **least.as_options()}
        options |= ({"dpi": dpi} if dpi else {}) | ({"track": True} if track else {})
        summary = {"version": PREDICTIONS_VERSION, "finished": False, "files": len(catalogue), **options}
        origin = {"client": __version__, "build": card.model_dump(mode="json")}

        def own_entries(*kinds: Kind) -> Iterator[Entry]:
            return (entry for entry in catalogue.entries(*kinds, every=every) if has_share_in(share, entry))

        kinds = Counter(entry.kind for entry in own_entries())
        total = kinds[Kind.IMAGE] if set(kinds) == {Kind.IMAGE} else 0

        def on_done(done: int) -> None:
            show(done, total)

        with claim(out, "predict") as outputs, resumable_journal(outputs) as journal:
            if live:
                summary |= regions.model_dump(mode="json") if regions else {}
                recording = Recording(outputs, plan, live, regions, summary | origin)
                recording.begin(journal, restart=restart)
                chosen = None if min_score is None and thresholds is None else least
                camera = Camera.at(live.location, chosen, card, **dict(regions))
                handling = Handling(every, tile, track, draw, concurrency or MOST_IN_FLIGHT)
                return recording.record(camera, Address(runner.urls, name, access, timeout_s), handling, on_done)
            make_way_for_files(outputs, journal, restart=restart)
            further = [name for name, wanted in ((DRAWN, draw), (LABELS, labels), (EVENTS, regions)) if wanted]
            sink = Lines(outputs, journal, plan, further, VideoTracks(journal, plan, regions) if track else None)
            identity = {"model settings or weights": card.fingerprint(), "options": options}
            if sink.begin(identity, summary | origin, restart=restart):
                changed = catalogue.resume(journal.done(), card.limits.max_file_bytes)
                if changed:
                    raise other_run(out, f"data ({changed} has changed, or is not among the sources)")
                if draw:
                    catalogue.keep_stems(sink.drawn_stems)
            earlier, began = len(sink), time.monotonic()
            if kinds[Kind.IMAGE] or kinds[Kind.SHARD]:
                runner.run(
                    plan, FileSource(lambda: own_entries(Kind.IMAGE, Kind.SHARD), plan, share, every), sink, on_done
                )
            if kinds[Kind.DOCUMENT]:
                paged = plan if tile else _held_to(PAGES_IN_FLIGHT, plan, runner, concurrency)
                runner.run(paged, FileSource(lambda: own_entries(Kind.DOCUMENT), paged, share, every), sink, on_done)
            if kinds[Kind.VIDEO]:
                plan = _for_videos(plan, runner, concurrency)
                runner.run(plan, FileSource(lambda: own_entries(Kind.VIDEO), plan, share, every), sink, on_done)
            seconds, sent = time.monotonic() - began, len(sink) - earlier
            counts = _count_and_draw(own_entries(Kind.VIDEO), sink, plan, every)
            summary |= {**regions.model_dump(mode="json"), "counts": counts} if regions else {}
            if labels:
                pictures = functools.partial(placed_pictures, own_entries(), every, sink, plan)
                write_labels(labels, pictures, plan, sink.staging / LABELS)
            summary |= {"finished": True, "items": journal.count(failed=False), "failed": journal.count(failed=True)}
            summary |= {"seconds": round(seconds, 3), "items_per_s": round(sent / seconds, 3)}
            summary["account"] = sink.account(kinds.total(), len(catalogue) - kinds.total(), catalogue.passed_over())
            sink.finish(summary | origin)
    return summary | origin


def _check(sources: Sequence[str], every: int, labels: str | None) -> None:
    if not sources:
        raise InputError("no sources were given")
    if every < 1:
        raise InputError(f"--every is at least 1, not {every}")
    if labels is not None and labels not in FORMATS:
        raise InputError(f"--labels is {' or '.join(FORMATS)}, not {labels}")


def _own_paths(out: Path) -> list[Path]:
    """They are no sources, even where `out` lies in a folder that is one."""
    outputs, names = Outputs(out, "predict"), (SUMMARY, *STREAMS, PASSED_OVER, EVENTS, DRAWN, LABELS)
    return [outputs.receipt, outputs.staging, unfinished_journal(out, "predict"), *(out / name for name in names)]


def _count_and_draw(videos: Iterable[Entry], sink: Lines, plan: PredictionPlan, every: int) -> dict[str, Counts]:
    """Writes the events and the drawn videos, where they are wanted. Returns the counts of each source."""
    tracks, counts = sink.tracks if sink.tracks and sink.tracks.regions else None, {}
    if tracks:
        (sink.staging / EVENTS).touch()
    for entry in videos:
        counted = list(tracks.counted(entry.name)) if tracks else []
        for one in counted:
            counts[one.source] = one.counts
            with (sink.staging / EVENTS).open("a", encoding="utf-8") as file:
                file.writelines(f"{json.dumps(line)}\n" for line in one.lines())
        if plan.draws:
            log.info("Drawing %s", entry.name)
            draw_video(entry, sink, every, plan.card, counted)
    return counts


def _held_to(each: int, plan: PredictionPlan, runner: Runner, concurrency: int | None) -> PredictionPlan:
    """With at most `each` requests in flight at each server, unless the user chose a `concurrency`."""
    in_flight = concurrency or each * (1 if runner.ray else len(runner.urls))
    pace = dataclasses.replace(plan.pace, concurrency=min(plan.pace.concurrency, in_flight))
    return dataclasses.replace(plan, pace=pace)


def _for_videos(plan: PredictionPlan, runner: Runner, concurrency: int | None) -> PredictionPlan:
    server_decodes = not plan.tile and runner.fleet.serves(VIDEO_ENSEMBLE)  # tiles are cut from pixels
    codecs = _SENT_UNDECODED.get(plan.card.device, ()) if server_decodes else ()
    return dataclasses.replace(_held_to(_FRAMES_IN_FLIGHT, plan, runner, concurrency), server_codecs=codecs)
