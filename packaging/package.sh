#!/bin/sh
# package.sh [TARGET...]: puts each target's archive in target/dist, and for Linux its .deb. Then it writes the checksums
# and the Homebrew formula for all that is there. With no target it does only that.
#
# The targets are x86_64-unknown-linux-musl, aarch64-unknown-linux-musl and aarch64-apple-darwin.
# SBX_RELEASE_URL is where the archives will be served from. SBX_PROFILE=dev makes a quicker build, for a trial.
set -eu
cd "$(dirname "$0")/.."
mkdir -p "${CARGO_TARGET_DIR:-target}/dist"
built=$(cd "${CARGO_TARGET_DIR:-target}" && pwd)
dist=$built/dist
profile=${SBX_PROFILE:-release}
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

for target; do
    case $target in
    x86_64-unknown-linux-musl | aarch64-unknown-linux-musl | aarch64-apple-darwin) ;;
    *) echo "package.sh: $target is not a target; its first lines list them" >&2 && exit 2 ;;
    esac
done

program() {
    echo "$built/$1/$(echo "$profile" | sed 's/^dev$/debug/')/sbx"
}

# A Mac builds with Apple's own SDK.
build() {
    if rustc -vV | grep -qx "host: $1"; then
        cargo build --locked --profile "$profile" -p sbx --target "$1"
    else
        packaging/cross.sh "$1" build --locked --profile "$profile" -p sbx
    fi
}

# They are the same for every target, so any build that runs here can write them.
write_manuals() {
    for target; do
        if "$(program "$target")" --version >/dev/null 2>&1; then native=$(program "$target"); fi
    done
    sbx() {
        if [ -n "${native:-}" ]; then "$native" "$@"; else cargo run --quiet --locked -- "$@"; fi
    }
    sbx man "$work/share/man/man1"
    for place in bash:bash-completion/completions/sbx zsh:zsh/site-functions/_sbx fish:fish/vendor_completions.d/sbx.fish; do
        mkdir -p "$(dirname "$work/share/${place#*:}")"
        sbx completion "${place%%:*}" >"$work/share/${place#*:}"
    done
}

# It has the layout of a prefix such as ~/.local.
make_archive() {
    name=sbx-$version-$1
    mkdir -p "$work/$name/bin" "$work/$name/share/doc/sbx"
    cp "$(program "$1")" "$work/$name/bin"
    cp -R "$work/share" "$work/$name"
    cp -R README.md CHANGELOG.md LICENSE docs "$work/$name/share/doc/sbx"
    cargo tree --locked -p sbx --target "$1" --edges normal --prefix none --format '{p}: {l}' >"$work/crates"
    sed '/^sbx[- ]/d; s/ (\*)$//' "$work/crates" | sort -u >"$work/$name/share/doc/sbx/THIRD-PARTY"
    if tar --version | grep -q bsdtar; then set -- --uid=0 --gid=0 --no-xattrs; else set -- --owner=0 --group=0; fi
    COPYFILE_DISABLE=1 tar -C "$work" "$@" --numeric-owner -czf "$dist/$name.tar.gz" "$name"
}

make_deb() {
    root=$work/deb-$2
    mkdir -p "$root/DEBIAN"
    cp -R "$work/sbx-$version-$1" "$root/usr"
    gzip -9n "$root"/usr/share/man/man1/*
    mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
    mv "$root/usr/share/doc/sbx/LICENSE" "$root/usr/share/doc/sbx/copyright"
    sed "s/@VERSION@/$version/; s/@ARCH@/$2/; s/@SIZE@/$(du -sk "$root/usr" | cut -f1)/" packaging/control >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zxz --build "$root" "$dist/sbx_${version}_$2.deb"
}

checksum() {
    openssl dgst -sha256 -r "$1" | cut -d' ' -f1
}

# Prints the formula's block for one platform, if its archive is there.
formula_block() {
    archive=sbx-$version-$3.tar.gz
    [ -e "$archive" ] || return 0
    printf '  on_%s do\n    on_%s do\n      url "%s"\n      sha256 "%s"\n    end\n  end\n\n' \
        "$1" "$2" "${SBX_RELEASE_URL:-file://$dist}/$archive" "$(checksum "$archive")"
}

if [ $# -gt 0 ]; then
    SBX_INIT=$(packaging/build-init.sh amd64 arm64)
    export SBX_INIT
    for target; do build "$target"; done
    write_manuals "$@"
fi
for target; do
    make_archive "$target"
    case $target in
    x86_64-*-linux-*) make_deb "$target" amd64 ;;
    aarch64-*-linux-*) make_deb "$target" arm64 ;;
    esac
done

template=$PWD/packaging/sbx.rb
cd "$dist"
for file in "sbx-$version-"*.tar.gz "sbx_${version}_"*.deb; do
    if [ -e "$file" ]; then echo "$(checksum "$file")  $file"; fi
done >SHA256SUMS
{
    formula_block macos arm aarch64-apple-darwin
    formula_block linux arm aarch64-unknown-linux-musl
    formula_block linux intel x86_64-unknown-linux-musl
} >"$work/blocks"
sed -e "s/@VERSION@/$version/; s|@URL@|${SBX_RELEASE_URL:-file://$dist}|" -e "/@ARCHIVES@/{r $work/blocks" -e 'd;}' "$template" >sbx.rb
cat SHA256SUMS
