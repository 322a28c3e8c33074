"""Landlock. It confines our own processes, and would hold a worker even if a host descriptor or mount reached it."""

import os
import stat
import struct
from collections.abc import Iterable, Mapping

from chio_sandbox.linux.libc import syscall

# Version 1 can't allow a rename between directories, which nearly every program needs.
MINIMUM_VERSION = 2

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE, MAKE_CHAR, MAKE_DIR = (1 << n for n in range(8))
MAKE_REG, MAKE_SOCK, MAKE_FIFO, MAKE_BLOCK, MAKE_SYM, REFER, TRUNCATE, IOCTL_DEV = (1 << n for n in range(8, 16))
RESOLVE_UNIX = 1 << 16

READ = EXECUTE | READ_FILE | READ_DIR
WRITE = WRITE_FILE | TRUNCATE
MAKE = MAKE_DIR | MAKE_REG | MAKE_SOCK | MAKE_FIFO | MAKE_SYM
USE = READ | WRITE | MAKE | REMOVE_DIR | REMOVE_FILE | REFER | RESOLVE_UNIX

_EVERY_RIGHT = (RESOLVE_UNIX << 1) - 1
_CHANGE = WRITE | MAKE | MAKE_CHAR | MAKE_BLOCK | REMOVE_DIR | REMOVE_FILE | REFER
_FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX
_SINCE_VERSION = {TRUNCATE: 3, IOCTL_DEV: 5, RESOLVE_UNIX: 9}
_SCOPES_SINCE_VERSION = 6
_TCP_SINCE_VERSION = 4
_SCOPE_SOCKETS, _SCOPE_SOCKETS_AND_SIGNALS, _BIND_AND_CONNECT = 0b01, 0b11, 0b11
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1


def version() -> int:
    """0 if Landlock is not built in or not switched on."""
    try:
        return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(rights_beneath: Mapping[str, int]) -> None:
    """Deny this process and its children every right that this Linux knows, but those given."""
    _enforce(rights_beneath, _EVERY_RIGHT, _SCOPE_SOCKETS_AND_SIGNALS)


def restrict_writing(writable: Iterable[str]) -> None:
    """Deny this process and its children every change to files, but beneath those paths. Reading stays as it is."""
    _enforce(dict.fromkeys(writable, _CHANGE), _CHANGE, scopes=0)


def restrict_executing(executable: Iterable[str]) -> None:
    """Let this process and its children execute only those files."""
    # Every ruleset denies a rename between directories, unless it allows one.
    _enforce({"/": REFER, **dict.fromkeys(executable, EXECUTE)}, EXECUTE | REFER, scopes=0)


def set_apart() -> None:
    """Enter a domain that forbids nothing more. No process outside it can then trace us, or open our descriptors."""
    _enforce({"/": REFER}, REFER, scopes=0)


def restrict_connecting(reachable: Iterable[str], other_root: str = "/") -> None:
    """Deny TCP from Linux 6.7, others' abstract sockets from 6.12, and named ones but beneath those paths from 7.1."""
    rights = {"/": REFER, other_root: REFER, **dict.fromkeys(reachable, RESOLVE_UNIX)}
    enter(make_ruleset(rights, RESOLVE_UNIX | REFER, _SCOPE_SOCKETS, _BIND_AND_CONNECT))


def scope_signals() -> None:
    """Keep our signals and abstract sockets among ourselves and our descendants, where Linux can: from 6.12."""
    if version() >= _SCOPES_SINCE_VERSION:
        _enforce({}, 0, _SCOPE_SOCKETS_AND_SIGNALS)


def make_ruleset(rights_beneath: Mapping[str, int], handled: int = _EVERY_RIGHT, scopes: int = 0, tcp: int = 0) -> int:
    """For `enter`. It goes by the files that those paths lead to now."""
    known = version()
    for right, since in _SINCE_VERSION.items():
        if known < since:
            handled &= ~right
    tcp = tcp if known >= _TCP_SINCE_VERSION else 0
    attributes = struct.pack("QQQ", handled, tcp, scopes if known >= _SCOPES_SINCE_VERSION else 0)
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, rights in rights_beneath.items():
            if rights & handled:
                _allow(ruleset, path, rights & handled)
    except OSError:
        os.close(ruleset)
        raise
    return ruleset


def enter(ruleset: int) -> None:
    """It closes the ruleset."""
    try:
        syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _enforce(rights_beneath: Mapping[str, int], handled: int, scopes: int) -> None:
    enter(make_ruleset(rights_beneath, handled, scopes))


def _allow(ruleset: int, path: str, rights: int) -> None:
    fd = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _FOR_FILES
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0, subject=path)
    finally:
        os.close(fd)
