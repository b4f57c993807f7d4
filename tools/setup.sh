# shellcheck shell=bash
# Set-up that the scripts in tools and t share.
# Source it with $root set to the top of the tree.
: "${root:?}"

# shellcheck disable=SC2034 # The scripts that source this file read it.
BUILD_PACKAGES=(gcc libc6-dev make autoconf automake libtool pkg-config liburing-dev libevent-dev
    libxxhash-dev libssl-dev libjansson-dev libhwloc-dev libjemalloc-dev zlib1g-dev)
# shellcheck disable=SC2034
RELEASE_OPTIONS=(CC=gcc --enable-werror)

# Jobs that span addresses make a token file, which is not to be the user's own.
export XDG_CONFIG_HOME=$root/build/config

say() {
    echo "${0##*/}: $*"
}

die() {
    say "$*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

# links COMPILER [FLAG...]
links() {
    local program status=0
    program=$(mktemp)
    printf '#include <stdio.h>\nint main(void) { return 0; }\n' |
        "$@" -x c -o "$program" - || status=1
    rm -f "$program"
    return "$status"
}

# Looks for what a Debian package gives, so that one from any other source counts too.
provided() {
    case $1 in
    libc6-dev) links gcc ;;
    libc6-dev-arm64-cross) links aarch64-linux-gnu-gcc -static ;;
    libclang-rt-dev) links clang -fsanitize=address,undefined ;;
    libevent-dev) pkg-config --exists libevent_core ;;
    zlib1g-dev) pkg-config --exists zlib ;;
    libcmocka-dev) pkg-config --exists cmocka ;;
    libhwloc-dev) pkg-config --exists hwloc ;;
    libjansson-dev) pkg-config --exists jansson ;;
    libjemalloc-dev) pkg-config --exists jemalloc ;;
    libopenmpi-dev) links mpicc.openmpi -include mpi.h ;;
    lib*-dev) pkg-config --exists "${1%-dev}" ;;
    libtool) has libtoolize ;;
    gcc-aarch64-linux-gnu) has aarch64-linux-gnu-gcc ;;
    qemu-user) has qemu-aarch64 ;;
    debootstrap) PATH=$PATH:/usr/sbin has debootstrap ;;
    systemd) has systemd-analyze ;;
    iproute2) PATH=$PATH:/usr/sbin:/sbin has tc ;;
    nftables) PATH=$PATH:/usr/sbin:/sbin has nft ;;
    openmpi-bin) has mpirun.openmpi ;;
    procps) has ps && PATH=$PATH:/usr/sbin:/sbin has sysctl ;;
    vde-wirefilter) has wirefilter ;;
    bible-kjv) has bible ;;
    python3-venv) python3 -c 'import ensurepip, venv' ;;
    dataset-fashion-mnist) [[ -e /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz ]] ;;
    *) has "$1" ;;
    esac >/dev/null 2>&1
}

installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# need_packages DEBIAN-PACKAGE...
need_packages() {
    local package missing=() sudo=()
    for package in $(printf '%s\n' "$@" | sort -u); do
        provided "$package" || installed "$package" || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    has apt-get || die "install what Debian calls: ${missing[*]}"
    if ((EUID != 0)); then
        has sudo || die "as root, run: apt-get update && apt-get install ${missing[*]}"
        sudo=(sudo)
    fi
    say "installing the missing packages: ${missing[*]}"
    local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
        apt-get -qq -o DPkg::Lock::Timeout=300)
    # One broken third-party source fails the update, though the lists that matter are fresh.
    "${apt[@]}" update || say "apt-get update failed; trying with the lists at hand"
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" </dev/null >/dev/null ||
        die "can't install: ${missing[*]}"
}

# need_unpacked NAME DEBIAN-PACKAGE... puts their files in build/NAME, without their dependencies.
# It is for packages whose installation would add users and start services.
need_unpacked() {
    local folder=$root/build/$1 package
    shift
    [[ -e $folder/installed && $(<"$folder/installed") == "$*" ]] && return 0
    has apt-get || die "this needs Debian or Ubuntu, to unpack: $*"
    say "unpacking $* into $folder"
    rm -rf "$folder"
    mkdir -p "$folder"
    (
        cd "$folder" || exit
        apt-get -qq download "$@" 2>/dev/null || {
            apt-get -qq update
            apt-get -qq download "$@"
        }
    ) || die "can't download: $*"
    for package in "$folder"/*.deb; do
        dpkg-deb --extract "$package" "$folder" && rm "$package" || return
    done
    echo "$*" >"$folder/installed"
}

# make would rerun automake by itself, but not once a file that it knew of has gone.
bootstrap() {
    if [[ -x $root/configure && -e $root/Makefile.in && -z $(
        find "$root" -path "$root/build" -prune -o \( -name '*.am' -o -name configure.ac \) \
            -newer "$root/Makefile.in" -print -quit
    ) ]]; then
        return 0
    fi
    mkdir -p "$root/build-aux/m4"
    (cd "$root" && autoreconf --install) && touch "$root/Makefile.in"
}

# configure_build NAME [OPTION...] prepares build/NAME. Objects don't depend on their flags, so
# other options mean a fresh folder.
configure_build() {
    local folder=$root/build/$1
    shift
    local wanted="$root $* ${CC-} ${CFLAGS-} ${CPPFLAGS-} ${LDFLAGS-} ${CUDA_SITES-}"
    bootstrap || return
    if [[ ! -e $folder/configured || $(<"$folder/configured") != "$wanted" ]]; then
        rm -rf "$folder"
    elif [[ $folder/Makefile -nt $root/Makefile.in ]]; then
        return 0
    fi
    mkdir -p "$folder"
    (cd "$folder" && ../../configure --quiet "$@") && echo "$wanted" >"$folder/configured"
}

# make_in NAME [TARGET...]
make_in() {
    make --no-print-directory -C "$root/build/$1" -j "$(nproc)" "${@:2}"
}

# need_venv NAME REQUIREMENTS makes build/NAME hold exactly the pinned packages.
need_venv() {
    local venv requirements=$root/$2 wanted
    # Worktrees may share one through a link.
    venv=$(readlink -m "$root/build/$1")
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        die "the tests need Python 3.10 or later, but python3 is $(python3 --version)"
    wanted=$(echo "$venv" && python3 --version && cat "$requirements")
    [[ -e $venv/installed && $(<"$venv/installed") == "$wanted" ]] && return 0
    say "installing $2 into build/$1"
    if ! python3 -m venv --clear "$venv" ||
        ! timeout --foreground 1800 "$venv/bin/python" -m pip install --quiet --no-input \
            --disable-pip-version-check --requirement "$requirements"; then
        die "can't install the packages in $2"
    fi
    echo "$wanted" >"$venv/installed"
}

# need_backend PYTHON puts the pinned build backend in build/backend, for pip's --find-links.
need_backend() {
    local folder=$root/build/backend requirements=$root/tools/setup-backend.txt
    cmp -s "$requirements" "$folder/downloaded" && return 0
    rm -rf "$folder"
    "$1" -m pip download --quiet --no-input --disable-pip-version-check --dest "$folder" \
        --requirement "$requirements" || die "can't download the packages in $requirements"
    cp "$requirements" "$folder/downloaded"
}
