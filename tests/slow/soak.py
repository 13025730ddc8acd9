"""Runs in a guest until ~/stop exists: it writes memory, the disk and the share, and checks all that it reads back.

What it writes depends only on the round, so an original and its fork agree about every file of the share.
"""

import hashlib
import mmap
import os
import random
import sys
import time
import zlib
from pathlib import Path

HOME = Path.home()
BLOCK = 2 << 20
BLOCKS = 32
FILES = 32
NOISE = random.Random(0).randbytes(2 * BLOCK)
LINES = b"".join(b"%d\n" % number for number in range(100, 1000))


def content(seed, most):
    chooser = random.Random(seed)
    start = chooser.randrange(BLOCK)
    return NOISE[start : start + chooser.randrange(most // 2, most)]


def expect(what, read, wanted):
    """A second read tells a bad read from bad data."""
    got = read()
    if got != wanted:
        wrong = [place for place, (a, b) in enumerate(zip(got, wanted)) if a != b] or [min(len(got), len(wanted))]
        sys.exit(
            f"MISMATCH in {what}: {len(got)} bytes for {len(wanted)}, "
            f"{len(wrong)} wrong from {wrong[0]} to {wrong[-1]}, "
            f"starting {got[wrong[0] : wrong[0] + 16].hex()}; a second read is right: {read() == wanted}"
        )
    return len(got)


def write(path, data):
    """It never truncates first, since a fork may be reading the file that its original is still writing."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.write(data)
        file.truncate()


def read_uncached(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()


def append_lines():
    """Four bytes at a time, from another process."""
    offset = 0
    while not (HOME / "stop").exists():
        with open(HOME / "appended", "ab") as file:
            file.write(LINES[offset : offset + 4])
        offset = (offset + 4) % len(LINES)
        time.sleep(0.02)


def check_appended():
    """Up to its very end, which may be a write that is still under way."""
    path = HOME / "appended"
    first = path.read_bytes()
    wanted = (LINES * (len(first) // len(LINES) + 1))[: len(first)]
    reads = iter([first])
    expect("the appended file", lambda: next(reads, None) or path.read_bytes()[: len(first)], wanted)


def main():
    (HOME / "appended").touch()
    if os.fork() == 0:
        append_lines()
        return
    noise_checksum = zlib.crc32(NOISE)
    memory, disk, manifest = {}, {}, []
    checked = dict.fromkeys(["memory", "disk", "share", "appended"], 0)
    rounds = 0
    while not (HOME / "stop").exists():
        chooser = random.Random(rounds)

        # A block that is dropped goes back to the kernel, which reports free pages to the VMM.
        block, data = mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE), content(f"memory {rounds}", BLOCK)
        block.write(data)
        memory[rounds % BLOCKS] = (block, rounds)
        for block, written in chooser.sample(list(memory.values()), min(4, len(memory))):
            wanted = content(f"memory {written}", BLOCK)
            checked["memory"] += expect("memory", lambda block=block, wanted=wanted: block[: len(wanted)], wanted)

        path = HOME / f"disk-{rounds % FILES}"
        write(path, content(f"disk {rounds}", 512 << 10))
        disk[path] = rounds
        path, written = chooser.choice(list(disk.items()))
        checked["disk"] += expect(path, lambda path=path: read_uncached(path), content(f"disk {written}", 512 << 10))

        data = content(f"share {rounds}", 128 << 10)
        write(f"share-{rounds}", data)
        manifest.append(f"{hashlib.sha256(data).hexdigest()}  share-{rounds}\n")
        written = chooser.randrange(rounds + 1)
        path, wanted = f"share-{written}", content(f"share {written}", 128 << 10)
        checked["share"] += expect(path, lambda path=path: read_uncached(path), wanted)

        for _ in range(50):
            check_appended()
            checked["appended"] += 1

        rounds += 1
        with open(HOME / "rounds", "ab") as file:
            file.write(b".")
    if zlib.crc32(NOISE) != noise_checksum or os.wait()[1] != 0:
        sys.exit("MISMATCH in the data that all else is made from, or the appender failed")
    Path("manifest").write_text("".join(manifest))
    sizes = ", ".join(f"{checked[kind] >> 20} MiB of {kind}" for kind in ["memory", "disk", "share"])
    print(f"{rounds} rounds checked {sizes}, and {checked['appended']} reads of a growing file")


main()
