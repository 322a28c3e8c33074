"""A launch that fails early says why, and leaves nothing behind."""

import os
import subprocess
import sys

import psutil
import pytest

from support.launching import descendants, running
from support.memory import memory_of
from support.project import ok
from support.puppet import for_init

MAIN = "from chio_sandbox.cli.start import main\n"


def test_a_run_that_cannot_be_planned_fails_before_making_a_state_directory(project):
    usual = project.home / ".local/state/chio"
    usual.mkdir(parents=True)
    result = project.run("-r", usual, "--", "touch", "ran")
    [line] = result.stderr.splitlines()
    assert result.returncode == 125 and "no worker may see the state directory or Linux's controls" in line
    assert not project.state.exists() and not (project.workspace / "ran").exists()


def test_a_launch_that_fails_after_init_was_started_leaves_no_process(project):
    ok(project.run("--", "true"))
    (project.state / "keys/kernel.json").write_text("{}")
    source = """
import ctypes, os
from chio_sandbox.cli.start import run
from chio_sandbox.config.options import RunOptions
from chio_sandbox.errors import StateError
assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # orphans come to us
try:
    run(RunOptions(command=("true",)))
except StateError as error:
    print(error, "children:", open(f"/proc/self/task/{os.getpid()}/children").read().split())
"""
    said = ok(project.native(sys.executable, "-c", source)).stdout
    assert "the key file is damaged" in said and said.endswith("children: []\n")


def test_a_run_that_cannot_be_planned_leaves_no_process(project):
    source = """
import os, sys
from chio_sandbox.cli.start import status
print(status(), open(f"/proc/self/task/{os.getpid()}/children").read().split())
"""
    assert ok(project.native(sys.executable, "-c", source, "-r", "absent", "true")).stdout == "125 []\n"


@pytest.mark.parametrize("flag", ["-r", "--runtime"])
@pytest.mark.parametrize(("name", "redirection"), [("/dev/stdin", "<"), ("/dev/fd/7", "7<")])
def test_a_path_through_the_callers_descriptors_can_be_granted(project, flag, name, redirection):
    data = project.write("../data/file", "content")
    script = f"chio-run {flag} {name} -- cat {data} {redirection} {data}"
    assert ok(project.native("sh", "-c", script)).stdout == "content"


def test_no_descriptor_that_a_library_leaves_open_in_the_anchor_reaches_the_worker(each_user):
    """Looking up the caller's name runs the host's NSS modules, which may keep a connection."""
    source = """
import os, sys
def leave_open(event, details):
    if event == "ctypes.dlopen" or (event == "import" and details[0].endswith(".anchor")):
        os.set_inheritable(os.open("/", os.O_RDONLY), True)
sys.addaudithook(leave_open)
"""
    source += for_init(source) + "main()"
    listed = ok(each_user.native(sys.executable, "-c", MAIN + source, "--", "sh", "-c", "ls /proc/$$/fd; true"))
    assert listed.stdout.split() == ["0", "1", "2"]


@pytest.mark.only_on("namespaces", "the other has no anchor")
def test_an_anchor_that_is_killed_while_it_waits_for_its_ids_is_reported(each_user):
    source = """
import os, select, signal, sys
from chio_sandbox.confine.namespaces.launcher import NamespacesConfinement
def kill_first(frame, event, _):
    if event == "call" and frame.f_code is NamespacesConfinement.start.__code__:
        select.select([frame.f_locals["self"]._channel], [], [])
        anchor = int(open(f"/proc/self/task/{os.getpid()}/children").read())
        os.kill(anchor, signal.SIGKILL)
        os.waitid(os.P_PID, anchor, os.WEXITED | os.WNOWAIT)
sys.setprofile(kill_first)
main()
"""
    result = each_user.native(sys.executable, "-c", MAIN + source, "--", "true")
    said = "chio-run: the sandbox died while it was being set up; 'chioctl doctor' checks this host\n"
    assert (result.returncode, result.stderr) == (125, said)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read init's memory")
def test_no_variable_of_the_callers_reaches_the_sandboxs_own_processes(project):
    outside = project.write("../lib/file").parent
    project.env |= {"ODD": "a value that no name gives away"}
    for extra in ({}, {"LD_LIBRARY_PATH": f"{project.workspace}/lib::{outside}"}):  # started early, and late
        project.env |= extra
        with running(project.start("chio-run", "--", "sh", "-c", "echo; read line", stdin=subprocess.PIPE)) as run:
            assert run.stdout.readline() == "\n", run.stderr.read()
            # On seccomp, the anchor above init has the same name.
            *_, init = [pid for pid in descendants(run.pid) if psutil.Process(pid).cmdline()[:1] == ["chio-init"]]
            line = {init, psutil.Process(init).ppid(), run.pid}
            assert {pid for pid in line if any(b"no name gives away" in part for part in memory_of(pid))} == {run.pid}
            assert psutil.Process(init).environ()["LD_LIBRARY_PATH"] == (str(outside) if extra else "")
