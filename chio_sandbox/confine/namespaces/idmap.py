"""Idmapped mounts, so that root's worker can read toolchains that only root can.

Root's worker is another user on the host, so it could not read a virtualenv made under umask 077. Through an
idmapped mount it owns root's files there, as an ordinary user's worker owns that user's. Only the supervisor
has the privilege to make one.
"""

import os

from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.launch import HostMount, Launch
from chio_sandbox.confine.messages import IdmappedMount
from chio_sandbox.linux import files, mounts


def send_mounts(launch: Launch, anchor: int, channel: Channel) -> None:
    with files.closing(os.open(f"/proc/{anchor}/ns/user", os.O_RDONLY)) as namespace:
        for each in launch.operations:
            if isinstance(each, HostMount) and each.idmapped and (mount := _mapped(each.source, namespace)) is not None:
                channel.hand_over(IdmappedMount(os.fsencode(each.path), fds=(mount,)))


def _mapped(path: str, namespace: int) -> int | None:
    """None where the host or the file system can't map ids. The path is then mounted as it is."""
    try:
        with files.closing(files.pin_exact(path)) as source:
            return mounts.clone(source, mounts.READ_ONLY | mounts.UNPRIVILEGED, namespace)
    except OSError:
        return None
