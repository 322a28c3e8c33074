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
_OF_NAMESPACES = (MAKE_USER_NAMESPACE, MAP_IDS, MAKE_NAMESPACES, OPEN_FUSE, MOUNT_FUSE, MOUNT_PROC)
APPLY_FILTER = "apply the system call filter"
TRACE = "trace the command"

_OLDEST_LINUX = (6, 1)  # the oldest that the tests run on; FUSE and overlayfs differ in ways that can lose data
_APPARMOR_SWITCH = "kernel.apparmor_restrict_unprivileged_userns"
_SWITCHES = {  # the value that forbids user namespaces, and one that allows them
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
    _APPARMOR_SWITCH: ("1", "0"),
}
_GET_SECCOMP = 21
_YAMA_SWITCH = "kernel.yama.ptrace_scope"
_OR_NAMESPACES = "or use --backend namespaces ('chioctl doctor --backend namespaces' says what that needs)"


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
        cure = "boot it with lsm=landlock,LIST, where LIST is what /sys/kernel/security/lsm holds now"
        if has_filter():
            cure += "; if the host has it already, allow the three landlock calls in this container's seccomp profile"
        raise SandboxError(f"Linux {release} offers no usable Landlock", cure)


def require_libseccomp() -> None:
    try:
        seccomp.library()
    except OSError:
        raise SandboxError(
            "libseccomp is missing", "install it (apt install libseccomp2, or dnf install libseccomp)"
        ) from None


def require_tracing() -> None:
    if (scope := _setting(_YAMA_SWITCH)) in ("2", "3"):
        cure = f"set {_YAMA_SWITCH}=1 on the host{', which takes a reboot' * (scope == '3')}"
        raise SandboxError(f"the seccomp back end can't {TRACE}, since Yama forbids it", f"{cure}, {_OR_NAMESPACES}")


def has_filter() -> bool:
    """Whether this process is under a seccomp filter, as in most containers."""
    try:
        return libc.prctl(_GET_SECCOMP) != 0
    except OSError:
        return True


def restricting_switch() -> str | None:
    return next((name for name, (forbidding, _) in _SWITCHES.items() if _setting(name) == forbidding), None)


def explain_failure(failure: Failed) -> SandboxError:
    return explain(os.fsdecode(failure.step), failure.code, os.fsdecode(failure.detail))


def explain(step: str, code: int, detail: str) -> SandboxError:
    return SandboxError(f"can't {step} ({detail})", _cure(step, code))


def _cure(step: str, code: int) -> str:
    if os.uname().nodename == HOSTNAME and step in (*_OF_NAMESPACES, APPLY_FILTER, TRACE):
        return "this is inside another chio-run, which confines it already; run the command as it is"
    if step in _OF_NAMESPACES:
        repair = None if _is_in_container() else _repair(step, code)
        return "use --backend seccomp, which needs neither namespaces nor FUSE" + (f", or {repair}" if repair else "")
    if step == APPLY_FILTER and code == errno.EBUSY:
        return f"WSL or another sandbox listens for system calls here, and only one can; leave it, {_OR_NAMESPACES}"
    if step == TRACE:
        return f"start chio-run under no debugger, and under no seccomp profile that forbids ptrace, {_OR_NAMESPACES}"
    if step.startswith("mount /") and code == errno.ENOTSUP:
        return "remove that file, or grant the directory with -r"
    return "'chioctl doctor' checks this host, and --plan shows what was to be set up"


def _repair(step: str, code: int) -> str | None:
    """What the administrator can do for the namespaces back end."""
    if step == OPEN_FUSE and code in (errno.ENOENT, errno.ENODEV):
        return "load FUSE with 'sudo modprobe fuse'"
    if step == OPEN_FUSE:
        return "let every user open it with 'sudo chmod 666 /dev/fuse', as distributions do"
    if step == MOUNT_PROC or not (switch := restricting_switch()):
        return None
    if switch == _APPARMOR_SWITCH:
        return _apparmor_cure()
    return f"allow user namespaces with 'sudo sysctl {switch}={_SWITCHES[switch][1]}'"


def _apparmor_cure() -> str:
    import shlex

    # A profile attaches to the real path of what is run, script or not, and its children keep it.
    directory = re.sub(r'([][{}*?^,"\\])', r"\\\1", _dir_of_our_commands())
    rule = f'abi <abi/4.0>, profile chio "{directory}/chio{{-run,ctl}}" flags=(unconfined) {{ userns, }}'
    return (
        f"have AppArmor allow user namespaces for chio alone with: echo {shlex.quote(rule)} "
        "| sudo tee /etc/apparmor.d/chio && sudo apparmor_parser -r /etc/apparmor.d/chio "
        f"(or for every program, the Python API included, with: sudo sysctl {_APPARMOR_SWITCH}=0)"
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
