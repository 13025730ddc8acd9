#!/bin/bash
# The guest's side of git. The arguments are one of these functions, a repository's folder, and the function's own.
# The host trusts nothing that they print.
set -euo pipefail
shopt -s inherit_errexit
export GIT_TERMINAL_PROMPT=0 GIT_LFS_SKIP_SMUDGE=1

# Checks files out on every processor.
git_at_once() {
    git -c checkout.workers=0 "$@"
}

own_folder() {
    if [ ! -w "$1" ]; then
        sudo mkdir -p "$1"
        sudo chown agent: "$1"
    fi
}

check_out() {
    local branch=$1 commit=$2
    if [ -z "$commit" ]; then
        git symbolic-ref HEAD "refs/heads/$branch"
        return
    elif [ -z "$branch" ]; then
        git_at_once checkout -q --detach "$commit"
    else
        git_at_once checkout -q -B "$branch" "$commit"
        git branch -q --set-upstream-to "origin/$branch" 2>/dev/null || true
    fi
    git update-ref refs/sbx/start HEAD
}

# The clone borrows the source's objects, so it takes no time to copy them. Pairs of a remote's name and address follow.
from_source() {
    local source=$1 branch=$2 commit=$3 inside=$4
    shift 4
    git init -q --object-format="$(git -C "$source" rev-parse --show-object-format)"
    echo "$source/objects" >.git/objects/info/alternates
    if [ -f "$source/shallow" ]; then cp "$source/shallow" .git/; fi
    git config remote.origin.url "$source"
    git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*'
    git fetch -q --tags origin
    check_out "$branch" "$commit"
    while [ $# -gt 0 ]; do
        git config "remote.host-$1.url" "$2"
        git config "remote.host-$1.fetch" "+refs/heads/*:refs/remotes/host-$1/*"
        shift 2
    done
    if [ -d "$source/lfs" ]; then
        cp -rsn "$source/lfs" .git/
        git config lfs.skipdownloaderrors true
        GIT_LFS_SKIP_SMUDGE=0 git lfs checkout >/dev/null
    fi
    if [ -f .gitmodules ]; then git submodule -q init || true; fi
    if [ -f "$source/changes.tar" ]; then
        xargs -0r rm -f -- <"$source/deleted"
        tar -xf "$source/changes.tar"
    fi
    mkdir -p "./$inside"
}

from_url() {
    local url=$1 wanted=$2 request=$3 base
    git_at_once clone -q -- "$url" .
    if [ -n "$request" ]; then
        git fetch -q origin "+$request/*:refs/sbx/request/*"
        # The server's trial merge has the base branch as its first parent. With none, it is taken to be the default one.
        base=$(git rev-parse -q --verify 'refs/sbx/request/merge^1' || echo HEAD)
        base=$({
            git branch -r --points-at "$base" --format='%(refname:lstrip=3)' --list "origin/$(git branch --show-current)"
            git branch -r --points-at "$base" --format='%(refname:lstrip=3)'
            git branch -r --contains "$base" --format='%(refname:lstrip=3)'
        } | grep -vx HEAD | sed -n 1p)
        git checkout -q "$base" --
        git checkout -q -b "pr-${request##*/}" refs/sbx/request/head
        git branch -q --set-upstream-to "origin/$base"
    elif [ -n "$wanted" ] && ! git checkout -q "$wanted" -- 2>/dev/null; then
        git fetch -q origin -- "$wanted"
        git checkout -q FETCH_HEAD
    fi
    git update-ref refs/sbx/start HEAD 2>/dev/null || true
}

# Prints the tree of all that is not ignored, without touching the index.
tree_of_files() (
    GIT_INDEX_FILE=$(mktemp -d)/index
    # Git tells by the time of the index which files may have changed within the same second, so that is kept.
    cp -p "$(git rev-parse --git-path index)" "$GIT_INDEX_FILE" 2>/dev/null || true
    export GIT_INDEX_FILE
    git add -A --no-warn-embedded-repo
    git write-tree
    rm -r "${GIT_INDEX_FILE%/*}"
)

tips() {
    git for-each-ref --format='%(objectname) %(refname:lstrip=2)' refs/heads
    if ! git symbolic-ref -q HEAD >/dev/null; then echo "$(git rev-parse HEAD) detached"; fi
}

# A tree only names the commit of a repository inside it. The host fetches from those that it made, and from no other.
check_nested() {
    local ours folder work
    ours=$(git rev-parse --path-format=absolute --git-common-dir)
    git ls-tree -rz "$1" | sed -zn 's/^160000 [^\t]*\t//p' | while read -rd '' folder; do
        if [ ! -e "$folder/.git" ] || grep -qs '^/run/sandbox/source' "$folder/.git/objects/info/alternates" ||
            [ "$(git -C "$folder" rev-parse --path-format=absolute --git-common-dir)" = "$ours" ]; then
            continue
        fi
        work=$(cd "$folder" && unpublished all_work)
        if [ -n "$work" ]; then
            echo "$PWD/$folder is a repository of its own, with work that is nowhere else; sbx cp can copy it out" >&2
            exit 1
        fi
    done
}

# Also what is on no branch: stashes, tags, and each work tree's files.
all_work() {
    local count='' tree parent
    tips
    git for-each-ref --format='%(if)%(*objectname)%(then)%(*objectname) %(*objecttype)%(else)%(objectname) %(objecttype)%(end) %(refname:lstrip=2)' refs/tags |
        sed -n 's/ commit / tag-/p'
    git stash list --format=%H | awk '{ print $1, "stash-" NR - 1 }'
    git worktree list --porcelain | sed -n 's/^worktree //p' | while read -r folder; do
        cd "$folder" 2>/dev/null || continue
        tree=$(tree_of_files)
        check_nested "$tree"
        parent=$(git rev-parse -q --verify HEAD || true)
        if [ "$tree" != "$(git rev-parse -q --verify 'HEAD^{tree}' || git hash-object -t tree /dev/null)" ]; then
            echo "$(git -c user.name=sbx -c user.email=sbx@localhost commit-tree ${parent:+-p "$parent"} -m 'Uncommitted work' "$tree") uncommitted$count"
        elif [ -n "$count" ] && [ -n "$parent" ]; then
            echo "$parent worktree$count"
        fi
        count=-$((${count#-} + 1))
    done
}

# Of that, or of the branches if the argument is "tips", what did not come from a remote.
unpublished() {
    "${1:-all_work}" | while read -r commit name; do
        if [ -n "$(git rev-list -1 "$commit" --not --remotes --glob=refs/sbx)" ]; then echo "$commit $name"; fi
    done
}

# Reads `ID` for a commit to send, and `ID ^` for one that the host has.
pack() {
    git cat-file --batch-check='%(rest)%(objectname)' | grep -v missing | git pack-objects -q --revs --thin --delta-base-offset --stdout
}

# The Git LFS files that were made here. Those from the host are links.
large_files() {
    { find .git/lfs/objects -type f -print0 2>/dev/null || true; } | tar -c --null -T -
}

changes() {
    local tree
    tree=$(tree_of_files)
    git -c core.quotePath=false diff --no-renames --no-ext-diff --no-color "$@" \
        "$(git rev-parse -q --verify refs/sbx/start || git hash-object -t tree /dev/null)" "$tree"
}

# Only a subfolder is shared, so git would take the rest of the repository for deleted. It is filled in from the
# index, on the guest's own disk. The shared paths follow the git folder.
siblings() {
    if [ ! -e .git ]; then echo "gitdir: $1" >.git; fi
    shift
    git ls-files -z -t -- . "${@/#/:(exclude,literal)}" | sed -zn 's/^H //p' | git checkout-index -fz --stdin
}

# Writes a file that git is to ignore, unless it is there already and does not start with this heading.
stand_in() {
    local file=$1 heading=$2 content=$3 exclude
    if [ -e "$file" ] && [ "$(head -n1 "$file")" != "$heading" ]; then return; fi
    mkdir -p "$(dirname "$file")"
    printf %s "$content" >"$file"
    if ! git check-ignore -q "$file" 2>/dev/null && exclude=$(git rev-parse --git-path info/exclude); then
        echo "/${file#"$PWD"/}" >>"$exclude"
    fi
}

case $2 in /*) ;; *) exit 2 ;; esac
case $1 in from_* | siblings) own_folder "$2" ;; esac
cd "$2"
"$1" "${@:3}"
