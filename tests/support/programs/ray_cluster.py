"""Replays on two Ray nodes on loopback, and kills a worker that is sending: run it with `-m` and SHARDS URL OUT."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # the first means loopback

from ray.cluster_utils import Cluster

from tests.support.servers import DALIDET, descendants, wait_for


def sending_worker():
    """A worker that has a shard open."""
    for pid in descendants(os.getpid()):
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"ray::") and any(
                link.readlink().suffix == ".tar" for link in Path(f"/proc/{pid}/fd").iterdir()
            ):
                return pid


if __name__ == "__main__":
    shards, url, out = sys.argv[1:]
    cluster = Cluster()
    try:
        # Even with its statistics off, Ray's API server asks cloud metadata addresses where it runs.
        with mock.patch("ray._private.node.Node.start_api_server"):
            for _ in range(2):
                cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=100 << 20, include_dashboard=False)
        command = [DALIDET, "replay", shards, "--url", url, "--out", out, "--ray", cluster.address, "--repeat", "10"]
        command += ["--patience", "0"]
        with subprocess.Popen(command) as client:
            worker = wait_for(lambda: sending_worker() or client.poll() is not None)
            assert client.poll() is None, "the replay ended before a worker could be killed"
            time.sleep(0.05)
            os.kill(worker, signal.SIGKILL)
        sys.exit(client.returncode)
    finally:
        cluster.shutdown()
