#!/bin/sh
# build-times.sh REVISION FOLDER [PART...]: times builds of HEAD beside those of REVISION, and leaves them in FOLDER.
# The parts are `rebuild`, a dev build after a one-line edit, and `release`, a cold release build. The default is both.
set -eu
usage='usage: build-times.sh REVISION FOLDER [rebuild] [release]'
base=${1:?$usage}
work=${2:?$usage}
shift 2
[ $# -gt 0 ] || set -- rebuild release

# check_out SIDE REVISION
check_out() {
    mkdir -p "$work/$1"
    git -C "$(dirname "$0")/.." archive "$2" | tar -xmC "$work/$1"
    (cd "$work/$1" && cargo fetch --quiet --locked)
}

# build SIDE PROFILE: prints the seconds that it takes.
build() {
    start=$(date +%s.%N)
    (cd "$work/$1" && cargo build --quiet --locked --timings --profile "$2" --package sbx) || exit
    echo "$start $(date +%s.%N)" | awk '{ printf "%.1f", $2 - $1 }'
}

# edit SIDE TEXT: lengthens the string literal that contains TEXT. Both revisions must have it.
edit() {
    file=$(grep -rl --include='*.rs' "$2" "$work/$1/src" | grep -v tests | head -n 1)
    sed -i "s/$2/&!/" "$file"
}

# compare LABEL PROFILE
compare() {
    of_head=$(build head "$2")
    of_base=$(build base "$2")
    echo "$of_base $of_head" | awk -v label="$1" '{ printf "| %s | %s s | %s s | %.2f |\n", label, $1, $2, $2 / $1 }'
}

# rebuild PLACE TEXT
rebuild() {
    edit base "$2"
    edit head "$2"
    compare "An edit in $1" dev
}

check_out base "$base"
check_out head HEAD
printf '| Build | %s | HEAD | Ratio |\n|---|---|---|---|\n' "$base"
for part; do
    case $part in
    rebuild)
        compare 'Not measured: the first build' dev >/dev/null
        rebuild 'the CLI: the help' 'Start with: sbx run'
        rebuild 'the CLI: cp' 'exactly one side must be in a sandbox'
        rebuild 'the CLI: the live view' 'the live view needs a terminal'
        rebuild 'the proxy: the SSH agent' 'it is not forwarded'
        rebuild 'the proxy: a request' 'its Host is not the host that was dialled'
        rebuild 'the proxy: TLS' 'its TLS server name is not the host'
        ;;
    release)
        rm -rf "$work/base/target/release" "$work/head/target/release"
        compare 'A cold release build' release
        ;;
    *) echo "$usage" >&2 && exit 2 ;;
    esac
done
