#!/bin/sh
# sbx's stand-in for sudo, in an image that has none. It takes the usual options, and keeps the variables.
wanted=root shell=
usage() {
    echo "usage: sudo [-EHinsv] [-u USER] [NAME=VALUE...] COMMAND (this is sbx's stand-in; install sudo for more)" >&2
    exit 1
}
while getopts u:isvEHknS-: option; do
    case $option${OPTARG:+ $OPTARG} in
    u*) wanted=${OPTARG#\#} ;;
    '- user='*) wanted=${OPTARG#*=} ;;
    i*) shell=-l ;;
    s*) shell=-s ;;
    v*) exit 0 ;;
    [EHknS]* | '- preserve-env'* | '- non-interactive' | '- set-home') ;;
    *) usage ;;
    esac
done
shift $((OPTIND - 1))

while IFS=: read -r name _ uid gid _ home _; do
    if [ "$wanted" = "$name" ] || [ "$wanted" = "$uid" ]; then break; fi
done </etc/passwd
if [ -z "$name" ]; then
    echo "sudo: unknown user $wanted" >&2
    exit 1
fi

export SUDO_USER="$USER" HOME="$home" USER="$name" LOGNAME="$name"
while [ "${1#[A-Za-z_]*=}" != "$1" ]; do
    export "${1?}"
    shift
done

# shellcheck disable=SC2016
case $shell:$# in
:0) usage ;;
-l:0) set -- /bin/bash -c 'cd; exec /bin/bash -l' ;;
-l:*) set -- /bin/bash -lc 'cd; "$@"' bash "$@" ;;
-s:0) set -- /bin/bash ;;
esac
# as-root is a dynamic loader that is setuid, for the agent's group alone.
exec /.sbx/as-root --library-path /.sbx/usr/lib /.sbx/usr/sbin/setpriv \
    --reuid "$uid" --regid "$gid" --init-groups -- "$@"
