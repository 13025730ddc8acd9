"""A command's result, and a command that is still running."""

import base64
import json
import signal as signals
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from ._client import Client, SbxError


@dataclass(frozen=True)
class Result:
    """A command's result. `problem` is set if the sandbox caused a failure, such as by running out of memory."""

    exit_code: int
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    truncated: bool = False
    problem: str | None = None

    @classmethod
    def _of(cls, answer: Mapping[str, Any]) -> Self:
        return cls(**{field.name: answer[field.name] for field in fields(cls) if field.name in answer})


class CommandError(SbxError):
    """A command that was run with `check=True` failed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        cause = "timed out" if self.result.timed_out else f"ended with {self.result.exit_code}"
        return f"the command {cause}: {self.result.problem or self.result.stderr[-2000:]!r}"


@dataclass(frozen=True)
class Output:
    """A chunk of a command's output, which may end in the middle of a line or a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class Process:
    """A running command. Iterate over it to stream its output. Afterwards `result` is set, without the output.

    Leaving its `with` block kills it, and so does leaving its output unread for 30 seconds.
    """

    def __init__(self, client: Client, sandbox: str, command: Mapping[str, object]) -> None:
        self.result: Result | None = None
        self._client, self._events = client, self._read(client, f"{sandbox}/processes", command)
        self._path = f"{sandbox}/processes/{next(self._events)['id']}"

    @staticmethod
    def _read(client: Client, path: str, command: Mapping[str, object]) -> Generator[Any, None, None]:
        with client.open("POST", path, command) as response:
            yield from (json.loads(line) for line in response if line.endswith(b"\n"))
        raise SbxError("the server went away while the command ran")

    def __iter__(self) -> Iterator[Output]:
        for event in self._events:
            if event["type"] == "exit":
                self.result = Result._of(event)
                self.close()
            elif event["type"] in ("stdout", "stderr"):
                yield Output(event["type"], base64.b64decode(event["base64"]))

    def write(self, data: bytes | str, *, close: bool = False) -> None:
        """Writes to stdin. Blocks until the command reads, so for large input read the output in another thread."""
        self._client.call("POST", f"{self._path}/stdin", data.encode() if isinstance(data, str) else data, close=close)

    def close_stdin(self) -> None:
        self.write(b"", close=True)

    def signal(self, number: int = signals.SIGTERM) -> None:
        self._client.call("POST", f"{self._path}/signal", {"signal": int(number)})

    def wait(self) -> Result:
        """Waits for the command to exit, discarding the rest of its output."""
        for _ in self:
            pass
        if self.result is None:
            raise SbxError("the command was closed before it ended")
        return self.result

    def close(self) -> None:
        """Kills the command if it is still running."""
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
