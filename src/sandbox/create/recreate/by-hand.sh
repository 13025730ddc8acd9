#!/bin/bash
# Runs as root, and prints what was added to the guest's system folders since it was made, a line each.
# $1 has the paths that sbx put there itself, or that stay.
set -eu
shopt -s nullglob
disk=$(mktemp -d /run/disk.XXXXXX)
mount /dev/vdc "$disk"
trap 'cd /; umount "$disk"; rmdir "$disk"' EXIT
cd "$disk/upper"

# What sbx and the package managers keep up by themselves.
upkeep=(
    /etc/{alternatives,apt/sources.list.d/sbx.sources,gai.conf,gitconfig,hostname,hosts,ld.so.cache,localtime,machine-id}
    /etc/{npmrc,pip.conf,profile.d/sbx.sh,resolv.conf,sbx,ssl/certs,uv,.pwd.lock} /etc/{group,gshadow,passwd,shadow,subgid,subuid}{,-}
    /usr/local/lib/{node_modules,python3*} /usr/local/share/ca-certificates/sbx.crt /usr/lib/{locale,modules}
    /var/lib/{apt,dpkg,pam,sudo,systemd,ucf}
)
mapfile -t known <<<"$1"

packages=(var/lib/dpkg/info/*.list)
if [ ${#packages[@]} != 0 ]; then
    # Without those that came as dependencies.
    manual=$'\n'$(apt-mark showmanual)$'\n'
    for file in "${packages[@]}"; do
        name=${file##*/} name=${name%.list} name=${name%:*}
        if [[ $manual == *$'\n'$name$'\n'* ]]; then echo "$name (apt)"; fi
    done
fi
for path in usr/local/lib/python*/*-packages/*.dist-info; do
    name=${path##*/}
    echo "${name%%-*} (pip)"
done
for path in usr/local/lib/node_modules/*; do echo "${path##*/} (npm)"; done
if [ -e etc/passwd- ]; then awk -F: '$3 > 1000 && $3 < 60000 { print $1 " (user)" }' /etc/passwd; fi

# Every other file or folder, by the start of its path.
{ find etc opt usr var/lib -name __pycache__ -prune -o \( -type f -o -type l -path 'usr/local/*' \) -print 2>/dev/null || true; } |
    sed 's|^|/|' | { grep -vxFf <(cat /dev/null "${packages[@]}"; echo /) || true; } |
    while read -r path; do
        for own in "${upkeep[@]}" "${known[@]}"; do
            if [[ $path/ == "$own"/* ]]; then continue 2; fi
        done
        echo "$path"
    done |
    sed -E -e 's#^(/usr/local/[^/]+/[^/]+).*#\1#' -e t -e 's#^(/(usr/[^/]+|var/lib|etc|opt)/[^/]+)/.*#\1#' | sort -u
