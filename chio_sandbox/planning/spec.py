"""What a run is asked to be, once options and files are merged and checked."""

from collections.abc import Mapping

from msgspec import Struct

from chio_sandbox.brokers.credentials.credential import CertificateAuthority, Unlocked
from chio_sandbox.brokers.files.view import Resource
from chio_sandbox.brokers.models.routes import Route
from chio_sandbox.brokers.net.variables import HostSocket
from chio_sandbox.brokers.tools.servers import ToolServer
from chio_sandbox.confine.launch import NAMESPACES, HomeFile, Limits, ResumeSettings
from chio_sandbox.guards import GUARD_NAMES
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.consent import Privacy
from chio_sandbox.kernel.credentials import Rules
from chio_sandbox.kernel.fleet import Cap
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.system_limits import SystemLimits
from chio_sandbox.kernel.tokens.grant_rules import Opening, Rule
from chio_sandbox.kernel.tokens.rights import Rights

DEFAULT_LIFETIME = 8 * 3600
NEW_FORK = "a new one"  # in place of the id of a fork that is yet to be made


class RunSpec(Struct, frozen=True):
    command: tuple[str, ...]
    cwd: str
    resources: tuple[Resource, ...]  # the workspace comes first
    grant: Rights
    workspace_as_typed: str = ""  # with its symlinks, so that the same spelling works inside
    others_as_typed: tuple[str, ...] = ()  # the same, for -r, -w and a git directory outside the workspace
    runtime: tuple[str, ...] = ()
    writable_earlier: frozenset[str] = frozenset()  # host paths under which earlier workers could write
    written: Mapping[str, tuple[int, int]] = {}  # for each of those, when its first and last run began
    variables: tuple[tuple[str, str], ...] = ()
    git_variables: Mapping[str, str] = {}  # worked out for each run, where `variables` were asked for
    rules: tuple[Rule, ...] = ()
    openings: tuple[Opening, ...] = ()  # files that -r and -w name, which the secrets guard lets pass
    guards: tuple[str, ...] = GUARD_NAMES
    settings_files: tuple[str, ...] = ()  # what later runs will obey, so a worker must not change it
    certificates: tuple[str, ...] = ()  # the same, for the roots that OpenSSL reads in a broker
    agent: str = "default"
    home: str | None = None
    expires: float = DEFAULT_LIFETIME
    max_calls: int | None = None
    budget_cents: int | None = None
    needs_proof: bool = False
    limits: Limits = Limits()
    backend: str = NAMESPACES  # "auto" is settled before a run is planned
    token: Json | None = None  # one issued earlier; `grant` and the bounds above then only repeat what it says
    caps: Mapping[str, Cap] = {}  # but for those that settings have lowered, under a fleet grant
    fork: str | None = None
    parent_run: str | None = None  # the coordinator's
    start_in: str | None = None  # a coordinator's choice, in the worker's view; guards go by `cwd`
    profile_names: tuple[str, ...] = ()
    profiles: Mapping[str, frozenset[str]] = {}
    programs: Mapping[str, tuple[str, ...] | None] = {}  # for each profile; None allows any
    gate: Mapping[str, str] = {}
    approval_timeout: float = 300
    ask: bool = False
    private: tuple[Privacy, ...] = ()
    routes: Mapping[str, Route] = {}  # these two hold only what the grant names
    servers: Mapping[str, ToolServer] = {}
    credentials: Mapping[str, Unlocked] = {}  # the same; they hold their keys
    authority: CertificateAuthority | None = None
    server_runs: Mapping[str, "RunSpec"] = {}  # for each of `servers` that has a grant of its own
    serves: str | None = None  # in such a run, that server's name
    home_files: tuple[HomeFile, ...] = ()
    sockets: tuple[HostSocket, ...] = ()
    published: dict[int, int] = {}  # the worker's port for each of the host's
    labels: Mapping[str, str] = {}  # a sub-worker has its coordinator's, and the same `started_by`
    started_by: Mapping[str, str] = {}
    system: SystemLimits | None = None
    resume: ResumeSettings | None = None
    conversation: str | None = None  # its directory's name, in a kept home
    resumes: str | None = None  # the run that this one goes on with

    @property
    def workspace(self) -> str:
        return self.resources[0].host

    @property
    def host_paths(self) -> tuple[str, ...]:
        """All that were typed, in the order in which a launch receipt lists them."""
        return tuple(filter(None, (self.workspace_as_typed, *self.others_as_typed)))

    @property
    def project_dirs(self) -> list[str]:
        """From `cwd` up to the workspace's top. Tools look for a project's files in these."""
        return [top for top in (self.cwd, *paths.ancestors(self.cwd)) if paths.is_under(top, self.workspace)]

    @property
    def read_denied(self) -> list[str]:
        """The paths and patterns that a rule denies reading."""
        return [path for rule in self.rules if "read" in rule.deny for path in rule.paths]

    def keeps_on(self, guard: str) -> bool:
        """Whether the administrator requires it, so that not even -r opens a file."""
        return bool(self.system and guard in self.system.guards)

    def granted(self, operation: str) -> list[str]:
        return sorted(prefix for prefix, operations in self.grant.items() if operation in operations)

    @property
    def worker_writable(self) -> WorkerWritable:
        """Where earlier workers could write, and this run's workspace."""
        return WorkerWritable((*self.writable_earlier, self.workspace))

    @property
    def has_ssh(self) -> bool:
        return any(each.ssh_command for each in self.credentials.values())

    @property
    def credential_rules(self) -> dict[str, Rules]:
        return {name: each.settings.rules for name, each in self.credentials.items()}

    @property
    def program_lists(self) -> dict[str, list[str]]:
        return {name: list(listed) for name, listed in self.programs.items() if listed is not None}

    @property
    def allowed_models(self) -> dict[str, tuple[str, ...]]:
        """For each route that doesn't allow them all."""
        return {name: route.allow for name, route in self.routes.items() if "*" not in route.allow}
