#!/bin/sh
# build-times.sh REVISION FOLDER [PART...]: times builds of HEAD beside those of REVISION, and leaves them in FOLDER.
# The parts are `dev`, rebuilds after one-line edits, and `release`, a cold build and such rebuilds. The default is both.
set -eu
usage='usage: build-times.sh REVISION FOLDER [dev] [release]'
base=${1:?$usage}
work=${2:?$usage}
shift 2
[ $# -gt 0 ] || set -- dev release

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

# rebuild PROFILE PLACE TEXT
rebuild() {
    edit base "$3"
    edit head "$3"
    compare "$1, after an edit in $2" "$1"
}

check_out base "$base"
check_out head HEAD
printf '| Build | %s | HEAD | Ratio |\n|---|---|---|---|\n' "$base"
for part; do
    case $part in
    dev)
        compare 'Not measured: the first build' dev >/dev/null
        rebuild dev 'the CLI: the help' 'Start with: sbx run'
        rebuild dev 'the CLI: cp' 'exactly one side must be in a sandbox'
        rebuild dev 'the CLI: the live view' 'the live view needs a terminal'
        rebuild dev 'the proxy: the SSH agent' 'it is not forwarded'
        rebuild dev 'the proxy: a request' 'its Host is not the host that was dialled'
        rebuild dev 'the proxy: TLS' 'its TLS server name is not the host'
        ;;
    release)
        rm -rf "$work/base/target/release" "$work/head/target/release"
        compare 'release, cold' release
        rebuild release 'the CLI: cp' 'exactly one side must be in a sandbox'
        rebuild release 'the proxy: a request' 'its Host is not the host that was dialled'
        ;;
    *) echo "$usage" >&2 && exit 2 ;;
    esac
done
