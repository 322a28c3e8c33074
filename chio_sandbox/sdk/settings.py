"""One source of settings (a file, or the flags), with each value checked and its origin kept for messages."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgspec import Struct, field

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.errors import InputError
from chio_sandbox.sdk import text, units
from chio_sandbox.store.state import checked_name
from chio_sandbox.supervisor.spec import GUARD_NAMES, Rule

OPERATIONS = ("read", "write")
_UNBROKERED = {"/models": "model", "/tools": "tool", "/net": "network"}

# Settings with one value. Of those that bound a run, the smaller value is the narrower.
BOUNDS: dict[str, Callable[[Any], Any]] = {
    "expires": units.duration,
    "max_calls": lambda value: units.count(value, least=0),
    "budget": units.cents,
    "memory": units.size,
    "pids": units.count,
    "timeout": lambda value: units.duration(value, bare_is_seconds=True),
    "scratch": units.size,
    "log": units.size,
    "refusals": units.count,
}
_SINGLE = {**BOUNDS, "agent": checked_name, "home": checked_name}


class HostPath(NamedTuple):
    path: str  # absolute, with its links still in it
    origin: str


class Allowance(NamedTuple):
    prefix: str
    operations: frozenset[str]
    origin: str


class Settings(Struct):
    source: str
    base: str  # relative paths start here
    home: str
    is_trusted: bool = True
    was_trusted: bool = False  # some content of this file is pinned, though perhaps not the present one
    resources: dict[str, HostPath] = field(default_factory=dict)
    allowances: list[Allowance] = field(default_factory=list)
    limits_workspace: bool = False  # it says what the workspace grant is, even if that is nothing
    host_paths: list[tuple[HostPath, frozenset[str]]] = field(default_factory=list)
    runtime: list[HostPath] = field(default_factory=list)
    variables: dict[str, str | None] = field(default_factory=dict)  # None passes the caller's value on
    rules: list[Rule] = field(default_factory=list)
    guards_off: list[str] = field(default_factory=list)
    command: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)

    def set_value(self, name: str, value: object, origin: str) -> None:
        with blaming(origin):
            self.values[name] = _SINGLE[name](value)

    def declare(self, name: str, folder: str, origin: str) -> None:
        with blaming(origin):
            name = resource_path(name, top="")
            if paths.is_under(name, paths.WORKSPACE) or paths.is_under(name, "/host"):
                raise InputError(f"{name} is reserved; give the resource another name")
            if name in self.resources:
                raise InputError(f"{name} is declared twice; give each folder its own name")
            self.resources[name] = self.host_path(folder, origin)

    def allow(self, prefix: str, operations: Iterable[str], origin: str) -> None:
        with blaming(origin):
            prefix = resource_path(prefix)
            if "*" in prefix:
                raise InputError("a grant takes whole folders or files, not patterns; name the folder")
            self.allowances.append(Allowance(prefix, checked_operations(operations), origin))
            self.limits_workspace |= paths.is_under(prefix, paths.WORKSPACE)

    def set_variable(self, assignment: str, origin: str) -> None:
        name, has_value, value = assignment.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"{origin}: {name[:80]!r} is not a variable's name; write NAME or NAME=VALUE")
        self.variables[name] = value if has_value else None

    def switch_off(self, guard: str, origin: str) -> None:
        if guard not in GUARD_NAMES:
            raise InputError(f"{origin}: unknown guard {guard!r}; {text.choices(guard, list(GUARD_NAMES))}")
        self.guards_off.append(guard)

    def host_path(self, path: str, origin: str) -> HostPath:
        if not path:
            raise InputError(f"{origin}: the path is empty; name a file or folder")
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        joined = os.path.join(self.base, path)
        normal = paths.normalise(joined) or joined
        # After a link, ".." doesn't cancel the name before it.
        is_same = ".." not in joined.split("/") or os.path.realpath(joined) == os.path.realpath(normal)
        return HostPath(normal if is_same else joined, origin)


def from_flags(flags: Mapping[str, Any], cwd: str, home: str) -> Settings:
    """`flags` has chio-run's options by their long names, with underscores."""
    settings = Settings("the command line", cwd, home, command=tuple(flags.get("command", ())))
    for name in _SINGLE:
        if flags.get(name) is not None:
            settings.set_value(name, flags[name], "--" + name.replace("_", "-"))
    for item in flags.get("resource", ()):
        name, found, folder = item.partition("=")
        if not found:
            raise InputError(f"--resource {item}: write it as NAME=FOLDER, such as /data=../data")
        settings.declare(name, folder, f"--resource {item}")
    for item in flags.get("allow", ()):
        prefix, found, operations = item.rpartition(":")
        if not found or not operations.strip():
            raise InputError(f"--allow {item}: write it as PATH:OPERATIONS, such as /workspace/src:read,write")
        settings.allow(prefix, operations.split(","), f"--allow {item}")
    for flag, name, granted in (("-r", "read", {"read"}), ("-w", "write", {"read", "write"})):
        settings.host_paths += [
            (settings.host_path(path, f"{flag} {path}"), frozenset(granted)) for path in flags.get(name, ())
        ]
    settings.runtime = [settings.host_path(path, f"--runtime {path}") for path in flags.get("runtime", ())]
    for assignment in flags.get("env", ()):
        settings.set_variable(assignment, "--env")
    for guard in flags.get("no_guard", ()):
        settings.switch_off(guard, "--no-guard")
    return settings


def resource_path(path: str, top: str = paths.WORKSPACE) -> str:
    """`top` is where a relative path was most likely meant to start."""
    normal = paths.normalise(path)
    if normal is None or normal == "/":
        example = (top + (paths.normalise(f"/{path}") or "")).rstrip("/") or "/data"
        raise InputError(f"{path!r} is not a path in a resource; write it from the top, such as {example}")
    if kind := missing_broker(normal):
        raise InputError(f"this version has no {kind} broker, so {normal} can't be used; remove it")
    return normal


def missing_broker(path: str) -> str | None:
    return next((kind for prefix, kind in _UNBROKERED.items() if paths.is_under(path, prefix)), None)


def checked_operations(words: Iterable[str]) -> frozenset[str]:
    operations = frozenset(word.strip().lower() for word in words)
    for word in sorted(operations.difference(OPERATIONS)):
        raise InputError(f"unknown operation {word!r}; files take read and write")
    return operations


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise error if str(error).startswith(origin) else InputError(f"{origin}: {error}") from None
