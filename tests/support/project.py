"""A throw-away project, with its own home and state directory, and the real commands to run in it."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from chio_sandbox.confine import backends

REPOSITORY = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
OUR_CODE = (REPOSITORY, sys.prefix, sys.base_prefix)
ORDINARY_UID = 54321
TIMEOUT = 120
IS_THOROUGH = bool(os.environ.get("CHIO_TEST_ALL"))
BACKEND = backends.choose(os.environ.get("CHIO_BACKEND") or "auto")  # the one that the tests run on
HAS_NAMESPACES = not backends.obstacle()
_FORBIDDING = """
import os, signal, sys
from chio_sandbox.linux import process, seccomp
process.forbid_new_privileges()
seccomp.forbid(["unshare"])
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def needs_namespaces(purpose):
    """For a test whose own set-up makes some. The namespaces back end has failed already on a host without them."""
    if not HAS_NAMESPACES and BACKEND != "namespaces":
        pytest.skip(f"needs namespaces, {purpose}")


def needs_own_processes(backend=BACKEND):
    """For a test that aims at pid 1 or -1, which are the host's if the seccomp back end has a fault."""
    if backend != "namespaces" and not os.environ.get("CHIO_TEST_CONTAINER"):
        pytest.skip("needs a pid namespace of the tests' own; 'make test-container' has one")


def missing(reason):
    """Skip for want of something from outside the repository, unless CHIO_TEST_STRICT says that it must be there."""
    if os.environ.get("CHIO_TEST_STRICT"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


class Project:
    """`top` holds `workspace`, `home` and `state`. With `uid`, root runs every command as that user."""

    def __init__(self, top, uid=None):
        self.top, self.uid = Path(top), uid
        self.workspace, self.home, self.state = (self.top / name for name in ("workspace", "home", "state"))
        self._prefix = []
        self.workspace.mkdir()
        self.home.mkdir()
        self.env = {
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "CHIO_HOME": str(self.state),
            "LANG": "C.UTF-8",
            "CHIO_BACKEND": BACKEND,
        }

    def forbid_namespaces(self):
        """To every later command, as a container does. The seccomp back end then has only its dispatcher."""
        self._prefix = [sys.executable, "-Pc", _FORBIDDING]

    def write(self, path, content="", mode=None):
        """`path` is relative to the workspace."""
        file = self.workspace / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        if mode is not None:
            file.chmod(mode)
        return Path(os.path.normpath(file))

    def read(self, path):
        return (self.workspace / path).read_text()

    def start(self, *command, cwd=None, env=None, **options):
        """Start any command natively, as the project's user."""
        command = [*self._prefix, *map(os.fspath, command)]
        if self.uid is not None:
            self._give_to_user()
            reach = map(os.path.realpath, (self.top, *OUR_CODE))
            switch = [sys.executable, "-I", Path(__file__).with_name("as_user.py"), str(self.uid), *reach, "--"]
            command = switch + command
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        text = {"text": True, "errors": "surrogateescape"} if options.pop("text", True) else {}
        return subprocess.Popen(
            command, cwd=cwd or self.workspace, env={**self.env, **(env or {})}, **{**pipes, **text, **options}
        )

    def native(self, *command, input=None, timeout=TIMEOUT, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*command, **options) as process:
            try:
                out, err = process.communicate(input, timeout=timeout)
            finally:
                process.kill()
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def run(self, *arguments, **options):
        return self.native(BIN / "chio-run", *arguments, **options)

    def sh(self, script, *flags, **options):
        return self.run(*flags, "--", "sh", "-c", textwrap.dedent(script), **options)

    def python(self, source, *flags, **options):
        return self.run(*flags, "--", sys.executable, "-c", textwrap.dedent(source), **options)

    def start_python(self, source, *flags, **options):
        """A confined worker to talk to: write lines to its stdin, and read lines from its stdout."""
        command = (sys.executable, "-u", "-c", textwrap.dedent(source))
        return self.start(
            BIN / "chio-run", *flags, "--", *command, **{"stdin": subprocess.PIPE, "bufsize": 1, **options}
        )

    def ctl(self, *arguments, **options):
        return self.native(BIN / "chioctl", *arguments, **options)

    def receipts(self, *filters):
        """The last run's, unless `filters` name another. Those of programs that started are in `starts`."""
        return [receipt for receipt in self.all_receipts(*filters) if not _is_start(receipt)]

    def starts(self, *filters):
        return [receipt["action"]["parameters"] for receipt in self.all_receipts(*filters) if _is_start(receipt)]

    def all_receipts(self, *filters):
        if filters in ((), ("--outcome", "deny")) and (sealed := self._last_sealed_log()):  # which saves a process
            receipts = [json.loads(line) for line in sealed.splitlines() if not line.startswith(b'{"body"')]
            return [receipt for receipt in receipts if not filters or receipt["decision"]["verdict"] == "deny"]
        listed = ok(self.ctl("receipts", "--json", "--run", "last", *filters))
        return [json.loads(line) for line in listed.stdout.splitlines()]

    def calls(self, *filters):
        """(verdict, op, path) for each of the last run's file calls."""
        return [
            (receipt["decision"]["verdict"], parameters["op"], parameters["path"])
            for receipt in self.receipts(*filters)
            if receipt["tool_server"] == "fs" and (parameters := receipt["action"]["parameters"])
        ]

    def denials(self):
        """(path, guard, reason) for each of the last run's refusals."""
        return [
            (receipt["action"]["parameters"].get("path"), receipt["decision"]["guard"], receipt["decision"]["reason"])
            for receipt in self.receipts("--outcome", "deny")
        ]

    def _last_sealed_log(self):
        with contextlib.closing(sqlite3.connect(f"file:{self.state}/state.db?mode=rw", uri=True)) as database:
            run, head = database.execute("SELECT id, head FROM runs ORDER BY number DESC").fetchone()
        return head and (self.state / f"runs/{run}.jsonl").read_bytes()

    def _give_to_user(self):
        # Only what the test has made since the last command: a chown changes a file's ctime.
        for path in (self.top, *self.top.rglob("*")):
            try:
                if path.lstat().st_uid == 0:
                    os.lchown(path, self.uid, self.uid)
            except FileNotFoundError:
                continue


def _is_start(receipt):
    return (receipt["tool_server"], receipt["tool_name"], receipt["decision"]["verdict"]) == (
        "process",
        "exec",
        "allow",
    )


def ok(result):
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
