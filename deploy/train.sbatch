#!/usr/bin/env bash
# Runs a script on every node. Shortly before the time limit it lets the script save, and queues the job again.
#
#     sbatch --nodes 4 --gpus-per-node 8 deploy/train.sbatch --nproc-per-node gpu train.py --lr 0.1
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

MAX_REQUEUES=20 # after which a job that cannot form is not tried again

# srun hands the secret to every node.
ELAUNCH_TOKEN=$(head -c 32 /dev/urandom | base64)
export ELAUNCH_TOKEN

# The warning reaches only this shell. SIGTERM to the step turns should_stop() true on every rank.
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# In the background, because bash runs no trap while it waits for a command in the foreground.
srun elaunch --max-restarts 3 --shutdown-timeout 120 "$@" &
step=$!
wait "$step"
status=$?
if [ -n "$warned" ]; then # which cut the first wait short
    wait "$step"
    status=$?
fi

# 143: stopped by SIGTERM. 75: the job could not form, or lost its coordinator.
if [[ ($status = 143 && -n $warned) || ($status = 75 && ${SLURM_RESTART_COUNT:-0} -lt $MAX_REQUEUES) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
