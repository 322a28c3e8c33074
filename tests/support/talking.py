"""Talking to a worker, and seeing that a refusal changed nothing."""

import contextlib
import sqlite3

# Evaluates each line that it is told, and answers with the value or the error.
OBEDIENT = """
import os, sys
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except OSError as error:
        print(error.strerror, flush=True)
"""


def stored(project):
    with contextlib.closing(sqlite3.connect(project.state / "state.db")) as database:
        return list(database.iterdump()), sorted(path.name for path in project.state.rglob("*.json*"))


def tell(process, line):
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    return process.stdout.readline().strip()
