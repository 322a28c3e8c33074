"""What the families of file calls share. Each path is read once, and only our copy of it is used."""

import errno
import resource
import stat
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

from chio_sandbox.brokers.files.host import SET_ID_BITS, error
from chio_sandbox.confine.seccomp.interfaces import Caller
from chio_sandbox.linux.files import AT_EMPTY_PATH, AT_FDCWD

AT_SYMLINK_NOFOLLOW = 0x100

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Latest(OrderedDict[_Key, _Value]):
    """A table that a worker can't grow without end."""

    def __init__(self, most: int, drop: Callable[[_Value], object] = lambda value: None) -> None:
        self._most, self._drop = most, drop

    def keep(self, key: _Key, value: _Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._most:
            self._drop(self.popitem(last=False)[1])


def path_at(caller: Caller, at: int, address: int, flags: int, other_flags: int = 0) -> str:
    """Empty if the call is about `at` itself."""
    if flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH | other_flags):
        raise error(errno.EINVAL)
    if not flags & AT_EMPTY_PATH:
        if not (path := caller.string(address)):
            raise error(errno.ENOENT)
        return path
    if at == AT_FDCWD and not address and caller.call not in ("newfstatat", "statx"):
        raise error(errno.EBADF)
    return caller.string(address) if address else ""


def share_of_descriptors(one_in: int, most: int) -> int:
    """How many of ours a worker can tie up in one way. It must not leave the log or another call without one."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return min(most, limit // one_in)


def less_umask(caller: Caller, mode: int) -> int:
    return stat.S_IMODE(mode) & ~int(caller.status("Umask"), 8)


def harmless(mode: int) -> int:
    """For scratch space, which lies on one of the host's disks."""
    return mode & ~SET_ID_BITS
