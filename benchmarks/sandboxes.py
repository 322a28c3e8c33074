"""The tools under comparison. Each gets the workspace and a temporary directory to write in, and no network.

Peers come from their registries into a directory of the benchmark's own. Nothing is installed on the machine.
"""

import json
import os
import shlex
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from measuring import BASELINE, BIN, NATIVE, OURS, OURS_SECCOMP, Command, made, untimed

import chio_sandbox

# Each defines `run`, which takes a command and returns its status.
_BY_SUBPROCESS = """
import subprocess
run = subprocess.call
"""
_BY_CHIO = """
from chio_sandbox import Computer
from chio_sandbox.linux import orphans
orphans.adopt_orphans()  # so that the fork server's memory counts
project = Computer.open(os.getcwd())
def run(command):
    return project.run(command).returncode
"""
_BY_SANDLOCK = """
from sandlock import Sandbox
def run(command):
    return Sandbox(fs_readable=["/"], fs_writable=[os.getcwd(), "/tmp", "/dev/null"]).run_interactive(command)
"""
_BY_NONO = """
from nono_py import AccessMode, CapabilitySet, sandboxed_exec
def run(command):
    rights = CapabilitySet()
    rights.allow_path("/", AccessMode.READ)
    rights.allow_path(os.getcwd(), AccessMode.READ_WRITE)
    rights.allow_path("/tmp", AccessMode.READ_WRITE)
    rights.allow_file("/dev/null", AccessMode.READ_WRITE)
    rights.block_network()
    variables = [each for each in os.environ.items() if not each[0].startswith("LD_")]
    result = sandboxed_exec(rights, command, cwd=os.getcwd(), env=variables)
    sys.stdout.buffer.write(result.stdout)
    sys.stderr.buffer.write(result.stderr)
    return result.exit_code
"""
_ONCE = "sys.exit(run(sys.argv[1:]))"
_FOR_EACH_LINE = """
import time
lines = open(os.dup(0))
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # some tools leave their input non-blocking
for _ in lines:
    start = time.perf_counter()
    if status := run(sys.argv[1:]):
        sys.exit(f"status {status}")
    print(time.perf_counter() - start, flush=True)
"""


class Tool(NamedTuple):
    version: str
    wrap: Callable[[list[str], Path], Command]  # from a command and its workspace
    library: str = ""  # Python that defines `run`, if the tool has a Python API
    programs: Path = BIN  # where its Python is, and its chioctl

    def live(self, command: list[str], workspace: Path) -> Command:
        """A Python that runs the command for each line that it is sent, and prints how long that took."""
        words = command if self.library else self.wrap(command, workspace)
        return _python(self.programs, (self.library or _BY_SUBPROCESS) + _FOR_EACH_LINE, words)


def _python(programs: Path, code: str, arguments: Command) -> Command:
    return [programs / "python", "-P", "-c", f"import os, sys\n{code}", *arguments]


def _native(top: Path) -> Tool:
    return Tool(f"CPython {sys.version.split()[0]}", lambda command, workspace: command)


def _chio(version: str, programs: Path, backend: str = "") -> Tool:
    options = ["--backend", backend] if backend else []
    return Tool(
        version,
        lambda command, workspace: [programs / "chio-run", *options, "--workspace", workspace, "--", *command],
        f"os.environ['CHIO_BACKEND'] = {backend!r}{_BY_CHIO}" if backend else _BY_CHIO,
        programs,
    )


def _baseline(top: Path) -> Tool:
    def install(directory: Path) -> None:
        untimed("git", "archive", "--output", directory / "source.tar", BASELINE, directory=Path(__file__).parents[1])
        untimed(sys.executable, "-m", "venv", directory / "venv")
        untimed(directory / "venv/bin/python", "-m", "pip", "install", directory / "source.tar")

    return _chio("the last release", made(top / BASELINE, install) / "venv/bin")


def _from_pypi(package: str, library: str, top: Path) -> Tool:
    install = (sys.executable, "-m", "pip", "install", package, "--target")
    directory = made(top / package, lambda directory: untimed(*install, directory))
    library = f"sys.path.insert(0, {str(directory)!r}){library}"
    return Tool(
        next(iter(distributions(name=package, path=[str(directory)]))).version,
        lambda command, workspace: _python(BIN, library + _ONCE, command),
        library,
    )


def _bubblewrap(top: Path) -> Tool:
    program = _from_debian(top, "bubblewrap") / "usr/bin/bwrap"
    view = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    view += ["--ro-bind", str(top.parent), str(top.parent)]  # the inputs may be under /tmp
    return Tool(
        untimed(program, "--version").split()[-1],
        lambda command, workspace: [program, "--unshare-all", *view, "--bind", workspace, workspace, *command],
    )


def _sandbox_runtime(top: Path) -> Tool:
    package = "@anthropic-ai/sandbox-runtime"
    directory = made(
        top / "sandbox-runtime", lambda directory: untimed("npm", "install", "--prefix", directory, package)
    )
    needed = [_from_debian(top, name) for name in ("bubblewrap", "ripgrep", "socat", "libwrap0")]
    programs = ":".join(f"{each}/usr/bin" for each in needed[:-1])
    libraries = f"{needed[-1]}/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    settings = directory / "settings.json"
    files = {"denyRead": [], "allowWrite": [".", "/tmp"], "denyWrite": []}
    settings.write_text(json.dumps({"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": files}))
    start = f'PATH="$PATH":{shlex.quote(programs)} LD_LIBRARY_PATH={shlex.quote(libraries)} exec "$@"'
    program: Command = ["sh", "-c", start, "sh", directory / "node_modules/.bin/srt", "--settings", settings]
    return Tool(
        json.loads((directory / "node_modules" / package / "package.json").read_text())["version"],
        lambda command, workspace: [*program, "-c", shlex.join(command)],
    )


def _gvisor(top: Path) -> Tool:
    program = _from_debian(top, "runsc") / "usr/bin/runsc"
    options = [f"--root={top}/runsc-state", "--network=none", "--ignore-cgroups", *["--rootless"] * bool(os.geteuid())]
    # Without its overlay, so that writes reach the workspace as they do under the others.
    return Tool(
        untimed(program, "--version").split()[2],
        lambda command, workspace: [program, *options, "do", "-force-overlay=false", *command],
    )


def _from_debian(top: Path, package: str) -> Path:
    def unpack(directory: Path) -> None:
        untimed("apt-get", "download", package, directory=directory)
        untimed("dpkg", "--extract", next(directory.glob("*.deb")), directory)

    return made(top / "debian" / package, unpack)


TOOLS: dict[str, Callable[[Path], Tool]] = {
    NATIVE: _native,
    "bubblewrap": _bubblewrap,
    "sandbox-runtime": _sandbox_runtime,
    "sandlock": partial(_from_pypi, "sandlock", _BY_SANDLOCK),
    "nono": partial(_from_pypi, "nono-py", _BY_NONO),
    "gvisor": _gvisor,
    BASELINE: _baseline,
    OURS_SECCOMP: lambda top: _chio(chio_sandbox.__version__, BIN, "seccomp"),
    OURS: lambda top: _chio(chio_sandbox.__version__, BIN),
}
