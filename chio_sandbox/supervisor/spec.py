"""What a run is asked to be, once flags and files are merged and checked."""

from collections.abc import Mapping

from msgspec import Struct

from chio_sandbox.brokers.files.view import Resource

GUARD_NAMES = ("secrets", "host-executed")
DEFAULT_LIFETIME = 8 * 3600


class Rule(Struct, frozen=True):
    name: str
    deny: frozenset[str]
    paths: tuple[str, ...]
    origin: str  # the file that states it


class Limits(Struct, frozen=True):
    memory: int | None = None
    pids: int = 4096
    timeout: float | None = None
    scratch: int = 4 << 30
    log: int = 4 << 30
    refusals: int = 20_000


class RunSpec(Struct, frozen=True):
    command: tuple[str, ...]
    cwd: str
    resources: tuple[Resource, ...]  # the workspace comes first
    grant: Mapping[str, frozenset[str]]  # path prefix to operations
    host_paths: tuple[str, ...] = ()  # -r and -w as typed, so that the same spelling works inside
    runtime: tuple[str, ...] = ()
    tainted: frozenset[str] = frozenset()  # host paths under which earlier workers could write
    variables: tuple[tuple[str, str], ...] = ()
    rules: tuple[Rule, ...] = ()
    guards: tuple[str, ...] = GUARD_NAMES
    settings_files: tuple[str, ...] = ()  # what later runs will obey, so a worker must not change it
    agent: str = "default"
    home: str | None = None
    expires: float = DEFAULT_LIFETIME
    max_calls: int | None = None
    budget_cents: int | None = None
    limits: Limits = Limits()

    @property
    def workspace(self) -> str:
        return self.resources[0].host
