"""Shows an address without its secrets."""

import re

STREAM_SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "rtmps://", "rtp://", "srt://", "udp://", "tcp://")


def shown(address: str) -> str:
    """The name for messages and results: a URL loses its password and its query, which may be a signature."""
    if address.lower().startswith(STREAM_SCHEMES):  # a camera's password may hold any character, or lie in the path
        bare = re.sub(r"//.*@", "//", address).partition("?")[0]
        return re.sub(r"(?i)(pass(?:word|wd)?|pwd)=[^&]*", r"\1=...", bare)
    if address.startswith(("s3://", "gs://")):  # where a question mark is part of a key or a glob
        return re.sub(r"^(\w+://)[^/]*[:@](.*@)?", r"\1", address)
    is_web = address.startswith(("http://", "https://"))
    return re.sub(r"//[^/]*@", "//", address).partition("?")[0] if is_web else address
