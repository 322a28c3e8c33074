"""The back ends that exist, and the choice between them. There is no unconfined one."""

import os
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from chio_sandbox.confine import afresh, diagnosis
from chio_sandbox.confine.launch import AUTO, NAMESPACES, SECCOMP
from chio_sandbox.confine.streams import plan_streams
from chio_sandbox.linux import libc, mounts, seccomp, syscall_policy

if TYPE_CHECKING:
    from chio_sandbox.confine.backend import Backend, LateSetup
    from chio_sandbox.errors import SandboxError
    from chio_sandbox.store.state_dir import StateDir

ANCHOR = f"{__package__}.namespaces.anchor"


def choose(asked: str) -> str:
    """`auto` takes namespaces wherever the host allows them."""
    if asked != AUTO:
        return asked
    return SECCOMP if obstacle() else NAMESPACES


@cache
def obstacle() -> "SandboxError | None":
    """What keeps the namespaces back end from this host. An ordinary host is spared the trial."""
    if not _looks_restricted():
        return None
    from chio_sandbox.confine.namespaces import trial

    return trial.refusal()


def start_early(asked: str) -> None:
    """Let the sandbox load while we plan. If no launch follows, call `afresh.discard_early`."""
    plan_streams()  # which fills any closed one
    if os.uname().machine in libc.SUPPORTED_MACHINES and choose(asked) == NAMESPACES:
        afresh.start_early(ANCHOR)


def load(name: str, state: "StateDir") -> "Backend":
    diagnosis.require_linux()
    diagnosis.require_libseccomp()
    if name == SECCOMP:
        diagnosis.require_tracing()
        from chio_sandbox.confine.seccomp.launcher import SeccompBackend

        return SeccompBackend(state)
    from chio_sandbox.confine.namespaces.launcher import NamespacesBackend

    return NamespacesBackend()


def described(name: str) -> str:
    """For seccomp, with the namespaces that it gets on this host, and what rules the other back end out."""
    if name != SECCOMP:
        return name
    from chio_sandbox.confine.seccomp import launcher

    refusal, chosen = obstacle(), f"{name}, {launcher.try_namespaces()}"
    return f"{chosen}; the namespaces back end {refusal.cause}" if refusal else chosen


def preload() -> None:
    """For a process that forks supervisors: load what each would, and choose nothing."""
    from chio_sandbox.confine.namespaces import anchor, file_server, launcher  # noqa: F401
    from chio_sandbox.confine.seccomp import launcher as other  # noqa: F401

    with suppress(OSError):  # each run says what the host lacks
        seccomp.compiled()
        seccomp.allowing_only(*syscall_policy.INIT)
        seccomp.allowing_only(*syscall_policy.ANCHOR)
        seccomp.forbidding(*syscall_policy.NOT_FOR_THE_SUPERVISOR)


def late_setup() -> "LateSetup":
    from chio_sandbox.confine.namespaces import late_setup

    return late_setup


def _looks_restricted() -> bool:
    if diagnosis.has_filter() or diagnosis.restricting_switch():
        return True
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
        places = [mount.path for mount in mounts.host_mounts()]
    except OSError:
        return True
    is_proc_masked = any(place.startswith("/proc/") and "binfmt_misc" not in place for place in places)
    return is_proc_masked or "/" not in places  # a chroot's top is seldom a mount
