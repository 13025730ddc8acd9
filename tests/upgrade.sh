#!/bin/bash
# Makes a home with the real sbx 0.1.0, replaces that binary with this one, and checks that all of the home works.
#
#   tests/upgrade.sh [OLD_SBX [NEW_SBX]]
#
# What is not given is built. Guests run under emulation, one at a time.

# The guest expands what is in single quotes.
# shellcheck disable=SC2016
set -euo pipefail

readonly OLD_COMMIT=36b21a1
readonly SIZE=(--cpus 1 --memory 512m)
repository=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$repository/target}

# Prints the path of the binary that it builds from the source in $1, in the folder $2.
build() {
    (cd "$1" && cargo build --locked --target-dir "$2" >&2) && echo "$2/debug/sbx"
}

build_old() {
    mkdir -p "$target/upgrade/source" &&
        git -C "$repository" archive $OLD_COMMIT | tar -x -C "$target/upgrade/source" &&
        build "$target/upgrade/source" "$target/upgrade/target"
}

old=${1:-$(build_old)}
new=${2:-$(build "$repository" "$target")}
old=$(realpath "$old")
new=$(realpath "$new")

root=$(realpath "$(mktemp -d)")
export SBX_HOME=$root/home SBX_CACHE_DIR=${SBX_CACHE_DIR:-$target/tmp/cache} SBX_BACKEND=tcg PATH=$root/bin:$PATH
export GIT_CONFIG_GLOBAL=$root/gitconfig GIT_CONFIG_NOSYSTEM=1
mkdir "$root/bin"
printf '[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n' >"$GIT_CONFIG_GLOBAL"
checks=0

finish() {
    local status=$?
    cd /
    sbx rm --all --force >/dev/null 2>&1 || true
    if [ $status = 0 ]; then
        echo "all $checks checks passed"
    else
        printf 'FAILED after %s checks. The last that sbx said:\n' $checks
        tail -n 20 "$root/log"
    fi
    rm -rf "$root"
}
trap finish EXIT
exec </dev/null 2>>"$root/log"

# expect WHAT WANTED COMMAND...: the command succeeds, and prints exactly that.
expect() {
    local what=$1 wanted=$2 got status=0
    got=$("${@:3}") || status=$?
    if [ $status != 0 ] || [ "$got" != "$wanted" ]; then
        printf 'not ok: %s\n  command: %s\n  status: %s\n  wanted: %q\n  got: %q\n' "$what" "${*:3}" $status "$wanted" "$got"
        exit 1
    fi
    checks=$((checks + 1))
    echo "ok: $what"
}

quietly() { "$@" >&2; }
words() { "$@" | xargs; }
in_guest() { sbx exec "$1" bash -ec "$2"; }
agent() { quietly sbx run shell --name "$1" "${SIZE[@]}" "${@:3}" -- -ec "$2"; }
state_of() { sbx inspect "$1" --json | python3 -c 'import json, sys; print(json.load(sys.stdin)["status"])'; }
changes() {
    sbx diff "$@" --json | python3 -c '
import json, sys
print(*sorted(row["path"] + ":" + ("held" if row["held"] else row["change"]) for row in json.load(sys.stdin)))'
}

# Makes a repository with a tracked file and an untracked one, and goes there.
project() {
    git init -q "$root/$1"
    cd "$root/$1"
    echo original >tracked
    git add tracked
    git commit -qm first
    echo 'only copy' >untracked
}

readonly HOOK=.git/hooks/pre-commit
readonly DAMAGE="echo agent >tracked; rm untracked; echo new >added; echo 'echo hook' >$HOOK"
readonly DAMAGE_LISTED="$HOOK:held added:added tracked:modified untracked:deleted"

make_home() {
    project stopped
    agent stopped "$DAMAGE"
    agent stopped 'echo again >tracked'
    quietly sbx stop stopped

    project doomed
    agent doomed "$DAMAGE; echo report >~/report"
    quietly sbx stop doomed

    project cloned
    agent cloned 'git commit -q --allow-empty -m fetched' --clone
    quietly sbx fetch cloned
    in_guest cloned 'git commit -q --allow-empty -m unfetched; echo draft >uncommitted'
    quietly sbx stop cloned

    project paused
    agent paused 'echo saved >~/note; echo tool | sudo tee /usr/local/share/tool'
    quietly sbx snapshot save paused before
    in_guest paused 'echo later >~/note; rm untracked'
    quietly sbx pause paused
    quietly sbx template save paused tools

    project running
    agent running "$DAMAGE; echo kept >~/note; cat /proc/sys/kernel/random/boot_id >~/boot"
}

# What DAMAGE did in the current folder can be seen, applied and undone.
check_history() {
    local name=$1
    expect "$name: diff lists the changes" "$DAMAGE_LISTED" changes "$name" --all
    expect "$name: the hook is still held" '' test ! -e $HOOK
    quietly sbx apply "$name" --force
    expect "$name: apply lets the hook through" 'echo hook' cat $HOOK
    quietly sbx undo "$name" tracked untracked added
    expect "$name: undo brings the files back" 'original only copy' words cat tracked untracked
    expect "$name: undo removes what was added" '?? untracked' git status --porcelain
    expect "$name: the repository is sound" '' git fsck --no-dangling
}

check_running() {
    cd "$root/running"
    expect 'running: it still runs' running state_of running
    expect 'running: exec reaches the same guest' '' in_guest running 'cmp /proc/sys/kernel/random/boot_id ~/boot'
    check_history running
    agent running 'cat ~/note >tracked'
    expect 'running: a new run has the old disk' kept cat tracked
    quietly sbx undo running
    expect 'running: the new run is undone' original cat tracked
    quietly sbx stop running
    expect 'running: it stops' stopped state_of running
}

check_stopped() {
    cd "$root/stopped"
    quietly sbx undo stopped tracked
    expect 'stopped: undo takes back the last run alone' agent cat tracked
    check_history stopped
}

check_removed() {
    cd "$root/doomed"
    quietly sbx rm --force doomed
    check_history doomed
    expect 'doomed: it comes back from the trash' doomed sbx trash restore doomed
    expect 'doomed: it has its disk' report in_guest doomed 'cat ~/report'
    quietly sbx stop doomed
}

check_clone() {
    cd "$root/cloned"
    expect 'cloned: the guest has its work' 'unfetched fetched first draft' \
        words in_guest cloned 'git log --format=%s; cat uncommitted'
    git fetch -q sandbox-cloned
    expect 'cloned: git fetch works' 'unfetched fetched first' words git log --format=%s sandbox-cloned/main
    quietly sbx rm cloned
    expect 'cloned: rm saves the uncommitted file' draft git show sandbox-cloned/uncommitted:uncommitted
    expect 'cloned: the repository is sound' '' git fsck --no-dangling
}

check_paused_and_saved() {
    cd "$root/paused"
    expect 'paused: it is still paused' paused state_of paused
    quietly sbx resume paused
    expect 'paused: it resumes with its files' later in_guest paused 'cat ~/note'
    quietly sbx undo paused
    expect 'paused: undo brings the file back' 'only copy' cat untracked
    quietly sbx snapshot restore paused before
    expect 'snapshot: it is restored' saved in_guest paused 'cat ~/note'
    quietly sbx stop paused
    expect 'snapshot: a new sandbox starts from it' saved sbx run --from before --rm -- -c 'cat ~/note'
    expect 'template: a new sandbox starts from it' tool \
        sbx run shell --template tools --rm "${SIZE[@]}" -- -c 'cat /usr/local/share/tool'
}

install "$old" "$root/bin/sbx"
expect 'the old binary is 0.1.0' 'sbx 0.1.0' sbx --version
make_home
# As an upgrade does it: a new file at the same path, while the old supervisor goes on.
install "$new" "$root/bin/sbx"
expect 'the new binary is another' '' test "$(sbx --version)" != 'sbx 0.1.0'
expect 'every sandbox is listed' 'cloned doomed paused running stopped' words sbx ls --quiet
check_running
check_stopped
check_removed
check_clone
check_paused_and_saved
expect 'the audit logs verify' '' quietly sbx audit verify
