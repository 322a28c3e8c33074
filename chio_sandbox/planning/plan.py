"""The plan of a launch: a plain value, which can be printed, tested and handed to another process."""

from msgspec import Struct

from chio_sandbox.brokers.files.view import Resource, View
from chio_sandbox.confine.launch import HOME, Identity
from chio_sandbox.kernel import paths
from chio_sandbox.planning import broker_ports
from chio_sandbox.planning.caches.cache_plan import CachePlan
from chio_sandbox.planning.environment import HOME_DIRS
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.planning.toolchains.runtime import Runtime

SCRATCH = ("/tmp", "/var/tmp", "/dev/shm", HOME)
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
SPECIAL_DIRS = ("/proc", "/sys", "/dev")


class Plan(Struct, frozen=True):
    spec: RunSpec
    who: Identity
    view: View
    shown: dict[str, Resource]  # where each resource appears
    runtime: Runtime
    caches: CachePlan
    scratch: tuple[str, ...]
    kept_home: str | None
    home_symlinks: dict[str, str]
    variables: dict[str, str]  # those that neither a broker nor the user's settings give
    state_directory: str
    hidden: tuple[str, ...]  # host paths that no worker may see, whatever its grant
    host_home: str
    control_files: dict[str, bytes]

    def source_of(self, path: str) -> str:
        """The host's directory or file that a part of the runtime shows. A fork's or sub-worker's can differ."""
        if path in self.caches.builds or path in self.caches.downloads:
            from chio_sandbox.planning.caches import cache_dirs

            locate = cache_dirs.of_builds if path in self.caches.builds else cache_dirs.of_downloads
            return f"{locate(self.state_directory, self.spec, path)}/content"
        return f"{self.caches.npm[path].directory}/content" if path in self.caches.npm else path

    @property
    def home_dirs(self) -> list[str]:
        """What a new HOME starts with, but for the names that a symlink to the host's needs."""
        return [path for name in HOME_DIRS if not paths.is_under_any(path := f"{HOME}/{name}", self.home_symlinks)]

    @property
    def ports(self) -> list[tuple[str, int]]:
        return broker_ports.ports(self.spec)

    @property
    def all_variables(self) -> dict[str, str]:
        return broker_ports.with_variables(self.variables, self.spec)
