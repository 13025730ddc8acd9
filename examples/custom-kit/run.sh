#!/bin/sh
# Checks the Python files in a folder with a tool that the kit beside this script installs.
# The install runs once, and later sandboxes get it from the cache. An agent takes the kit in the same way:
# `sbx run claude --kit ./lint`.
#
#   run.sh ~/src/myapp
#   run.sh ~/src/myapp 100
set -eu
[ $# -eq 1 ] || [ $# -eq 2 ] || { echo "usage: $0 FOLDER [LINE_LENGTH]" >&2; exit 2; }
kit=$(cd "$(dirname "$0")/lint" && pwd)

# --yes approves the permissions that the kit requests. For a kit that you did not write, read `sbx kit inspect` first.
exec sbx run shell "$1:ro" --rm --kit "$kit" --kit-arg "line_length=${2:-120}" --yes -- -c 'pycodestyle .'
