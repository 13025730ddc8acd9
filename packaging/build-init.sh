#!/bin/sh
# build-init.sh ARCH...: builds the guest's init statically for amd64, arm64 or both, and prints the value for SBX_INIT.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- none
list=
for arch; do
    case $arch in
    amd64) target=x86_64-unknown-linux-musl ;;
    arm64) target=aarch64-unknown-linux-musl ;;
    *) echo 'usage: build-init.sh amd64|arm64...' >&2 && exit 2 ;;
    esac
    if rustup target add "$target" >/dev/null 2>&1; then
        # Init has no C, so Rust's own linker is all that it needs.
        cargo rustc --locked --release -p sbx-init --bin sbx-init --target "$target" -- -C linker=rust-lld >&2
    else
        packaging/cross.sh "$target" build --locked --release -p sbx-init >&2
    fi
    list=${list:+$list:}$(cd "${CARGO_TARGET_DIR:-target}" && pwd)/$target/release/sbx-init
done
echo "$list"
