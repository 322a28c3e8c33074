"""An agent's account: its role, the computers that it may use, and its profile."""

from msgspec import Struct

from chio_sandbox.errors import RoleError
from chio_sandbox.kernel import paths

ROLES = ("user", "operator", "superuser")  # each may do all that those before it may


class Account(Struct, frozen=True):
    name: str
    role: str = "user"
    hosts: tuple[str, ...] | None = None  # each a directory, a machine or MACHINE:DIRECTORY; None until it is narrowed
    profile: str | None = None

    def is_at_least(self, role: str) -> bool:
        return self.role in ROLES[ROLES.index(role) :]

    def objection_to(self, computer: str, machine: str | None = None) -> str | None:
        if self.role not in ROLES:
            return f"the role of {self.name} is unknown"
        if self.hosts is None or self.is_at_least("operator"):
            return None
        for host in self.hosts:
            name, _, directory = (machine, "", host) if host.startswith("/") else host.partition(":")
            if name == machine and paths.is_under(computer, directory or "/"):
                return None
        return f"this computer is outside the host scope of {self.name}"

    def require(self, role: str, deed: str) -> None:
        if not self.is_at_least(role):
            raise RoleError(f"{self.name} has the role {self.role}, and it takes the role {role} to {deed}")
