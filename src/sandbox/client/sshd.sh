#!/bin/sh
# Serves one SSH connection on its standard streams, as the agent. $1 is the client's public key.
[ -x /usr/sbin/sshd ] || { echo "this sandbox's image has no sshd; install openssh-server in it" >&2; exit 1; }
here=$(mktemp -d)
trap 'rm -rf "$here"' EXIT
echo "$1" >"$here/client"
ssh-keygen -q -t ed25519 -N '' -f "$here/host" </dev/null
for sftp in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server; do
    [ ! -x $sftp ] || break
done
# sshd drops the sandbox's variables, so each session takes them up again.
(unset TERM; export -p) >"$here/enter"
cat >>"$here/enter" <<'END'
cd "$PWD"
[ -z "${SSH_ORIGINAL_COMMAND-}" ] || exec "$SHELL" -c "$SSH_ORIGINAL_COMMAND"
exec "$SHELL" -l
END
/usr/sbin/sshd -i -f /dev/null -h "$here/host" -o "AuthorizedKeysFile $here/client" -o "ForceCommand exec sh $here/enter" \
    -o "Subsystem sftp $sftp" -o 'StrictModes no' -o 'PrintMotd no' -o 'LoginGraceTime 0' -o 'MaxSessions 100'
