"""The network broker's settings, and the proxy variables. They are no control: the worker has no other way out."""

from msgspec import Struct

from chio_sandbox.brokers.credentials.credential import CertificateAuthority, Unlocked
from chio_sandbox.kernel.network import HOSTNAME, LOCALHOST

ANNOUNCEMENT_BYTES = 4096  # see `announced.py`


class HostSocket(Struct, frozen=True):
    host: str  # as the grant has it, such as unix:/run/app.sock
    real: str
    symlinks: dict[str, str]  # on the way from the granted path to the real one
    identity: tuple[int, int] | None  # its device and inode, where a worker could put another socket in its place


class NetSettings(Struct, frozen=True):
    has_hosts: bool = False
    credentials: dict[str, Unlocked] = {}
    authority: CertificateAuthority | None = None
    sockets: tuple[HostSocket, ...] = ()
    published: dict[int, int] = {}  # the worker's port for each of the host's


def variables(settings: NetSettings, origin: str) -> dict[str, str]:
    """No program needs them, but through the proxy a client is told why it was refused."""
    if not settings.has_hosts:
        return {}
    # The worker's loopback is its own: its servers, the other brokers and the forwarded ports are there.
    direct = ",".join((*LOCALHOST, "0.0.0.0", HOSTNAME))
    named = {"http_proxy": origin, "https_proxy": origin, "no_proxy": direct}
    return {**named, **{name.upper(): value for name, value in named.items()}}


def host_variables(settings: NetSettings) -> list[str]:
    return ["http_proxy", "HTTP_PROXY"]
