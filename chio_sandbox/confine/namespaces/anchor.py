"""The sandbox's outermost process: it makes the user and pid namespaces, starts init, and then echoes file events."""

import os
import resource
from contextlib import suppress

from chio_sandbox.confine import diagnosis
from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.launch import Launch
from chio_sandbox.confine.messages import IdmappedMount, Proceed, Unshared
from chio_sandbox.confine.namespaces import echoing
from chio_sandbox.confine.namespaces.init import Init
from chio_sandbox.linux import cgroup, memory, process, seccomp, syscall_policy


def run(channel: Channel, launch: Launch, supervisor: int) -> None:
    process.die_with_parent()
    if os.getppid() != supervisor:
        return
    init = Init(launch, channel)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cgroup.remove_abandoned(place := cgroup.own_hierarchy())
    with step("measure the host's memory"):
        pools = memory.pools(place)
        # A worker can lower its own oom_score_adj again, but not ours or init's, and it dies with either of us.
        process.be_killed_first()
    with step(diagnosis.MAKE_USER_NAMESPACE):
        if os.geteuid() == 0:
            with suppress(PermissionError):  # setgroups may be denied in a user namespace; no group matters there
                os.setgroups([])
        process.unshare(process.NEW_USER | process.NEW_PID)
    echoes, theirs = Channel.pair()
    channel.send(Unshared(fds=(theirs.fileno(),)))
    theirs.close()
    with step("compile the system call filter"):  # for init, while the supervisor is still loading
        seccomp.compiled()
        seccomp.allowing_only(*syscall_policy.INIT)
    idmapped = {}
    while isinstance(message := channel.receive(), IdmappedMount):
        idmapped[os.fsdecode(message.path)] = message.fds[0]
    if not isinstance(message, Proceed):
        return
    from_init, to_anchor = Channel.pair()
    pid = os.fork()
    if pid == 0:
        with channel.ending_process():
            echoes.close()
            from_init.close()
            init.run(idmapped, message.has_cgroup, pools, to_anchor)
    channel.close()
    to_anchor.close()
    for mount in idmapped.values():
        os.close(mount)
    seccomp.allowing_only(*syscall_policy.ANCHOR)  # now, while init waits for the supervisor
    if view := from_init.receive():
        # Landlock would block reading the worker's /proc/PID/maps, so chroot to where only our own fds are reachable.
        os.chroot("/proc/self/fd")
        os.chdir("/")
        # The FUSE mount accepts only the worker's uid and gid.
        who = launch.who
        os.setresgid(who.gid, who.gid, who.gid)
        os.setresuid(who.uid, who.uid, who.uid)
        process.die_with_parent()
        if os.getppid() != supervisor:
            return
        process.drop_capabilities(keep=process.WAKE_ALARM)
        seccomp.allow_only(syscall_policy.ANCHOR)
        echoing.serve(echoes, pid, *view.fds)
    os.waitpid(pid, 0)
