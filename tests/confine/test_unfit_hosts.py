"""Where one back end can't confine, `auto` takes the other. Otherwise nothing runs, and one line gives the cure."""

import errno
import os
import stat

import pytest

from support.launching import CHIO_RUN, on_altered_host
from support.project import ORDINARY_UID, REPOSITORY, needs_namespaces, ok

COMMAND = ("--", "touch", "ran")
YAMA = (
    "tmpfs('/proc/sys/kernel'); os.mkdir(yama := '/proc/sys/kernel/yama'); Path(yama, 'ptrace_scope').write_text('2')"
)


def assert_refused(project, result, cause, cure):
    assert result.returncode == 125, result.stderr
    [line] = result.stderr.splitlines()
    assert cause in line
    assert cure in line
    assert not (project.workspace / "ran").exists()


def assert_only_seccomp_runs(project, setup, cause, cure="use --backend seccomp"):
    (stage := project.top / "root").mkdir()
    setup = f"{setup}; be_a_container('{stage}', False)"
    result = on_altered_host(project, setup, CHIO_RUN, "--backend", "namespaces", *COMMAND)
    assert_refused(project, result, cause, cure)
    ok(on_altered_host(project, setup, CHIO_RUN, "--backend", "auto", *COMMAND))
    assert (project.workspace / "ran").exists()
    assert backend_of_last_run(project) == "seccomp"


def backend_of_last_run(project):
    return project.receipts()[0]["action"]["parameters"]["backend"]


def test_without_dev_fuse(each_user):
    stage = each_user.top / "stage"
    stage.mkdir()
    assert_only_seccomp_runs(
        each_user, f"remove_device('fuse', '{stage}')", "can't open /dev/fuse (No such file", "modprobe fuse"
    )


def test_with_a_dev_fuse_that_the_user_may_not_open(ordinary_project):
    needs_namespaces("to replace /dev/fuse")
    if os.geteuid() == 0:
        node = ordinary_project.top / "fuse"
        os.mknod(node, stat.S_IFCHR | 0o600, os.stat("/dev/fuse").st_rdev)
        os.chown(node, ORDINARY_UID + 1, ORDINARY_UID + 1)
        setup = f"bind('{node}', '/dev/fuse')"
    else:  # an ordinary user can't make a device, but can close one in this way
        setup = "bind('/dev/fuse', '/dev/fuse'); mount('', '/dev/fuse', flags=BIND | REMOUNT | INERT)"
    assert_only_seccomp_runs(ordinary_project, setup, "can't open /dev/fuse (Permission denied)", "chmod 666 /dev/fuse")


def test_with_user_namespaces_off(ordinary_project):
    setup = "enter_user_namespace(); Path('/proc/sys/user/max_user_namespaces').write_text('0')"
    setup += "; call(libc.unshare(NEW_MOUNT))"
    assert_only_seccomp_runs(ordinary_project, setup, "can't make a user namespace", "sysctl user.max_user_namespaces=")


def test_on_a_linux_that_has_landlock_but_is_older_than_any_tested(project):
    assert_refused(project, project.native("setarch", "--uname-2.6", CHIO_RUN, *COMMAND), "is too old", "6.1 or later")


def test_with_a_masked_proc(each_user):
    assert_only_seccomp_runs(each_user, "bind('/dev/null', '/proc/uptime')", "can't mount /proc")


@pytest.mark.only_on("namespaces", "the other's worker lacks openat2, so the inner one stops sooner")
def test_inside_another_chio_run(each_user):
    inner = ("env", "-u", "CHIO_RUN", CHIO_RUN)
    result = each_user.run("-q", "--runtime", REPOSITORY / "chio_sandbox", "--", *inner, *COMMAND)
    assert_refused(each_user, result, "can't ", "inside another chio-run")


def test_a_filter_that_forbids_nothing_needed_leaves_the_namespaces_back_end(project):
    ok(on_altered_host(project, f"fail_call('acct', {errno.EPERM})", CHIO_RUN, "--backend", "auto", *COMMAND))
    assert backend_of_last_run(project) == "namespaces"


@pytest.mark.parametrize(
    ("setup", "cure"), [(YAMA, "kernel.yama.ptrace_scope=1"), (f"fail_call('ptrace', {errno.EPERM})", "forbids ptrace")]
)
def test_where_neither_can_confine_nothing_runs(project, setup, cure):
    neither = f"{setup}; fail_call('unshare', {errno.EPERM})"
    result = on_altered_host(project, neither, CHIO_RUN, "--backend", "auto", *COMMAND)
    assert_refused(project, result, "can't trace the command", cure)
