name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: "0"
  CARGO_PROFILE_DEV_DEBUG: "0"
  # The oldest that Cargo.toml promises.
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Tests and linters
            run: .ci/run
          # The first command fails unless the lab would run on the runner's own KVM.
          - name: Firecracker on KVM
            run: |
              cargo run --bin space -- --backend firecracker setup
              cargo xtask lab
          - name: Public API
            run: cargo xtask api
          - name: Packages
            run: cargo xtask package
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: sudo apt-get update && sudo apt-get install --yes libbtrfsutil-dev libclang-dev
      - name: Allow KVM and user namespaces
        # Installing QEMU has udev apply its rules again, which would undo a chmod.
        run: |
          echo 'KERNEL=="kvm", MODE="0666"' | sudo tee /etc/udev/rules.d/99-kvm.rules
          sudo udevadm control --reload-rules
          sudo udevadm trigger --settle --name-match=kvm
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: ${{ matrix.run }}

  aarch64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: sudo apt-get update && sudo apt-get install --yes libbtrfsutil-dev libclang-dev
      - run: cargo check --all-features --package space-guest --package space-sandbox-cli
