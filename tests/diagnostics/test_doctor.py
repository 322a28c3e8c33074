"""On each unfit host that can be imitated here, the doctor names the missing piece and its cure."""

import ctypes
import errno
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from chio_sandbox import SandboxError
from chio_sandbox.diagnostics import doctor
from support.launching import on_altered_host
from support.project import BACKEND, BIN

NO_NAMESPACES = f"fail_call('unshare', {errno.EPERM})"
NO_LANDLOCK = f"fail_call('landlock_create_ruleset', {errno.ENOSYS})"
APPARMOR = """
tmpfs('/proc/sys/kernel')
Path('/proc/sys/kernel/apparmor_restrict_unprivileged_userns').write_text('1')
"""
ELSEWHERE = """
import os, signal, sys, click
sys.platform = {platform!r}
for module in ("fcntl", "termios", "tty", "pwd", "grp", "resource", "ctypes"):
    sys.modules[module] = None
if sys.platform == "win32":
    del signal.SIGPIPE, signal.SIGKILL, signal.SIGHUP, os.fork, os.geteuid, os.uname
for name in ("O_PATH", "pidfd_open", "memfd_create"):
    vars(os).pop(name, None)
from chio_sandbox.cli.{module} import main
main()
"""


def failures(project, *setup, in_docker=False, through=(), backend="namespaces"):
    (stage := project.top / "root").mkdir()
    steps = "\n".join((f"be_a_container('{stage}', {in_docker})", *setup))
    result = on_altered_host(project, steps, *through, BIN / "chioctl", "doctor", "--json", "--backend", backend)
    found = {check["name"]: check["detail"] for check in map(json.loads, result.stdout.splitlines()) if not check["ok"]}
    assert (result.returncode, result.stderr) == (bool(found), "")
    return found


def test_ubuntus_restriction_gets_a_profile_for_these_very_commands(project):
    cure = failures(project, APPARMOR, NO_NAMESPACES)["back end"]
    words = shlex.split(re.search(r"with: (echo .*) \(or", cure)[1])
    assert (
        words[1] == f'abi <abi/4.0>, profile chio "{BIN.resolve()}/chio{{-run,ctl}}" flags=(unconfined) {{ userns, }}'
    )
    assert " ".join(words[2:]).endswith("&& sudo apparmor_parser -r /etc/apparmor.d/chio")
    assert "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0" in cure
    assert cure.partition("; ")[2].startswith("use --backend seccomp")


@pytest.mark.parametrize("backend", ["namespaces", "auto"])
def test_a_container_is_never_told_to_switch_its_protection_off(project, backend):
    (stage := project.top / "dev").mkdir()
    found = failures(project, f"remove_device('fuse', '{stage}')", NO_NAMESPACES, in_docker=True, backend=backend)
    if backend == "auto":
        assert found == {}
    else:
        assert found["back end"].endswith("; use --backend seccomp, which needs neither namespaces nor FUSE")
        assert found["forks"] == "not tried; fix 'sandbox' first"


def test_a_closed_dev_fuse_is_named_once(project):
    found = failures(project, "bind('/dev/fuse', '/dev/fuse'); mount('', '/dev/fuse', flags=BIND | REMOUNT | INERT)")
    assert found["back end"].endswith("'sudo chmod 666 /dev/fuse', as distributions do")
    assert found["sandbox"] == "can't be built; fix 'back end' first"


@pytest.mark.parametrize(
    ("through", "cure"),
    [
        (("setarch", "--uname-2.6"), r"Linux 2\.6\.\S+ is too old: .* 6\.1 or later; boot a newer one"),
        ((), "no usable Landlock; boot it with lsm=landlock,"),
        (("setarch", "linux32"), "use an x86-64 or 64-bit Arm machine"),
    ],
    ids=["old", "Landlock off", "32 bits"],
)
def test_an_unfit_linux(project, through, cure):
    assert re.search(cure, failures(project, NO_LANDLOCK, through=through)["linux"])


def test_without_libseccomp(project):
    ctypes.CDLL("libseccomp.so.2")
    library = re.search(r"/\S*/libseccomp\.so\S*", Path("/proc/self/maps").read_text())[0]
    assert "apt install libseccomp2" in failures(project, f"bind('/dev/null', '{library}')")["seccomp"]


def test_a_state_directory_that_cannot_keep_forks(project):
    top = project.top
    for name in ("lower", "upper", "work", "state"):
        os.mkdir(top / name)
    layers = f"lowerdir={top}/lower,upperdir={top}/upper,workdir={top}/work,userxattr"
    [(name, cure)] = failures(project, f"mount('overlay', '{top}/state', 'overlay', options='{layers}')").items()
    assert name == "forks"
    assert "set CHIO_HOME to a directory on ext4, XFS or Btrfs" in cure
    assert not list(top.glob("upper/doctor-*"))


@pytest.mark.parametrize("platform", ["darwin", "win32"])
@pytest.mark.parametrize(("module", "arguments"), [("start", ["--", "true"]), ("ctl", ["doctor"])])
def test_on_another_system_both_commands_get_as_far_as_the_cure(project, platform, module, arguments):
    result = project.native(sys.executable, "-c", ELSEWHERE.format(platform=platform, module=module), *arguments)
    [line] = result.stderr.splitlines()
    assert "use a Linux virtual machine, or WSL2" in line
    assert result.returncode


def test_a_state_directory_inside_the_workspace_rules_forks_out(project, monkeypatch):
    monkeypatch.chdir(project.workspace)
    monkeypatch.setenv("CHIO_HOME", str(project.workspace / "state"))
    with pytest.raises(SandboxError, match="overlaps this workspace"):
        doctor._trial_fork(BACKEND)
