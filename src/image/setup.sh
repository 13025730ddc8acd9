#!/bin/sh
# Finishes the base image. It runs once, as root, in a guest with no network and no workspace.
# The host has unpacked every package; here their scripts run, in the order that a bare system needs.
# Its argument is a Python program, and its standard output is that program's alone.
set -eu
exec 3>&1 1>&2
export DEBIAN_FRONTEND=noninteractive DEBCONF_NONINTERACTIVE_SEEN=true LC_ALL=C

# No init system runs in a guest, so packages must not try to start their services.
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/sbx
echo 'Acquire::Languages "none";' >/etc/apt/apt.conf.d/50sbx
ldconfig

# That program imports pip, which loads this bundle.
roots=/usr/share/ca-certificates
mkdir -p /usr/local/share/ca-certificates /etc/ssl/certs
mawk 1 $roots/*/*.crt >/etc/ssl/certs/ca-certificates.crt

# Meanwhile, on other processors. The packages' scripts take longest, so they have priority.
nice python3 -c "$1" >&3 &
inspecting=$!
(
    nice depmod
    # What that program has not compiled of the standard library, but for large parts that few programs import.
    seldom='/(encodings|test|pydoc_data|_pyrepl)/|/(_pydecimal|_pydatetime|turtle)\.py'
    nice python3 -m compileall -q -x "$seldom" /usr/lib/python3.*
) &
compiling=$!

unshare --mount sh -eu <<'SCRIPTS'
info=/var/lib/dpkg/info
arch=$(dpkg --print-architecture)

skip() {
    for program; do
        mount --bind /usr/bin/true "$program"
    done
}

preinst() {
    name=${1##*/}
    name=${name%.preinst}
    DPKG_ROOT='' DPKG_ADMINDIR=/var/lib/dpkg DPKG_MAINTSCRIPT_NAME=preinst DPKG_MAINTSCRIPT_ARCH=$arch \
        DPKG_MAINTSCRIPT_PACKAGE=${name%:*} DPKG_MAINTSCRIPT_PACKAGE_REFCOUNT=1 "$1" install
}

configure() {
    ln -s mawk /usr/bin/awk
    preinst $info/base-passwd.preinst
    for script in "$info"/*.preinst; do
        preinst "$script"
    done
    rm /usr/bin/awk
    dpkg --force-depends --configure mawk base-passwd base-files
    dpkg --configure --pending
}

# It would make host keys that all guests shared.
skip /usr/bin/ssh-keygen
# These have work to do only in an upgrade, or for an init system.
skip /usr/bin/dpkg-maintscript-helper /usr/bin/deb-systemd-helper /usr/sbin/invoke-rc.d
skip $info/libc6:*.p*inst $info/libpam0g:*.postinst $info/libpam-modules:*.preinst
# Their work is done above and below, in a fraction of the time.
skip /usr/bin/py3compile $info/ca-certificates.postinst
mount --bind /dev/null /usr/lib/python3.*/py_compile.py
configure </dev/null
SCRIPTS

# Trusts each of Debian's root certificates. update-ca-certificates would start several processes for each.
cd $roots
printf '%s\n' */*.crt >/etc/ca-certificates.conf
perl -e 'symlink $_, "/etc/ssl/certs/" . s|.*/(.*)\.crt|$1.pem|r =~ tr/ (),/_==_/r or die "$_: $!" for @ARGV' "$PWD"/*/*.crt
openssl rehash /etc/ssl/certs

# A login shell starts sooner if it runs no other program.
# shellcheck disable=SC2016
sed -i 's|"$(id -u)"|"${EUID:-$(id -u)}"|; s|$(run-parts --list .*/etc/profile.d)|/etc/profile.d/*.sh|' /etc/profile

useradd --create-home --uid 1000 --shell /bin/bash agent
# sudo keeps the sandbox's variables, which say whom to trust and hold the keys' placeholders.
printf 'Defaults !env_reset, !fqdn\nagent ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/agent
chmod 440 /etc/sudoers.d/agent

wait $inspecting
wait $compiling
