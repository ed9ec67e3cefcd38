"""No secret of an address is shown, stored or logged."""

import http.server
import random
import socket
import threading
from contextlib import contextmanager

import pytest

from dalidet import InputError
from dalidet.data.addresses import STREAM_SCHEMES, shown, without_secrets
from dalidet.data.remote import retries
from dalidet.data.remote.files import read_file
from dalidet.data.video.live import open_feed
from tests.support.servers import dalidet

KEY = "live_4471_Xq9TzWk2Lm0Rv8"


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("tcp://host/live?user=me@corp&token=SECRET", "tcp://host/live"),
        ("tcp://10.0.0.1:5000/live?token=a@b", "tcp://10.0.0.1:5000/live"),
        ("rtsp://me:a/b?c@d@host/door?token=e", "rtsp://host/door"),
        ("rtsp://me@corp.com:p@ss@[::1]:554/door", "rtsp://[::1]:554/door"),
        ("rtsp://me:12/34@host/door", "rtsp://...@host/door"),
        ("rtsp://me:12/a?b=c@host", "rtsp://..."),  # or the host "me", with "c@host" in its query
        ("rtsp://host/user=me&password=s&/cret&channel=1", "rtsp://host/user=me&password=...&channel=1"),
        (
            "rtsp://host/user=me_password=s_channel=2_stream=0.sdp",
            "rtsp://host/user=me_password=..._channel=2_stream=0",
        ),
        ("rtsp://host/realmonitor?pin=1234&channel=3&subtype=0", "rtsp://host/realmonitor?channel=3&subtype=0"),
        ("rtsp://host/h264Preview_01_main", "rtsp://host/h264Preview_01_main"),
        ("rtsp://host/live/key=SECRET", "rtsp://host/live/key=..."),
        ("RTMP://host/live/key", "RTMP://host/live/..."),
        ("rtmps://host/key", "rtmps://host/..."),
        ("rtmp://host/live?token=a/key", "rtmp://host/..."),
        ("srt://host:9000?passphrase=SECRET&mode=caller", "srt://host:9000"),
        ("udp://@239.0.0.1:1234", "udp://239.0.0.1:1234"),
        ("https://me:a/b@host/a.jpg#token", "https://host/a.jpg"),
        ("https://host/a.mp4;jsessionid=SECRET", "https://host/a.mp4;jsessionid=..."),
        ("https://host/exp=1~hmac=SECRET/a.tar.gz", "https://host/exp=1~hmac=.../a.tar.gz"),
        ("http://store:9000/a.mp4?user=me@corp/1&sig=SECRET", "http://store:9000/a.mp4"),
        ("rtsp:/me:SECRET@host/door", "rtsp:/host/door"),
        ("s3://ID:SEC/RET@bucket/a.tar?X-Amz-Signature=SECRET", "s3://bucket/a.tar"),
        *((name, name) for name in ("s3://b/a?.tar", "gs://b/me@corp/a", "http://store:9000/a@2x.png", "a:b@c?d#e")),
        *((name, name) for name in ("https://host/me@corp/key=1/a.jpg", "/dev/video0", "photos/token=1.jpg")),
    ],
)
def test_worked_examples(address, expected):
    assert shown(address) == expected


def test_no_part_of_any_secret_is_shown():
    """Secrets are made of punctuation, and of letters and digits that occur nowhere else."""
    chance, own = random.Random(0), "QXZqz789é"

    def secret(punctuation):
        letters = chance.choices(own + punctuation, k=chance.choice([0, 1, 3, 8, 30]))
        return "".join(chance.sample([*letters, chance.choice(own)], len(letters) + 1))

    for _ in range(20_000):
        scheme = chance.choice([*STREAM_SCHEMES, "http://", "https://", "ftp://", "RTSP://"])
        host = chance.choice(["cam", "cam.example", "10.0.0.1", "[::1]"]) + chance.choice(["", ":554"])
        user = chance.choice(["", f"{chance.choice(['me', 'j.doe', 'me@corp.com'])}:{secret('/@:?#&=%+ !')}@"])
        name = chance.choice(["token", "passphrase", "user=me@corp&sig", "X-Amz-Credential", "a"])
        query = chance.choice(["", f"?{name}={secret('/@:?#&=%+.')}"])
        paths = [f"/live/{secret('/@:-_=')}"] if scheme.startswith("rtmp") else ["/door/1.jpg"]
        if scheme.startswith("rtsp"):
            paths.append(f"/user=me&password={secret('/@:&=_')}&channel=1")
        address = scheme + user + host + chance.choice(paths) + query
        name = shown(address)
        assert not set(own) & set(name.partition("/live/...")[0]), (address, name)
        assert len(name.partition("/live/...")[2]) in (0, 4), (address, name)
        if address.count("@") == bool(user) and not set("/?#") & set(user):
            assert name.startswith(scheme + host), (address, name)


@pytest.mark.parametrize(
    "pattern",
    [
        "rtsp://me:pw@host/Streaming/Channels/{}01",
        "rtsp://me:pw@host:554/cam/realmonitor?channel={}&subtype=0",
        "rtsp://host/axis-media/media.amp?camera={}",
        "rtsps://10.0.0.1:7441/5nPr7RCmueGTKMP{}?enableSrtp",
        f"rtmp://host/live/{KEY}{{}}",
        f"srt://host:9000?streamid={KEY}{{}}&passphrase=pw",
    ],
)
def test_cameras_stay_apart(pattern):
    names = {shown(pattern.format(number)) for number in range(8)}
    assert len(names) == 8
    assert not [name for name in names if "pw" in name or "Xq9" in name or "5nPr" in name]


def test_nothing_that_is_shown_depends_on_a_password_or_a_short_key():
    for pattern in ("rtsp://me:{}@host/a", "rtsp://host/password={}", "https://host/pwd={}/a.jpg"):
        assert shown(pattern.format(KEY)) == shown(pattern.format(KEY[::-1]))
    assert shown("rtmp://host/live/1234") == shown("rtmp://host/live/4321")


def test_a_librarys_message_loses_the_secrets_of_its_addresses():
    text = 'Could not connect to "https://me:SECRET@host/a?sig=SECRET", nor to http://proxy/.'
    assert without_secrets(text) == 'Could not connect to "https://host/a", nor to http://proxy/.'


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("tcp://127.0.0.1:{}/live?user=me@corp&token=SECRET", "Connection refused"),
        ("rtmp://127.0.0.1:{}/live/SECRET", "Connection refused"),
        ("rtsp://me:SECRET@SECRET@127.0.0.1:{}/door", "Connection refused"),
        ("rtsp://me:SECRET/SECRET@127.0.0.1:{}/door", "write / as %2F"),
    ],
)
def test_predict_writes_no_secret_of_a_stream(server, closed_port, tmp_path, address, cause):
    done = dalidet("predict", address.format(closed_port), "--out", tmp_path, "--url", server.grpc_url)
    written = b"".join(path.name.encode() + path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (done.status, cause in done.err, f"127.0.0.1:{closed_port}".encode() in written) == (1, True, True)
    assert b"SECRET" not in written + (done.out + done.err).encode()


def test_ffmpeg_itself_prints_no_address(closed_port, capfd):
    with pytest.raises(InputError), open_feed(f"rtmp://127.0.0.1:{closed_port}/live/SECRET"):
        pass
    assert capfd.readouterr() == ("", "")


@contextmanager
def answering(template):
    """A web server that repeats the request's path and query in its answer."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(template.format(self.path).encode() + b"\r\n\r\n")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("HTTP/1.0 403 No access to {}", "HTTP Error 403: Forbidden"),
        ("HTTP/1.0 503 Busy with {}", "HTTP Error 503: Service Unavailable"),
        ("HTTP/1.0 302 Found\r\nLocation: other:{}", "HTTP Error 302: Found"),
        ("What is {}", "the answer is not HTTP"),
    ],
)
def test_a_web_servers_words_are_not_repeated(answer, cause, caplog, monkeypatch):
    monkeypatch.setattr(retries, "_DELAYS_S", [0])
    with answering(answer) as site, pytest.raises(InputError) as caught:
        read_file(f"{site}/a.jpg?sig=SECRET", 9)
    assert str(caught.value) == f"cannot read {site}/a.jpg: {cause}"
    assert "SECRET" not in caplog.text


def test_a_bucket_with_keys_in_its_address_is_refused_without_them():
    with pytest.raises(InputError, match=r"^s3://bucket/a\.jpg does not start with a bucket's name"):
        read_file("s3://ID:SEC/RET@bucket/a.jpg", 9)


@pytest.mark.parametrize(
    "command",
    [
        ["detect", "{}"],
        ["pack", "{}", "--out", "out"],
        ["replay", "{}", "--out", "out"],
        ["gateway", "--url", "{}"],
    ],
    ids=lambda command: command[0],
)
def test_an_address_in_the_wrong_place_is_refused_without_its_secrets(command, closed_port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = dalidet(*(word.format(f"rtsp://me:SECRET@127.0.0.1:{closed_port}/a?u=b@c&t=SECRET") for word in command))
    assert (done.status, "SECRET" in done.out + done.err) == (2, False), done.err


def test_a_detector_refuses_an_address_without_its_secrets(detector):
    with pytest.raises(InputError, match=r"^https://host/a\.jpg is an address"):
        detector.detect("https://me:SECRET@host/a.jpg?token=SECRET")
