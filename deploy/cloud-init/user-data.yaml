#cloud-config
# Installs holdfast on a Debian or Ubuntu VM of a capacity group, and enrols it.
# Fill in the five files marked EDIT. docs/fleets.md explains each.

write_files:
  # EDIT: where the package of `make deb` is served, with its digest from sha256sum. gVisor comes from its
  # own latest release. For a fixed one, or a mirror, name the directory that has gvisor.tar.bz2, and give
  # that file's digest from sha512sum. Fill in each architecture that the group's VMs may have.
  - path: /etc/holdfast/sources
    content: |
      case $(dpkg --print-architecture) in
      amd64)
          package_url=https://packages.example.com/holdfast_0.1.0_amd64.deb
          package_sha256=
          RUNSC_SOURCE=
          RUNSC_SHA512=
          ;;
      arm64)
          package_url=https://packages.example.com/holdfast_0.1.0_arm64.deb
          package_sha256=
          RUNSC_SOURCE=
          RUNSC_SHA512=
          ;;
      esac

  # EDIT: the control plane. The node's id is the host's name, which differs between the group's VMs.
  - path: /etc/holdfast/config.toml
    content: |
      [capacity_group]
      file = "/etc/holdfast/capacity-group.json"

      [control_plane]
      endpoint = "https://control.example.com:24000"
      cluster = "example.com"
      ca_file = "/etc/holdfast/ca.pem"
      token_file = "/etc/holdfast/token"
      listen = "0.0.0.0:24001"

  # EDIT: the cluster's authority.
  - path: /etc/holdfast/ca.pem
    content: |
      Put the certificate here, as PEM.

  # EDIT: the CapacityGroup, or the whole ComputeCluster.
  - path: /etc/holdfast/capacity-group.json
    content: |
      {
        "groupId": "sandboxes",
        "minSize": 1,
        "maxSize": 10,
        "profile": {"cpu": "4.0", "memoryBytes": 17179869184, "ephemeralStorageBytes": 107374182400}
      }

  # EDIT: a program that prints a one-time enrolment token for this VM. The group's VMs share this user
  # data, so it cannot hold the token itself. Ask your own service, with the VM's cloud identity.
  - path: /etc/holdfast/fetch-token
    permissions: "0700"
    content: |
      #!/bin/sh
      exec curl --fail --silent --show-error --max-time 60 --retry 5 \
          --data-urlencode "node=$(hostname)" https://tokens.example.com/enrolment

  - path: /usr/local/sbin/holdfast-join
    permissions: "0700"
    content: |
      #!/bin/sh
      # It may be run again after a failure.
      set -eu
      . /etc/holdfast/sources
      if [ -z "${package_url:-}" ] || [ -z "${package_sha256:-}" ]; then
          echo "set package_url and package_sha256 for $(dpkg --print-architecture) in /etc/holdfast/sources" >&2
          exit 1
      fi
      work=$(mktemp -d)
      trap 'rm -rf "$work"' EXIT

      curl --fail --silent --show-error --location --max-time 600 --retry 5 \
          --output "$work/holdfast.deb" "$package_url"
      echo "$package_sha256  $work/holdfast.deb" | sha256sum --check --quiet
      DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
          -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-confold "$work/holdfast.deb"
      export RUNSC_SOURCE RUNSC_SHA512
      /usr/share/holdfast/install-runsc

      # A disk image may bring the token of the VM that it was made from.
      (umask 077 && /etc/holdfast/fetch-token >/etc/holdfast/token.new)
      mv /etc/holdfast/token.new /etc/holdfast/token
      systemctl restart holdfast
      holdfast status

package_update: true
packages: [bzip2, ca-certificates, curl]

runcmd:
  - [/usr/local/sbin/holdfast-join]
