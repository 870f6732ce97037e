#!/usr/bin/env bash
# Runs a script on every node. Shortly before the time limit it lets the script save, and queues the job again.
#
#     sbatch --nodes 4 --gpus-per-node 8 deploy/train.sbatch --nproc-per-node gpu train.py --lr 0.1
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

LIMIT_S=${LIMIT_S:-14100} # five minutes less than --time
GRACE_S=120               # the part of that in which the script saves
MAX_RETRIES=20            # in a row, for a job that cannot form. Reaching the time limit is no retry.
retries=.elaunch-retries-$SLURM_JOB_ID

# srun hands the secret to every node.
ELAUNCH_TOKEN=$(head -c 32 /dev/urandom | base64)
export ELAUNCH_TOKEN

# Slurm's warning comes first if the job was given a shorter --time. SIGTERM turns should_stop() true too.
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# A node's workers share the CPUs of one task, and by default Slurm may bind a task to a single CPU. So the task gets
# sbatch's --cpus-per-task, or else as many as the smallest node has. Slurm lists those as in 64(x3),48.
smallest=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -n 1)
cpus=${SLURM_CPUS_PER_TASK:-$smallest}

# In the background, because bash runs no trap while it waits for a command in the foreground.
srun --cpus-per-task="$cpus" elaunch --max-restarts 3 --time-limit "$LIMIT_S" --shutdown-timeout "$GRACE_S" "$@" &
step=$!
wait "$step"
status=$?
if [ -n "$warned" ]; then # which cut the first wait short
    wait "$step"
    status=$?
fi

if [[ ($status = 75 && $SECONDS -ge $((LIMIT_S - GRACE_S))) || ($status = 143 && -n $warned) ]]; then
    rm -f "$retries"
    scontrol requeue "$SLURM_JOB_ID"
elif [[ $status = 75 ]] && echo >>"$retries" && [[ $(wc -l <"$retries") -le $MAX_RETRIES ]]; then
    scontrol requeue "$SLURM_JOB_ID" # it could not form, lost its coordinator, or had a broken node
else
    rm -f "$retries"
fi
exit "$status"
