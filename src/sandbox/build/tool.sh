#!/bin/bash
# Runs as root in a tool's folder, before its own script. $PROGRAMS are the paths there that go on the PATH.
mkdir -p /usr/local/bin
while read -r program; do
    if [ -n "$program" ]; then ln -sfn "$PWD/$program" "/usr/local/bin/${program##*/}"; fi
done <<<"$PROGRAMS"

# conda's OpenSSL has roots of its own, without the sandbox's CA.
if [ -e ssl/cacert.pem ]; then ln -sf /etc/ssl/certs/ca-certificates.crt ssl/cacert.pem; fi

# Its languages build extensions with the compiler that they were built with, by name.
for program in cc gcc c++ g++ cpp ar as ld nm ranlib strip pkg-config; do
    if found=$(command -v $program); then ln -sf "$found" "/usr/local/bin/$HOSTTYPE-conda-linux-gnu-$program"; fi
done
