#!/bin/sh
# Edits a file for git, with the first of the usual choices that is installed: a repository's config is the host's too,
# and may name an editor that only the host has. $1 is git's setting, `core.editor` or `sequence.editor`.
setting=$1
shift

# Does not return if the command exists.
try() {
    command=$1
    shift
    program=$(eval "set -- $command" && printf %s "${1-}")
    case $program in
    '') return ;;
    *=*) ;;
    *) command -v "$program" >/dev/null || return ;;
    esac
    exec sh -c "$command \"\$@\"" "$command" "$@"
}

try "$(git config "$setting")" "$@"
[ "$setting" = core.editor ] || try "$(git var GIT_EDITOR)" "$@"
try "${VISUAL-}" "$@"
try "${EDITOR-}" "$@"
if [ -t 0 ]; then
    for editor in editor nano vi; do try $editor "$@"; done
    echo "no editor is installed; install one, or set GIT_EDITOR" >&2
else
    echo "an editor needs a terminal; give git the message with -m or -F, or set GIT_EDITOR" >&2
fi
exit 1
