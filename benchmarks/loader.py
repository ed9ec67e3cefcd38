"""The loader beside the usual ways to feed PyTorch from shards.

    python benchmarks/loader.py SHARDS [--out benchmarks/results/loader.json]

SHARDS is a folder from `dalidet pack`. The work is the same for all: shuffle, decode, letterbox to the default canvas,
normalise, and deliver pixels and padded boxes on the GPU. An alternative's fastest tuning stands for it.
"""

import argparse
import functools
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import machine
import torch
from alternatives.loaders import Batches, dali_reader, pillow_loader

from dalidet.builds.card import Card
from dalidet.data.store import find_shards
from dalidet.loader import Loader
from dalidet.loader.loader import card_for
from dalidet.pipelines import Recipe

CORES = len(os.sched_getaffinity(0))


def ours(shards: list[str], card: Card, batch_size: int, *, recipe: Recipe | Path) -> Batches:
    with Loader(shards, recipe, batch_size=batch_size, shuffle=True) as loader:
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            yield batch.images, batch.targets


def timed(batches: Iterator[tuple[torch.Tensor, torch.Tensor]], seconds: float) -> tuple[float, float]:
    """Images a second, and CPU seconds for each."""
    images, started, cpu_before = 0, time.monotonic(), machine.cpu_seconds(os.getpid())
    while time.monotonic() - started < seconds:
        pixels, targets = next(batches)
        float(pixels[:, :, -1, -1].sum() + targets.sum())  # waits until the batch is really there
        images += len(pixels)
    return images / (time.monotonic() - started), (machine.cpu_seconds(os.getpid()) - cpu_before) / images


def linked(shards: list[str], folder: Path, count: int) -> list[str]:
    """At least `count` shards, so that every worker has its own and an epoch is long."""
    paths = []
    for index, shard in zip(range(max(count, len(shards))), itertools.cycle(map(Path, shards))):
        for suffix in (".idx", ".tar"):
            (path := folder / f"{index:05d}{suffix}").symlink_to(shard.with_suffix(suffix))
        paths.append(str(path))
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "loader.json")
    parser.add_argument("--model-repository", type=Path, help="take the recipe from this build")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=5.0)
    options = parser.parse_args()
    recipe = options.model_repository or Recipe()
    card = card_for(recipe, "")
    contenders: dict[str, tuple[Callable[..., Batches], Iterable[dict[str, object]]]] = {
        "dalidet": (functools.partial(ours, recipe=recipe), [{}]),
        "DALI's reader": (dali_reader, [{"threads": min(8, CORES)}]),
        "webdataset and Pillow": (pillow_loader, [{"normalise_on": "device"}, {"normalise_on": "workers"}]),
    }
    runs: list[dict[str, object]] = []
    report = {"machine": machine.describe(), "canvas_hw": card.preprocessing.canvas_hw, "precision": card.precision}
    report |= {"batch_size": options.batch_size, "seconds": options.seconds, "runs": runs}
    with tempfile.TemporaryDirectory() as folder:
        shards = linked(find_shards(options.shards), Path(folder), 8 * CORES)
        for name, (start, tunings) in contenders.items():
            for tuning in tunings:
                batches = start(shards, card, options.batch_size, **tuning)
                next(batches)
                timed(batches, options.seconds / 3)  # warms up, and uses up what was fetched ahead
                rate, cpu_s = timed(batches, options.seconds)
                batches.close()
                runs.append(
                    {"name": name, **tuning, "images_per_s": round(rate, 1), "cpu_s_per_image": round(cpu_s, 6)}
                )
                print(runs[-1], flush=True)
                options.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
