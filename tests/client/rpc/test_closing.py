"""Closing a connection always ends."""

import subprocess
import sys

PROGRAM = """
import gc, signal, sys
import grpc._channel
from dalidet.client import Detector

def interrupt(_state):
    signal.raise_signal(signal.SIGTERM)

signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with Detector(sys.argv[1]) as detector:
        grpc._channel._run_channel_spin_thread = interrupt
        while True:  # until a call finds that thread gone
            detector.detect(b"P6 1 1 255 abc")
except KeyboardInterrupt:
    del detector
gc.collect()
print("closed")
"""


def test_a_signal_between_a_call_and_the_thread_that_collects_it_does_not_hang_the_program(server):
    done = subprocess.run([sys.executable, "-c", PROGRAM, server.grpc_url], capture_output=True, timeout=60, check=True)
    assert (done.stdout, done.stderr) == (b"closed\n", b"")
