"""One source of settings (a file, or the options), with each value checked and its origin kept for messages."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct, field

from chio_sandbox import text
from chio_sandbox.brokers.credentials.credential import Credential
from chio_sandbox.brokers.models.routes import Route
from chio_sandbox.brokers.tools.servers import ToolServer
from chio_sandbox.config import allowances, units
from chio_sandbox.config.options import RunOptions
from chio_sandbox.confine.launch import BACKENDS, HomeFile, ResumeSettings
from chio_sandbox.errors import InputError, at_origin
from chio_sandbox.guards import GUARD_NAMES
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.profiles import TIERS, VERDICTS
from chio_sandbox.kernel.tokens.grant_rules import Rule
from chio_sandbox.store.state_dir import checked_name, expanded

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
    "subworkers": lambda value: units.count(value, least=0),
}


def checked_backend(name: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"unknown back end {name[:80]!r}", text.choices(name, list(BACKENDS)))
    return name


_SINGLE = {
    **BOUNDS,
    "reserve": units.size,
    "agent": checked_name,
    "home": checked_name,
    "approval_timeout": units.duration,
    "ask": bool,
    "backend": checked_backend,
}
SIGNED_IN = "-signed-in"  # ends the name of a kept home in which an agent signs in


class HostPath(Struct, frozen=True):
    path: str  # absolute, with its symlinks still in it
    origin: str


class Allowance(Struct, frozen=True):
    prefix: str
    operations: frozenset[str]
    origin: str


class SignIn(Struct, frozen=True):
    """What a run gets if its agent signs in by itself."""

    hosts: list[Allowance]
    variables: dict[str, str | None]
    files: list[HomeFile]


class Wiring(Struct):
    """What fits an agent to its sandbox."""

    tool_entry: str = ""  # how its settings name one MCP server
    instructions: dict[str, str] = {}  # a path in the worker's HOME, and the host's file to show there
    sign_in: SignIn | None = None
    signs_in: bool | None = None


class Settings(Struct):
    source: str
    base: str  # relative paths start here
    home: str
    is_trusted: bool = True
    was_trusted: bool = False  # some content of this file is pinned, though perhaps not the present one
    resources: dict[str, HostPath] = {}
    allowances: list[Allowance] = []
    limits_workspace: bool = False  # it says what the workspace grant is, even if that is nothing
    host_paths: list[tuple[HostPath, frozenset[str]]] = []
    runtime: list[HostPath] = []
    variables: dict[str, str | None] = {}  # None passes the caller's value on
    rules: list[Rule] = []
    guards_off: list[str] = []
    command: tuple[str, ...] = ()
    values: dict[str, Any] = {}
    is_delegable: bool = False
    needs_proof: bool = False
    profile_names: list[str] = []
    profiles: dict[str, frozenset[str]] = {}
    programs: dict[str, tuple[str, ...] | None] = {}  # for each of `profiles`
    gate: dict[str, str] = {}
    people: dict[str, str] = {}  # a name, and that person's public key
    private: dict[str, str] = {}  # a resource, and whose privacy it touches
    routes: list[Route] = []
    wiring: Wiring = field(default_factory=Wiring)
    servers: dict[str, ToolServer] = {}
    credentials: list[Credential] = []
    home_files: list[HomeFile] = []
    published: dict[int, int] = {}  # the worker's port for each of the host's
    labels: dict[str, str] = {}
    keys: set[str] = set()  # the tables and options that a file uses, for the system-wide settings to forbid
    resume: ResumeSettings | None = None
    digest: str = ""  # of a file's content

    def set_value(self, name: str, value: object, origin: str) -> None:
        with error_context(origin):
            self.values[name] = _SINGLE[name](value)

    def declare(self, name: str, directory: str, origin: str) -> None:
        with error_context(origin):
            name = allowances.resource_path(name, top="")
            if paths.is_under_any(name, (paths.WORKSPACE, "/host", *allowances.BROKERED)):
                raise InputError(f"{name} is reserved", "give the resource another name")
            if name in self.resources:
                raise InputError(f"{name} is declared twice", "give each directory its own name")
        self.resources[name] = self.host_path(directory, origin)

    def allow(self, prefix: str, operations: Iterable[str], origin: str) -> None:
        if relative := re.fullmatch(r"(/net/unix:)((?:~|\.\.?)/.*)", prefix):
            prefix = relative[1] + self.host_path(relative[2], origin).path
        with error_context(origin):
            prefix, checked = allowances.checked(prefix, operations)
            self.allowances.append(Allowance(prefix, checked, origin))
            self.limits_workspace |= paths.is_under(prefix, paths.WORKSPACE)

    def publish(self, ports: str, origin: str) -> None:
        found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", ports)
        outer, inner = (int(found[1] or found[2]), int(found[2])) if found else (0, 0)
        if not (0 < outer < 65536 and 0 < inner < 65536):
            raise InputError(
                f"{origin}: not PORT or HOSTPORT:PORT", "give numbers from 1 to 65535; the address is always loopback"
            )
        if self.published.setdefault(outer, inner) != inner:
            raise InputError(f"{origin}: the host's port {outer} is given twice", "keep one")

    def set_variable(self, assignment: str, origin: str) -> None:
        name, has_value, value = assignment.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"{origin}: {name[:80]!r} is not a variable's name", "write NAME or NAME=VALUE")
        self.variables[name] = value if has_value else None

    def switch_off(self, guard: str, origin: str) -> None:
        if guard not in GUARD_NAMES:
            raise InputError(f"{origin}: unknown guard {guard!r}", text.choices(guard, list(GUARD_NAMES)))
        self.guards_off.append(guard)

    def set_gate(self, tier: str, verdict: str, origin: str) -> None:
        for word, known, kind in ((tier, TIERS, "tier"), (verdict, VERDICTS, "answer")):
            if word not in known:
                raise InputError(f"{origin}: unknown {kind} {word[:80]!r}", text.choices(word, list(known)))
        self.gate[tier] = verdict

    def use_profile(self, name: str, origin: str) -> None:
        with error_context(origin):
            self.profile_names.append(checked_name(name))

    def host_path(self, path: str, origin: str) -> HostPath:
        if not path:
            raise InputError(f"{origin}: the path is empty", "name a file or directory")
        joined = os.path.join(self.base, expanded(path, {"HOME": self.home}))
        normal = paths.normalise(joined) or joined
        # After a symlink, ".." doesn't cancel the name before it.
        is_same = ".." not in joined.split("/") or os.path.realpath(joined) == os.path.realpath(normal)
        return HostPath(normal if is_same else joined, origin)


def from_options(options: RunOptions, cwd: str, home: str) -> Settings:
    settings = Settings("the command line", cwd, home, command=options.command)

    def each(name: str) -> Iterator[tuple[str, str]]:
        """The values of a repeatable option, each with its origin."""
        return ((item, f"{options.label(name)} {item}") for item in getattr(options, name))

    for name in filter(_SINGLE.__contains__, options.given()):
        settings.set_value(name, getattr(options, name), options.label(name))
    for item, origin in each("resource"):
        name, found, directory = item.partition("=")
        if not found:
            raise InputError(f"{origin}: write it as NAME=DIRECTORY, such as /data=../data")
        settings.declare(name, directory, origin)
    for item, origin in each("allow"):
        prefix, found, operations = item.rpartition(":")
        if not found or not operations.strip():
            raise InputError(f"{origin}: write it as PATH:OPERATIONS, such as /workspace/src:read,write")
        settings.allow(prefix, operations.split(","), origin)
    for name, top in (("model", "/models"), ("tool", "/tools"), ("credential", "/credentials"), ("net", "/net")):
        for item, origin in each(name):
            settings.allow(f"{top}/{item}", [allowances.BROKERED[top]], origin)
    for item, origin in each("publish"):
        settings.publish(item, origin)
    for item, origin in each("gate"):
        tier, found, verdict = item.partition("=")
        if not found:
            raise InputError(f"{origin}: write it as TIER=ANSWER, such as normal_change=ask")
        settings.set_gate(tier.strip(), verdict.strip().lower(), origin)
    for item in options.labels:
        from chio_sandbox.config import labels

        with error_context(options.label("labels")):
            labels.add(settings.labels, *item.partition("=")[::2])
    if options.profile is not None:
        settings.use_profile(options.profile, options.label("profile"))
    settings.is_delegable, settings.needs_proof = options.delegable, options.require_proof
    settings.limits_workspace |= options.ignores_granting_files
    for name, granted in (("read", {"read"}), ("write", {"read", "write"})):
        settings.host_paths += [(settings.host_path(path, origin), frozenset(granted)) for path, origin in each(name)]
    settings.runtime = [settings.host_path(path, origin) for path, origin in each("runtime")]
    for assignment in options.env:
        settings.set_variable(assignment, options.label("env"))
    for guard in options.no_guard:
        settings.switch_off(guard, options.label("no_guard"))
    return settings


@contextmanager
def error_context(origin: str) -> Iterator[None]:
    """Puts `origin` before the message of an InputError. Wrap only code that doesn't know the origin itself."""
    try:
        yield
    except InputError as error:
        raise at_origin(origin, error) from None
