"""`compare`: from two folders to a verdict, a page and a few lines of Markdown."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dalidet.client.comparison.labelled import compare_replays
from dalidet.client.comparison.page import write_comparison_page
from dalidet.client.comparison.sides import Side
from dalidet.client.comparison.unlabelled import Output, compare_predictions
from dalidet.client.comparison.wording import markdown
from dalidet.client.predicting.sink import SUMMARY
from dalidet.client.report.files import write_json
from dalidet.client.runs.journal import JOURNAL_NAME, unfinished_journal
from dalidet.data.classes import read_numbering
from dalidet.data.store import Shards, find_shards
from dalidet.errors import InputError
from dalidet.outputs import Outputs, claim

log = logging.getLogger(__name__)

_RESULTS = ("compare.json", "report.html", "summary.md")

DEFAULT_MAX_DROP = 0.01


def compare(
    base: str | Path,
    new: str | Path,
    out: str | Path,
    *,
    max_drop: float | None = None,
    gated: Sequence[str] = (),
    strict: bool = False,
    classes: str | Path | None = None,
    shards: Shards = (),
) -> dict[str, Any]:
    """Writes `compare.json`, `report.html` and `summary.md` to `out`, and returns what `compare.json` holds.

    The options are those of `dalidet compare`; `gated` lists the names given with `--class`. Only the outcome
    `passed` makes `passed` true. Two predictions have neither; `strict` demands a verdict, and so refuses them.
    """
    base, new, out = Path(base), Path(new), Path(out)
    discard_results(out)
    gated = [gated] if isinstance(gated, str) else gated
    if max_drop is not None and not 0 <= max_drop < 1:
        raise InputError(
            f"--max-drop is from 0 to below 1, as ap in metrics.json is; 1 point is 0.01, not {max_drop:g}"
        )
    kinds = _kind_of(base), _kind_of(new)
    if kinds[0] != kinds[1]:
        raise InputError(f"{base} holds a {kinds[0]} and {new} a {kinds[1]}; compare two of one kind")
    if base.samefile(new):
        raise InputError(f"{base} is given as both the base and the new run")
    if kinds[0] == "prediction" and (max_drop is not None or gated or strict or classes or shards):
        raise InputError(
            "predictions have no labels, so --max-drop, --class, --strict, --classes and --shards need replays"
        )
    numbering, moved = read_numbering(classes) if classes else None, find_shards(shards) if shards else None
    with claim(out, "compare", _RESULTS) as results:
        if kinds[0] == "prediction":
            result, galleries = compare_predictions(Output.load(base), Output.load(new))
        else:
            allowed = DEFAULT_MAX_DROP if max_drop is None else max_drop
            result, galleries = compare_replays(
                Side.load(base),
                Side.load(new),
                max_drop=allowed,
                gated=gated,
                numbering=numbering,
                shards=moved,
            )
        with results.publishing(_RESULTS) as scratch:
            write_comparison_page(scratch / "report.html", result, galleries)
            (scratch / "summary.md").write_text(markdown(result), encoding="utf-8", errors="backslashreplace")
            write_json(scratch / "compare.json", result.as_json())
    for warning in result.warnings:
        log.warning("%s", warning)
    return result.as_json()


def discard_results(out: Path) -> None:
    """Removes an earlier comparison, so that one which cannot run leaves no verdict behind. The user's files stay."""
    if Outputs(out, "compare").receipt.exists():
        with claim(out, "compare") as results:
            results.remove([name for name in _RESULTS if not results.unproven([name])])


def _kind_of(folder: Path) -> str:
    if any(
        path.is_file()
        for path in (folder / JOURNAL_NAME, folder / "metrics.json", unfinished_journal(folder, "replay"))
    ):
        return "replay"
    if (folder / SUMMARY).is_file():
        return "prediction"
    found = "holds no results of theirs" if folder.is_dir() else "is not a folder"
    raise InputError(f"compare takes the --out folders of replay, merge or predict, and {folder} {found}")
