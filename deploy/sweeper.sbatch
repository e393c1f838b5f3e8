#!/bin/bash
# Runs a sweeper command on one node or several, and requeues it at the time limit.
#
#   sbatch --nodes 2 --gpus-per-node 4 deploy/sweeper.sbatch run job.yaml --out /scratch/run
#
# Submit it from the environment in which the project is installed. See docs/cluster.md.
#SBATCH --job-name=sweeper
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch sweeper.sbatch COMMAND [ARG...]" >&2; exit 2; }

export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}  # 'sweeper fetch' has filled the cache
child='' nodes='' is_out_of_time=''

stop_child() { [ -z "$child" ] || kill -TERM "$child" 2>/dev/null; }
trap 'is_out_of_time=1; stop_child' USR1
trap stop_child TERM
# srun passes USR2 on, while at TERM it would kill the nodes before they can clean up.
stop_nodes() { [ -z "$nodes" ] || { kill -USR2 "$nodes" 2>/dev/null; wait "$nodes"; }; nodes=''; }
trap stop_nodes EXIT

# In the background, since bash holds a signal back until a command in the foreground ends.
run() {
  local status=1
  if [ -z "$is_out_of_time" ]; then
    "$@" &
    child=$!
    while kill -0 "$child" 2>/dev/null; do wait "$child"; done
    wait "$child"
    status=$?
    child=''
  fi
  [ "$status" -ne 0 ] || return 0
  # A time limit that is too short to get anything done must not go round for ever.
  if [ -n "$is_out_of_time" ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MOST_REQUEUES:-50}" ]; then
    echo "The time limit is near: requeuing job $SLURM_JOB_ID." >&2
    stop_nodes
    scontrol requeue "$SLURM_JOB_ID"
  fi
  exit "$status"
}

unset RAY_ADDRESS
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  RAY_AUTH_TOKEN=$(python -P -c 'import secrets; print(secrets.token_hex(32))') || exit
  RAY_ADDRESS=$(python -P -m actors.node address) || exit
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS  # other users can reach the nodes' ports
  srun --ntasks="$SLURM_JOB_NUM_NODES" --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
    --kill-on-bad-exit=0 --wait=0 python -P -m actors.node serve &
  nodes=$!
  run python -P -m actors.node await
fi
run sweeper "$@"
