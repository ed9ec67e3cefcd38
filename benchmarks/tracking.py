"""The HOTA of dalidet's tracker beside that of the ByteTrack of `trackers`, on the same detections.

    python benchmarks/tracking.py PYTHON FOLDER:RATE ...

Each FOLDER is a sequence in MOTChallenge's layout, with gt/gt.txt and det/yolov8n.txt, of RATE frames a second.
`trackers` needs NumPy 2, so PYTHON is that of another environment, with: pip install trackers==2.6.1 trackeval
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dalidet.client import Detections, Tracker
from dalidet.thresholds import Thresholds

JUDGE = Path(__file__).parent / "alternatives" / "bytetrack.py"
DETECTIONS = "det/yolov8n.txt"
MIN_SCORES = (0.5, 0.25, 0.1)


def frames_of(path: Path, count: int) -> list[NDArray[np.float64]]:
    """For each frame, rows of id, x1, y1, x2, y2 and score."""
    rows = np.loadtxt(path, delimiter=",", usecols=range(7))
    rows[:, 4:6] += rows[:, 2:4]
    return [rows[rows[:, 0] == number, 1:] for number in range(1, count + 1)]


def tracked(frames: list[NDArray[np.float64]], rate: float, min_score: float) -> list[list[list[float]]]:
    """For each frame, the id and box of each detection that `predict --track` would write with an id."""
    tracker, written = Tracker(thresholds=Thresholds(min_score)), []
    for number, rows in enumerate(frames):
        found = Detections(
            rows[:, 1:5].astype(np.float32), rows[:, 5].astype(np.float32), np.zeros(len(rows), np.int32)
        )
        shown = tracker.update(found, number / rate).above(min_score)
        written.append([[one.track_id, *one.box_xyxy.tolist()] for one in shown if one.track_id is not None])
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("sequences", nargs="+")
    arguments = parser.parse_args()
    for sequence in arguments.sequences:
        name, _, rate = sequence.rpartition(":")
        folder = Path(name)
        count = len(list((folder / "img1").iterdir()))
        for every in (1, 3):
            frames, truth = (frames_of(folder / file, count)[::every] for file in (DETECTIONS, "gt/gt.txt"))
            task = {
                "rate": float(rate) / every,
                "detections": [rows[:, 1:].tolist() for rows in frames],
                "truth": [rows[:, :5].tolist() for rows in truth],
                "tracks": {f"dalidet at {least}": tracked(frames, float(rate) / every, least) for least in MIN_SCORES},
            }
            scores = subprocess.check_output([arguments.python, JUDGE], input=json.dumps(task), text=True)
            print(f"{folder.name}, --every {every}: {scores.splitlines()[-1]}")


if __name__ == "__main__":
    main()
