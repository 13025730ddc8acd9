"""A sandbox and its operations."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self
from urllib.parse import quote

from ._client import ApiError, Client, SbxError
from ._process import CommandError, Process, Result

Preset = Literal["deny-all", "agent-only", "balanced", "allow-all"]
_ALL = "/v1/sandboxes"


@dataclass(frozen=True)
class Mount:
    """One of the server's `--mount` folders, by its absolute path there. Fields of None default to that flag's."""

    path: str | os.PathLike[str]
    target: str | None = None
    read_only: bool | None = None


@dataclass(frozen=True)
class Rule:
    """A network rule for a host, a wildcard or a group such as `@npm`, optionally limited by method, path or TTL."""

    network: str
    methods: Sequence[str] = ()
    paths: Sequence[str] = ()
    ttl_seconds: int | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int


def _many(items: Any) -> list[Any]:
    """Treats a lone string as one item: type checkers accept it as a sequence of strings."""
    return [items] if isinstance(items, str) else list(items)


def _rules(allow: Sequence[Rule | str], deny: Sequence[Rule | str]) -> list[dict[str, object]]:
    return [
        {"effect": effect, **asdict(Rule(rule) if isinstance(rule, str) else rule)}
        for effect, rules in (("allow", allow), ("deny", deny))
        for rule in _many(rules)
    ]


def _mount(given: Mount | str | os.PathLike[str]) -> dict[str, object]:
    mount = given if isinstance(given, Mount) else Mount(given)
    return {**asdict(mount), "path": os.fspath(mount.path)}


def _seconds(time: float | None) -> int | None:
    return None if time is None else math.ceil(time)


def _command(command: str | Sequence[str], timeout: float | None, **rest: object) -> dict[str, object]:
    words = ["bash", "-lc", command] if isinstance(command, str) else list(command)
    return {"command": words, "timeout_seconds": _seconds(timeout), **rest}


class Sandbox:
    """Creates a sandbox. It is removed at the end of a `with` block, at `remove()`, or after `ttl` seconds."""

    name: str
    token: str
    """An API token scoped to this sandbox."""

    def __init__(
        self,
        *,
        agent: str | None = None,
        mounts: Sequence[Mount | str | os.PathLike[str]] = (),
        secrets: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        preset: Preset | None = None,
        allow: Sequence[Rule | str] = (),
        deny: Sequence[Rule | str] = (),
        ttl: float | None = None,
        client: Client | None = None,
    ) -> None:
        request = {
            "agent": agent,
            "mounts": [_mount(mount) for mount in _many(mounts)],
            "secrets": _many(secrets),
            "env": dict(env or {}),
            "labels": dict(labels or {}),
            "preset": preset,
            "rules": _rules(allow, deny),
            "ttl_seconds": _seconds(ttl),
        }
        client = client or Client()
        self._adopt(client, client.call("POST", _ALL, request))

    def _adopt(self, client: Client, description: Mapping[str, Any]) -> Self:
        self.name, self.token = description["name"], description["token"]
        self._client, self._path = client, f"{_ALL}/{self.name}"
        return self

    @classmethod
    def connect(cls, name: str, *, client: Client | None = None) -> Self:
        """Returns an existing sandbox."""
        client = client or Client()
        return cls.__new__(cls)._adopt(client, client.call("GET", f"{_ALL}/{quote(name, safe='')}"))

    @classmethod
    def all(cls, label: str | None = None, *, client: Client | None = None) -> list[Self]:
        """Lists sandboxes. The `label` filter is `KEY` or `KEY=VALUE`."""
        client = client or Client()
        return [cls.__new__(cls)._adopt(client, found) for found in client.call("GET", _ALL, label=label)]

    def inspect(self) -> dict[str, Any]:
        return dict(self._client.call("GET", self._path))

    def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        workdir: str | None = None,
        timeout: float | None = None,
        check: bool = False,
    ) -> Result:
        """Runs a line of bash, or a program with its arguments. With `check`, a failure raises `CommandError`."""
        if isinstance(stdin, bytes):
            raise TypeError("stdin must be text (try: write() a file, or start() and write to the process)")
        request = _command(command, timeout, stdin=stdin, env=dict(env or {}), user=user, workdir=workdir)
        result = Result._of(self._client.call("POST", f"{self._path}/exec", request))
        if check and result.exit_code != 0:
            raise CommandError(result)
        return result

    def start(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        workdir: str | None = None,
        timeout: float | None = None,
    ) -> Process:
        """Like `run`, but streams the output and keeps stdin open."""
        request = _command(command, timeout, env=dict(env or {}), user=user, workdir=workdir)
        return Process(self._client, self._path, request)

    def read(self, path: str, *, limit: int = 1 << 30) -> bytes:
        """Reads a file. Fails past `limit` bytes, since a guest can send more than the file's size."""
        with self._client.open("GET", f"{self._path}/files", path=path) as response:
            content = response.read(limit + 1)
        if len(content) > limit:
            raise SbxError(f"{path!r} has more than {limit} bytes (try: a larger limit)")
        return content

    def write(self, path: str, content: bytes | str) -> None:
        """Writes a file, creating missing parent folders."""
        data = content.encode() if isinstance(content, str) else content
        self._client.call("PUT", f"{self._path}/files", data, path=path)

    def unlink(self, path: str) -> None:
        self._client.call("DELETE", f"{self._path}/files", path=path)

    def listdir(self, path: str = ".") -> list[Entry]:
        found = self._client.call("GET", f"{self._path}/folders", path=path)
        return [Entry(entry["name"], entry["kind"], entry["size"]) for entry in found]

    def policy(self) -> dict[str, Any]:
        """The preset, and the rules in force."""
        return dict(self._client.call("GET", f"{self._path}/policy"))

    def change_policy(
        self,
        *,
        preset: Preset | None = None,
        allow: Sequence[Rule | str] = (),
        deny: Sequence[Rule | str] = (),
        remove: Sequence[str] = (),
    ) -> None:
        """Changes the network policy, with immediate effect. `deny=["**"]` blocks all egress."""
        change = {"preset": preset, "add": _rules(allow, deny), "remove": _many(remove)}
        self._client.call("PATCH", f"{self._path}/policy", change)

    def publish(self, port: int) -> int:
        """Returns the port on the server's loopback that forwards to this guest port. Call it again after a pause."""
        return int(self._client.call("POST", f"{self._path}/ports", {"sandbox_port": port})["host_port"])

    def unpublish(self, port: int) -> None:
        self._client.call("DELETE", f"{self._path}/ports/{port:d}")

    def events(
        self, *, after: int = 0, kind: str | None = None, decision: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields the audit log, from after the event with this `seq` until now."""
        while page := self._client.call("GET", f"{self._path}/events", after=after, kind=kind, decision=decision):
            yield from page
            after = page[-1]["seq"]

    def pause(self) -> None:
        self._client.call("POST", f"{self._path}/pause")

    def resume(self) -> None:
        self._client.call("POST", f"{self._path}/resume")

    def fork(self, *, ttl: float | None = None) -> Self:
        """Returns a copy of the sandbox, with its disk and running processes."""
        made = self._client.call("POST", f"{self._path}/fork", {"ttl_seconds": _seconds(ttl)})
        return type(self).__new__(type(self))._adopt(self._client, made)

    def renew(self, ttl: float | None = None) -> None:
        """Resets the TTL: the sandbox expires this many seconds from now."""
        self._client.call("POST", f"{self._path}/renew", {"ttl_seconds": _seconds(ttl)})

    def remove(self, *, force: bool = False) -> None:
        """Without `force`, fails while changes to a mount are held. Succeeds if the sandbox is already gone."""
        try:
            self._client.call("DELETE", self._path, force=force)
        except ApiError as error:
            # A sandbox's own token stops working once the sandbox is removed.
            if error.status != 404 and not (error.status == 401 and self._client._token == self.token):
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"
