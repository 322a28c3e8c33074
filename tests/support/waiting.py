"""Waiting for what another process does, and seeing that a refusal changed nothing."""

import contextlib
import sqlite3
import time

from support.project import TIMEOUT


def eventually(probe):
    deadline = time.monotonic() + TIMEOUT
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def stored(project):
    with contextlib.closing(sqlite3.connect(project.state / "state.db")) as database:
        return list(database.iterdump()), sorted(path.name for path in project.state.rglob("*.json*"))


def tell(process, line):
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    return process.stdout.readline().strip()
