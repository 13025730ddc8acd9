#!/bin/bash
# Only a subfolder is shared, so git would take the rest of the repository for deleted. This fills that in from the
# index, on the guest's own disk. It runs as root, so that the agent cannot make an edit there that goes nowhere.
#
# The arguments are the repository's top, its git folder, the folder to which edits are moved, and the shared paths.
# It prints the folder of the edits, if that exists.
set -euo pipefail
export GIT_LFS_SKIP_SMUDGE=1 LC_ALL=C
top=$1 git_folder=$2 set_aside=$3
shift 3
shared=("$@")
outside=(-- . "${shared[@]/#/:(exclude,literal)}")
state=/var/lib/sbx/siblings
# A build in one member of a workspace writes to a folder beside the workspace's own manifest.
declare -A outputs=([Cargo.toml]=target [package.json]=node_modules [uv.lock]=.venv [gradlew]=.gradle)

# Git, with an index of the files that this script has written.
written() {
    GIT_INDEX_FILE=$state/index git -c core.splitIndex=false -c core.sparseCheckout=false -c core.fsmonitor=false \
        -c core.ignoreStat=false -c core.hooksPath=/dev/null "$@"
}

paths_of() {
    cut -zf2- "$1"
}

# Reads paths, and moves them out of the repository.
move_aside() {
    local file folder=''
    while IFS= read -rd '' file; do
        if [ -z "$folder" ]; then
            mkdir -p "$set_aside"
            folder=$(mktemp -d "$set_aside/$(date +%F)-XXXX")
            chmod 755 "$folder"
        fi
        mkdir -p "$folder/$(dirname -- "$file")"
        mv -T -- "./${file%/}" "$folder/${file%/}"
    done
}

move_edits_aside() {
    written update-index -q --refresh >/dev/null || true
    written diff-files -z --name-only --diff-filter=MT --ignore-submodules "${outside[@]}" | move_aside
}

# Reads paths, and prints each folder above them once.
folders_of() {
    sed -zn ':up; s|/[^/]*$||p; t up' | sort -zu
}

mkdir -p "$state" "$top"
cd "$top"
exec 9>"$state/lock"
flock 9
if [ ! -e .git ]; then echo "gitdir: $git_folder" >.git; fi

git ls-files -z -t -s "${outside[@]}" | sed -zn 's/^H //p' | sort -z >"$state/wanted"
if ! cmp -s "$state/wanted" "$state/done"; then
    rm -f "$state/done" "$state/index.lock"
    written ls-files -z -s "${outside[@]}" | sort -z >"$state/had"
    comm -z23 "$state/had" "$state/wanted" >"$state/gone"
    comm -z13 "$state/had" "$state/wanted" >"$state/new"

    move_edits_aside
    paths_of "$state/gone" | xargs -0r rm -fd -- 2>/dev/null || true
    paths_of "$state/gone" | written update-index -z --force-remove --stdin
    written update-index -z --index-info <"$state/new"
    # A file may be there already, from a time when the agent could write here.
    move_edits_aside
    written ls-files -z --others --exclude-standard "${outside[@]}" | while IFS= read -rd '' file; do
        if [ ! -O "$file" ]; then printf '%s\0' "$file"; fi
    done | move_aside

    written ls-files -z "${outside[@]}" | written checkout-index -fuz --stdin
    { printf '.\0'; paths_of "$state/new"; paths_of "$state/new" | folders_of; printf '%s\0' "${shared[@]}" | folders_of; } |
        xargs -0r chown -h root: --
    cp "$state/wanted" "$state/done"
fi

{ printf '.\0'; printf '%s\0' "${shared[@]}" | folders_of; } | while IFS= read -rd '' folder; do
    for manifest in "${!outputs[@]}"; do
        output=$folder/${outputs[$manifest]}
        if [ -O "$folder/$manifest" ] && [ ! -e "$output" ]; then printf '%s\0' "$output/"; fi
    done
done | { git check-ignore -z --stdin || true; } | xargs -0r install -d -o agent -g agent --

if [ -d "$set_aside" ]; then echo "$set_aside"; fi
