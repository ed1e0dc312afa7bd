#!/usr/bin/env bash
# Run dsprune on one machine, with one rank a GPU:
#
#     launchers/local.sh prune MODEL --sparsity 0.3 --tokens 10M --data shards --out run
#
# GPUS=N sets the number of ranks (on a CPU they share its cores). MASTER_PORT keeps two jobs apart.
set -euo pipefail
# shellcheck source=launchers/ranks.sh
source "$(dirname "$(realpath "$0")")/ranks.sh"
run_ranks --hostfile /dev/null ${GPUS:+--num_gpus "$GPUS"} --master_addr 127.0.0.1 \
    --master_port "${MASTER_PORT:-29500}" --module dsprune "$@"
