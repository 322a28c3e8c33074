"""The rows that every tool runs. A time is for the whole command, start-up included."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from measuring import (
    BASELINE,
    BIN,
    NATIVE,
    OURS,
    OURS_SECCOMP,
    Failed,
    Row,
    interleave,
    made,
    reported_time,
    timed,
    untimed,
)
from sandboxes import Tool

JINJA = "jinja2==3.1.6"
LUPA = "lupa==2.4"  # its sources include Lua's
NPM_PACKAGES = ("eslint@9.17.0", "express@4.21.2")


class Bench(NamedTuple):
    directory: Path  # for inputs
    tools: dict[str, Tool]
    variables: dict[str, str]
    rounds: int | None  # None leaves it to each row

    def variables_for(self, tool: str) -> dict[str, str]:
        """The baseline can't open a newer state directory, and one back end's quarantine must not warm the other's."""
        state = self.variables["CHIO_HOME"]
        return {**self.variables, "CHIO_HOME": state if tool == OURS else f"{state}-{tool}"}


def start(bench: Bench) -> Row:
    row, workspace = Row("start and run `true`"), made(bench.directory / "empty", lambda directory: None)
    interleave(row, _runs(bench, ["true"], workspace), bench.rounds or 21)
    row.at_most(1.2, BASELINE)
    return row


def live(bench: Bench) -> Row:
    def run(client: "subprocess.Popen[str]") -> float:
        try:
            return reported_time(client, "")
        except ValueError:
            raise Failed(f"its client ended with status {client.wait()}") from None

    row, workspace = Row("`true` from a live Python"), made(bench.directory / "empty", lambda directory: None)
    with ExitStack() as clients:
        runs = {}
        for name, tool in bench.tools.items():
            client = subprocess.Popen(
                tool.live(["true"], workspace),
                cwd=workspace,
                env=bench.variables_for(name),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            runs[name] = partial(run, clients.enter_context(client))
        interleave(row, runs, 2)  # so that each has loaded what it needs
        row.seconds.clear()
        interleave(row, runs, bench.rounds or 21)
    row.at_most(0.2, BASELINE)
    return row


def jinja(bench: Bench, inside: bool) -> Row:
    where = "inside" if inside else "outside"
    venv_name = "project/.venv" if inside else "venv"

    def make(directory: Path) -> None:
        _unpack_sources(JINJA, directory)
        untimed(sys.executable, "-m", "venv", directory / venv_name)
        untimed(directory / venv_name / "bin/python", "-m", "pip", "install", directory / "project", "pytest", "trio")

    directory = made(bench.directory / f"jinja-{where}", make)
    active = {
        "PATH": f"{directory / venv_name}/bin:{bench.variables['PATH']}",
        "VIRTUAL_ENV": str(directory / venv_name),
    }
    runs = _runs(
        bench,
        [f"{directory / venv_name}/bin/python", "-m", "pytest"],  # a tool that hides it must not find another on PATH
        directory / "project",
        variables=active,
        essence=lambda output: re.findall(r"=+ (\d+ .*) in [\d.]+s", output),
    )
    row = Row(f"Jinja's tests, virtualenv {where}")
    interleave(row, runs, bench.rounds or 3)
    for other in (BASELINE, "sandbox-runtime", "sandlock", "gvisor"):
        row.at_most(1, other)
    return row


def on_library(bench: Bench, title: str, script: str, share: float, seccomp_share: float = 0) -> Row:
    """The shares are the targets, of the baseline's time."""

    def make(directory: Path) -> None:
        built = shutil.ignore_patterns("__pycache__", "site-packages", "lib-dynload", "config-*")
        shutil.copytree(sysconfig.get_path("stdlib"), directory / "Lib", ignore=built)
        git = partial(untimed, "git", "-c", "user.name=bench", "-c", "user.email=bench@invalid", directory=directory)
        git("init")
        git("add", "Lib")
        git("commit", "--message", "Lib")
        (directory / "Lib/this.py").write_text("so that git has something to say\n")

    def reset(tool: str) -> None:
        shutil.rmtree(workspace / "duplicate", ignore_errors=True)
        untimed("git", "status", directory=workspace)  # a tool with inode numbers of its own leaves the index stale

    row, workspace = Row(title), made(bench.directory / "library", make)
    interleave(row, _runs(bench, ["sh", "-c", script], workspace, before=reset), bench.rounds or 5)
    row.at_most(share, BASELINE)
    if seccomp_share:
        _check_seccomp(row, seccomp_share)
    return row


def node_modules(bench: Bench, removes: bool) -> Row:
    def make(directory: Path) -> None:
        (directory / "package.json").write_text("{}\n")
        untimed(
            "npm",
            "install",
            *f"{options} --no-omit-lockfile-registry-resolved".split(),
            *NPM_PACKAGES,
            directory=directory,
        )

    def reset(tool: str) -> None:
        if tool in (OURS, OURS_SECCOMP):
            timed([BIN / "chioctl", "discard", "quarantine"], workspace, bench.variables_for(tool))
        shutil.rmtree(workspace / "node_modules", ignore_errors=True)
        if removes:
            shutil.copytree(installed / "node_modules", workspace / "node_modules", symlinks=True)

    options = "--cache cache --no-audit --no-fund --no-update-notifier --logs-max=0 --silent"
    installed = made(bench.directory / "npm-installed", make)
    workspace = made(bench.directory / "npm", partial(shutil.copytree, installed, symlinks=True, dirs_exist_ok=True))
    row = Row("`rm -rf node_modules`" if removes else "`npm ci` from a warm cache")
    script = "rm -rf node_modules && ls" if removes else f"npm ci --offline {options} && echo node_modules/*"
    interleave(row, _runs(bench, ["sh", "-c", script], workspace, before=reset), bench.rounds or 3)
    return row


def build(bench: Bench) -> Row:
    def reset(tool: str) -> None:
        for built in workspace.glob("*.o"):
            built.unlink()

    workspace = made(bench.directory / "lua", partial(_unpack_sources, LUPA)) / "project/third-party/lua54"
    objects = " ".join(f"{source.stem}.o" for source in workspace.glob("l*.c"))
    script = f"make -s -f /dev/null -j{len(os.sched_getaffinity(0))} {objects} && echo *.o"
    row = Row("compile Lua on all cores")
    interleave(row, _runs(bench, ["sh", "-c", script], workspace, before=reset), bench.rounds or 3)
    return row


def gibibyte(bench: Bench, writes: bool, in_bits: bool = False) -> Row:
    row = Row(f"{'write' if writes else 'read'} 1 GiB in {'pieces of 8 KiB' if in_bits else 'sequence'}")
    workspace = made(bench.directory / "large", lambda directory: None)
    file, fill = workspace / "file", "dd bs=1M count=1024 if=/dev/zero of=file"
    drain = f"dd bs={'8K' if in_bits else '1M'} if=file of=/dev/null"
    script = f"{fill if writes else drain} 2>&1 | grep records && wc -c < file"
    try:
        if not writes:
            untimed(*fill.split(), "conv=fsync", directory=workspace)
        before = (lambda tool: file.unlink(missing_ok=True)) if writes else lambda tool: None
        interleave(row, _runs(bench, ["sh", "-c", script], workspace, before=before), bench.rounds or 3)
    finally:
        file.unlink(missing_ok=True)
    if in_bits:
        _check_seccomp(row, 0.35)
    else:
        row.at_most(3)
    return row


def _check_seccomp(row: Row, share: float) -> None:
    row.at_most(share, BASELINE, OURS_SECCOMP)
    row.at_most(1, "sandlock", OURS_SECCOMP)


def _unpack_sources(requirement: str, directory: Path) -> None:
    """Into its subdirectory `project`."""
    download = ["download", "--no-deps", "--no-binary", requirement.partition("=")[0], requirement]
    untimed(sys.executable, "-m", "pip", *download, directory=directory)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as sources:
        sources.extractall(directory, filter="data")
    next(filter(Path.is_dir, directory.iterdir())).rename(directory / "project")


def _runs(
    bench: Bench,
    command: list[str],
    workspace: Path,
    *,
    variables: Mapping[str, str] | None = None,
    before: Callable[[str], None] = lambda tool: None,
    essence: Callable[[str], list[str]] = lambda output: sorted(output.splitlines()),
) -> dict[str, Callable[[], float]]:
    """A first, native run warms the caches, and says what every other must print."""
    before(NATIVE)
    expected = essence(timed(command, workspace, {**bench.variables, **(variables or {})}).output)
    if not expected and command != ["true"]:
        raise Failed("the native run printed nothing to compare")

    def run(name: str) -> float:
        before(name)
        environment = {**bench.variables_for(name), **(variables or {})}
        timing = timed(bench.tools[name].wrap(command, workspace), workspace, environment)
        if essence(timing.output) != expected:
            raise Failed(f"its output differs from the {NATIVE} one")
        if name in (OURS, OURS_SECCOMP) and "none refused" not in timing.errors:
            raise Failed(timing.errors)
        return timing.seconds

    os.sync()  # or the writing back of fresh inputs would slow whichever tool goes first
    return {name: partial(run, name) for name in bench.tools}


ROWS: dict[str, Callable[[Bench], Row]] = {
    "start": start,
    "live": live,
    "jinja-outside": partial(jinja, inside=False),
    "jinja-inside": partial(jinja, inside=True),
    "grep": partial(
        on_library, title="`grep -r` over CPython's `Lib`", script="grep -r -c import Lib", share=1, seccomp_share=0.6
    ),
    "copy": partial(
        on_library,
        title="copy and delete `Lib/test`",
        script="cp -r Lib/test duplicate && echo duplicate/* && rm -r duplicate",
        share=1,
        seccomp_share=0.5,
    ),
    "git": partial(
        on_library,
        title="`git status` 30 times",
        script="for i in $(seq 30); do git status --short Lib || exit; done",
        share=0.6,
    ),
    "npm": partial(node_modules, removes=False),
    "remove": partial(node_modules, removes=True),
    "build": build,
    "read": partial(gibibyte, writes=False),
    "read-in-bits": partial(gibibyte, writes=False, in_bits=True),
    "write": partial(gibibyte, writes=True),
}
