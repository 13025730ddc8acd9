#!/bin/sh
# Lets a command use an API key for one host, without ever holding it. The key comes from a hidden prompt, or stdin.
#
#   run.sh api.acme.example 'curl -H "Authorization: Bearer $API_KEY" https://api.acme.example/v1/orders'
set -eu
[ $# -eq 2 ] || { echo "usage: $0 HOST COMMAND" >&2; exit 2; }

# A key does not allow a host by itself, so the host needs a network rule too.
name=$(sbx create shell --name "secret-$$" --allow-network "$1:443" </dev/null)
trap 'sbx rm "$name" >/dev/null' EXIT
trap 'exit 130' HUP INT TERM

# In the guest, API_KEY holds a placeholder. The proxy injects the real key into GET requests to that host only.
# The key is stored for this sandbox alone, and is deleted with it.
sbx secret set-custom --env API_KEY --host "$1" --method GET --for 1h --sandbox "$name"

sbx exec "$name" bash -lc "$2" </dev/null
