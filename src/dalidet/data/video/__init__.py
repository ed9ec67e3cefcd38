"""Videos as upright RGB frames, from files and back to a file, and the packets of live sources.

PyAV is imported on first use, so that this module loads without the `video` extra.
"""

from dalidet.data.video.file import frames, holds_video, is_video, stream_name
from dalidet.data.video.frame import Frame
from dalidet.data.video.live import is_live
from dalidet.data.video.writer import VideoWriter

__all__ = [
    "Frame",
    "VideoWriter",
    "frames",
    "holds_video",
    "is_live",
    "is_video",
    "stream_name",
]
