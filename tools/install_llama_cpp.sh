#!/usr/bin/env bash
# Install conda-forge's llama.cpp with micromamba, and print the folder to add to PATH.
# LLAMA_CPP_BUILD chooses the build.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.venv/llama.cpp build=${LLAMA_CPP_BUILD:-9222}
if ! compgen -G "$prefix/conda-meta/llama.cpp-$build-*.json" >/dev/null; then
    if ! command -v micromamba >/dev/null; then
        echo "This needs micromamba on PATH. Or install llama.cpp in any other way." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        "llama.cpp=$build=cpu*" >&2
fi
echo "$prefix/bin"
