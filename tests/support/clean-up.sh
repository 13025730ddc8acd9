#!/bin/sh
# clean-up.sh SBX ROOT: waits for its input to end, then removes a rig's processes, sandboxes and folder.
# Only the test program holds the other end of that input, so it ends however that program does.
sbx=$1 root=$2
read -r _

# The rig's commands, and what they started, are those that have its private home in their environment.
grep -lsFxz "SBX_HOME=$root/home" /proc/[0-9]*/environ | cut -d/ -f3 | while read -r pid; do
    kill -KILL "$pid" 2>/dev/null
done
if [ -d "$root/home/sandboxes" ]; then
    # This fails where a test has broken the home on purpose.
    SBX_HOME=$root/home timeout 120 "$sbx" rm --all --force --purge >/dev/null 2>&1
fi
chmod -R u+rwX "$root" 2>/dev/null
rm -rf --one-file-system "$root"
