import os
import select
import signal
import subprocess
import sys

import pytest

from chio_sandbox.linux import descriptors, files
from support.project import ok
from support.puppet import for_init

AS_CONDA_BUILDS_IT = """
import os, signal
for name in ("pidfd_open", "pidfd_send_signal", "memfd_create", "RWF_APPEND", "P_PIDFD", "copy_file_range"):
    vars(os).pop(name, None), vars(signal).pop(name, None)
def posix_spawn(*arguments, spawn=os.posix_spawn, **options):
    if "setsid" in options:
        raise NotImplementedError
    return spawn(*arguments, **options)
os.posix_spawn = posix_spawn
"""
AS_CONDA_BUILDS_IT += for_init(AS_CONDA_BUILDS_IT) + "from chio_sandbox.cli.start import main; main()"


def test_a_run_needs_none_of_the_calls_that_some_builds_of_python_lack(project):
    project.write("notes", "one\n")
    ok(project.native(sys.executable, "-c", AS_CONDA_BUILDS_IT, "--", "sh", "-c", "echo two >> notes"))
    assert project.read("notes") == "one\ntwo\n"


def test_a_descriptor_stands_for_its_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child, open(descriptors.of_process(child.pid)) as held:
        assert not select.select([held], [], [], 0)[0]
        descriptors.send_signal(held.fileno(), signal.SIGKILL)
        assert select.select([held], [], [], 10)[0]
        assert child.wait() == -signal.SIGKILL
        with pytest.raises(ProcessLookupError):
            descriptors.send_signal(held.fileno(), signal.SIGKILL)


def test_an_uninherited_file_in_memory_takes_appends():
    with open(fd := descriptors.memory_file("test"), "r+b", buffering=0) as file:
        os.pwrite(fd, b"one", 0)
        assert files.append(fd, b"\0two") == 4
        assert (os.pread(file.fileno(), 9, 0), os.get_inheritable(fd)) == (b"one\0two", False)
