#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
.venv/bin/python -m pip --disable-pip-version-check --quiet install -c constraints.txt -r tests/requirements.txt
unset PYTHONDONTWRITEBYTECODE  # or each of the tests' hundreds of processes compiles its modules anew
# Three workers fill two cores, since a test often waits. More threads than a worker's share would only hinder.
threads=$((($(nproc) + 2) / 3))
export OMP_WAIT_POLICY=PASSIVE OMP_NUM_THREADS=$threads OPENBLAS_NUM_THREADS=$threads
exec .venv/bin/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder "$@"
