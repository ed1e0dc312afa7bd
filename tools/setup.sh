#!/usr/bin/env bash
# Make .venv in the checkout and install dsprune there, with any extras named: tools/setup.sh dev
# PYTHON chooses the interpreter, and TORCH the version of torch.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet "torch==${TORCH:-2.13.0}"
.venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"
