"""A camera on loopback whose scene follows the clock, so that every true crossing is known.

`python -m tests.support.data.scenes PORT RATE PERIOD_S` runs one until it is killed.
"""

import contextlib
import itertools
import socket
import sys
import threading
import time
from fractions import Fraction

import av
import numpy as np

SIZE_HW = (64, 96)
LINE = [[48, 0], [48, 64]]


def scene(utc_s, period_s, size_hw=SIZE_HW):
    """In each period a white square comes from the left, passes `LINE` at a quarter of it, and is gone at a half."""
    picture, scale = np.zeros((*size_hw, 3), np.uint8), size_hw[0] / SIZE_HW[0]
    if (way := utc_s % period_s / (period_s / 2)) < 1:
        left, top, side = (round(scale * value) for value in (72 * way, 20, 24))
        picture[top : top + side, left : left + side] = 255
    return picture


class SceneCamera:
    """Sends H.264 and sound as MPEG-TS over TCP, to any number of viewers. Its attributes may change while it runs."""

    def __init__(self, port=0, *, rate=20, period_s=4.0, picture=scene):
        self.rate, self.period_s, self.picture = rate, period_s, picture
        self.size_hw, self.is_frozen, self.viewers = SIZE_HW, False, 0
        self._listener, self._closed = socket.create_server(("127.0.0.1", port)), threading.Event()
        self.port = self._listener.getsockname()[1]
        self.url = f"tcp://127.0.0.1:{self.port}"
        threading.Thread(target=self._serve, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._closed.set()
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._play, args=[self._listener.accept()[0]], daemon=True).start()
                self.viewers += 1

    def _play(self, viewer):
        pipe = _Pipe(viewer)
        with (
            viewer,
            av.open(
                pipe, "w", "mpegts", container_options={"flush_packets": "1", "max_interleave_delta": "1"}
            ) as muxer,
        ):
            video, sound = muxer.add_mux_stream("h264", width=96, height=64), muxer.add_stream("mp2", 32000)
            encoder, began_s, samples = None, time.monotonic(), 0
            for number in itertools.count():
                if self._closed.wait(began_s + number / self.rate - time.monotonic()) or pipe.is_broken:
                    return
                if not encoder or (encoder.height, encoder.width) != self.size_hw:
                    encoder = self._encoder()
                if not self.is_frozen:
                    rgb = self.picture(time.time(), self.period_s, (encoder.height, encoder.width))
                    frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
                    frame.pts = number
                    for packet in encoder.encode(frame):
                        packet.stream = video
                        muxer.mux(packet)
                while samples < 32000 * (number + 1) / self.rate:
                    silence = av.AudioFrame.from_ndarray(np.zeros((1, 2304), np.int16), "s16", "stereo")
                    silence.sample_rate, silence.pts, samples = 32000, samples, samples + 1152
                    muxer.mux(sound.encode(silence))

    def _encoder(self):
        encoder = av.CodecContext.create("libx264", "w")
        encoder.height, encoder.width = self.size_hw
        encoder.pix_fmt, encoder.time_base, encoder.gop_size = "yuv420p", Fraction(1, self.rate), self.rate
        encoder.options = {"tune": "zerolatency", "preset": "ultrafast", "threads": "1"}
        return encoder


class _Pipe:
    """It never raises, since PyAV would print the traceback."""

    def __init__(self, viewer):
        self._viewer, self.is_broken = viewer, False

    def write(self, data):
        try:
            self._viewer.sendall(data)
        except OSError:
            self.is_broken = True
        return len(data)


if __name__ == "__main__":
    SceneCamera(int(sys.argv[1]), rate=int(sys.argv[2]), period_s=float(sys.argv[3]))
    threading.Event().wait()
