#!/bin/bash
# Ends every program in the guest but init. It runs as root.

# Kernel threads and processes that have ended have no executable.
is_any_left() {
    local process
    for process in /proc/[0-9]*; do
        if [ "$process" != /proc/1 ] && [ "$process" != /proc/$$ ] && [ -e "$process/exe" ]; then return 0; fi
    done
    return 1
}

wait_for_all() {
    local try
    for ((try = 0; try < 30; try++)); do
        is_any_left || return 0
        sleep 0.1
    done
}

# Interactive shells ignore SIGTERM, and save their history on SIGHUP.
for signal in TERM HUP CONT; do kill -s $signal -- -1 2>/dev/null; done
wait_for_all
kill -s KILL -- -1 2>/dev/null
wait_for_all
