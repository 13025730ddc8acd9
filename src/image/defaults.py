"""Runs in the new base image, and prints the registries that its own clients use by default."""

import json
import subprocess

from pip._internal.models.index import PyPI

npm: str = subprocess.check_output(["npm", "--cache=/run/npm", "config", "get", "registry"], text=True)
print(json.dumps({"npm": npm.strip(), "pypi": PyPI.simple_url + "/"}))
