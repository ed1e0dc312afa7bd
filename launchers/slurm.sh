#!/usr/bin/env bash
# Run dsprune under Slurm, with one task a GPU, and requeue it until it is done:
#
#     sbatch --nodes 4-16 --gpus-per-node 8 --exclusive --time 24:00:00 launchers/slurm.sh prune MODEL ... --out run
#
# MAX_ATTEMPTS (5) attempts in a row without progress end the job. See docs/launchers.md.
# Slurm runs a copy of this file, so it cannot use its neighbours.
#
#SBATCH --job-name=dsprune
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

say() {
    echo "slurm.sh: $(date '+%F %T') $*" >&2
}

refuse() {
    say "$@"
    exit 1
}

find_run_folder() {
    local word previous=
    for word in "$@"; do
        [[ $previous != --out ]] || run=$word
        [[ $word != --out=* ]] || run=${word#--out=}
        previous=$word
    done
    [[ $run ]] || refuse "Give --out on the command line: progress is read from that folder."
}

# What the run has finished. Unfinished work has a hidden name, and a damaged checkpoint is no gain.
finished_work() {
    local path
    for path in "$run"/{data,model,checkpoints/step-*,cocurve/round-*,curvature/*,own-text/*,milestones/*}; do
        [[ ! -e $path ]] || echo "${path#"$run"/}"
    done
}

# The record holds the number of attempts since the last progress, and then all the work ever seen.
# Counting an attempt as it starts covers those that are killed outright.
read_record() {
    attempts=0 seen=
    if [[ -f $record ]]; then
        attempts=$(head -n 1 "$record") seen=$(tail -n +2 "$record")
    fi
    local now
    now=$({ echo "$seen" && finished_work; } | sed '/^$/d' | LC_ALL=C sort -u)
    [[ $now == "$seen" ]] || attempts=0 seen=$now
}

give_up_if_stuck() {
    read_record
    ((attempts < max_attempts)) || finish 1 "Giving up: $attempts attempts in a row made no progress."
}

finish() {
    rm -f "$record"
    say "$2"
    exit "$1"
}

# The controller may be busy or restarting, and a lost requeue would end the job.
ask_slurm() {
    local pause
    for pause in 2 10 30 60; do
        scontrol "$@" && return 0 # in a trap, a bare return gives the interrupted command's status
        sleep "$pause"
    done
    scontrol "$@"
}

field() {
    [[ $2 =~ [[:space:]]$1=([^[:space:]]*) ]] && echo "${BASH_REMATCH[1]}"
}

requeue() {
    ending=yes
    say "Requeueing: $1."
    ask_slurm requeue "$SLURM_JOB_ID"
}

# Notice whether Slurm is ending the job. `scontrol requeue` would revive a cancelled one, so it matters why.
check_job() {
    local job
    [[ ! $ending ]] || return 0
    job=$(ask_slurm show job "$SLURM_JOB_ID") || return 0
    [[ $(field JobState "$job") != RUNNING ]] || return 0
    if [[ $(field Reason "$job") == TimeLimit ]]; then
        requeue "the time limit came before the ranks had stopped"
    elif [[ $(field PreemptTime "$job") == "$(field EndTime "$job")" ]]; then # not so after scancel in a grace time
        requeue "pre-empted"
    else
        ending=yes
        say "The job was cancelled, or Slurm has requeued it already."
    fi
}

# Always as SIGUSR1, which srun passes on. It answers SIGTERM by killing the ranks.
stop_ranks() {
    stopping=yes
    [[ ! $step ]] || kill -USR1 "$step" 2>/dev/null || true
}

start_ranks() {
    local first=
    export WORLD_SIZE=$((nodes * per_node)) LOCAL_WORLD_SIZE=$per_node MASTER_ADDR=127.0.0.1 PYTHONUNBUFFERED=1
    export MASTER_PORT=${MASTER_PORT:-$((20000 + (SLURM_JOB_ID + 997 * restarts) % 10000))}
    if ((nodes > 1)); then
        first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
        MASTER_ADDR=$(field NodeAddr "$(ask_slurm show node "$first")") || MASTER_ADDR=$first
    fi
    say "Start $((restarts + 1)): $nodes × $per_node ranks on $SLURM_JOB_NODELIST;" \
        "attempt $((attempts + 1)) of $max_attempts since the last progress."
    # - Tensor-parallel ranks are neighbours, and block distribution keeps them on one node.
    # - Each rank sees all of its node's GPUs and cores, and takes its share.
    # - srun reports the highest status. --kill-on-bad-exit would turn bad input's 1 into a kill, so --wait it is.
    # - SLURM_EXIT_ERROR tells srun's own failures from bad input.
    # shellcheck disable=SC2016
    SLURM_EXIT_ERROR=69 srun --nodes="$nodes" --ntasks="$WORLD_SIZE" --ntasks-per-node="$per_node" \
        --distribution=block --whole --cpu-bind=none --kill-on-bad-exit=0 --wait=60 --export=ALL \
        bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec dsprune "$@"' dsprune "$@" &
    step=$!
}

run='' step='' stopping='' ending=''
trap stop_ranks USR1 INT
# SIGKILL may come before the ranks have stopped, so the requeue cannot wait for them.
trap 'stop_ranks; check_job' TERM

[[ ${SLURM_JOB_ID:-} ]] || refuse "Submit this script with sbatch."
nodes=$SLURM_JOB_NUM_NODES restarts=${SLURM_RESTART_COUNT:-0} max_attempts=${MAX_ATTEMPTS:-5}
per_node=${SLURM_NTASKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
record=slurm-$SLURM_JOB_ID.attempts
find_run_folder "$@"
command -v dsprune >/dev/null || refuse "dsprune is not on the PATH. Activate its environment before sbatch."
[[ $max_attempts =~ ^[1-9][0-9]*$ ]] || refuse "MAX_ATTEMPTS must be a positive whole number, not '$max_attempts'."
# --gpu-bind=none is no cure: Slurm 22.05 then leaves CUDA_VISIBLE_DEVICES unset, which shows other jobs' GPUs.
[[ ! ${SLURM_GPUS_PER_TASK:-}${SLURM_GPU_BIND:-} ]] ||
    refuse "Each rank must see all of its node's GPUs. Use --gpus-per-node, without --gpus-per-task or --gpu-bind."
((SLURM_CPUS_ON_NODE >= per_node)) ||
    refuse "$per_node ranks a node need more than $SLURM_CPUS_ON_NODE CPUs. Add --exclusive or --cpus-per-gpu."

((restarts)) || rm -f "$record" # job numbers come round again
give_up_if_stuck
printf '%s\n' $((attempts + 1)) "$seen" >"$record.partial"
mv "$record.partial" "$record"

status=75
if [[ ! $stopping ]]; then
    start_ranks "$@"
    [[ ! $stopping ]] || stop_ranks
    while kill -0 "$step" 2>/dev/null; do
        wait "$step" || true # returns early on a signal
    done
    wait "$step" && status=0 || status=$?
    step=
fi

((status != 0)) || finish 0 "Done."
check_job
[[ ! $ending ]] || exit "$status"
[[ $status != 1 || $stopping ]] || finish 1 "dsprune reported an error that another attempt would not cure."
give_up_if_stuck
trap 'exit "$status"' TERM # scancel ends the retries
requeue "the ranks ended with status $status"
exit "$status"
