# shellcheck shell=bash disable=SC2154
# A guest like a cloud's image of Debian, for scripts/build-test-vm: it boots under cloud-init.

packages+=,cloud-init,udev,systemd-sysv

# The user data has to install these, from an archive on the guest's disk.
missing=(bzip2 curl erofs-utils nftables)

move_to_the_archive() {
    local root=$1 download=$2/archive
    need_packages dpkg-dev
    # shellcheck disable=SC2016
    debian_tree --variant=extract --include=base-files \
        --extract-hook='mkdir -m 777 "$1/debs" && cd "$1/debs" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq download '"${missing[*]}" \
        "$suite" "$download"
    (cd "$download/debs" && dpkg-scanpackages . >Packages 2>/dev/null)
    as_root cp -r "$download/debs" "$root/srv/archive"
    as_root chroot "$root" dpkg --purge "${missing[@]}" needrestart >/dev/null
    as_root rm -f "$root"/etc/apt/sources.list.d/*
    echo 'deb [trusted=yes] file:/srv/archive ./' | as_root tee "$root/etc/apt/sources.list" >/dev/null
}

customise() {
    local root=$1
    move_to_the_archive "$@"
    # With any other datasource, cloud-init would try a metadata address.
    as_root tee "$root/etc/cloud/cloud.cfg.d/99-test.cfg" >/dev/null <<'END'
datasource_list: [NoCloud]
network: {config: disabled}
apt: {preserve_sources_list: true}
locale: false
END
    # It stands for a network that comes up, which a test has to arrange first.
    as_root tee "$root/etc/systemd/system/await-servers.service" >/dev/null <<'END'
[Unit]
Description=Wait for the test's servers
Before=cloud-config.service cloud-final.service

[Service]
Type=oneshot
ExecStart=/bin/sh -c 'until [ -e /run/servers-are-up ]; do sleep 1; done'
TimeoutStartSec=600
END
    as_root chroot "$root" systemctl --quiet add-wants multi-user.target await-servers.service jobs.service
    as_root truncate -s 0 "$root/etc/machine-id"
}
