"""`python pipelines/build.py [OPTIONS]` is `dalidet build [OPTIONS]`."""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if importlib.util.find_spec("dalidet") is None:
        environment = Path(__file__).resolve().parents[1] / ".venv" / "bin"
        if not (environment / "dalidet").exists():
            print("error: dalidet is not installed; run scripts/setup.sh first", file=sys.stderr)
            sys.exit(2)
        os.execv(environment / "dalidet", ["dalidet", "build", *sys.argv[1:]])

    from dalidet.cli.main import main

    main(["build", *sys.argv[1:]])
