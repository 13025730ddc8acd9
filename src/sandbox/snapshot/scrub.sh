#!/bin/bash
# Runs as root in a copy of a sandbox that has no share and no network, and makes a template of its disk.
# It prints the files that look like credentials. Each variable has one item per line.
set -euo pipefail
shopt -s nullglob
IFS=$'\n'
# In an OCI image, which may lack rg and fstrim.
PATH=/.sbx/bin:$PATH

while read -r path; do rm -rf -- "$path"; done <<<"$WORKSPACE"
while read -r pattern; do
    for home in /home/agent /root; do
        for path in ${pattern/#\~/$home}; do rm -rf -- "$path"; done
    done
done <<<"$LEAVE_OUT"
# The user's name, and where their registries are.
for path in /etc/gitconfig /etc/npmrc /home/agent/.npmrc {/home/agent,/root}/.config/go/env; do
    if [ -e "$path" ]; then sed -i '/^# begin sbx/,/^# end sbx/d' "$path"; fi
done
rm -f /etc/pip.conf /etc/uv/uv.toml /etc/apt/sources.list.d/sbx.sources /etc/sbx/gitconfig
rm -rf /.cargo/config.toml /.yarnrc.yml /etc/sbx/registries /etc/sbx/git

mkdir /run/disk
mount /dev/vdc /run/disk
# Docker's volumes and build cache hold the project too.
rm -rf /run/disk/docker
cd /run/disk/upper
search() {
    rg --no-config --hidden --no-ignore --ignore-file <(echo "$NOT_SEARCHED") "$@" . || [ $? = 1 ]
}
remove() {
    while read -r path; do rm -rf -- "${path#.}"; done
}
# Other worktrees and clones of the project, wherever the agent put them.
mapfile -t origins <<<"$SOURCES"
{
    search --files-with-matches --glob .git --fixed-strings --file <(printf 'gitdir: %s/\n' "${origins[@]}") | sed 's|/\.git$||'
    search --files-with-matches --glob '**/*.git/config' --fixed-strings --file <(printf 'url = %s\n' "${origins[@]}" "${origins[@]/#/file://}") |
        sed -E 's|(/\.git)?/config$||'
} | { grep -vxE '\.(/home(/agent)?|/root)?' || true; } | sort -u >/run/copies
remove </run/copies
mapfile -t names <<<"$DOTENV_FILES"
search --files "${names[@]/#/--iglob=}" >/run/dotenv
remove </run/dotenv
mapfile -t names <<<"$CREDENTIAL_FILES"
{
    search --files-with-matches --binary --max-filesize 64M --file <(echo "$CREDENTIALS")
    search --files "${names[@]/#/--iglob=}"
} | sort -u

# What was deleted must not be left in the disk's free blocks.
sync
fstrim /run/disk
