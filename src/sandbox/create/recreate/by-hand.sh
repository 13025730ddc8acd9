#!/bin/bash
# Runs as root, and prints what was added to the guest's system folders since it was made, a line each.
# $1 has the paths that sbx put there itself.
set -eu
shopt -s nullglob
disk=$(mktemp -d /run/disk.XXXXXX)
mount /dev/vdc "$disk"
trap 'cd /; umount "$disk"; rmdir "$disk"' EXIT
cd "$disk/upper"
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

is_packaged() {
    [ ${#packages[@]} != 0 ] && grep -qxF "/$1" "${packages[@]}"
}
for path in usr/bin/* usr/local/{s,}bin/* usr/local/* opt/* var/lib/* var/www; do
    case $path in
    usr/bin/*) [ ${#packages[@]} = 0 ] || continue ;;
    usr/local/bin | usr/local/sbin | usr/local/lib | usr/local/share | opt/sbx) continue ;;
    var/lib/apt | var/lib/dpkg | var/lib/docker | var/lib/sudo | var/lib/systemd | var/lib/ucf | var/lib/pam) continue ;;
    esac
    # A character device stands for a file that was deleted.
    if [ ! -e "$path" ] && [ ! -L "$path" ] || [ -c "$path" ]; then continue; fi
    for own in "${known[@]}"; do
        if [[ $own/ == "/$path/"* ]]; then continue 2; fi
    done
    # A package's data is worth naming, unlike its programs.
    if [[ $path == var/* ]] || ! is_packaged "$path"; then echo "/$path"; fi
done
