"""Slow and idle callers of a live gateway cost the others nothing."""

import http.client
import resource
import select
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support.gateways import answer_on, call, gateway_for, upload_of
from tests.support.samples import jpeg
from tests.support.servers import wait_for


@pytest.fixture(scope="module")
def gateway(server):
    with gateway_for(server.grpc_url, "--processes", "1", max_files=1024) as address:
        yield address


@pytest.fixture
def connect(gateway):
    """Opens a connection and sends some bytes on it."""
    host, port = gateway.split(":")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)

        def opened(sent=b""):
            connection = stack.enter_context(socket.create_connection((host, int(port)), timeout=30))
            connection.sendall(sent)
            return connection

        yield opened


def has_ended(connection):
    """Without reading from it."""
    watch = select.poll()
    watch.register(connection, select.POLLRDHUP)
    return bool(watch.poll(0))


def test_unfinished_requests_are_closed_while_an_idle_connection_stays(gateway, connect):
    health = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    idle, refused_in_full = connect(health), connect(upload_of(2, "/nowhere"))
    second, blank, refused = connect(health), connect(health), connect(upload_of(10**6, "/nowhere"))
    assert [answer_on(one)[0] for one in (idle, refused_in_full, second, blank, refused)] == [200, 404, 200, 200, 404]
    refused_in_full.sendall(b"ab")
    second.sendall(health[:-4])
    slow_upload, pipelined = connect(upload_of(len(jpeg())) + jpeg()[:99]), connect(health + health[:-4])
    dripping = {connect(health[:-4]): b"a", second: b"a", blank: b"\r\n", refused: b"a", pipelined: b"a"}
    deaf = connect(b"GET /openapi.json HTTP/1.1\r\nHost: a\r\n\r\n" * 4000)
    silent = connect()

    def are_closed():
        for connection, drop in dripping.items():
            with suppress(ConnectionError):
                connection.sendall(drop)
        return all(map(has_ended, [silent, *dripping]))

    wait_for(are_closed)
    wait_for(lambda: has_ended(deaf) or deaf.send(b"\r\n") < 0)
    slow_upload.sendall(jpeg()[99:])
    for connection in (idle, refused_in_full):
        connection.sendall(health)
    assert [answer_on(one)[0] for one in (slow_upload, idle, refused_in_full)] == [200] * 3


@pytest.mark.parametrize("sent", [b"", upload_of(100)], ids=["no headers", "no body"])
def test_more_connections_than_it_has_files_for_keep_no_one_out(gateway, connect, sent):
    held = []
    for _ in range(22):  # no more at once than its backlog holds, or each would wait a second
        held += [connect(sent) for _ in range(50)]
        assert call(gateway, "/openapi.json")[0] == 200
    assert (call(gateway, "/health")[0], call(gateway, "/detect", jpeg())[0]) == (200, 200)
    assert (has_ended(held[0]), has_ended(held[-1])) == (True, False)


def test_endless_headers_are_refused(connect):
    assert answer_on(connect(b"GET /health HTTP/1.1\r\nA: " + b"a" * 2**16)) == (
        400,
        b"The headers are over the limit of 65,536 bytes.",
    )


def test_stalled_uploads_give_way_to_those_that_arrive(gateway, connect, detector):
    size, photo = detector.card.limits.max_file_bytes, jpeg(900, 1200)
    stalled = [connect(upload_of(size)) for _ in range(2**29 // size)]
    for connection in stalled:
        connection.sendall(bytes(size - 99))
    for _ in range(10):  # by which the gateway has read all of that
        for connection in stalled:
            connection.sendall(b"\0")
        assert call(gateway, "/detect", photo)[0] == 200
    status, answer = answer_on(stalled[0])
    assert (status, b"this one was the slowest" in answer) == (503, True)
    stalled[-1].sendall(bytes(89))
    assert answer_on(stalled[-1])[0] == 422


def test_health_answers_head_and_states_a_keep_alive_beyond_a_load_balancers(gateway):
    with closing(http.client.HTTPConnection(gateway, timeout=30)) as connection:
        for method, body in (("HEAD", b""), ("GET", b'{"status":"ready"}')):
            connection.request(method, "/health")
            answer = connection.getresponse()
            assert (answer.status, answer.read(), answer.getheader("Keep-Alive")) == (200, body, "timeout=620")
