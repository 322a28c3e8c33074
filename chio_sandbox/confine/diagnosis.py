"""Why this host can't confine a worker, and what its user can do about it."""

import errno
import os
import re
import sys
from contextlib import suppress

from chio_sandbox.confine.messages import Failed
from chio_sandbox.errors import SandboxError
from chio_sandbox.kernel.network import HOSTNAME
from chio_sandbox.linux import landlock, libc, seccomp

MAKE_USER_NAMESPACE = "make a user namespace"
MAP_IDS = "map the worker's user id"
MAKE_NAMESPACES = "make the worker's namespaces"
OPEN_FUSE = "open /dev/fuse"
MOUNT_FUSE = "mount the file broker"
MOUNT_PROC = "mount /proc"

_OLDEST_LINUX = (6, 1)  # the oldest that the tests run on; FUSE and overlayfs differ in ways that can lose data
_DOCKER = (
    "in Docker, pass --device /dev/fuse --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined"
)
_APPARMOR_SWITCH = "kernel.apparmor_restrict_unprivileged_userns"
_SWITCHES = (("kernel.unprivileged_userns_clone", "0", "1"), ("user.max_user_namespaces", "0", "15000"))


def require_linux() -> None:
    machine, release = os.uname().machine, os.uname().release
    if machine not in libc.SUPPORTED_MACHINES:
        raise SandboxError(f"can't confine on {machine}", "use an x86-64 or 64-bit Arm machine")
    if release.endswith("-Microsoft"):
        raise SandboxError("WSL1 has no Linux kernel", "in Windows, run 'wsl --set-version DISTRIBUTION 2'")
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_LINUX:
        upgrade = "in Windows, run 'wsl --update'" if "WSL" in release else "boot a newer one"
        raise SandboxError(
            f"Linux {release} is too old: chio-run needs 6.1 or later",
            f"{upgrade} (on Ubuntu 22.04: sudo apt install linux-generic-hwe-22.04)",
        )
    if landlock.version() < landlock.MINIMUM_VERSION:
        raise SandboxError(
            f"Linux {release} offers no usable Landlock",
            f"boot it with lsm=landlock,LIST, where LIST is what /sys/kernel/security/lsm holds now{_also_docker()}",
        )


def require_libseccomp() -> None:
    try:
        seccomp.library()
    except OSError:
        raise SandboxError(
            "libseccomp is missing", "install it (apt install libseccomp2, or dnf install libseccomp)"
        ) from None


def explain_failure(failure: Failed) -> SandboxError:
    return explain(os.fsdecode(failure.step), failure.code, os.fsdecode(failure.detail))


def explain(step: str, code: int, detail: str) -> SandboxError:
    return SandboxError(f"can't {step} ({detail})", _cure(step, code))


def _cure(step: str, code: int) -> str:
    if os.uname().nodename == HOSTNAME and step in (OPEN_FUSE, MAKE_USER_NAMESPACE):
        return "this is inside another chio-run, which confines it already; run the command as it is"
    if step == OPEN_FUSE and code in (errno.ENOENT, errno.ENODEV):
        return f"load FUSE with 'sudo modprobe fuse'{_also_docker()}"
    if step == OPEN_FUSE:
        return f"let every user open it with 'sudo chmod 666 /dev/fuse', as distributions do{_also_docker()}"
    if step in (MAKE_USER_NAMESPACE, MAP_IDS, MAKE_NAMESPACES, MOUNT_FUSE):
        for name, forbidding, allowing in _SWITCHES:
            if _setting(name) == forbidding:
                return f"allow user namespaces with 'sudo sysctl {name}={allowing}'"
        if _setting(_APPARMOR_SWITCH) == "1":
            return _apparmor_cure()
        return f"chio-run needs user namespaces, and can't run inside another sandbox or a chroot; {_DOCKER}"
    if step == MOUNT_PROC:
        return f"parts of the host's /proc are masked; {_DOCKER}"
    if step.startswith("mount /") and code == errno.ENOTSUP:
        return "remove that file, or grant the directory with -r"
    return "'chioctl doctor' checks this host, and --plan shows what was to be set up"


def _apparmor_cure() -> str:
    import shlex

    for_all = f"sudo sysctl {_APPARMOR_SWITCH}=0"
    if _is_in_container():  # a profile is the host's to load, and names the host's paths
        return f"AppArmor restricts user namespaces; {_DOCKER}, and on the host run '{for_all}'"
    # A profile attaches to the real path of what is run, script or not, and its children keep it.
    directory = re.sub(r'([][{}*?^,"\\])', r"\\\1", _dir_of_our_commands())
    rule = f'abi <abi/4.0>, profile chio "{directory}/chio{{-run,ctl}}" flags=(unconfined) {{ userns, }}'
    return (
        f"AppArmor restricts user namespaces; allow them for chio alone with: echo {shlex.quote(rule)} "
        "| sudo tee /etc/apparmor.d/chio && sudo apparmor_parser -r /etc/apparmor.d/chio "
        f"(or for every program, the Python API included, with: {for_all})"
    )


def _dir_of_our_commands() -> str:
    import shutil
    import sysconfig

    started = [sys.argv[0]] if os.path.basename(sys.argv[0]) in ("chio-run", "chioctl") else []
    found = [*started, f"{sysconfig.get_path('scripts')}/chio-run", shutil.which("chio-run") or ""]
    return os.path.dirname(os.path.realpath(next(filter(os.path.isfile, found), sys.executable)))


def _setting(name: str) -> str | None:
    with suppress(OSError), open("/proc/sys/" + name.replace(".", "/")) as switch:
        return switch.read().strip()
    return None


def _is_in_container() -> bool:
    return any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")))


def _also_docker() -> str:
    return f"; {_DOCKER}" if _is_in_container() else ""
