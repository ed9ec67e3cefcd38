"""`python -m dalidet.server [any Triton flag]` becomes tritonserver, with our backends wired in."""

import os
import sys

from dalidet.errors import DalidetError
from dalidet.server.launch import prepare

if __name__ == "__main__":
    try:
        command = prepare(sys.argv[1:])
    except DalidetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    os.execve(command.arguments[0], command.arguments, command.environment)
