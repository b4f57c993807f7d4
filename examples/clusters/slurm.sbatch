#!/bin/bash
# Usage: sbatch slurm.sbatch COMMAND [ARGUMENT...]
# The first part of the job is the workers, with a task for each rank. The second is the servers.
#SBATCH --partition=gpu --nodes=3 --ntasks-per-node=2
#SBATCH hetjob
#SBATCH --partition=cpu --nodes=3 --ntasks-per-node=1 --exclusive
set -eu

# This script runs on rank 0's node. The ports keep apart the jobs that share it.
export DMLC_PS_ROOT_URI=$HOSTNAME DMLC_PS_ROOT_PORT=$((20000 + SLURM_JOB_ID % 5000))
export MASTER_ADDR=$HOSTNAME MASTER_PORT=$((DMLC_PS_ROOT_PORT + 5000))
export DMLC_NUM_SERVER=$SLURM_JOB_NUM_NODES_HET_GROUP_1
BPSR_LAUNCH_TOKEN=$(head -c 32 /dev/urandom | base64)
export BPSR_LAUNCH_TOKEN

bpsr-sched &
srun --het-group=1 --cpu-bind=none bpsr-server &
srun --het-group=0 --kill-on-bad-exit "$@"

# The daemons end with the job, unless its ranks never joined.
for _ in {1..50}; do
    [[ -z $(jobs -pr) ]] || sleep 0.1
done
