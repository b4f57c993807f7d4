#!/bin/bash
# Runs a job from two of Open MPI's host files, with the scheduler on this machine.
set -eu

if (($# < 3)); then
    echo "usage: $0 WORKER-HOSTFILE SERVER-HOSTFILE [MPIRUN-FLAG...] COMMAND [ARGUMENT...]" >&2
    exit 2
fi

here=$(dirname "$(readlink -f "$0")")
folder=$(mktemp -d)
trap 'jobs -pr | xargs -r kill || true; wait; rm -r "$folder"' EXIT
workers=$folder/workers servers=$folder/servers
"$here/read-hosts.sh" slots "$1" >"$workers"
"$here/read-hosts.sh" slots "$2" >"$servers"
if [[ ! -s $workers ]]; then
    echo "$0: $1 names no host; list the workers there, one on each line" >&2
    exit 2
fi
shift 2

: "${DMLC_PS_ROOT_URI:=$HOSTNAME}" "${DMLC_PS_ROOT_PORT:=9000}"
DMLC_NUM_SERVER=$(wc -l <"$servers")
BPSR_LAUNCH_TOKEN=$(head -c 32 /dev/urandom | base64)
export DMLC_PS_ROOT_URI DMLC_PS_ROOT_PORT DMLC_NUM_SERVER BPSR_LAUNCH_TOKEN

# mpirun would bind a process to one core, and passes on only the variables that it is told to.
flags=(--bind-to none -x PATH)
for name in "${!DMLC_@}" "${!BYTEPS_@}" "${!BPSR_@}" "${!FI_@}"; do
    flags+=(-x "$name")
done

bpsr-sched &
# A run of their own, since every process of the other one counts as a rank.
if ((DMLC_NUM_SERVER > 0)); then
    mpirun --hostfile "$servers" --map-by ppr:1:node "${flags[@]}" bpsr-server &
fi
mpirun --hostfile "$workers" "${flags[@]}" "$@" &
wait $!

# The daemons end with the job, unless its ranks never joined.
for _ in {1..50}; do
    [[ -z $(jobs -pr) ]] || sleep 0.1
done
