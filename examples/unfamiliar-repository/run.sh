#!/bin/sh
# Runs a command in a repository that you have not read, shows what that changed, and throws it all away.
#
#   run.sh https://github.com/someone/project 'npm ci && npm test'
#   run.sh ~/Downloads/project 'make check'
set -eu
[ $# -eq 2 ] || { echo "usage: $0 URL|FOLDER COMMAND" >&2; exit 2; }

# With --clone the guest gets the committed history, and no way to write to a folder of yours.
# With --untrusted the repository's sbx.toml is ignored, and the sandbox gets none of your secrets.
name=$(sbx create shell --clone --untrusted --name "unfamiliar-$$" "$1")
trap 'sbx rm -f "$name" >/dev/null' EXIT
trap 'exit 130' HUP INT TERM

status=0
sbx exec "$name" bash -lc "$2" || status=$?

echo '== Files that it changed'
sbx diff "$name" --stat
echo '== Hosts that it tried'
sbx policy log "$name"
exit "$status"
