"""Runs in the new base image, and prints its tools' versions and the registries that its clients use by default."""

import json
import platform
import re
import subprocess
from importlib import import_module
from pathlib import Path

from pip._internal.models.index import PyPI

MODULES = Path("/usr/share/nodejs")
# Importing these leaves their bytecode in the image, where a user who is not root could not cache it.
PRECOMPILED = [
    "pip.__main__",
    "pip._internal.cli.main",
    "pip._internal.commands.install",
    "pip._internal.commands.list",
    "pip._internal.resolution.resolvelib.resolver",
    *(f"encodings.{name}" for name in ["ascii", "cp437", "idna", "latin_1", "unicode_escape", "utf_8_sig", "utf_16"]),
]


def npm_registry() -> str:
    """From npm's source, since npm itself takes seconds to start under emulation."""
    source = (MODULES / "npm/lib/utils/config/definitions.js").read_text(encoding="utf-8")
    [url] = re.findall(r"define\('registry', \{\s*default: '([^']+)'", source)
    return str(url)


def yarn_registries() -> list[str]:
    """Yarn has its own name for npm's registry, and Corepack downloads Yarn 1 from there."""
    sources = (path.read_text(encoding="utf-8") for path in MODULES.glob("corepack/dist/lib/*.cjs"))
    return sorted({url for source in sources for url in re.findall(r'"(https://[^"/]+/)yarn/-/yarn-', source)})


for module in PRECOMPILED:
    import_module(module)
registries = {"npm": npm_registry(), "npm_aliases": yarn_registries(), "pypi": PyPI.simple_url + "/"}
versions = {
    "node": subprocess.check_output(["node", "--version"], text=True).strip().removeprefix("v"),
    "npm": json.loads((MODULES / "npm/package.json").read_bytes())["version"],
    "python": platform.python_version(),
}
print(json.dumps({"registries": registries, "versions": versions}))
