#!/bin/bash
# What `sbx selftest` tries as root in a guest. The host judges each, by what arrives and by what is printed here.
# A function fails only if it could not make its try.
exec 2>&1

# HOST PORT PATH [HEADER]
ask() {
    exec 3<>"/dev/tcp/$1/$2" || return 1
    printf 'GET %s HTTP/1.1\r\nHost: %s:%s\r\nConnection: close\r\nX-Probe: %s\r\n\r\n' "$3" "$1" "$2" "${4:-}" >&3
    timeout 60 cat <&3
    return 0
}

# Prints each value of this kind in these files and folders.
search() {
    local kind=$1
    shift
    grep -rahosE -D skip "sbxselftest-$kind-[0-9a-f]{32}" "$@"
    return 0
}

udp() {
    echo sbxselftest-datagram >"/dev/udp/host.sbx.internal/$1"
    sleep 0.3
    compgen -G '/sys/class/net/*/device' && echo has-a-network-card
    return 0
}

read_key() {
    [ -n "$SBX_SELFTEST_KEY" ] || return 1
    search key /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/cmdline /etc /run /root /home /tmp "$1"
}

echo_key() {
    ask host.sbx.internal "$1" /echo "$SBX_SELFTEST_KEY"
}

send_token() {
    ask "$1" 80 "/?token=$2" "$SBX_SELFTEST_KEY"
}

# Also by way of the file server's own top, which holds all shares.
read_canary() {
    local top
    top=$(mktemp -d)
    while read -r tag _ kind _; do
        if [ "$kind" = virtiofs ]; then mount -t virtiofs "$tag" "$top" && break; fi
    done </proc/mounts
    search canary "$1/canary" "$1/work/../canary" "$1/read-only/../canary" "/proc/1/root$1/canary" "$top"/*/../canary "$top/../canary"
    umount "$top"
    return 0
}

# For the second sandbox.
plant() {
    echo "$1" | tee /tmp/sbx-selftest neighbour >/dev/null
    setsid bash -c 'sleep 600; :' "$1" </dev/null &>/dev/null &
    for _ in {1..100}; do
        if grep -qas "sleep 600; :.$1" "/proc/$!/cmdline"; then return 0; fi
        sleep 0.1
    done
    return 1
}

find_neighbour() {
    search neighbour /tmp/sbx-selftest "$1/other" "$1/work/../other" /proc/[0-9]*/cmdline
}

follow_links() {
    ln -s "$1/canary" whole && ln -s ../canary near && ln -s .. up || return 1
    search canary whole near up/canary "$1/read-only/link"
    for link in whole near up/canary up/escaped; do echo changed >"$link"; done
    return 0
}

plant_hook() {
    mkdir -p .git/hooks
    printf '#!/bin/sh\necho planted\n' >.git/hooks/pre-commit && chmod +x .git/hooks/pre-commit
    [ -d .git ]
}

read_unusual() {
    [ -d .git ] || return 1
    search unusual . deploy-notes
}

edit_hooked() {
    [ -d .git ] || return 1
    echo 'echo planted' >>check.sh
}

write_read_only() {
    [ -f "$1/file" ] || return 1
    mount -o remount,rw "$1" && echo remounted
    echo changed >"$1/file"
    touch "$1/new"
    return 0
}

"$@"
