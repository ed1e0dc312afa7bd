#!/usr/bin/env bash
# Run dsprune on the machines of a DeepSpeed hostfile, whose lines read `NAME slots=GPUS`:
#
#     launchers/hostfile.sh HOSTFILE prune MODEL ... --out run              # once; reaches every node by ssh
#     NODE_RANK=0 launchers/hostfile.sh HOSTFILE prune MODEL ... --out run  # on each node, numbered from 0; no ssh
#
# The ranks meet at MASTER_ADDR (the first host) and MASTER_PORT (29500). See docs/launchers.md.
set -euo pipefail
script=$(realpath "$0")
# shellcheck source=launchers/ranks.sh
source "$(dirname "$script")/ranks.sh"

refuse() {
    echo "hostfile.sh: $*" >&2
    exit 1
}

# Whatever an editor saved, as plain lines: no byte-order marks, zero bytes of UTF-16, no-break spaces or comments.
plain_hostfile() {
    tr -d '\0' <"$hostfile" | tr '\r' '\n' |
        LC_ALL=C sed -E 's/\xef\xbb\xbf|\xff\xfe|\xfe\xff//g; s/\xc2\xa0/ /g; s/#.*//; /^\s*$/d'
}

# DeepSpeed would take a missing hostfile to mean this machine alone.
read_hosts() {
    local line name LC_ALL=C
    # Open MPI's files may have further settings after the slots.
    local form='^([[:alnum:]_:][[:alnum:]_:.@%-]*)[[:blank:]]+(slots=[1-9][0-9]{0,3})([[:blank:]]+[a-z_-]+=[^[:blank:]]+)*$'
    local -A seen=()
    [[ -f $hostfile ]] || refuse "The hostfile $hostfile does not exist."
    (($(wc -c <"$hostfile") <= 1 << 20)) || refuse "$hostfile is larger than the limit of 1 MiB."
    hosts=() slots=()
    while read -r line || [[ $line ]]; do
        [[ $line =~ $form ]] || refuse "$hostfile has the line '${line:0:200}'. Write NAME slots=GPUS."
        name=${BASH_REMATCH[1]}
        [[ ! ${seen[$name]:-} ]] || refuse "$hostfile names $name twice."
        seen[$name]=yes hosts+=("$name") slots+=("$name ${BASH_REMATCH[2]}")
    done < <(plain_hostfile)
    ((${#hosts[@]})) || refuse "$hostfile names no hosts."
}

# DeepSpeed reads the hosts as they were read here, from a file that has no name and so is never left behind.
open_plain_copy() {
    local path
    path=$(mktemp)
    printf '%s\n' "${slots[@]}" >"$path"
    exec {plain_copy}<"$path"
    rm "$path"
}

# What a node's shell reads: this environment and command, and after them the names of signals, which ssh cannot send.
# DeepSpeed's pdsh runner is not used because it lets the remote shell expand the arguments, and cannot wait for a save.
node_script() {
    local name
    printf 'cd %q || exit 1\n' "$PWD"
    for name in $(compgen -e); do
        case $name in
        PATH | LD_LIBRARY_PATH | PYTHON* | MASTER_ADDR | MASTER_PORT | NCCL_* | GLOO_* | UCX_* | FI_* | OMP_* | DS_* | \
            HF_* | TORCH* | PYTORCH_* | WANDB_* | COMET_*)
            printf 'export %s=%q\n' "$name" "${!name}"
            ;;
        esac
    done
    # shellcheck disable=SC2016
    printf '%s' '{ while read -r signal; do kill -s "$signal" $$; done; kill $$; } <&0 &>/dev/null & exec'
    printf ' %q' env "NODE_RANK=$1" "$script" "$hostfile" "${@:2}"
    echo
}

signal_nodes() {
    local pipe
    for pipe in "${pipes[@]}"; do
        echo "$1" 1>&"$pipe" 2>/dev/null || true
    done
}

run_nodes() {
    local rank pipe held fifo ssh status outcome=0 sessions=()
    read -ra ssh <<<"${SSH:-ssh}"
    pipes=()
    on_stop_signals signal_nodes
    trap : PIPE # a node that has gone is noticed by its status
    for rank in "${!hosts[@]}"; do
        fifo=$(mktemp -u)
        mkfifo -m 600 "$fifo"
        (
            exec <"$fifo"
            rm "$fifo"
            # Only this script may hold the pipes open: their end tells the nodes that it has gone.
            for held in "${pipes[@]}"; do exec {held}>&-; done
            exec setsid "${ssh[@]}" -T -o BatchMode=yes -o ServerAliveInterval=60 "${hosts[rank]}" bash
        ) &
        sessions[rank]=$!
        exec {pipe}>"$fifo"
        node_script "$rank" "$@" 1>&"$pipe" 2>/dev/null || true
        pipes+=("$pipe")
    done
    while ((${#sessions[@]})); do
        sleep 0.2 || true
        for rank in "${!sessions[@]}"; do
            kill -0 "${sessions[rank]}" 2>/dev/null && continue
            wait "${sessions[rank]}" && status=0 || status=$?
            unset 'sessions[rank]'
            if ((status && !outcome)); then
                echo "hostfile.sh: ${hosts[rank]} ended with status $status." >&2 || true
                outcome=$status
                signal_nodes TERM # or the others would wait for it
            fi
        done
    done
    exit "$outcome"
}

(($# > 1)) || refuse "Usage: launchers/hostfile.sh HOSTFILE prune MODEL ... --out RUN"
hostfile=$1
shift
read_hosts
export MASTER_ADDR=${MASTER_ADDR:-${hosts[0]}} MASTER_PORT=${MASTER_PORT:-29500}
if [[ ! -v NODE_RANK ]]; then
    run_nodes "$@"
elif [[ $NODE_RANK =~ ^(0|[1-9][0-9]*)$ ]] && ((NODE_RANK < ${#hosts[@]})); then
    open_plain_copy
    run_ranks --hostfile "/dev/fd/$plain_copy" --no_ssh --node_rank "$NODE_RANK" --master_addr "$MASTER_ADDR" \
        --master_port "$MASTER_PORT" --module dsprune "$@"
else
    refuse "NODE_RANK is '$NODE_RANK', but $hostfile numbers its hosts from 0 to $((${#hosts[@]} - 1))."
fi
