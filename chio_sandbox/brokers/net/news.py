"""What the supervisor tells the network broker when a grant is added to the run, or one of those is revoked."""

import pickle
import socket
from collections.abc import Iterator

from msgspec import Struct

from chio_sandbox.brokers.credentials.credential import CertificateAuthority, Unlocked
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.linux import descriptors


class News(Struct, frozen=True):
    """It comes as a file, since no message may be large enough. Further descriptors listen on ports of localhost."""

    credentials: dict[str, Unlocked]  # all that the run has now
    authority: CertificateAuthority | None
    scope: Scope  # a connection outside it is to be cut


def waiting(supervisor: socket.socket) -> Iterator[tuple[News, list[socket.socket]]]:
    supervisor.setblocking(False)
    while True:
        try:
            _, (file, *fds), _, _ = socket.recv_fds(supervisor, 1, descriptors.MAX_PASSED)
        except BlockingIOError:
            return
        yield pickle.loads(descriptors.take(file)), [socket.socket(fileno=fd) for fd in fds]
