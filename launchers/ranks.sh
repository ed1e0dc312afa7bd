# shellcheck shell=bash
# Sourced by local.sh and hostfile.sh.
#
# DeepSpeed's launcher ends on a signal without waiting for the ranks' save or giving their status. So it is kept out
# of reach, and signals go to the ranks.

# Call `$1 SIGNAL` on each signal that asks for a stop.
on_stop_signals() {
    local signal
    for signal in INT TERM USR1; do
        # shellcheck disable=SC2064
        trap "$1 $signal" "$signal"
    done
    # shellcheck disable=SC2064
    trap "$1 TERM" HUP
}

# From /proc, because slim containers have no pgrep.
children_of() {
    local parent
    for parent in "$@"; do
        grep -ls "^PPid:[[:space:]]*$parent\$" /proc/[0-9]*/status | cut -d/ -f3 || true
    done
}

signal_ranks() {
    local inner ranks
    mapfile -t inner < <(children_of "$launcher")
    mapfile -t ranks < <(children_of "${inner[@]}")
    if ((${#ranks[@]})); then
        kill -s "$1" "${ranks[@]}" 2>/dev/null || true
    else
        kill -TERM -- "-$launcher" 2>/dev/null || true
    fi
}

# Run `deepspeed "$@"` for this machine's ranks, and exit with their status.
run_ranks() {
    local status=0
    # With output left in a buffer, a log that has closed would turn its status into 120.
    PYTHONUNBUFFERED=1 setsid deepspeed "$@" </dev/null &
    launcher=$!
    on_stop_signals signal_ranks
    # SIGKILL cannot be passed on, so a bystander stops the ranks once this script is gone.
    setsid bash -c "tail --pid=$$ -f /dev/null && kill -TERM -- -$launcher" </dev/null &>/dev/null &
    while kill -0 "$launcher" 2>/dev/null; do
        wait "$launcher" || true # returns early on a signal
    done
    wait "$launcher" || status=$?
    # DeepSpeed reports death by signal N as -N, and shells as 128 + N.
    exit $((status > 192 ? 384 - status : status))
}
