"""Shows an address without its secrets.

People paste passwords without percent-encoding them, so an address may have several readings. A part is shown only
if it is no secret in any of them.
"""

import hashlib
import re

STREAM_SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "rtmps://", "rtp://", "srt://", "udp://", "tcp://")

_HIDDEN = "..."
_SCHEME = r"(?:[a-z][a-z0-9+.-]*://|(?:https?|rt[sm]ps?|rtp|srt|udp|tcp|s3|gs):/)"  # `Path` leaves one slash of two
_HOST = re.compile(r"(?:\[[\w:.%]+\]|[\w.-]*)(?::\d{1,5})?(?=[/?#]|\Z)")
_NO_USERS_NAME = re.compile(r"(?:\d+\.\d+\.\d+\.\d+|localhost)(?![\w.-])|\[[\d:]")
_NAMED_SECRET = re.compile(
    r"(?:pass(?:word|wd|phrase|code)?|pwd|token|secret|sig(?:nature)?|auth|hmac|credentials?|sessionid"
    r"|(?:api|access|auth|stream)[_-]?key)=",
    re.IGNORECASE,
)
_CAMERAS_SECRET = re.compile(rf"{_NAMED_SECRET.pattern}|(?:key|pin|ps?w)=", re.IGNORECASE)
# Recorders tell their cameras apart by these.
_CAMERA_NUMBER = re.compile(
    r"[?&;_](?:channel|chn?|camera|cam|subtype|stream|profile|track)(?:_?id|no)?=\d{1,3}(?=[&;_]|\.sdp|\Z)",
    re.IGNORECASE,
)
_RANDOM_WORD = re.compile(r"[^\W_]{16}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-", re.IGNORECASE)


def shown(address: str) -> str:
    """The name for messages and results: without user, password, query, tokens and stream key. A path is unchanged."""
    if not (found := re.match(rf"\s*({_SCHEME})(.*)", address, re.IGNORECASE | re.DOTALL)):
        return address
    prefix, rest = found.groups()
    scheme = prefix.partition(":")[0].lower()
    if scheme in ("s3", "gs"):
        return prefix + _in_bucket(rest)
    is_web = scheme in ("http", "https")
    hosts = _possible_hosts(rest, is_web=is_web)
    if not hosts:
        return prefix + _HIDDEN
    host, doubtful = hosts[-1], rest[hosts[0].start() : hosts[-1].start()]
    named = _NAMED_SECRET if is_web else _CAMERAS_SECRET
    if doubtful and (scheme.startswith("rtmp") or re.search("[?#]", doubtful) or named.search(doubtful)):
        return prefix + _HIDDEN  # in one reading the last host is part of a key or token
    path = _web_path if is_web else _rtmp_path if scheme.startswith("rtmp") else _stream_path
    return prefix + (f"{_HIDDEN}@" if doubtful else "") + host[0] + path(rest[host.end() :])


def is_address(text: str) -> bool:
    return bool(re.match(rf"\s*{_SCHEME}", text, re.IGNORECASE))


def without_secrets(text: str) -> str:
    """A library's message, with each address in it as `shown` gives it."""
    return re.sub(rf"(?i)\b{_SCHEME}\S*[^\s'\",.:;)]", lambda found: shown(found[0]), text)


def has_host(address: str) -> bool:
    """Whether a host stands where libraries look for it. None does if the password has a bare `/`, `?` or `#`."""
    authority = re.split("[/?#]", address.partition("://")[2])[0]
    return bool(_HOST.match(authority.rpartition("@")[2]))


def _possible_hosts(rest: str, *, is_web: bool) -> list[re.Match[str]]:
    """Each host that `rest` may be meant to name, with all before it taken for a user and password."""
    hosts: list[re.Match[str]] = []
    for start in (0, *(found.end() for found in re.finditer("@", rest))):
        host = _HOST.match(rest, start)
        if host and (not hosts or _may_follow_password(rest[:start], rest[host.end() :], is_web=is_web)):
            hosts.append(host)
            if _NO_USERS_NAME.match(host[0]):
                break
    return hosts


def _may_follow_password(before: str, after: str, *, is_web: bool) -> bool:
    has_password = bool(re.match(r"[^/?#]*:", before))
    if is_web:  # as in /photo@2x.jpg, and /photo.jpg?user=me@example.com/1
        return has_password and after.startswith("/") and not re.match(r"[^@]*/[^@]*\.\w+\?", before)
    return has_password or "?" not in before


def _in_bucket(rest: str) -> str:
    """A question mark may be part of a key or a glob, so only a query with a secret is left out."""
    rest = re.sub(r"^[^/]*[:@](.*@)?", "", rest, flags=re.DOTALL)
    key, _, query = rest.partition("?")
    return key if _NAMED_SECRET.search(query) else rest


def _web_path(rest: str) -> str:
    """A file's suffix stays, since it tells the file's kind."""

    def without_token(segment: str) -> str:
        if not (name := _NAMED_SECRET.search(segment)):
            return segment
        suffix = re.search(r"(\.tar)?(\.\w{2,4})?\Z", segment[name.end() :])
        assert suffix
        return segment[: name.end()] + _mark(suffix.string[: suffix.start()], name[0]) + suffix[0]

    return "/".join(map(without_token, re.split("[?#]", rest)[0].split("/")))


def _rtmp_path(rest: str) -> str:
    """All after the application's name is the stream key."""
    path = re.split(r"[?#\s]", rest)[0].strip("/")
    application = re.match(r"[\w.-]+/|", path)
    assert application
    return f"/{application[0]}{_mark(path[application.end() :])}" if path else ""


def _stream_path(rest: str) -> str:
    """Some cameras take their password in the path, and some recorders a random word in place of one."""
    path = re.split(r"[?#\s]", rest)[0]
    name = _CAMERAS_SECRET.search(path)
    public = path[: name.end()] if name else path
    numbers = "".join(_CAMERA_NUMBER.findall(rest, len(public)))
    public = "/".join(_mark(segment) if _RANDOM_WORD.search(segment) else segment for segment in public.split("/"))
    if name:
        return public + _HIDDEN + numbers
    stream_id = re.search(r"[?&]streamid=([^&]*)", rest)
    query = numbers + (f"&streamid={_mark(stream_id[1])}" if stream_id else "")
    return public + (query and f"?{query[1:]}")


def _mark(secret: str, name: str = "") -> str:
    """Stands for a secret. A long key gets four digits of its hash, which tell keys apart and cannot give one away.

    A password or a short key gets none, since they would let someone test guesses.
    """
    is_long_key = re.fullmatch(r"[\w-]{16,}", secret, re.ASCII) and not name.lower().startswith("p")
    return _HIDDEN + (hashlib.sha256(secret.encode()).hexdigest()[:4] if is_long_key else "")
