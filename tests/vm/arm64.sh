# shellcheck shell=bash
# An arm64 guest. scripts/build-test-vm sources this.

# shellcheck disable=SC2034
architecture=arm64
packages=systemd,dbus,kmod,nftables,iproute2,e2fsprogs,erofs-utils,procps,mount,busybox-static,ca-certificates
packages+=,dnsmasq-base,runc

need_packages qemu-system-arm qemu-user-static arch-test
# Debian's packages run their own programs as they are installed.
if ! arch-test arm64 >/dev/null; then
    [[ -z ${HOLDFAST_HAS_BINFMT:-} ]] || die "arm64 programs do not start here, even under QEMU"
    HOLDFAST_HAS_BINFMT=1 exec "$(dirname "$0")/with-binfmt" "$0" "$@"
fi

# For the tests' image.
customise() {
    cp "$1/bin/busybox" "$2/out/"
}
