"""Leaving the worker only some program files to start. This holds whatever a start's receipt saw, which can be raced.

Landlock goes by the file, so a copy or a link gains nothing. It has two gaps. A program's loader must be executable,
and would run any file that it is given. A memfd lies in no directory, so Landlock doesn't judge it.
"""

import os

from chio_sandbox.confine.channel import step
from chio_sandbox.confine.launch import CONTROL_DIR
from chio_sandbox.confine.messages import Runnable
from chio_sandbox.confine.namespaces.runtime_mounts import bind
from chio_sandbox.linux import descriptors, executables, landlock, mounts, seccomp, syscall_policy
from chio_sandbox.linux.mounts import READ_ONLY, UNPRIVILEGED


def prepare(runnable: Runnable) -> list[str]:
    """Call it in the finished view, while we can still mount. Returns all that may be executed."""
    programs = list(filter(os.path.isfile, descriptors.unpacked(runnable.fds[0])))
    for program in programs:
        if not os.statvfs(program).f_flag & os.ST_RDONLY:  # or the worker could write another program into it
            _cover(program, program)
    loaders = list(filter(os.path.isfile, map(os.fsdecode, runnable.loaders)))
    with step("make room for the dynamic loader"):
        mounts.attach(stage := mounts.new("tmpfs", UNPRIVILEGED), CONTROL_DIR)
        os.close(stage)
    for number, loader in enumerate(loaders):
        copy = f"{CONTROL_DIR}/{number}"
        with step(f"restrict {loader}"), open(loader, "rb") as original, open(copy, "xb") as restricted:
            restricted.write(executables.only_as_loader(original.read()))
            os.fchmod(restricted.fileno(), 0o555)
        _cover(loader, copy)
    mounts.detach(CONTROL_DIR)
    return [*programs, *loaders]


def enforce(executable: list[str]) -> None:
    with step("limit the programs"):
        landlock.restrict_executing(executable)
        seccomp.forbid(syscall_policy.NOT_BESIDE_A_PROGRAM_LIST, all_threads=False)


def _cover(path: str, source: str) -> None:
    with step(f"mount {path}"):
        mounts.attach(mount := bind(source, READ_ONLY | UNPRIVILEGED), path)
        os.close(mount)
