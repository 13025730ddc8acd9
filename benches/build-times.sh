#!/bin/sh
# build-times.sh REVISION [PROFILE...]: times a cold build, and a rebuild after a one-line edit in the CLI and in the proxy,
# of HEAD beside REVISION. The profiles are dev and release unless they are named.
set -eu
cd "$(dirname "$0")/.."
base=${1:?name a revision to compare with}
shift
[ $# -gt 0 ] || set -- dev release

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Prints the seconds that a build of the side $1 takes.
build() {
    start=$(date +%s.%N)
    (cd "$work/$1" && cargo build --quiet --locked --profile "$profile" --package sbx)
    echo "$start $(date +%s.%N)" | awk '{ printf "%.1f", $2 - $1 }'
}

# Lengthens the string literal that starts with $2, in the side $1. Both revisions must have it.
edit() {
    file=$(grep -rl --include='*.rs' "\"$2" "$work/$1/src" | grep -v test | head -n 1)
    sed -i "s/\"$2/&!/" "$file"
}

row() {
    echo "$2 $3" | awk -v work="$profile, $1" '{ printf "| %s | %s s | %s s | %.2f |\n", work, $1, $2, $2 / $1 }'
}

rebuild() {
    edit base "$2"
    edit head "$2"
    of_base=$(build base)
    of_head=$(build head)
    row "an edit in $1" "$of_base" "$of_head"
}

mkdir "$work/base" "$work/head"
git archive "$base" | tar -xC "$work/base"
git archive HEAD | tar -xC "$work/head"
for side in base head; do
    (cd "$work/$side" && cargo fetch --quiet --locked)
done

printf '| Build | %s | HEAD | Ratio |\n|---|---|---|---|\n' "$base"
for profile; do
    of_base=$(build base)
    of_head=$(build head)
    row cold "$of_base" "$of_head"
    rebuild 'the CLI' 'Start with: sbx run'
    rebuild 'the proxy' 'it is not forwarded'
done
