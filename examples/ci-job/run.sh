#!/bin/sh
# Runs a checked-out commit's tests where they can reach neither the runner's files and tokens, nor any host but the
# package registries. It exits with the command's status, or 124 at the time limit. workflow.yml shows it in use.
#
#   run.sh reports 'npm ci && npm test'
set -eu
[ $# -eq 2 ] || { echo "usage: $0 REPORT_FOLDER COMMAND" >&2; exit 2; }
reports=$1
mkdir -p "$reports"

# A clone has only what is committed, so it lacks the token that a checkout may leave in .git/config.
name=$(sbx create shell --clone --name "ci-$$" --policy balanced --timeout "${TIME_LIMIT:-30m}" --env CI=true)
trap 'sbx rm -f "$name" >/dev/null' EXIT
trap 'exit 130' HUP INT TERM

status=0
sbx exec "$name" bash -lc "$2" </dev/null || status=$?

# The host records these, so the code under test cannot edit them.
sbx policy log "$name" --json >"$reports/network.json"
sbx packages "$name" --json >"$reports/packages.json"
sbx audit "$name" --json >"$reports/audit.jsonl"
exit "$status"
