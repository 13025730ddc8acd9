#!/bin/sh
# Installs a project's dependencies, blocks all egress, and only then runs its code. Run it in the project's folder.
#
#   run.sh 'pip install -r requirements.txt' 'python3 report.py private.csv'
set -eu
[ $# -eq 2 ] || { echo "usage: $0 INSTALL COMMAND" >&2; exit 2; }

# The preset allows nothing, and the groups add downloads from two registries.
name=$(sbx create shell --name "locked-$$" --policy deny-all --allow-network @npm,@pypi)
# Edits to the folder are kept. If a change is held, such as a new git hook, the sandbox is kept too, for review.
trap 'sbx rm "$name" >/dev/null' EXIT
trap 'exit 130' HUP INT TERM

sbx exec "$name" bash -lc "$1"

# A deny overrides every allow, including your global rules, and drops open connections.
sbx policy deny network '**' --sandbox "$name" >&2

sbx exec "$name" bash -lc "$2"
