"""Videos that are written for the tests, and RTSP and web cameras on loopback."""

import base64
import contextlib
import http.server
import io
import itertools
import re
import socket
import struct
import threading
import time
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from dalidet import InputError
from dalidet.data.video import frames

ENCODERS = {
    "h264": ("libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=10:scenecut=0:open-gop=1:threads=1"}),
    "h265": (
        "libx265",
        {"preset": "ultrafast", "x265-params": "bframes=3:b-adapt=0:keyint=10:open-gop=1:log-level=none:pools=none"},
    ),
    "vp9": ("libvpx-vp9", {"g": "10", "deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "0"}),
}
TIMES_MS = [0, *itertools.accumulate([40, 20, 100, 33, 67] * 6)][:30] + [1700 + 40 * step for step in range(6)]


def numbered(number, height=64, width=96):
    """The top half shows `number` in eight bars. The noise below gives every frame some weight in the file."""
    picture = np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)
    picture[: height // 2] = np.repeat(np.unpackbits(np.uint8([number])) * 255, width // 8)[:, None]
    return picture


def number_in(rgb):
    bar = rgb.shape[1] // 8
    return int(np.packbits(rgb[8, bar // 2 :: bar, 1] > 127)[0])


def write_video(
    path, codec="h264", *, pictures=None, times_ms=TIMES_MS, encoding=None, prepare=lambda _: None, **container_options
):
    """With B-frames, open GOPs and a variable rate."""
    encoder, options = ENCODERS[codec][0], encoding or ENCODERS[codec][1]
    pictures = pictures or [av.VideoFrame.from_ndarray(numbered(number), "rgb24") for number in range(len(TIMES_MS))]
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(encoder, 25, options)
        stream.width, stream.height = pictures[0].width, pictures[0].height
        stream.codec_context.time_base = Fraction(1, 1000)
        prepare(stream)
        for picture, time_ms in zip(pictures, times_ms, strict=False):
            picture.pts, picture.time_base = time_ms, Fraction(1, 1000)
            container.mux(stream.encode(picture))
        container.mux(stream.encode(None))
    return path


def flat(colour, matrix, red, blue, *, bits=8, is_full=False, side=64):
    """A picture of one colour, encoded by the standard's own formulas, and the `prepare` that tags it so."""
    luma = np.dot(colour, [red, 1 - red - blue, blue])
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    levels = [luma, *(128 + chroma)] if is_full else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    picture = av.VideoFrame(side, side, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, level in zip(picture.planes, levels, strict=True):
        np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = round(level * 2 ** (bits - 8))

    def tag(stream):
        stream.pix_fmt = picture.format.name
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + is_full

    return picture, tag


@contextlib.contextmanager
def camera(port=0, first=0):
    """Yields its port. Sends one client `numbered` frames from `first` on, 100 a second, as H.264 over RTSP."""
    stopped = threading.Event()

    def serve():
        while not stopped.is_set():
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                client.settimeout(5)
                if _negotiate(client):
                    _play(client, first, stopped)

    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.settimeout(0.05)
        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield listener.getsockname()[1]
        finally:
            stopped.set()
            thread.join(10)


def _negotiate(client):
    description = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
    while request := client.recv(4096).decode():
        body = description if request.startswith("DESCRIBE") else ""
        status = "401 Unauthorized" if "/locked" in request else "200 OK"
        headers = [re.search(r"CSeq: \d+", request)[0], "Session: 1", f"Content-Length: {len(body)}"]
        if request.startswith("SETUP"):
            headers.append("Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
        client.sendall("\r\n".join([f"RTSP/1.0 {status}", *headers, "", body]).encode())
        if request.startswith("PLAY"):
            return True
    return False


def _play(client, first, stopped):
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.framerate = 96, 64, "yuv420p", 100
    encoder.options = {"tune": "zerolatency", "preset": "ultrafast", "threads": "1"}
    sequence = itertools.count()
    for index in itertools.count():
        picture = av.VideoFrame.from_ndarray(numbered((first + index) % 256), "rgb24")
        units = re.split(b"\0?\0\0\1", bytes(encoder.encode(picture)[0]))[1:]
        for unit in units:
            header = struct.pack(">BBHII", 0x80, 96 | 0x80 * (unit is units[-1]), next(sequence), 900 * (index + 1), 1)
            client.sendall(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)
        if stopped.wait(0.01):
            return


STEADY = {
    "libx264": {"x264-params": "bframes=2:b-adapt=0:keyint=10:scenecut=0:threads=1:asm=0"},  # its AVX-512 varies
    "libx265": {"preset": "ultrafast", "x265-params": "bframes=2:keyint=10:scenecut=0:log-level=none:pools=none"},
    "mpeg2video": {"bf": "2", "g": "12", "sc_threshold": "1000000000"},
    "mpeg4": {"bf": "2", "g": "12", "sc_threshold": "1000000000", "threads": "1"},
}


def write_steady(path, encoder="libx264", *, counts=(40,), first=0, prepare=lambda _: None, kind=None, **options):
    """`numbered` frames at 25 a second from tick `first` on. Each of `counts` is a stream, and shows 100 more."""
    with av.open(str(path), "w", format=kind, container_options=options) as container:
        streams = [container.add_stream(encoder, 25, STEADY.get(encoder), width=96, height=64) for _ in counts]
        for stream in streams:
            stream.pix_fmt = "yuvj420p" if encoder == "mjpeg" else "yuv420p"
            prepare(stream)
        for number in range(max(counts) + 1):
            for index, (stream, count) in enumerate(zip(streams, counts, strict=True)):
                picture = av.VideoFrame.from_ndarray(numbered(100 * index + number), "rgb24")
                picture.pts = first + number
                if number <= count:
                    container.mux(stream.encode(picture if number < count else None))
    return path


def with_aspect(aspect):
    return lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", aspect)


def read_all(path):
    """The frames, and the failure."""
    found = []
    try:
        found.extend(frames(path))
    except InputError as error:
        return found, str(error).removeprefix(f"{path} ")
    return found, None


@contextlib.contextmanager
def web_camera(parts, content_type, *, pause_s=0.02, password=None):
    """Yields its address. Sends each client what `parts()` yields, with no length."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            expected = password and f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"
            is_refused = expected and self.headers["Authorization"] != expected
            self.send_response(401 if is_refused else 200)
            self.send_header(*("WWW-Authenticate", 'Basic realm="a"') if is_refused else ("Content-Type", content_type))
            self.end_headers()
            with contextlib.suppress(OSError):
                for part in () if is_refused else parts():
                    self.wfile.write(part)
                    time.sleep(pause_s)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def jpeg_parts():
    for number in itertools.count():
        Image.fromarray(numbered(number % 256)).save(file := io.BytesIO(), "JPEG")
        yield b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + file.getvalue() + b"\r\n"
