"""Watch the host's workspace with inotify, apart from the broker: whatever happens there has a receipt."""

import ctypes
import os
import select
import shutil
import struct
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from chio_sandbox.guards.secret_names import suspicion_of
from chio_sandbox.kernel.paths import from_wire
from support.project import BACKEND, BIN, REPOSITORY, TIMEOUT

MODIFY, ATTRIB, OPEN, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x20, 0x40, 0x80, 0x100, 0x200
OVERFLOW, DONT_FOLLOW, IS_DIR = 0x4000, 0x2000000, 0x40000000
ACCESS, CLOSE_NOWRITE = 0x1, 0x10
WATCHED = MODIFY | ATTRIB | OPEN | MOVED_FROM | MOVED_TO | CREATE | DELETE | ACCESS | CLOSE_NOWRITE
libc = ctypes.CDLL(None)


class Watcher(threading.Thread):
    """Collects (event, name) in the order that Linux reports them, and follows new directories."""

    def __init__(self, top):
        super().__init__()
        self.events, self.done = [], False
        self._fd, self._directories = libc.inotify_init1(os.O_CLOEXEC), {}
        for directory in [top, *(path for path in top.rglob("*") if path.is_dir())]:
            self._watch(directory)

    def run(self):
        while (ready := select.select([self._fd], [], [], 0.1)[0]) or not self.done:
            data = os.read(self._fd, 1 << 20) if ready else b""
            at = 0
            while at < len(data):
                watch, mask, _, length = struct.unpack_from("iIII", data, at)
                name = os.fsdecode(data[at + 16 : at + 16 + length].rstrip(b"\0"))
                at += 16 + length
                if mask & IS_DIR and mask & (CREATE | MOVED_TO):
                    self._watch(self._directories[watch] / name)
                if name or mask & OVERFLOW:
                    self.events.append((mask, name))
        os.close(self._fd)

    def _watch(self, directory):
        self._directories[libc.inotify_add_watch(self._fd, os.fsencode(directory), WATCHED | DONT_FOLLOW)] = directory


def watched(project, *command, undo_size="0"):
    """The host's events, and the parameters of each allowed call. Watching starts once the sandbox is up.

    Undo is off unless asked for, so that each open is matched with exactly one receipt.
    """
    # In a large workspace the secrets guard reads files until its search for symlinks is done. A new symlink ends it.
    gate = ("sh", "-c", 'ln -s x first && rm first && echo ready; read go; exec "$@"', "-")
    with project.start(
        BIN / "chio-run", "--", *gate, *command, stdin=subprocess.PIPE, env={"CHIO_UNDO_SIZE": undo_size}
    ) as run:
        assert run.stdout.readline() == "ready\n"
        watcher = Watcher(project.workspace)
        watcher.start()
        try:
            out, err = run.communicate("\n", timeout=TIMEOUT)
        finally:
            run.kill()
            watcher.done = True
            watcher.join()
    assert run.returncode == 0, out + err
    assert not any(mask & OVERFLOW for mask, _ in watcher.events)
    receipts = project.receipts("--outcome", "allow")
    calls = [receipt["action"]["parameters"] for receipt in receipts if receipt["tool_server"] == "fs"]
    events = without_leases(watcher.events, calls) if BACKEND == "seccomp" else watcher.events
    return [event for event in events if not event[0] & (ACCESS | CLOSE_NOWRITE)], calls


def without_leases(events, calls):
    """To learn whether a worker still writes to a file, the supervisor opens it, tries a lease, and reads nothing."""
    written = changed_by(call for call in calls if call["op"] in ("open", "create", "rename", "link"))
    return [
        (mask, name)
        for (mask, name), after in zip(events, [*events[1:], None], strict=True)
        if not (mask == OPEN and name in written and after == (CLOSE_NOWRITE, name))
    ]


def changed_by(calls):
    reading = ("list", "getxattr")
    return {
        name for call in calls for name in names_in(call) if call["op"] not in reading and call.get("access") != "read"
    }


def names_in(call):
    return [os.path.basename(from_wire(call[key])) for key in ("path", "target") if key in call]


def expected_events(call):
    """The opens, and changes of names, that one call may cause: each at most once, in this order."""
    name, *target = names_in(call)
    match call["op"]:
        case "open":  # the secrets guard reads a suspect file first
            return [(OPEN, name)] * (2 if suspicion_of(call["path"]) else 1)
        case "create":
            return [(CREATE, name), (OPEN, name)]
        case "mkdir" | "symlink":
            return [(CREATE, name)]
        case "link":
            return [(CREATE, *target)]
        case "unlink" | "rmdir":
            return [(DELETE, name)]
        case "rename":
            back = [(MOVED_FROM, *target), (MOVED_TO, name)] if call.get("exchange") else []
            return [(MOVED_FROM, name), (MOVED_TO, *target), *back]
    return []


def unexplained(events, calls):
    """The first event that no receipt accounts for, if any."""
    expected = iter([event for call in calls for event in expected_events(call)])
    # Writes and listings go through handles, which outlast their receipt and follow a rename.
    moved = {name for call in calls if call["op"] == "rename" for name in names_in(call)}
    listed = moved | {names_in(call)[0] for call in calls if call["op"] == "list"}
    changed = changed_by(calls)
    # A vetted file reaches the host as a fresh copy, which is drafted beside it once the worker has closed its own.
    vetted = changed & {".gitignore"}
    for mask, name in events:
        if vetted and (name.startswith(".chio-") or (name in vetted and mask in (OPEN, MOVED_TO))):
            explained = True
        elif mask & (MODIFY | ATTRIB):
            explained = name in changed
        elif mask == OPEN | IS_DIR:
            explained = name in listed
        else:
            explained = (mask & ~IS_DIR, name) in expected  # uses up the receipts before it
        if not explained:
            return mask, name
    return None


@pytest.mark.thorough
def test_a_real_test_suite(project):
    for part in ("chio_sandbox", "tests"):
        shutil.copytree(REPOSITORY / part, project.workspace / part, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(REPOSITORY / "pyproject.toml", project.workspace)

    suite = ("tests/kernel/test_paths.py", "tests/kernel/test_scope.py", "tests/kernel/receipts/test_chain.py")
    events, calls = watched(project, sys.executable, "-m", "pytest", "-q", *suite)

    assert len(events) > 100
    assert unexplained(events, calls) is None
    opened = ("open", "/workspace/tests/kernel/test_scope.py")
    assert unexplained(events, [call for call in calls if (call["op"], call["path"]) != opened]) is not None


@pytest.mark.thorough
@pytest.mark.parametrize("seed", ["1", "2", "3"])
def test_a_random_workload(project, seed):
    source = (Path(__file__).parent / "support/workload.py").read_text()
    # A pause after each new directory lets the watcher reach it before anything happens inside.
    patient = "import os, time; made = os.mkdir; os.mkdir = lambda *a: (made(*a), time.sleep(0.02))\n"
    if BACKEND == "seccomp":
        # The supervisor opens a file to allocate, and a chdir is an open too. inotify would report both.
        patient += "os.posix_fallocate = lambda *a: None\n"

    events, calls = watched(project, sys.executable, "-c", patient + source, "600", seed, seed + "0")

    events = [event for event in events if event not in ((OPEN | IS_DIR, seed), (OPEN | IS_DIR, seed + "0"))]
    assert {mask & ~IS_DIR for mask, _ in events} == {MODIFY, ATTRIB, OPEN, MOVED_FROM, MOVED_TO, CREATE, DELETE}
    assert unexplained(events, calls) is None
    for op in ("open", "create", "unlink", "rename", "link"):
        assert unexplained(events, [call for call in calls if call["op"] != op]) is not None, op


def test_undo_adds_only_reads_of_what_the_run_changes(project):
    def seen(undo_size):
        for name in ("written", "deleted", "read", "untouched"):
            project.write(name, "old")
        script = "echo new > written; rm deleted; cat read"
        return Counter(watched(project, "sh", "-c", script, undo_size=undo_size)[0])

    added = seen("1G") - seen("0")  # Linux merges writes that follow each other closely, so those aren't counted
    assert {event for event in added if event != (MODIFY, "written")} == {(OPEN, "written"), (OPEN, "deleted")}
