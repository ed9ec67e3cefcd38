"""Web addresses that send video without end, as cameras do."""

import http.client
import time
import urllib.error
import urllib.parse
import urllib.request

_MULTIPART = "multipart/x-mixed-replace"
_OF_A_FILE = ("Content-Length", "ETag", "Last-Modified", "Content-Disposition")
_TIMEOUT_S = 15
_WATCH_S = 5


def connect(url: str, timeout_s: float) -> http.client.HTTPResponse:
    """The address may hold a user and a password, which go to its own host when that asks for them."""
    parts = urllib.parse.urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2])
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username is not None:
        user, password = (urllib.parse.unquote(one or "") for one in (parts.username, parts.password))
        passwords.add_password(None, f"{bare.scheme}://{bare.netloc}", user, password)
    handlers = urllib.request.HTTPDigestAuthHandler(passwords), urllib.request.HTTPBasicAuthHandler(passwords)
    response: http.client.HTTPResponse = urllib.request.build_opener(*handlers).open(bare.geturl(), timeout=timeout_s)
    return response


def is_multipart(response: http.client.HTTPResponse) -> bool:
    return response.headers.get_content_type() == _MULTIPART


def is_endless(url: str) -> bool:
    """Whether it sends one picture after another, or has none of a file's headers and is still sending after 5 s."""
    try:
        with connect(url, _TIMEOUT_S) as response:
            if is_multipart(response):
                return True
            if any(map(response.getheader, _OF_A_FILE)) or response.getheader("Accept-Ranges") == "bytes":
                return False
            deadline = time.monotonic() + _WATCH_S
            while response.read1(1 << 20):
                if time.monotonic() > deadline:
                    return True
    except urllib.error.HTTPError as error:  # only a camera takes a password, and reading it says what is wrong
        return error.code == http.HTTPStatus.UNAUTHORIZED and "@" in url.split("/")[2]
    except (OSError, ValueError, http.client.HTTPException):  # reading it as a file says what is wrong
        pass
    return False
