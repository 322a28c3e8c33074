"""A Python process that runs what a test sends it, so that a worker and the host can take turns."""

import ast
import contextlib
import select
import subprocess
import sys
import textwrap

from support.project import BIN, TIMEOUT

_LOOP = """
import ast, errno, fcntl, mmap, os, resource, signal, socket, sqlite3, stat, struct, subprocess, sys, threading, time
from pathlib import Path

def attempt(function, *arguments):
    try:
        return function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    except sqlite3.Error as error:
        return error.sqlite_errorname

def _run(source):
    module = ast.parse(source)
    _last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else ast.parse("None", mode="eval").body
    exec(compile(module, "<test>", "exec"), globals())
    return eval(compile(ast.Expression(_last), "<test>", "eval"), globals())

for _line in sys.stdin:
    print(ascii(attempt(_run, ast.literal_eval(_line))), flush=True)
"""


class Puppet:
    def __init__(self, process):
        self.process = process

    def __call__(self, source):
        """The value of the last expression in `source`, or the name of the errno or SQLite error that it met."""
        self.send(source)
        return self.receive()

    def do(self, source):
        """For steps that must succeed."""
        failure = self(textwrap.dedent(source) + "\nNone")
        assert failure is None, f"{failure} from {source}"

    def send(self, source):
        print(ascii(textwrap.dedent(source)), file=self.process.stdin, flush=True)

    def receive(self):
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "no answer"
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return ast.literal_eval(line)

    def eventually(self, expression):
        """For what Linux may cache, or does in the background. Returns whether it came true."""
        return self(f"any(({expression}) or time.sleep(0.02) for _ in range(1500))") is True


@contextlib.contextmanager
def _puppet(project, *launcher):
    with project.start(*launcher, sys.executable, "-B", "-c", _LOOP, stdin=subprocess.PIPE) as process:
        try:
            yield Puppet(process)
            process.stdin.close()
            process.wait(TIMEOUT)
        finally:
            process.kill()


def confined(project, *flags, descriptors=None):
    """`descriptors` is the supervisor's limit on open files."""
    limit = ("sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh") if descriptors else ()
    return _puppet(project, *limit, BIN / "chio-run", *flags, "--")


def patched(project, patch, *flags):
    """Confined, by a supervisor that has run `patch` first."""
    return _puppet(
        project, sys.executable, "-P", "-c", f"{patch}\nfrom chio_sandbox.cli.start import main\nmain()", *flags, "--"
    )


def for_init(patch):
    """A patch for the supervisor, by which the sandbox's own new Python runs `patch` first."""
    line = f"if '{{module}}'.endswith('.afresh'): exec(bytes.fromhex('{patch.encode().hex()}'), dict())\n"
    start = f"own_python._START.replace('from {{module}}', {line + 'from {module}'!r})"
    return f"from chio_sandbox.linux import own_python; own_python._START = {start}\n"


def on_host(project):
    return _puppet(project)
