"""A gateway of several processes acts as one."""

import os
import signal
import socket
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.gateways import answer_on, gateway_process, meters, upload_of
from tests.support.samples import jpeg
from tests.support.servers import dalidet, descendants, is_listening, is_running, proc_text, wait_for

ANSWERS = ("dalidet_best_score_count", "default")


@pytest.fixture(scope="module")
def gateway(server):
    with gateway_process(server.grpc_url, "--processes", "2") as running:
        yield running


def connected(stack, address, sent=b""):
    host, port = address.split(":")
    connection = stack.enter_context(socket.create_connection((host, int(port)), timeout=60))
    connection.sendall(sent)
    return connection


def owner_of(connection, pids):
    """The process that has accepted it, if any has yet."""
    ends = [f"0100007F:{port:04X}" for _, port in (connection.getpeername(), connection.getsockname())]
    rows = map(str.split, proc_text("net", "tcp").splitlines())  # one can come twice if the table changes meanwhile
    [inode] = {row[9] for row in rows if row[1:3] == ends} - {"0"} or [0]
    for pid in pids:
        held = (os.path.realpath(entry.path) for entry in os.scandir(f"/proc/{pid}/fd"))
        if any(name.endswith(f"socket:[{inode}]") for name in held):
            return pid
    return None


def connections_to_each(stack, gateway, count):
    process, address = gateway
    by_pid = {pid: [] for pid in descendants(process.pid)}
    for _ in range(200):
        connection = connected(stack, address, b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert answer_on(connection)[0] == 200
        by_pid[owner_of(connection, by_pid)].append(connection)
        if min(map(len, by_pid.values())) >= count:
            return {pid: some[:count] for pid, some in by_pid.items()}
    raise AssertionError("the connections are not spread")


def test_the_metrics_are_sums_and_outlast_a_process_which_is_replaced(gateway, detector):
    (process, address), file = gateway, jpeg()
    before = meters(address)
    with ExitStack() as stack:
        by_pid = connections_to_each(stack, gateway, 2)
        for good, bad in by_pid.values():
            good.sendall(upload_of(len(file)) + file)
            bad.sendall(upload_of(1) + b"a")
            assert (answer_on(good)[0], answer_on(bad)[0]) == (200, 422)
    dead, kept = by_pid
    os.kill(dead, signal.SIGKILL)
    wait_for(lambda: not is_running(dead))
    found = Counter(one.class_name for one in detector.detect(file).above(0.5))
    expected = {ANSWERS: 2, ("dalidet_refusals_total", "422"): 2}
    expected |= {("dalidet_detections_total", name, "default"): 2 * count for name, count in found.items()}
    for _ in range(12):  # some of these wait for the new process
        now = meters(address)
        assert {key: now[key] - before.get(key, 0) for key in expected} == expected
    with ExitStack() as stack:
        assert (len(pids := connections_to_each(stack, gateway, 1)), kept in pids, dead in pids) == (2, True, False)
    assert min(meters(address)["process_cpu_seconds_total", row] for row in "01") > 0
    assert process.poll() is None


def test_one_process_may_hold_all_the_uploads_and_drops_them_for_another(gateway, detector):
    size, photo = detector.card.limits.max_file_bytes, jpeg(900, 1200)
    with ExitStack() as stack:
        stalled, others = connections_to_each(stack, gateway, 2**29 // size).values()
        for connection in stalled:
            connection.sendall(upload_of(size) + bytes(size - 99))
        for _ in range(10):  # by which the gateway has read all of that
            others[0].sendall(upload_of(len(photo)) + photo)
            assert answer_on(others[0])[0] == 200
        status, answer = answer_on(stalled[0])
        assert (status, b"this one was the slowest" in answer) == (503, True)
        stalled[1].sendall(bytes(99))
        assert answer_on(stalled[1])[0] == 422


def test_the_uploads_of_a_dead_process_take_no_room(gateway, detector):
    size, photo = detector.card.limits.max_file_bytes, jpeg(900, 1200)
    with ExitStack() as stack:
        (doomed, stalled), (_, others) = connections_to_each(stack, gateway, 2**29 // size).items()
        for connection in stalled:
            connection.sendall(upload_of(size) + bytes(size - 99))
        os.kill(doomed, signal.SIGKILL)
        others[0].sendall(upload_of(size) + photo.ljust(size, b"\0"))
        assert answer_on(others[0])[0] == 200


def test_a_second_gateway_does_not_share_the_port(gateway, server):
    done = dalidet("gateway", "--url", server.grpc_url, "--processes", 2, "--port", gateway[1].partition(":")[2])
    assert (done.status, "already in use" in done.err) == (2, True)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_a_stop_answers_the_requests_in_hand_and_leaves_no_process(server, tmp_path, how, status):
    file, options = jpeg(), {"env": os.environ | {"TMPDIR": str(tmp_path)}, "stderr": subprocess.PIPE}
    flags = "--processes", "2", "--timeout", "60"
    with gateway_process(server.grpc_url, *flags, **options) as gateway, ExitStack() as stack:
        (process, address), by_pid = gateway, connections_to_each(stack, gateway, 1)
        for [connection] in by_pid.values():
            connection.sendall(upload_of(len(file)).replace(b"Host", b"Expect: 100-continue\r\nHost"))
            assert connection.recv(99).startswith(b"HTTP/1.1 100")
        process.send_signal(how)
        wait_for(lambda: not is_listening(int(address.partition(":")[2])))
        for [connection] in by_pid.values():
            connection.sendall(file)
            assert answer_on(connection)[0] == 200
        assert (process.wait(60), process.stderr.read()) == (status, "")
        wait_for(lambda: not any(map(is_running, by_pid)))
    assert status or not list(tmp_path.iterdir())
