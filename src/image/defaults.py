"""Runs in the new base image, and prints its tools' versions and the registries that its clients use by default."""

import json
import platform
import re
import subprocess
from pathlib import Path

from pip._internal.models.index import PyPI

MODULES = Path("/usr/share/nodejs")


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def yarn_registries() -> list[str]:
    """Yarn has its own name for npm's registry, and Corepack downloads Yarn 1 from there."""
    sources = (path.read_text(encoding="utf-8") for path in MODULES.glob("corepack/dist/lib/*.cjs"))
    return sorted({url for source in sources for url in re.findall(r'"(https://[^"/]+/)yarn/-/yarn-', source)})


npm = ["npm", "--cache=/run/npm"]
registries = {
    "npm": output(*npm, "config", "get", "registry"),
    "npm_aliases": yarn_registries(),
    "pypi": PyPI.simple_url + "/",
}
versions = {
    "node": output("node", "--version").removeprefix("v"),
    "npm": output(*npm, "--version"),
    "python": platform.python_version(),
}
print(json.dumps({"registries": registries, "versions": versions}))
