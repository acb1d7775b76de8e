# shellcheck shell=bash disable=SC2154
# The guest vm-node: containerd, a kubelet, a control plane and Helm. tests/support/kubelet.py starts them.
# It takes programs from the assets of `scripts/deps test` and scripts/build-test-helm.

# Debian has no kubelet. Without micromamba, the tests that need this guest are listed as not run.
command -v micromamba >/dev/null || exit 0

packages+=,containerd,containernetworking-plugins

customise() {
    local root=$1 work=$2
    micromamba create --quiet --yes --prefix "$work/conda" --channel conda-forge kubernetes-node=1.34
    as_root install -t "$root/usr/local/bin" "$work/conda/bin/kubelet" "$assets"/{kubernetes,helm}/bin/*
}
