"""Reads the results of releases 1 and 2 into today's journal, whose tables the caller has made.

Those releases kept a replay, finished or not, in `replay.sqlite`, and a prediction with its checksums in
`predict.sqlite`. Their `merge` wrote no journal.
"""

import json
import os
import re
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import xxhash

from dalidet.data.addresses import shown
from dalidet.errors import InputError
from dalidet.outputs import Outputs, checksum_of

_TABLES = {"replay": {"facts", "samples", "traffic", "pictures"}, "predict": {"unfinished", "lines", "written"}}
_NO_ARRAYS = (b"",) * 4


def import_unfinished(outputs: Outputs, journal: sqlite3.Connection) -> None:
    """Before a run in a claimed folder: takes over an unfinished run, and gives a finished one today's receipt."""
    path = outputs.folder / f"{outputs.command}.sqlite"
    if not _is_version_1(path):
        return
    with closing(sqlite3.connect(path)) as old, journal:
        if outputs.command == "predict":
            _copy_prediction(old, journal, outputs)
        elif not old.execute("SELECT 1 FROM facts WHERE name = 'finished'").fetchone():
            _copy_replay(old, journal)
        else:
            if outputs.receipt.exists():
                outputs.sign([path.name])
            return
    path.unlink()


def import_finished(path: Path, journal: sqlite3.Connection) -> None:
    """For reading: the replay at `path` or, where there is none, what `merge` left beside it."""
    if _is_version_1(path):
        with closing(sqlite3.connect(path)) as old:
            _copy_replay(old, journal)
    elif not path.exists() and path.with_name("metrics.json").exists():
        try:
            _copy_merged(path.parent, journal)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"the results in {path.parent} are damaged ({error!r:.200}); merge them again") from None


def _is_version_1(path: Path) -> bool:
    if path.is_file():
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as old:
            tables = {name for (name,) in old.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            return tables == _TABLES[path.stem] and old.execute("PRAGMA user_version").fetchone() == (1,)
    return False


def _copy_replay(old: sqlite3.Connection, journal: sqlite3.Connection) -> None:
    facts = {name: json.loads(value) for name, value in old.execute("SELECT * FROM facts")}
    if "identity" in facts:
        identity = facts["identity"]
        limit, member, ensemble, *tile = identity["options"]
        shards = identity["data"]
        identity["data"] = [
            shown(f"http://host/{name}").rpartition("/")[2] if size is None else name for name, size in shards
        ]
        identity["options"] = {"limit": limit, "member": member, "ensemble": ensemble, "tile": bool(tile)}
    if "finished" in facts:
        ending = facts["finished"]
        ends = zip(shards, ending.pop("glimpses") or [], strict=False)
        ending["shard_checksums"] = [None if crc is None else f"{size} {crc}" for (_, size), crc in ends]
        ending.setdefault("classes_given", False)
    _insert(journal, "facts", ((name, json.dumps(value)) for name, value in facts.items()))
    samples = old.execute("SELECT * FROM samples")
    _insert(
        journal, "records", ((shard, position, key.encode(), *rest, None) for shard, position, key, *rest in samples)
    )
    for table in ("traffic", "pictures"):
        _insert(journal, table, old.execute(f"SELECT * FROM {table}"))


def _copy_prediction(old: sqlite3.Connection, journal: sqlite3.Connection, outputs: Outputs) -> None:
    written = ((os.fsdecode(name), digest) for name, digest in old.execute("SELECT * FROM written"))
    intact = [name for name, digest in written if checksum_of(outputs.folder / name) == _as_checksum(digest)]
    outputs.sign(intact)
    for (identity,) in old.execute("SELECT identity FROM unfinished"):
        _insert(journal, "facts", [("identity", identity)])
        _insert(journal, "records", _lines_in(old))
        if _holds_only_its_lines(outputs.folder / "predictions.jsonl", old):
            outputs.sign(["predictions.jsonl"])  # so that it is written anew if its lines have lost a token
        (outputs.staging / "drawn").mkdir(parents=True, exist_ok=True)
        for name in intact:
            if name.startswith("drawn/"):
                (outputs.folder / name).replace(outputs.staging / name)


def _holds_only_its_lines(path: Path, old: sqlite3.Connection) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        texts = old.execute("SELECT text FROM lines WHERE NOT failed ORDER BY rowid")
        return all(text.startswith(file.read(len(text))) for (text,) in texts) and not file.read(1)


def _as_checksum(digest: bytes) -> str:
    return digest.hex() if len(digest) == 16 else f"link {digest.removeprefix(b'link').hex()}"


def _lines_in(old: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
    for file, position, stamp, failed, text in old.execute("SELECT * FROM lines ORDER BY rowid"):
        name, line = _without_tokens(os.fsdecode(file), text.decode().rstrip("\n"))
        key, checksum = name.encode(errors="surrogatepass"), xxhash.xxh3_64_intdigest(stamp.encode()) >> 1
        yield 0, position, key, checksum, "failed" if failed else None, 0, line, *_NO_ARRAYS, None


def _without_tokens(old_name: str, line: str) -> tuple[str, str]:
    """Those releases left a token in a URL's path or fragment. `#N` sets apart URLs of the same name."""
    url, number = re.split(r"(?=#\d+$)|$", old_name, maxsplit=1)
    if (name := shown(url) + number) == old_name:
        return name, line
    fields = json.loads(line)
    return name, json.dumps(fields | {"source": name + fields["source"].removeprefix(old_name)})


def _copy_merged(folder: Path, journal: sqlite3.Connection) -> None:
    """From its files in COCO's format, where the detections have the labels' numbers."""
    metrics, truth = (json.loads((folder / name).read_bytes()) for name in ("metrics.json", "ground_truth.json"))
    build, names = metrics["build"], {str(entry["id"]): entry["name"] for entry in truth["categories"]}
    own = build["class_names"]
    is_own = own.keys() <= names.keys() and all(own.get(key, f"class {key}") == name for key, name in names.items())
    ending = {
        "card": json.dumps(build if is_own else build | {"class_names": names}),
        "shards": metrics["data"]["shards"],
        "categories": None if is_own else names,
        "classes_given": False,
        "facts": metrics,
        "time": 0.0,
        "shard_checksums": [],
    }
    _insert(journal, "facts", [("finished", json.dumps(ending))])
    # A sample's shard and checksum are lost. The data's fingerprint stands in for the checksum, and below 0 says so.
    checksum = -1 - int(metrics["data"]["fingerprint"][:15], 16)
    rows = enumerate(_merged_samples(folder, truth))
    _insert(journal, "records", ((-1, position, key, checksum, *rest) for position, (key, *rest) in rows))


def _merged_samples(folder: Path, truth: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    labels = defaultdict(list)
    for entry in truth["annotations"]:
        labels[entry["image_id"]].append(entry)
    found: dict[Any, tuple[Any, ...]] = {one["id"]: (array("f"), array("f"), array("i")) for one in truth["images"]}

    def keep(entry: dict[str, Any]) -> None:  # in place of the dict, of which there may be millions
        boxes, scores, classes = found[entry["image_id"]]
        boxes.extend(_corners(entry))
        scores.append(entry["score"])
        classes.append(entry["category_id"])

    json.loads((folder / "detections.json").read_bytes(), object_hook=keep)
    failures = map(json.loads, (folder / "failures.jsonl").read_bytes().splitlines())
    failure = next(failures, None)  # in the order of the samples, each of which has no detections
    names = {str(image["file_name"]) for image in truth["images"]}
    for image in truth["images"]:
        own, key, error = labels[image["id"]], str(image["file_name"]), None
        if failure and not found[image["id"]][1] and _is_sample(key, failure["key"], names):
            key, error, failure = failure["key"], failure["error"], next(failures, None)
        notes = image | {name: [one[name] for one in own] for name in ("area", "iscrowd")}
        targets = array("f", (value for one in own for value in (*_corners(one), one["category_id"])))
        yield key.encode(errors="surrogatepass"), error, 0, json.dumps(notes), targets, *found[image["id"]], None


def _is_sample(file_name: str, key: str, file_names: set[str]) -> bool:
    """A packed sample's key is made from its file's name, with a number after it where that is taken."""
    stem = re.sub(r"[^A-Za-z0-9-]+", "_", Path(file_name).stem)[:64].strip("_") or "image"
    return key == file_name if key in file_names else bool(re.fullmatch(rf"{stem}(-\d+)*", key))


def _corners(entry: dict[str, Any]) -> tuple[float, ...]:
    x, y, width, height = entry["bbox"]
    return x, y, x + width, y + height


def _insert(journal: sqlite3.Connection, table: str, rows: Iterable[tuple[Any, ...]]) -> None:
    for row in rows:
        journal.execute(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
