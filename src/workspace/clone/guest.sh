#!/bin/bash
# The guest's side of git. The arguments are one of these functions, a repository's folder, and the function's own.
# The host trusts nothing that they print.
set -euo pipefail
shopt -s inherit_errexit
export GIT_TERMINAL_PROMPT=0 GIT_LFS_SKIP_SMUDGE=1

# Checks files out on every vCPU.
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
        cp -Rsn "$source/lfs" .git/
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

# Empties the folder of an unfinished clone. A share that is mounted in it is left alone.
from_scratch() {
    find . -xdev -mindepth 1 -delete 2>/dev/null || true
    test ! -e .git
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
    # Git has been told not to look at these. One that a sparse checkout leaves out has not been deleted.
    git ls-files -zv | sed -zn 's/^[a-z] //p' | git update-index -z --no-assume-unchanged --stdin
    git ls-files -zt | sed -zn 's/^S //p' | while IFS= read -rd '' file; do
        if [ -e "$file" ] || [ -L "$file" ]; then printf '%s\0' "$file"; fi
    done | git -c core.sparseCheckout=false update-index -z --no-skip-worktree --stdin
    git -c core.sparseCheckout=false add -A --no-warn-embedded-repo
    git write-tree
    rm -r "${GIT_INDEX_FILE%/*}"
)

tips() {
    git for-each-ref --format='%(objectname) %(refname:lstrip=2)' refs/heads
    if ! git symbolic-ref -q HEAD >/dev/null; then echo "$(git rev-parse HEAD) detached"; fi
}

# Of the folders that it reads, prints each that is a repository of its own, with work that is nowhere else.
# The host fetches from those that it made, and from no other.
with_own_work() {
    local ours folder work
    ours=$(git rev-parse --path-format=absolute --git-common-dir)
    while read -rd '' folder; do
        if [ ! -e "$folder/.git" ] || grep -qs '^/run/sandbox/source' "$folder/.git/objects/info/alternates" ||
            [ "$(git -C "$folder" rev-parse --path-format=absolute --git-common-dir)" = "$ours" ]; then
            continue
        fi
        work=$(cd "$folder" && unpublished all_work)
        if [ -n "$work" ]; then echo "$PWD/$folder"; fi
    done
}

# A tree only names the commit of a repository inside it.
check_nested() {
    local folders
    folders=$(git ls-tree -rz "$1" | sed -zn 's/^160000 [^\t]*\t//p' | with_own_work)
    if [ -n "$folders" ]; then
        echo "${folders%%$'\n'*} is a repository of its own, with work that is nowhere else; sbx cp can copy it out" >&2
        exit 1
    fi
}

# The untracked ones among those, found without reading the clone's files, which programs may still be writing.
nested_work() {
    git ls-files -zo --exclude-standard | sed -zn 's,/$,,p' | with_own_work
}

# The same tree as tree_of_files, without the untracked repositories and worktrees, of which it would only name a commit.
tree_of_work() (
    tree=$(tree_of_files)
    check_nested "$tree"
    mapfile -td '' nested < <(git ls-files -zo --exclude-standard | sed -zn 's,/$,,p')
    if [ ${#nested[@]} = 0 ]; then
        echo "$tree"
        return
    fi
    GIT_INDEX_FILE=$(mktemp -d)/index
    export GIT_INDEX_FILE
    git read-tree "$tree"
    git update-index --force-remove -- "${nested[@]}"
    git write-tree
    rm -r "${GIT_INDEX_FILE%/*}"
)

# Commits a tree, on top of the parent if there is one, and prints that with a name.
commit_as() {
    local name=$1 tree=$2 parent=$3 message=$4 commit
    local make=(commit-tree ${parent:+-p "$parent"} -m "$message" "$tree")
    # It is the user's, if the guest knows who that is.
    commit=$(git -c user.useConfigOnly=true "${make[@]}" 2>/dev/null ||
        git -c user.name=sbx -c user.email=sbx@localhost "${make[@]}")
    echo "$commit $name"
}

# The files and the index of the work tree that this runs in, and what a rebase or a merge has put aside there.
work_tree() {
    local suffix=$1 own files staged parent committed aside
    own=$(git rev-parse --absolute-git-dir)
    files=$(tree_of_work)
    parent=$(git rev-parse -q --verify HEAD || true)
    committed=$(git rev-parse -q --verify 'HEAD^{tree}' || git hash-object -t tree /dev/null)
    if [ "$files" != "$committed" ]; then
        commit_as "uncommitted$suffix" "$files" "$parent" 'Uncommitted work'
    fi
    # An index with conflicts has no tree, and both its sides are committed. A killed git may have left it locked.
    aside=$(mktemp)
    if cp "$own/index" "$aside" 2>/dev/null && staged=$(GIT_INDEX_FILE=$aside git write-tree 2>/dev/null) &&
        [ "$staged" != "$committed" ] && [ "$staged" != "$files" ]; then
        commit_as "staged$suffix" "$staged" "$parent" 'Staged work'
    fi
    rm "$aside"
    for aside in rebase-merge/autostash rebase-apply/autostash MERGE_AUTOSTASH; do
        if [ -s "$own/$aside" ]; then echo "$(<"$own/$aside") autostash$suffix"; fi
    done
    # Commits that were made on a detached HEAD, and left behind by a checkout.
    if [ -f "$own/logs/HEAD" ]; then
        sed -En 's/.*\tcheckout: moving from ([0-9a-f]{40,64}) to .*/\1/p' "$own/logs/HEAD" | sort -u | while read -r parent; do
            if [ -n "$(git rev-list -1 "$parent" --not --all 2>/dev/null)" ]; then echo "$parent detached-${parent:0:12}"; fi
        done
    fi
}

# Prints the prefix of the refs of each remote which outlives this guest: the host, or a server.
lasting_remotes() {
    local name
    git remote | while read -r name; do
        case $(git remote get-url -- "$name") in
        file://*) ;;
        /run/sandbox/source* | *:*) echo "refs/remotes/$name/" ;;
        esac
    done
}

# Also what is on no branch: tags, other refs, stashes, and all that each work tree has.
all_work() {
    local count=0 key value
    # Git would answer for the repository around it.
    if [ ! -e .git ]; then
        echo "$PWD is no longer a git repository" >&2
        exit 1
    fi
    tips
    git for-each-ref --format='%(objectname) %(if)%(*objecttype)%(then)%(*objecttype)%(else)%(objecttype)%(end) %(refname)' |
        { grep -vFf <(lasting_remotes | sed 's/^/ /') || true; } |
        sed -En -e '\# refs/(heads/|sbx/|bisect/|prefetch/|stash$)#d' -e 's# commit refs/tags/# tag-#p' -e 's# commit refs/# ref-#p'
    git stash list --format=%H | awk '{ print $1, "stash-" NR - 1 }'
    git worktree list --porcelain | while read -r key value; do
        if [ "$key" = worktree ]; then
            count=$((count + 1))
            if [ $count = 1 ]; then
                work_tree ''
            elif [ -e "$value/.git" ]; then
                (cd "$value" && work_tree "-$((count - 1))")
            fi
        # Its HEAD outlives its folder. One with no commit yet is all zeros.
        elif [ "$key" = HEAD ] && [ $count -gt 1 ] && [[ $value == *[^0]* ]]; then
            echo "$value worktree-$((count - 1))"
        fi
    done
}

# Of that, or of the branches if the argument is "tips", the commits that no lasting remote has.
unpublished() {
    local published
    mapfile -t published < <(lasting_remotes | sed 's/^/--glob=/')
    "${1:-all_work}" | while read -r commit name; do
        if [ -n "$(git rev-list -1 "$commit" --not "${published[@]}" --glob=refs/sbx)" ]; then
            echo "$(git rev-parse "$commit^{commit}") $name"
        fi
    done
}

# Prints HEAD, and a commit on top of it with the files as they are, if they differ. It changes neither.
snapshot() {
    local own state files parent
    own=$(git rev-parse --absolute-git-dir)
    for state in rebase-merge rebase-apply MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD BISECT_LOG; do
        if [ -e "$own/$state" ]; then
            echo "the clone is in the middle of a merge, a rebase or the like; have the agent finish or abort it" >&2
            exit 1
        fi
    done
    if [ -n "$(git ls-files --unmerged)" ]; then
        echo "the clone has conflicts; have the agent resolve them" >&2
        exit 1
    fi
    files=$(tree_of_work)
    parent=$(git rev-parse -q --verify HEAD || true)
    if [ -n "$parent" ]; then echo "$parent head"; fi
    if [ "$files" != "$(git rev-parse -q --verify 'HEAD^{tree}' || git hash-object -t tree /dev/null)" ]; then
        commit_as uncommitted "$files" "$parent" "$1"
    fi
}

# Moves HEAD to the commit that snapshot made, unless the agent has moved it since. No file changes.
settle() {
    local commit=$1 head=$2 is_merged=$3
    if [ "$commit" != "$head" ] && [ "$(git rev-parse -q --verify HEAD || true)" = "$head" ]; then
        git reset -q "$commit" --
    fi
    if [ -n "$is_merged" ]; then git update-ref refs/sbx/start "$commit"; fi
}

# Prints a line for each piece of work that is not in HEAD: its kind, and the name of a branch or a tag.
left_out() {
    local published name folder
    git --no-optional-locks status --porcelain=v2 --no-renames -uall |
        awk '$1 != "?" && $3 ~ /^S.(M.|.U)/ { print "submodule"; next } !/\/"?$/ { print "file" }'
    mapfile -t published < <(lasting_remotes | sed 's/^/--glob=/')
    git for-each-ref --format='%(refname:lstrip=2)' refs/heads | while read -r name; do
        if [ -n "$(git rev-list -1 --ignore-missing "refs/heads/$name" --not HEAD "${published[@]}" --glob=refs/sbx --)" ]; then
            echo "branch $name"
        fi
    done
    # Those of a clone from the network are nearly all the server's.
    if [ -f .git/objects/info/alternates ]; then git for-each-ref --format='tag %(refname:lstrip=2)' refs/tags; fi
    git stash list --format=%H | sed 's/^/stash /'
    git worktree list --porcelain | sed -n '2,$s/^worktree //p' | while read -r folder; do
        if [ -n "$(git --no-optional-locks -C "$folder" status --porcelain 2>/dev/null)" ]; then echo worktree; fi
    done
}

# Prints how many commits of the user's are not in HEAD.
behind() {
    git rev-list --count --no-merges --ignore-missing "$1" --not HEAD --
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
    # Unlike `git diff`, this ignores the settings that would make the patch unfit for `git apply`.
    git -c core.quotePath=false --literal-pathspecs diff-tree -r \
        "$(git rev-parse -q --verify refs/sbx/start || git hash-object -t tree /dev/null)" "$tree" "$@"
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
case $1 in from_*) own_folder "$2" ;; esac
cd "$2"
"$1" "${@:3}"
