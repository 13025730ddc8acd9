#!/usr/bin/env python3
"""A code interpreter: runs an untrusted program on a copy of your data, and copies its output files back.

Start `sbx serve`, and `pip install .` at the root of the repository. Then: run.py PROGRAM.py [DATA...]
The program finds the data in its folder. The files that it writes to out/ arrive in ./out.
"""

import sys
from pathlib import Path

from sbx import Sandbox

WORK = "/home/agent/work"
MOST_BYTES = 64 << 20


def harmless(text: str) -> str:
    """Replaces control characters, so that the program's output cannot send escape sequences to your terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def main(program: Path, data: list[Path]) -> int:
    # No mounts, no secrets and no network. If this script is killed, the sandbox expires after ten minutes.
    with Sandbox(deny=["**"], ttl=600, labels={"app": "interpreter"}) as sandbox:
        sandbox.run(["mkdir", "-p", f"{WORK}/out"], check=True)
        for file in [program, *data]:
            sandbox.write(f"{WORK}/{file.name}", file.read_bytes())
        result = sandbox.run(["python3", f"./{program.name}"], workdir=WORK, timeout=120)
        print(harmless(result.stdout), end="")
        print(harmless(result.stderr), end="", file=sys.stderr)
        for entry in sandbox.listdir(f"{WORK}/out"):
            # These names come from the guest, and are untrusted.
            if entry.kind == "file" and not entry.name.startswith("."):
                Path("out").mkdir(exist_ok=True)
                Path("out", entry.name).write_bytes(sandbox.read(f"{WORK}/out/{entry.name}", limit=MOST_BYTES))
        return result.exit_code


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))
