"""Why this host can't confine a worker, and what its user can do about it."""

import errno
import os
from contextlib import suppress

from chio_sandbox.kernel.errors import SandboxError
from chio_sandbox.linux import landlock, libc, seccomp
from chio_sandbox.supervisor.environment import HOSTNAME

MAKE_USER_NAMESPACE = "make a user namespace"
MAP_IDS = "map the worker's user id"
MAKE_NAMESPACES = "make the worker's namespaces"
OPEN_FUSE = "open /dev/fuse"
MOUNT_FUSE = "mount the file broker"
MOUNT_PROC = "mount /proc"

_DOCKER = (
    "in Docker, pass --device /dev/fuse --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined"
)
_SWITCHES = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)


def require_features() -> None:
    machine, release = os.uname().machine, os.uname().release
    if machine not in libc.SUPPORTED_MACHINES:
        raise SandboxError(f"can't confine on {machine}; use an x86-64 or 64-bit Arm machine")
    if landlock.version() < landlock.MINIMUM_VERSION:
        raise SandboxError(
            f"Linux {release} offers no usable Landlock; use Linux 5.19 or later, "
            'with "landlock" in its lsm= boot parameter'
        )
    try:
        seccomp.library()
    except OSError:
        raise SandboxError(
            "libseccomp is missing; install it (apt install libseccomp2, or dnf install libseccomp)"
        ) from None


def explain(step: str, code: int, detail: str) -> SandboxError:
    return SandboxError(f"can't {step} ({detail}); {_cure(step, code)}")


def _cure(step: str, code: int) -> str:
    if step == OPEN_FUSE and code in (errno.ENOENT, errno.ENODEV):
        return f"load FUSE with 'sudo modprobe fuse'; {_DOCKER}"
    if step == OPEN_FUSE:
        return f"let every user open it with 'sudo chmod 666 /dev/fuse', as distributions do; {_DOCKER}"
    if step in (MAKE_USER_NAMESPACE, MAP_IDS, MAKE_NAMESPACES, MOUNT_FUSE):
        if os.uname().nodename == HOSTNAME:
            return "this is inside another chio-run, which confines it already; run the command as it is"
        for name, forbidding, allowing in _SWITCHES:
            with suppress(OSError), open("/proc/sys/" + name.replace(".", "/")) as switch:
                if switch.read().strip() == forbidding:
                    return f"allow user namespaces with 'sudo sysctl {name}={allowing}'"
        return f"chio-run needs user namespaces, and can't run inside another sandbox or a chroot; {_DOCKER}"
    if step == MOUNT_PROC:
        return f"parts of the host's /proc are masked; {_DOCKER}"
    if step.startswith("mount /") and code == errno.ENOTSUP:
        return "remove that file, or grant the folder with -r"
    return "'chioctl doctor' checks this host, and --plan shows what was to be set up"
