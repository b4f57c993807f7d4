#!/bin/bash
# Prints a host file as Open MPI's, with each host once, or says which line can't be read.
#
# A line is [USER@]HOST[:N] [slots=N] [max_slots=N] [port=N] [user=USER]. The first argument says
# what :N is: "slots" in an MPI's files, and "port" in BytePS's. One that looks like the other is
# refused. With "slots", a host that is listed N times has N slots, as a batch system means it.
set -euo pipefail

if (($# != 2)) || [[ $1 != slots && $1 != port ]]; then
    echo "usage: $0 slots|port HOSTFILE" >&2
    exit 2
fi
export LC_ALL=C HOSTFILE=$2

sed 's/^\xef\xbb\xbf//; s/\r$//; s/\r/\n/g; s/[^[:print:]\t\n]/?/g' <"$2" | awk -v colon="$1" '
function refuse(why) {
    printf "%s, line %d: \"%s\": %s\n", ENVIRON["HOSTFILE"], NR, line, why >"/dev/stderr"
    refused = 1
    exit 2
}

function set(key, value) {
    if (key in given)
        refuse("it gives " key " twice")
    if (key == "user" && value !~ /^[A-Za-z0-9_][A-Za-z0-9_.-]*$/)
        refuse("\"" value "\" is not a user name")
    if (key != "user" && value !~ /^[0-9]+$/)
        refuse(key " must be a whole number")
    if (key == "port" && (value + 0 < 1 || value + 0 > 65535))
        refuse("a port is from 1 to 65535")
    given[key] = key == "user" ? value : value + 0
}

function read_host(word, at, number) {
    if ((at = index(word, "@")) > 0)
        set("user", substr(word, 1, at - 1))
    word = substr(word, at + 1)
    if (word ~ /^[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*$/)
        return word
    if (match(word, /:[0-9]+$/)) {
        number = substr(word, RSTART + 1) + 0
        word = substr(word, 1, RSTART - 1)
        if ((number == 22 || number > 128) != (colon == "port"))
            refuse(number " could be a number of ranks or a port for ssh; write \"" word \
                " slots=" number "\" or \"" word " port=" number "\"")
        set(colon, number)
    }
    if (word !~ /^[A-Za-z0-9_][A-Za-z0-9_.-]*$/)
        refuse("that is not a host name or an address; write one on each line, in plain ASCII")
    return word
}

function read_setting(word, at, key) {
    if ((at = index(word, "=")) == 0)
        refuse("\"" word "\" follows the host; write one host on each line, and ranks as slots=N")
    key = tolower(substr(word, 1, at - 1))
    if (!(key in meaning))
        refuse("after a host come only slots=, max_slots=, port= and user=")
    set(meaning[key], substr(word, at + 1))
}

BEGIN {
    meaning["slots"] = meaning["cpu"] = meaning["count"] = "slots"
    meaning["max_slots"] = meaning["max-slots"] = "max_slots"
    meaning["user"] = meaning["username"] = "user"
    meaning["port"] = "port"
}

{
    line = $0
    sub(/#.*/, "")
    gsub(/[ \t]*=[ \t]*/, "=")
    if (NF == 0)
        next
    split("", given)
    name = read_host($1)
    for (i = 2; i <= NF; i++)
        read_setting($i)
    if ("slots" in given && given["slots"] == 0)
        next
    login = "user" in given ? given["user"] "@" : ""
    settings = ("slots" in given ? " slots=" given["slots"] : "") \
        ("max_slots" in given ? " max_slots=" given["max_slots"] : "") \
        ("port" in given ? " port=" given["port"] : "")
    host = tolower(name)
    sub(/\.$/, "", host)
    if (times[host]++ == 0) {
        hosts[++count] = host
        first[host] = NR
        start[host] = login name
        terms[host] = login "," settings
    } else if (terms[host] != login "," settings || (colon == "slots" && "slots" in given)) {
        refuse("line " first[host] " has this host too; make one line of them")
    }
    rest[host] = (colon == "slots" && times[host] > 1 ? " slots=" times[host] : "") settings
}

END {
    for (i = 1; i <= count && !refused; i++)
        print start[hosts[i]] rest[hosts[i]]
}'
