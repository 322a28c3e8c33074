"""Reading another process's writable memory, to look for a secret there."""

import os
from contextlib import suppress
from pathlib import Path


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            with suppress(OSError):
                yield os.pread(memory.fileno(), end - start, start) if line.split()[1].startswith("rw") else b""
