"""Replaces the pack in a folder, so that no reader takes shards of two packs, or some of one, for a data set."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dalidet.data.store import UNFINISHED_PACK
from dalidet.files import scratch_beside, sole_writer
from dalidet.outputs import Outputs


@contextmanager
def replacing_pack(out: Path, shards: Sequence[Path]) -> Iterator[Path]:
    """A folder to write `shards` in. Before and after, it raises `InputError` if a file of the user's is in the way."""
    outputs = Outputs(out, "pack", "delete it if it is an old or damaged shard or index, or choose another --out")
    with sole_writer(out), scratch_beside(outputs.receipt) as new:
        outputs.check(_names_in(out, shards))
        yield new
        outputs.publish(new, _names_in(out, shards), marker=UNFINISHED_PACK)


def _names_in(out: Path, shards: Sequence[Path]) -> list[str]:
    """Of the new shards, of every tar that is there, and of their indexes, which leave first and arrive last."""
    stems = sorted({shard.stem for shard in (*shards, *out.glob("*.tar"))})
    return [stem + suffix for stem in stems for suffix in (".idx", ".tar")]
