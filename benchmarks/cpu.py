"""The default CPU ensemble beside the checkpoint in a plain PyTorch loop, one image at a time, turn by turn.

python benchmarks/cpu.py SHARDS
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import contenders
import machine
from alternatives.eager import EagerDetector
from load import caller
from photos import Photos

from dalidet.pipelines import Recipe, build_repository


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--images", type=int, default=24)
    options = parser.parse_args()
    recipe = Recipe(device="cpu")
    eager = EagerDetector(recipe.model, "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        files = [path.read_bytes() for path in Photos(options.shards, Path(scratch), options.images).paths]
        with contenders.triton(build_repository(recipe, Path(scratch) / "repository")) as (target, _):
            calls = {"dalidet": caller(target), "PyTorch loop": lambda file: eager([file])}
            seconds = dict.fromkeys(calls, 0.0)
            for turn, file in enumerate([files[0], *files]):
                for name, call in calls.items():
                    time.sleep(0.3)  # lets the other's threads stop spinning
                    began = time.monotonic()
                    call(file)
                    seconds[name] += time.monotonic() - began if turn else 0  # the first turn warms up
    per_image = {name: round(total / len(files), 3) for name, total in seconds.items()}
    report = {"machine": machine.describe(), "images": len(files), "seconds_per_image": per_image}
    (options.out / "cpu.json").write_text(json.dumps(report, indent=1) + "\n")
    print(per_image)


if __name__ == "__main__":
    main()
