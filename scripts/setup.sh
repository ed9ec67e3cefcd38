#!/usr/bin/env bash
# Makes .venv with everything, at the versions in constraints.txt. Quick when it is current.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "error: $*" >&2; exit 2; }
supported() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null; }

[ "$(uname -s)" = Linux ] || fail "the server runs on Linux; the client alone installs anywhere with: pip install ."
extra=$(scripts/extra.sh)
stamp=$({ echo "$extra $PWD"; cat pyproject.toml constraints.txt; } | sha256sum)
[ "$(cat .venv/stamp 2>/dev/null)" = "$stamp" ] && supported .venv/bin/python && exit 0

if ! supported .venv/bin/python || [ ! -x .venv/bin/pip ]; then
  for python in ${PYTHON:-python3 python3.12 python3.11} ""; do supported "$python" && break; done
  [ -n "$python" ] || fail "dalidet needs Python 3.11 or 3.12; install one, or name it in PYTHON"
  "$python" -m venv --clear .venv || fail "$python cannot make environments (Debian and Ubuntu: apt install python3-venv)"
fi

echo "Installing dalidet[$extra] into .venv (about 7 GB and several minutes; only the first time)" >&2
pip=(.venv/bin/python -m pip --disable-pip-version-check --quiet)
# The two builds of ONNX Runtime share their files, so a change of hardware removes both first.
if [ "$extra" = all ]; then other=onnxruntime-gpu; else other=onnxruntime; fi
if "${pip[@]}" show "$other" 2>/dev/null; then "${pip[@]}" uninstall --yes onnxruntime onnxruntime-gpu; fi
"${pip[@]}" install --constraint constraints.txt --editable ".[$extra,dev]"
.venv/bin/python -c "
from dalidet import DalidetError
from dalidet.server.launching.runtime import find_runtime
try: find_runtime({'dali', 'onnxruntime'})
except DalidetError as error: raise SystemExit(f'error: {error}')"
echo "$stamp" > .venv/stamp
echo "Installed. To use dalidet in a terminal, first run: . $(printf %q "$PWD")/.venv/bin/activate" >&2
