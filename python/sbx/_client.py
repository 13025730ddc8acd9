"""Finds the server, and sends it requests."""

import http.client
import json
import os
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit


class SbxError(Exception):
    """The base class of this package's errors about the server or a command."""


class ApiError(SbxError):
    """An error response from the server."""

    def __init__(self, status: int, code: str, message: str, hint: str | None) -> None:
        super().__init__(status, code, message, hint)
        self.status, self.code, self.message, self.hint = status, code, message, hint

    def __str__(self) -> str:
        return self.message + (f" (try: {self.hint})" if self.hint else "")


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._path)


def _state_folder() -> Path:
    if home := os.environ.get("SBX_HOME"):
        return Path(home).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sbx"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _refusal(status: int, body: bytes) -> ApiError:
    try:
        problem = json.loads(body)
        return ApiError(status, problem["code"], problem["message"], problem.get("hint"))
    except (ValueError, KeyError, TypeError):
        return ApiError(status, "failed", f"the answer was {status}, and not one of sbx's", "check the address")


class Client:
    """A client for one server. It keeps no connection open, so threads may share it.

    `url` is `unix:PATH`, `http://...` or `https://...`: by default $SBX_API_URL, or else the socket of a default
    `sbx serve`. `token` is by default $SBX_API_TOKEN, or else the one that such a server has stored.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, tls: ssl.SSLContext | None = None) -> None:
        self.url = (url or os.environ.get("SBX_API_URL") or f"unix:{_state_folder() / 'api.sock'}").strip()
        self._token = (os.environ.get("SBX_API_TOKEN", "") if token is None else token).strip()
        self._may_use_stored, self._tls = token is None, tls
        try:
            parts = urlsplit(self.url)
            _ = parts.port
        except ValueError as error:
            raise SbxError(f"{self.url!r} is not a valid URL: {error}") from error
        self._is_local = parts.scheme == "unix" or _is_loopback(parts.hostname or "")
        if parts.scheme not in ("unix", "http", "https"):
            raise SbxError(f"{self.url!r} is not a valid URL (try: unix:PATH, http://127.0.0.1:PORT or https://HOST)")
        if parts.scheme == "http" and not self._is_local:
            raise SbxError(f"the token would cross the network to {self.url} unencrypted (try: https)")
        if not (self._token.isascii() and self._token.isprintable()):
            raise SbxError("the token has a character that no header can carry (try: copy it again)")

    def _connection(self) -> http.client.HTTPConnection:
        parts = urlsplit(self.url)
        if parts.scheme == "unix":
            return _UnixConnection(self.url[len("unix:") :].removeprefix("//"))
        if parts.scheme == "https":
            return http.client.HTTPSConnection(parts.netloc, context=self._tls)
        return http.client.HTTPConnection(parts.netloc)

    def _bearer(self) -> str:
        if self._token or not (self._may_use_stored and self._is_local):
            return self._token
        try:
            return str(json.loads((_state_folder() / "api.json").read_bytes())["token"])
        except (OSError, ValueError, KeyError):
            return ""

    @contextmanager
    def open(
        self, method: str, path: str, body: Mapping[str, object] | bytes | None = None, /, **query: object
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends a request, and yields the streaming response. Body fields and query parameters of None are omitted."""
        headers = {"Authorization": f"Bearer {self._bearer()}"}
        if body is not None:
            headers["Content-Type"] = "application/json" if isinstance(body, Mapping) else "application/octet-stream"
        if isinstance(body, Mapping):
            body = json.dumps({key: value for key, value in body.items() if value is not None}).encode()
        given = {key: str(it).lower() if isinstance(it, bool) else it for key, it in query.items() if it is not None}
        connection = self._connection()
        try:
            try:
                connection.connect()
            except OSError as error:
                raise SbxError(f"cannot reach {self.url}: {error} (try: sbx serve)") from error
            try:
                connection.request(method, f"{path}?{urlencode(given)}" if given else path, body, headers)
            except (BrokenPipeError, ConnectionResetError):
                pass  # The server may have rejected a large body early; its response says why.
            with connection.getresponse() as response:
                if response.status >= 300:
                    raise _refusal(response.status, response.read())
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise SbxError(f"the connection to {self.url} broke: {error!r}") from error
        finally:
            connection.close()

    def call(self, method: str, path: str, body: Mapping[str, object] | bytes | None = None, /, **query: object) -> Any:
        """Like `open`, but returns the parsed JSON response, or None if it is empty."""
        with self.open(method, path, body, **query) as response:
            return json.loads(response.read() or "null")
