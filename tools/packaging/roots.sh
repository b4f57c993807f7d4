# shellcheck shell=bash
# Bare Debian roots, in which tools/release tries what it has made.
# Source it after tools/setup.sh, with $work set to a folder for them.
: "${work:?}"

SUITE=${RELEASE_SUITE:-bookworm}

# fresh_root NAME makes $work/NAME a copy of a root that has only the essential packages and apt.
fresh_root() {
    local bare=$work/bare-$SUITE
    if [[ ! -d $bare ]]; then
        need_packages debootstrap
        say "installing Debian $SUITE into $bare"
        rm -rf --one-file-system "$bare.partial"
        # Its mounts end with the namespace, even if it is interrupted.
        PATH=$PATH:/usr/sbin unshare --mount debootstrap --variant=minbase "$SUITE" \
            "$bare.partial" ${RELEASE_MIRROR:+"$RELEASE_MIRROR"} >"$bare.log" ||
            die "debootstrap failed; see $bare.log"
        printf '#!/bin/sh\nexit 101\n' >"$bare.partial/usr/sbin/policy-rc.d"
        chmod +x "$bare.partial/usr/sbin/policy-rc.d"
        # Flushing each unpacked file is most of an installation's time.
        echo force-unsafe-io >"$bare.partial/etc/dpkg/dpkg.cfg.d/unsafe-io"
        mv "$bare.partial" "$bare"
    fi
    rm -rf --one-file-system "${work:?}/$1"
    cp -a --reflink=auto "$bare" "$work/$1"
}

# in_root NAME COMMAND... runs it there. Its mounts and all its processes end with it. Of this
# machine it gets only the way to the package registries, and to the model that a test downloads.
in_root() {
    local top=$work/$1 name
    local variables=(HOME=/root PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin)
    for name in http_proxy https_proxy no_proxy PIP_INDEX_URL PIP_DEFAULT_TIMEOUT PYTEST_ADDOPTS; do
        [[ -z ${!name-} ]] || variables+=("$name=${!name}")
    done
    for name in PIP_CERT SSL_CERT_FILE; do
        [[ -n ${!name-} ]] || continue
        cp "${!name}" "$top/etc/$name.pem"
        variables+=("$name=/etc/$name.pem")
    done
    cp --remove-destination /etc/hosts /etc/resolv.conf "$top/etc"
    # The root must be a mount for ip netns to work in it. The first process of a namespace gets
    # only the signals that it handles, so that isn't the command.
    # shellcheck disable=SC2016 # The inner shell expands them.
    unshare --mount --pid --kill-child sh -ec '
        mount --bind "$0" "$0"
        mount -t proc proc "$0/proc"
        mount --rbind /dev "$0/dev"
        mount --rbind /sys "$0/sys"
        env -i "$@" || exit' "$top" "${variables[@]}" chroot "$top" "${@:2}"
}
