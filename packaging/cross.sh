#!/bin/sh
# cross.sh TARGET COMMAND [ARGUMENT...]: runs cargo's build, check, clippy or test for another target, with zig as the
# C compiler and the linker. A Linux target may end in the oldest glibc that it is for, as in x86_64-unknown-linux-gnu.2.28.
#
# It installs its tools in target/cross, or in SBX_CROSS_TOOLS.
set -eu
target=$1 command=$2
shift 2
packaging=$(cd "$(dirname "$0")" && pwd)
tools=${SBX_CROSS_TOOLS:-$packaging/../target/cross}

if [ ! -x "$tools/zig/bin/cargo-zigbuild" ]; then
    python3 -m venv "$tools/zig"
    "$tools/zig/bin/pip" install --quiet --disable-pip-version-check ziglang==0.17.1 cargo-zigbuild==0.24.1 >&2
fi
export PATH="$tools/zig/bin:$PATH"

# Where rustup cannot get the target's standard library, that is built from its source, by an unstable feature of cargo.
if [ ! -d "$(rustc --print target-libdir --target "${target%%.*}")" ] && ! rustup target add "${target%%.*}" 2>/dev/null; then
    version=$(rustc --version | cut -d' ' -f2)
    [ -d "$tools/rust-$version" ] ||
        micromamba create --quiet --yes --no-deps --prefix "$tools/rust-$version" --channel conda-forge "rust-src=$version" >&2
    export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT="$tools/rust-$version/lib/rustlib/src/rust/library"
    set -- -Zbuild-std "$@"
    # Such a library comes without musl's start-up files, so zig's are used.
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_MUSL_RUSTFLAGS='-C link-self-contained=no'
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_MUSL_RUSTFLAGS='-C link-self-contained=no'
fi

# Zig has no frameworks, so it links against lists of the symbols that sbx uses. macos/README.md says how to keep them.
case "$target $command" in
"aarch64-apple-darwin build" | "aarch64-apple-darwin test")
    export MACOSX_DEPLOYMENT_TARGET="${MACOSX_DEPLOYMENT_TARGET:-13.0}"
    export CARGO_TARGET_AARCH64_APPLE_DARWIN_RUSTFLAGS="-L framework=$packaging/macos"
    ;;
esac

if [ "$command" = build ]; then command=zigbuild; fi
exec cargo-zigbuild "$command" --target "$target" "$@"
