#!/bin/bash
# Runs a job from the host files of BytePS's dist_launcher.py, whose lines are host[:ssh port].
set -eu

if (($# < 3)); then
    echo "usage: $0 WORKER-HOSTFILE SERVER-HOSTFILE bpslaunch COMMAND [ARGUMENT...]" >&2
    exit 2
fi

# Prints the file as Open MPI's. A host counts once: one server uses all of its machine.
convert() {
    sed '1s/^\xef\xbb\xbf//; s/#.*//; s/\r/\n/g' "$1" >"$folder/lines"
    awk -F: '{ gsub(/[ \t]/, "") } $1 && !seen[$1]++ { print $1, "slots=1", $2 ? "port=" $2 : "" }' \
        "$folder/lines"
}

folder=$(mktemp -d)
trap 'jobs -pr | xargs -r kill || true; wait; rm -r "$folder"' EXIT
convert "$1" >"$folder/workers"
convert "$2" >"$folder/servers"
if [[ ! -s $folder/workers ]]; then
    echo "$0: $1 names no host; list the workers there, one on each line" >&2
    exit 2
fi
shift 2

DMLC_NUM_WORKER=$(wc -l <"$folder/workers")
export DMLC_NUM_WORKER
# shellcheck disable=SC2016 # Each worker's shell expands it.
"$(dirname "$0")/mpirun.sh" "$folder/workers" "$folder/servers" \
    sh -c 'DMLC_ROLE=worker DMLC_WORKER_ID=$OMPI_COMM_WORLD_RANK exec "$@"' sh "$@" &
wait $!
