"""`python -m dalidet.server [any Triton flag]` is tritonserver, with our backends wired in and a supervisor over it."""

import logging
import math
import signal
import sys
from contextlib import suppress

from dalidet.errors import DalidetError, InputError, ServerError
from dalidet.server.launching.launch import prepare
from dalidet.server.supervising.log import ready_line
from dalidet.server.supervising.outlet import exit_if_unread
from dalidet.server.supervising.supervisor import Supervisor


def main(flags: list[str]) -> int:
    logging.basicConfig(format="dalidet: %(message)s")
    last_line = None
    with suppress(InputError):  # these flags hide Triton's log
        last_line = ready_line(flags)
    launch = prepare(flags, supervised=last_line is not None)
    supervisor = Supervisor(launch, last_line, math.inf, lambda line: print(line, file=sys.stderr, flush=True))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: supervisor.ask_to_stop())
    try:
        supervisor.wait_until_ready()
    except ServerError as error:
        exit_if_unread(2)
        print(f"error: {error}", file=sys.stderr)
    status = supervisor.wait()
    status = status if status >= 0 else 128 - status
    exit_if_unread(status)
    return status


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except DalidetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
