"""Starting the sandbox's processes.

    supervisor -- anchor -- init (pid 1 inside) -- the command

The anchor exists because a new pid namespace holds only the children of the process that makes it. Each of
the three dies with its parent, and init's death takes every other process in the sandbox with it.
"""

import gc
import os
import signal
from contextlib import suppress

from chio_sandbox.kernel.errors import SandboxError
from chio_sandbox.linux import cgroup, process
from chio_sandbox.linux.cgroup import MemoryCgroup
from chio_sandbox.supervisor import diagnosis, lending
from chio_sandbox.supervisor.channel import Channel, Message, StepFailed, step
from chio_sandbox.supervisor.init import Init
from chio_sandbox.supervisor.plan import Plan
from chio_sandbox.supervisor.streams import StreamPlan

# What root's workers are on the host: an id that no account has, or failing that, nobody.
_UNPRIVILEGED_IDS = (2_147_352_570, 65534)


class Sandbox:
    """The supervisor's hold on the sandbox. Make it before loading any key or starting any thread: it forks."""

    def __init__(self, plan: Plan, streams: StreamPlan, run: str) -> None:
        diagnosis.require_features()
        self.cgroup: MemoryCgroup | None = None
        self._init: int | None = None
        host_ids = _host_ids(plan)
        self.channel, theirs = Channel.pair()
        supervisor = os.getpid()
        self._anchor_pid = os.fork()
        if self._anchor_pid == 0:
            with theirs.ending_process():
                _be_anchor(theirs, supervisor, Init(plan, streams, run, theirs))
        theirs.close()
        self.anchor = os.pidfd_open(self._anchor_pid)
        try:
            self.expect("unshared")
            self._prepare(plan, host_ids)
            self._init = self.expect("forked").fds[0]
            if host_ids[0] != plan.who.uid:
                lending.lend(plan.runtime, self._anchor_pid, self.channel)
            self.channel.send("proceed")
        except BaseException:
            self.close()
            raise

    def expect(self, kind: str) -> Message:
        message = self.channel.receive()
        if message and message.kind == "failed":
            raise diagnosis.explain(**message.details)
        if message is None or message.kind != kind:
            raise SandboxError("the sandbox died while it was being set up; 'chioctl doctor' checks this host")
        return message

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.anchor if self._init is None else self._init, signal.SIGKILL)

    def close(self) -> None:
        """Returns when every process has gone. Close /dev/fuse first, or one that waits on it never will."""
        self.kill()
        self.channel.close()
        with suppress(ChildProcessError):
            os.waitpid(self._anchor_pid, 0)
        for fd in (self.anchor, self._init):
            if fd is not None:
                os.close(fd)
        if self.cgroup:
            self.cgroup.remove()

    def _prepare(self, plan: Plan, host_ids: tuple[int, int]) -> None:
        maps = {"uid_map": f"{plan.who.uid} {host_ids[0]} 1", "gid_map": f"{plan.who.gid} {host_ids[1]} 1"}
        try:
            with step(diagnosis.MAP_IDS):
                for name, text in {"setgroups": "deny", **maps}.items():
                    with open(f"/proc/{self._anchor_pid}/{name}", "w") as file:
                        file.write(text)
            if plan.kept_home:
                with step("make the kept home"):
                    os.makedirs(plan.kept_home, mode=0o700, exist_ok=True)
                    os.chown(plan.kept_home, *host_ids)
        except StepFailed as failure:
            raise diagnosis.explain(failure.step, failure.code, failure.detail) from None
        cgroup.remove_abandoned()
        if plan.spec.limits.memory:
            self.cgroup = MemoryCgroup.create(plan.spec.limits.memory, self._anchor_pid)
        self.channel.send("mapped", has_cgroup=self.cgroup is not None)


def _be_anchor(channel: Channel, supervisor: int, init: Init) -> None:
    process.die_with_parent()
    if os.getppid() != supervisor:
        return
    gc.disable()  # a collected file object would close a descriptor number that has since been reused
    os.setsid()
    _drop_descriptors(keep=channel.fileno())
    with step(diagnosis.MAKE_USER_NAMESPACE):
        if os.geteuid() == 0:
            with suppress(PermissionError):  # root of someone else's namespace can't, and has none that matter
                os.setgroups([])
        process.unshare(process.NEW_USER | process.NEW_PID)
    channel.send("unshared")
    mapped = channel.receive()
    if mapped is None:
        return
    pid = os.fork()
    if pid == 0:
        with channel.ending_process():
            init.run(mapped.details["has_cgroup"])
    channel.send("forked", [os.pidfd_open(pid)])
    channel.close()
    os.waitpid(pid, 0)


def _drop_descriptors(keep: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd != keep:
            with suppress(OSError):  # one of them was the listing's own
                os.close(fd)


def _host_ids(plan: Plan) -> tuple[int, int]:
    """The worker's uid and gid on the host. Never the real root's, which can write /proc/sys unaided."""
    if plan.who.uid != 0:
        return plan.who.uid, plan.who.gid
    uids, gids = _mapped_ids("uid_map"), _mapped_ids("gid_map")
    for candidate in _UNPRIVILEGED_IDS:
        if all(any(candidate in ids for ids in table) for table in (uids, gids)):
            return candidate, candidate
    if os.stat("/proc/sys/kernel").st_uid != 0:  # we are root only in a namespace that an ordinary user made
        return plan.who.uid, plan.who.gid
    raise SandboxError("root is the only user here, so a worker can't be made unprivileged; map more user ids")


def _mapped_ids(name: str) -> list[range]:
    with open(f"/proc/self/{name}") as table:
        rows = [[int(field) for field in line.split()] for line in table]
    return [range(first, first + count) for first, _, count in rows]
