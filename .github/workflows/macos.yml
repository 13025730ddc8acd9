# Hosted Macs have no hypervisor, so this runs all of the Mac's path but HVF.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 180
    env:
      SBX_BACKEND: tcg
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Give the tests a temporary folder with no link in its path
        run: echo "TMPDIR=/private/tmp" >> "$GITHUB_ENV"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Install QEMU, and the GNU tools that the tests' scripts use
        run: |
          brew install qemu bash coreutils findutils gnu-sed grep tmux
          for package in coreutils findutils gnu-sed grep; do
            echo "$(brew --prefix "$package")/libexec/gnubin" >> "$GITHUB_PATH"
          done
      - name: Build the guest's init
        run: |
          init=$(packaging/build-init.sh arm64)
          echo "SBX_INIT=$init" >> "$GITHUB_ENV"
      - name: Check the host
        run: cargo run --locked -- prepare && cargo run --locked -- doctor
      - name: Unit tests
        if: ${{ !cancelled() }}
        run: cargo test --locked --no-fail-fast --workspace --exclude sbx-init --exclude sbx-fuzz --lib
      # The test that is skipped reads /proc. The self-check above has tried the confinement.
      - name: Guest tests
        if: ${{ !cancelled() }}
        run: |
          cargo test --locked -p sbx --test sbx -- --test-threads=2 \
            essentials:: guard:: undo:: clone:: snapshots:: workspace:: --skip its_processes_are_confined
