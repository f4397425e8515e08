# This workflow has been checked with actionlint, and has never been run.
name: Cloud images

on:
  schedule:
    - cron: 23 3 * * 1
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.94.0
  CARGO_INCREMENTAL: 0

defaults:
  run:
    shell: bash

jobs:
  vm:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        # `file` is a pattern for the image's name in the checksum list, which is beside the image.
        include:
          - name: Ubuntu 24.04
            sums: https://cloud-images.ubuntu.com/releases/noble/release/SHA256SUMS
            file: ubuntu-24\.04-server-cloudimg-amd64\.img
          - name: Rocky 9
            sums: https://dl.rockylinux.org/pub/rocky/9/images/x86_64/Rocky-9-GenericCloud-Base.latest.x86_64.qcow2.CHECKSUM
            file: Rocky-9-GenericCloud-Base\.latest\.x86_64\.qcow2
            rpm: true
          - name: Amazon Linux 2023
            sums: https://cdn.amazonlinux.com/al2023/os-images/latest/kvm/SHA256SUMS
            file: al2023-kvm-[0-9.]+-kernel-[0-9.]+-x86_64\.xfs\.gpt\.qcow2
            rpm: true
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Free disk space
        run: sudo rm -rf /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android /usr/share/{dotnet,swift}
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - run: tests/bin/setup --full
      - name: Download and verify the image
        working-directory: ${{ runner.temp }}
        env:
          SUMS: ${{ matrix.sums }}
          FILE: ${{ matrix.file }}
        run: |
          curl -fsSL --retry 3 -o sums "$SUMS"
          image=$(grep -Eo -m1 "$FILE" sums)
          curl -fsSL --retry 3 -o "$image" "${SUMS%/*}/$image"
          grep -F "$image" sums | sha256sum --check --ignore-missing
          echo "VM_IMAGE=$PWD/$image" >>"$GITHUB_ENV"
      # The lab has no route out. The image's own dnf, in a copy of it, knows what it lacks.
      - name: Download the node's packages
        if: matrix.rpm
        working-directory: ${{ runner.temp }}
        run: |
          qemu-img convert -O raw "$VM_IMAGE" copy.raw
          disk=$(sudo losetup --find --show --partscan copy.raw)
          sudo udevadm settle
          largest=$(lsblk --noheadings --raw --sort SIZE --output PATH "$disk"p* | tail -1)
          mkdir root rpms
          sudo mount "$largest" root
          sudo mount --bind /dev root/dev
          sudo mount -t proc proc root/proc
          sudo mount --bind rpms root/mnt
          sudo cp --remove-destination /etc/resolv.conf root/etc/
          sudo chroot root dnf install --assumeyes --downloadonly --destdir=/mnt \
            container-selinux iptables-nft nftables
          sudo umount --recursive root
          sudo losetup --detach "$disk"
          rm copy.raw
          echo "VM_PACKAGES=$PWD/rpms" >>"$GITHUB_ENV"
      # The tests run as root, so they use KVM if the runner has it.
      - run: make test-vm
