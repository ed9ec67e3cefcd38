"""Talks to a running server: single images, or whole data sets with their scores."""

from dalidet.client.async_detector import AsyncDetector
from dalidet.client.cameras.service.procedure import watch_cameras
from dalidet.client.comparison.procedure import compare
from dalidet.client.detector import Detector
from dalidet.client.predicting.procedure import predict
from dalidet.client.replaying.procedure import merge, replay
from dalidet.client.rpc.connection import Access
from dalidet.client.sizing.procedure import capacity
from dalidet.client.tracking.counting import Counter
from dalidet.client.tracking.tracker import Tracker
from dalidet.client.verification.procedure import verify
from dalidet.data.datasets.pack import pack
from dalidet.data.documents import Page
from dalidet.detections import Detections, Evaluation

__all__ = [
    "Access",
    "AsyncDetector",
    "Counter",
    "Detections",
    "Detector",
    "Evaluation",
    "Page",
    "Tracker",
    "capacity",
    "compare",
    "merge",
    "pack",
    "predict",
    "replay",
    "verify",
    "watch_cameras",
]
