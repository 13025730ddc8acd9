"""A real `sbx serve`, in the home and the folder that tests/support/python.rs has set up."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from contextlib import contextmanager
from pathlib import Path

from sbx import ApiError, Client

SBX = os.environ["SBX_PROGRAM"]
HOME = Path(os.environ["SBX_HOME"])
ROOT = Path(__file__).parents[2]
TOKEN = "the-servers-own-token"


def pass_on(messages):
    """The Rust test looks for boot retries in this program's stderr."""
    print(messages, end="", file=sys.stderr)


def sbx(*arguments, **options):
    ran = subprocess.run([SBX, *arguments], capture_output=True, text=True, check=False, **options)
    pass_on(ran.stderr)
    return ran


def eventually(what, condition):
    deadline = time.monotonic() + 150
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never happened: {what}"
        time.sleep(0.2)
    return result


def left_behind():
    """Folders of sandboxes, and processes that work in this home."""
    found = [*(HOME / "sandboxes").glob("*"), *(HOME / "drafts").glob("*")]
    for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            target = os.readlink(descriptor)
        except OSError:
            continue
        if target.startswith(f"{HOME}/sandboxes/"):
            found.append(f"{descriptor} {target}")
    return found


class Server:
    def __init__(self, *flags, token=TOKEN, tls=None):
        self.log = Path(tempfile.mkdtemp(dir=HOME.parent)) / "log"
        env = os.environ | ({"SBX_API_TOKEN": token} if token else {})
        with self.log.open("w") as log:
            self.process = subprocess.Popen([SBX, "serve", "-m", "512m", *flags], env=env, stderr=log)
        eventually("it listens", lambda: "listening on" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        self.url = self.log.read_text().split("listening on ")[1].strip()
        self.client = Client(self.url, token, tls=tls)

    def connection(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"))

    def raw(self, method, path, body=None, **headers):
        """The status, and the response as text."""
        headers = {"Authorization": f"Bearer {TOKEN}"} | headers
        connection = self.connection()
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, {name: value for name, value in headers.items() if value is not None})
        with connection.getresponse() as response:
            result = response.status, response.read().decode()
        connection.close()
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        pass_on(self.log.read_text())
        assert "panicked" not in self.log.read_text(), self.log.read_text()


class Case(unittest.TestCase):
    @contextmanager
    def refused(self, status, cause):
        with self.assertRaises(ApiError) as caught:
            yield
        self.assertEqual(caught.exception.status, status, caught.exception)
        self.assertIn(cause, str(caught.exception))
