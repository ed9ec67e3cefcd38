"""Starting and calling a gateway."""

import http.client
import json
import re
import subprocess
from contextlib import closing, contextmanager

from tests.support.servers import DALIDET


@contextmanager
def gateway_for(url, *flags, max_files=None):
    command = [DALIDET, "gateway", "--url", url, "--port", "0", *flags]
    if max_files:
        command = ["sh", "-c", f'ulimit -n {max_files} && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://(127.0.0.1:\d+)/", process.stdout.readline())[1]
        finally:
            process.terminate()


def call(address, route, body=None, **headers):
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", route, body, headers)
        answer = connection.getresponse()
        return answer.status, (bytes.decode if route == "/metrics" else json.loads)(answer.read())
