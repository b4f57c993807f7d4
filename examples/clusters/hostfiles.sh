#!/bin/bash
# Runs a job from the host files of BytePS's dist_launcher.py, whose lines are host[:ssh port].
set -eu

if (($# < 3)); then
    echo "usage: $0 WORKER-HOSTFILE SERVER-HOSTFILE bpslaunch COMMAND [ARGUMENT...]" >&2
    exit 2
fi

here=$(dirname "$(readlink -f "$0")")
folder=$(mktemp -d)
trap 'jobs -pr | xargs -r kill || true; wait; rm -r "$folder"' EXIT
"$here/read-hosts.sh" port "$1" >"$folder/listed"
"$here/read-hosts.sh" port "$2" >"$folder/servers"
if [[ ! -s $folder/listed ]]; then
    echo "$0: $1 names no host; list the workers there, one on each line" >&2
    exit 2
fi
shift 2

# mpirun starts one bpslaunch on each machine, which starts a rank for each GPU that is listed.
sed -E 's/ (max_)?slots=[0-9]+//g; s/$/ slots=1/' "$folder/listed" >"$folder/workers"
slots=$(sed -E 's/.* slots=([0-9]+).*/\1/; t; s/.*//' "$folder/listed" | paste -sd,),
# shellcheck disable=SC2016 # Each worker's shell expands it.
worker='slots=$(echo "$1" | cut -d, -f$((OMPI_COMM_WORLD_RANK + 1))) && shift
[ -z "$slots" ] || export NVIDIA_VISIBLE_DEVICES="$(seq -s, 0 $((slots - 1)))"
DMLC_ROLE=worker DMLC_WORKER_ID=$OMPI_COMM_WORLD_RANK exec "$@"'

DMLC_NUM_WORKER=$(wc -l <"$folder/workers")
export DMLC_NUM_WORKER
"$here/mpirun.sh" "$folder/workers" "$folder/servers" sh -c "$worker" sh "$slots" "$@" &
wait $!
