"""Starting and calling a gateway."""

import http.client
import json
import re
import subprocess
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import DALIDET


@contextmanager
def gateway_for(url, *flags, **options):
    with gateway_process(url, *flags, **options) as (_, address):
        yield address


@contextmanager
def gateway_process(url, *flags, max_files=None, **options):
    command = [DALIDET, "gateway", "--url", url, "--port", "0", *flags]
    if max_files:
        command = ["sh", "-c", f'ulimit -n {max_files} && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process, re.search(r"http://(127.0.0.1:\d+)/", process.stdout.readline())[1]
        finally:
            process.terminate()


def call(address, route, body=None, **headers):
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", route, body, headers)
        answer = connection.getresponse()
        return answer.status, (bytes.decode if route == "/metrics" else json.loads)(answer.read())


def meters(address):
    families = text_string_to_metric_families(call(address, "/metrics")[1])
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def upload_of(length, route="/detect"):
    return f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


def answer_on(connection):
    with closing(http.client.HTTPResponse(connection)) as answer:
        answer.begin()
        return answer.status, answer.read()
