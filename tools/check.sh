#!/usr/bin/env bash
# Set everything up, then lint, type-check and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/setup.sh dev,eval
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
