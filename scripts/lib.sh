# shellcheck shell=bash
# Shared by the scripts in this directory. Source it.

set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# What the tests download and build. Delete it to start afresh.
assets=${HOLDFAST_ASSETS:-$repo/target/assets}
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [[ $EUID -eq 0 ]]; then "$@"; else sudo "$@"; fi
}

# Installs those of the named packages that are missing.
need_packages() {
    local package missing=()
    command -v apt-get >/dev/null || die "this set-up needs Debian or Ubuntu; elsewhere, install the equivalents of: $*"
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    # An unrelated source may be broken; the install says so if it matters.
    as_root apt-get -qq update || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# Debian's packages, from Debian's own archive, whatever the host's sources are.
debian_tree() {
    local keys code=0
    need_packages mmdebstrap debian-archive-keyring
    # The host's keyring may be older than the release. apt reads the copies as a user of its own.
    keys=$(mktemp -d)
    install -m 644 "$(dirname "${BASH_SOURCE[0]}")"/debian-keys/*.asc "$keys"
    chmod 755 "$keys"
    as_root mmdebstrap --quiet --keyring=/usr/share/keyrings/debian-archive-keyring.gpg --keyring="$keys" \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' "$@" || code=$?
    rm -r "$keys"
    return "$code"
}

# The release of Debian whose C library is no older than this machine's, and so runs what is built here.
suite_for_our_binaries() {
    if dpkg --compare-versions "$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)" le 2.36; then echo bookworm; else echo trixie; fi
}

# Prints Debian's and OCI's name for an architecture, which may be given by the kernel's.
architecture_named() {
    case $1 in
    amd64 | x86_64) echo amd64 ;;
    arm64 | aarch64) echo arm64 ;;
    *) die "gVisor runs on amd64 and arm64, and not on $1" ;;
    esac
}

native_architecture() {
    architecture_named "$(uname -m)"
}

# Prints the name that the kernel, the compilers and gVisor's releases have for amd64 or arm64.
machine_of() {
    if [[ $1 == arm64 ]]; then echo aarch64; else echo x86_64; fi
}

# Prints what a program is built for, from its ELF header. A script runs anywhere, so for one this prints $2.
architecture_of() {
    case $(od -An -v -tx1 -N20 "$1" | tr -d ' \n') in
    7f454c46*3e00) echo amd64 ;;
    7f454c46*b700) echo arm64 ;;
    7f454c46*) echo "an unknown architecture" ;;
    *) echo "${2:-$(native_architecture)}" ;;
    esac
}

require_architecture() {
    local found
    found=$(architecture_of "$1" "$2")
    [[ $found == "$2" ]] || die "${3:-$1} is built for $found, and not for $2"
}

# Sets `sysroot` to the directory that has the programs and libraries of the architecture $1, and `emulator` to the
# words that run one of its programs. Both are empty for this machine's own.
# shellcheck disable=SC2034
use_architecture() {
    sysroot='' emulator=()
    [[ $1 != "$(native_architecture)" ]] || return 0
    "$repo/scripts/build-sysroot" "$1"
    need_packages qemu-user-static
    sysroot=$(realpath "$assets/sysroot-$1")
    emulator=("qemu-$(machine_of "$1")-static" -L "$sysroot")
}

# Runs the function $2 with an empty work directory, unless the asset $1 is there and was made by
# this version of the calling script. The function leaves the asset in the work directory as "out".
build_asset() {
    local target=$assets/$1 recipe work
    recipe=$(cat "$0" "${@:3}" | sha256sum)
    [[ -d $target && $(cat "$target.recipe" 2>/dev/null) == "$recipe" ]] && return 0
    mkdir -p "$assets"
    work=$(mktemp -d "$assets/work.XXXXXX")
    chmod 755 "$work"
    # shellcheck disable=SC2064
    trap "as_root rm -rf --one-file-system '$work'" EXIT
    mkdir "$work/out"
    "$2" "$work"
    # The user must be able to remove it again.
    as_root chown -R "$(id -u):$(id -g)" "$work/out"
    rm -rf "$target"
    mv "$work/out" "$target"
    echo "$recipe" >"$target.recipe"
    as_root rm -rf --one-file-system "$work"
    trap - EXIT
}

# Copies the build that TEST_RUNSC names. runsc starts itself again as a user who may not be able to enter the checkout.
copy_test_runsc() {
    local runsc=${TEST_RUNSC:-current}
    [[ $runsc == */* ]] || runsc=$assets/runsc-$runsc
    cp -r "$runsc" "$1"
    chmod -R a+rX "$1"
}
