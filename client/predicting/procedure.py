"""Detections for unlabelled images, shards and videos, written as they come."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from dalidet import __version__
from dalidet.client.predicting.catalogue import Catalogue, Entry, Kind
from dalidet.client.predicting.drawings import draw_video, drawn_video
from dalidet.client.predicting.items import items_of
from dalidet.client.predicting.labels import FORMATS, Predicted, write_labels
from dalidet.client.predicting.plan import PredictionPlan
from dalidet.client.predicting.sink import DRAWN, LABELS, PREDICTIONS_VERSION, Lines
from dalidet.client.predicting.sources import FileSource, LiveSource, has_share_in
from dalidet.client.rpc.connection import DEFAULT_URL, VIDEO_ENSEMBLE, Access
from dalidet.client.rpc.dispatcher import DEFAULT_PATIENCE_S, DEFAULT_TIMEOUT_S
from dalidet.client.runs.journal import other_run, resumable_journal
from dalidet.client.runs.parts import Part
from dalidet.client.runs.runner import Runner, open_runner
from dalidet.data.video import Frame, LiveFrames
from dalidet.data.video.packets import SERVER_CODECS
from dalidet.errors import InputError
from dalidet.interfaces import Progress
from dalidet.outputs import claim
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
    out, show = Path(out), on_progress or (lambda *_: None)
    _check(typed, every, labels)
    with (
        open_runner(url, name, access, processes=processes, ray=ray) as runner,
        Catalogue(typed, [out / DRAWN, out / LABELS]) as catalogue,
    ):
        card, live = runner.fleet.card, next(catalogue.entries(Kind.LIVE), None)
        if live and (len(catalogue) > 1 or labels or part or ray):
            raise InputError("a live source goes with no other source, and not with --labels, --part or --ray")
        least, share = thresholds_for(card, min_score, thresholds), Part.parse(part or "0/1", len(catalogue))
        pace = runner.pace(concurrency, timeout_s, patience_s)
        plan = PredictionPlan(card, pace, thresholds=least, draws=draw, tile=tile)
        options = {"every": every, "tile": tile, "draw": draw, "labels": labels, "part": part, **least.as_options()}
        summary = {"version": PREDICTIONS_VERSION, "finished": False, "files": len(catalogue), **options}
        origin = {"client": __version__, "build": card.model_dump(mode="json")}

        def own_entries(*kinds: Kind) -> Iterator[Entry]:
            return (entry for entry in catalogue.entries(*kinds, every=every) if has_share_in(share, entry))

        kinds = Counter(entry.kind for entry in own_entries())
        total = kinds[Kind.IMAGE] if set(kinds) == {Kind.IMAGE} else 0

        def on_done(done: int) -> None:
            show(done, total)

        with claim(out, "predict") as outputs, resumable_journal(outputs) as journal:
            lines = Lines(outputs, journal, plan, [one for one, wanted in ((DRAWN, draw), (LABELS, labels)) if wanted])
            identity = {"model settings or weights": card.fingerprint(), "options": options}
            if lines.begin(identity, summary | origin, restart=restart, is_live=bool(live)):
                changed = catalogue.resume(journal.done())
                if changed:
                    raise other_run(out, f"data ({changed} has changed, or is not among the sources)")
            earlier, began = len(lines), time.monotonic()
            if live:
                summary["dropped"] = _run_live(runner, plan, live, every, lines, on_done)
            if kinds[Kind.IMAGE] or kinds[Kind.SHARD]:
                runner.run(
                    plan, FileSource(lambda: own_entries(Kind.IMAGE, Kind.SHARD), plan, share, every), lines, on_done
                )
            if kinds[Kind.VIDEO]:
                plan = _for_videos(plan, runner, concurrency)
                runner.run(plan, FileSource(lambda: own_entries(Kind.VIDEO), plan, share, every), lines, on_done)
            seconds = time.monotonic() - began
            for entry in own_entries(Kind.VIDEO) if draw else ():
                log.info("Drawing %s", entry.name)
                draw_video(entry, lines, every)
            if labels:
                write_labels(labels, _predicted(own_entries(), every, lines), plan, lines.staging / LABELS)
            summary |= {"finished": True, "items": journal.count(failed=False), "failed": journal.count(failed=True)}
            summary |= {"seconds": round(seconds, 3), "items_per_s": round((len(lines) - earlier) / seconds, 3)}
            lines.finish(summary | origin)
    return summary | origin


def _check(sources: Sequence[str], every: int, labels: str | None) -> None:
    if not sources:
        raise InputError("no sources were given")
    if every < 1:
        raise InputError(f"--every is at least 1, not {every}")
    if labels is not None and labels not in FORMATS:
        raise InputError(f"--labels is {' or '.join(FORMATS)}, not {labels}")


def _for_videos(plan: PredictionPlan, runner: Runner, concurrency: int | None) -> PredictionPlan:
    in_flight = concurrency or _FRAMES_IN_FLIGHT * (1 if runner.ray else len(runner.urls))
    pace = dataclasses.replace(plan.pace, concurrency=min(plan.pace.concurrency, in_flight))
    server_decodes = not plan.tile and runner.fleet.serves(VIDEO_ENSEMBLE)  # tiles are cut from pixels
    codecs = _SENT_UNDECODED.get(plan.card.device, ()) if server_decodes else ()
    return dataclasses.replace(plan, pace=pace, server_codecs=codecs)


def _run_live(
    runner: Runner, plan: PredictionPlan, entry: Entry, every: int, lines: Lines, on_done: Callable[[int], object]
) -> int:
    """Until it is interrupted. Returns the number of frames that were dropped."""

    def on_answered(frame: Frame) -> None:
        lines.journal.save()  # the next frame may be long in coming
        if add_frame:
            add_frame(frame)

    video = LiveFrames(entry.location, every)
    with ExitStack() as stack:
        add_frame = stack.enter_context(drawn_video(entry, lines)) if plan.draws else None
        with suppress(KeyboardInterrupt):
            stack.enter_context(video)
            runner.run(plan, LiveSource(entry, video, on_answered), lines, on_done)
    return video.dropped


def _predicted(entries: Iterable[Entry], every: int, lines: Lines) -> Iterator[Predicted]:
    for entry in entries:
        for item in items_of(dataclasses.replace(entry, start=0), every=every):
            line = lines.journal.notes_at(entry.name, item.position)
            if line:
                yield item, line
